import shlex
import shutil
from pathlib import Path

import pytest

from hf_sfod.cli import run_command


@pytest.fixture
def working_directory(source_model, scenes, tmp_path, monkeypatch):
    """Change to a temporary directory that contains a detector in `model` and a dataset in `data`."""
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(source_model)
    shutil.copytree(scenes, "data")


@pytest.fixture
def run_cli(working_directory, capsys):
    """Return a function that runs an `hf-sfod` command line in this process and returns its standard output."""

    def run_command_line(command_line):
        command, *arguments = shlex.split(command_line)
        capsys.readouterr()
        try:
            run_command(command, arguments)
        except SystemExit as exit_request:
            if exit_request.code:
                raise
        return capsys.readouterr().out

    return run_command_line

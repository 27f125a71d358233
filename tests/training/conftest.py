import tarfile
from pathlib import Path

import pytest
import runs
import torch


@pytest.fixture(autouse=True, scope="package")
def single_thread():
    """Launched runs use one thread, and the thread count affects floating-point rounding."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def release_files(tmp_path_factory):
    """Files written by commit 8fdbb79; see `fixtures/make_release_fixtures.py`. Read-only."""
    root = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).parent / "fixtures/release_8fdbb79.tar.xz") as archive:
        archive.extractall(root)
    record_path = root / "lpld_finished/run.json"
    record_path.write_text(record_path.read_text().replace("$FIXTURE_ROOT", root.as_posix()))
    return root


@pytest.fixture(scope="session")
def tiny_model(release_files):
    """The directory of a detector with 100,000 parameters, trained on clear synthetic scenes."""
    return release_files / "source"


@pytest.fixture(scope="package")
def finished_run(single_thread, tiny_model, scenes, tmp_path_factory):
    """An uninterrupted `lpld` run of 8 steps, with checkpoints 3 and 6. Read-only."""
    directory = tmp_path_factory.mktemp("finished_run")
    runs.adapt(tiny_model, scenes, directory, save_steps=3)
    return directory

"""The contents and the dependencies of the distribution."""

import ast
import configparser
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from hf_sfod.cli import run_command

ROOT = Path(__file__).parents[1]
SOURCE_FILES = [*ROOT.glob("hf_sfod/**/*.py"), ROOT / "hf_sfod_launcher.py"]


@pytest.mark.slow
def test_wheel_built_from_the_sdist_contains_code_configs_and_templates(tmp_path):
    # A copy, because setuptools writes into the tree and reuses the file lists of earlier builds.
    for name in ("hf_sfod", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("hf_sfod_launcher.py", "setup.cfg", "MANIFEST.in", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    process = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        assert any(name.endswith("/recipes/lpld.py") for name in sdist.getnames())
    [path] = tmp_path.glob("dist/*.whl")
    expected_names = {source.relative_to(ROOT).as_posix() for source in SOURCE_FILES}
    expected_names |= {
        f"hf_sfod/configs/{config.parent.name}/{config.name}" for config in ROOT.glob("recipes/configs/*/*.yaml")
    }
    data_files = [path for path in ROOT.glob("hf_sfod/**/*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    expected_names |= {path.relative_to(ROOT).as_posix() for path in data_files}
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected_names
        assert b"method: lpld" in wheel.read("hf_sfod/configs/foggy_cityscapes/lpld.yaml")


def test_install_requires_lists_every_imported_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    required = set(re.findall(r"^\w+", setup["options"]["install_requires"], re.MULTILINE))
    modules = set()
    for node in (node for source in SOURCE_FILES for node in ast.walk(ast.parse(source.read_bytes()))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    packages = {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"hf_sfod"}
    providers = packages_distributions()
    assert {providers[package][0].lower().replace("-", "_") for package in packages} <= required


@pytest.mark.parametrize("module", ["onnx", "onnxruntime"])
def test_import_extra_prints_the_install_command(module, source_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match="1"):
        run_command("export", ["--model_name_or_path", str(source_model), "--output_dir", str(tmp_path)])
    assert re.fullmatch(rf"error: .* {module}, .*pip install '\.\[onnx\]'", capsys.readouterr().err.splitlines()[-1])

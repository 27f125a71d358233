import ast
import json
import runpy
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import hf_sfod

RECIPE_DIRECTORY = Path(__file__).parents[2] / "recipes"
ONE_STEP_ARGUMENTS = "--model_name_or_path model --dataset_name data --max_steps 1 --save_steps 0 --disable_tqdm"
# recipes/lpld.py of version 0.1.0, without its docstring.
LEGACY_RECIPE = """
import hf_sfod
from hf_sfod.cli import console
from hf_sfod.cli.adapt import announce, parse_adaptation

if __name__ == "__main__":
    with console():
        options = parse_adaptation("lpld")
        announce(hf_sfod.adapt(**options))
"""


@pytest.fixture
def run_script(working_directory, monkeypatch):
    def run_source(source, arguments):
        Path("recipe.py").write_text(source, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["recipe.py", *shlex.split(f"{ONE_STEP_ARGUMENTS} {arguments}")])
        runpy.run_path("recipe.py", run_name="__main__")

    return run_source


def read_recipe(name):
    return (RECIPE_DIRECTORY / f"{name}.py").read_text(encoding="utf-8")


def apply_docstring_example(source):
    """Replace the assignment to `METHOD_CLASS` with the subclass in the recipe's docstring."""
    example = textwrap.dedent(ast.get_docstring(ast.parse(source)).partition("(docs/recipes.md):")[2])
    [assignment] = [line for line in source.splitlines() if line.startswith("METHOD_CLASS = ")]
    return source.replace(assignment, example)


def read_record(directory):
    return json.loads(Path(directory, "run.json").read_text())


@pytest.mark.parametrize(
    ("name", "arguments", "class_name"),
    [
        ("lpld", "--config foggy_cityscapes/lpld", "CustomLPLD"),
        ("lpu", "--config foggy_cityscapes/lpu", "CustomLPU"),
        ("auto", "--adapt_statistics false", "CustomAuto"),
    ],
)
def test_recipe_copy_runs_the_subclass_in_its_docstring(run_script, name, arguments, class_name):
    source = apply_docstring_example(read_recipe(name))
    run_script(source, f"{arguments} --output_dir out --squared_weight 0.25 --per_device_train_batch_size 1")
    record = read_record("out")
    assert (record["method"], record["method_options"]["squared_weight"]) == (class_name, 0.25)
    log_entry = json.loads(Path("out/log.jsonl").read_text().splitlines()[0])
    squared_loss = log_entry["loss/squared"]
    assert squared_loss > 0
    assert squared_loss == pytest.approx(0.25 * (log_entry["loss"] - squared_loss) ** 2, rel=1e-3)


def test_recipe_matches_the_legacy_recipe_and_records_origins(run_script):
    arguments = "--confidence_threshold 0.6 --seed 3 --split val --eval_dataset_name data"
    run_script(read_recipe("lpld"), f"{arguments} --output_dir new")
    run_script(LEGACY_RECIPE, f"{arguments} --output_dir legacy")
    assert Path("new/model.safetensors").read_bytes() == Path("legacy/model.safetensors").read_bytes()
    record, legacy_record = read_record("new"), read_record("legacy")
    assert record | {"run_id": None} == legacy_record | {"run_id": None}
    assert (record["method"], record["images"]) == ("lpld", 5)
    assert record["source_model"] == str(Path("model").resolve())
    assert record["dataset"] == str(Path("data").resolve())


def test_recipe_checks_the_output_directory_before_loading(run_script, monkeypatch, capsys):
    Path("out").mkdir()
    Path("out/README.md").write_text("user")
    monkeypatch.setattr(hf_sfod, "load_model", lambda *_, **__: pytest.fail("the model was loaded"))
    with pytest.raises(SystemExit, match="1"):
        run_script(read_recipe("lpld"), "--output_dir out")
    assert capsys.readouterr().err.startswith("error: out: README.md already exists")


@pytest.mark.parametrize(
    ("old_text", "new_text", "arguments", "message"),
    [
        ("", "", "--config foggy_cityscapes/lpu", "this recipe runs CustomLPLD, not lpu"),
        ("", "", "--method mean_teacher", "this recipe runs CustomLPLD, not mean_teacher"),
        ("@dataclass", "", "", "CustomLPLD.squared_weight is not a dataclass field"),
        ("squared_weight", "seed", "", "CustomLPLD.seed: --seed already exists"),
    ],
)
def test_recipe_copy_rejects_an_inconsistent_method(run_script, capsys, old_text, new_text, arguments, message):
    source = apply_docstring_example(read_recipe("lpld")).replace(old_text, new_text)
    with pytest.raises(SystemExit, match="1"):
        run_script(source, f"--output_dir out {arguments}")
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_recipe_under_accelerate_launch_adapts_and_saves(working_directory):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    arguments = shlex.split(f"--config foggy_cityscapes/lpld {ONE_STEP_ARGUMENTS} --output_dir out")
    process = subprocess.run([*launcher, RECIPE_DIRECTORY / "lpld.py", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert (read_record("out")["method"], read_record("out")["steps"]) == ("lpld", 1)
    assert Path("out/model.safetensors").read_bytes() != Path("model/model.safetensors").read_bytes()

"""Option parsing: help, suggestions, config files and error messages."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import hf_sfod
from hf_sfod.cli.adapt import parse_adaptation

ADAPT = "adapt --model_name_or_path model --dataset_name data --output_dir out"
EVALUATE = "evaluate --model_name_or_path model --dataset_name data"
REQUIRED_ARGUMENTS = ADAPT.split()[1:]
ANNOTATION_FILE = "data/val/_annotations.coco.json"


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "expected_text"), [("--help", "adapt"), ("--version", hf_sfod.__version__)])
def test_launcher_prints_help_and_version_without_importing_torch(flag, expected_text):
    script = "import sys, hf_sfod_launcher; hf_sfod_launcher.main(); assert 'torch' not in sys.modules"
    assert expected_text in subprocess.check_output([sys.executable, "-c", script, flag], text=True)


@pytest.mark.parametrize(
    ("command_line", "flag", "expected_default"),
    [
        ("adapt --method lpld", "--learning_rate", "0.001"),
        ("adapt --method lpld", "--num_train_epochs", "10; 4 for resnet18-lite"),
        ("adapt --method lpld", "--per_device_train_batch_size", "1; 4 for resnet18-lite"),
        ("adapt", "--learning_rate", "0.00075; 0.003 for resnet18-lite"),
        ("train", "--learning_rate", "0.001; 0.0004 for resnet18-lite"),
    ],
)
def test_help_shows_the_defaults_of_the_method(run_cli, monkeypatch, command_line, flag, expected_default):
    monkeypatch.setenv("COLUMNS", "500")
    help_text = run_cli(f"{command_line} --help")
    assert re.search(rf"\n  {flag} \w+\s+[^\n]*\(default: ([^)]*)\)", help_text)[1] == expected_default


def write_file(name, content):
    return lambda: Path(name).write_bytes(content)


def prefix_class_names():
    path = Path(ANNOTATION_FILE)
    path.write_text(path.read_text().replace('"name": "', '"name": "toy '))


@pytest.mark.parametrize(
    ("command_line", "set_up", "expected_fragments"),
    [
        (f"{ADAPT} --dataset_name missing", None, ["missing", "no such"]),
        (f"{ADAPT} --dataset_name empty", lambda: Path("empty").mkdir(), ["empty", "no images"]),
        (f"{ADAPT} --model_name_or_path data", None, ["data", "config.json"]),
        (f"{ADAPT} --model_name_or_path ./a/b", None, ["./a/b", "no such directory"]),
        (f"{ADAPT} --model_name_or_path x.pth", write_file("x.pth", b""), ["x.pth", "hf-sfod convert"]),
        (f"{ADAPT} --learning_rat 1", None, ["--learning_rat", "Did you mean --learning_rate?"]),
        (f"{ADAPT} --lr 1", None, ["Did you mean --learning_rate?"]),
        (f"{ADAPT} --epochs 1", None, ["Did you mean --num_train_epochs?"]),
        (f"{ADAPT} --batch-size 1", None, ["Did you mean --per_device_train_batch_size?"]),
        (f"{ADAPT} --device cuda", None, ["--device", "CUDA_VISIBLE_DEVICES"]),
        ("adapt --model model --dataset data", None, ["Did you mean --model_name_or_path?"]),
        ("evaluate --model model", None, ["Did you mean --model_name_or_path?"]),
        ("evaluate --dataset data", None, ["Did you mean --dataset_name?"]),
        (f"{EVALUATE} --device cuda:99", None, ["cuda:99 is not available", "cpu"]),
        (f"{EVALUATE} --model_revision v1", None, ["model", "no revision 'v1'"]),
        (f"{ADAPT} --max_steps 1.5", None, ["--max_steps", "1.5"]),
        (f"{ADAPT} --method lpdl", None, ["lpdl", "lpld"]),
        (f"{ADAPT} --method lpld --confidence_threshold 70", None, ["--confidence_threshold", "from 0 to 1"]),
        (f"{ADAPT} --report_to tensorbord", None, ["tensorbord", "tensorboard"]),
        (f"{ADAPT} --config c.yaml", write_file("c.yaml", b"sed: 1"), ["c.yaml", "Did you mean --seed?"]),
        (f"{ADAPT} --config c.yaml", write_file("c.yaml", b"seed: [1"), ["c.yaml", "line 1"]),
        (f"{ADAPT} --config c.yaml", write_file("c.yaml", b"method_file: m.py"), ["c.yaml", "is not allowed"]),
        (ADAPT, write_file("data/train/0002.png", b"\x89PNG"), ["0002.png", "corrupt"]),
        (f"{ADAPT} --eval_dataset_name data", write_file(ANNOTATION_FILE, b'{"images": ['), [".json", "line"]),
        (f"{ADAPT} --eval_dataset_name data/val", prefix_class_names, ["data/val", "toy car", "--class_map"]),
        ("train --dataset_name data --output_dir out --architecture resnet", None, ["'resnet'", "resnet50-c4"]),
        ("train --dataset_name data --output_dir model", None, ["model", "--overwrite_output_dir"]),
    ],
)
def test_cli_reports_invalid_input_in_one_line_and_writes_nothing(
    run_cli, capsys, command_line, set_up, expected_fragments
):
    if set_up:
        set_up()
    with pytest.raises(SystemExit, match="1"):
        run_cli(command_line)
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: ")
    assert all(fragment in message for fragment in expected_fragments), message
    assert not Path("out").exists()


def test_config_accepts_a_bom_and_crlf_and_is_overridden_by_the_command_line(tmp_path):
    lines = ["method: LPU", "", "Learning_Rate: 1e-5", "max_steps: 1.0", "seed: 3", "disable_tqdm: yes", "bf16: Off"]
    lines += ["hub_model_id: NULL", "class_map: {no: car}"]
    config_path = tmp_path / "run.yaml"
    config_path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert parse_adaptation(argv=[*REQUIRED_ARGUMENTS, "--config", str(config_path), "--seed", "4"]) == {
        "model": "model",
        "dataset": "data",
        "output_dir": "out",
        "method": "lpu",
        "learning_rate": 1e-5,
        "max_steps": 1,
        "seed": 4,
        "disable_tqdm": True,
        "bf16": False,
        "class_map": ["no=car"],
    }


@pytest.mark.parametrize(
    ("value", "expected"),
    [("true", "latest"), ("Yes", "latest"), ("false", None), ("off", None), ("null", None), ("out/last", "out/last")],
)
def test_config_accepts_a_boolean_for_resume_from_checkpoint(tmp_path, value, expected):
    config_path = tmp_path / "run.yaml"
    config_path.write_text(f"resume_from_checkpoint: {value}")
    keywords = parse_adaptation(argv=[*REQUIRED_ARGUMENTS, "--config", str(config_path)])
    options = hf_sfod.TrainingOptions(resume_from_checkpoint=keywords.get("resume_from_checkpoint"))
    assert options.resume_from_checkpoint == expected

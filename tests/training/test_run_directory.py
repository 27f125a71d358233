"""A run replaces or deletes only files that hf_sfod wrote, and only on request."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import runs

import hf_sfod
from hf_sfod import InputError
from hf_sfod.utils.manifest import read_manifest
from hf_sfod.utils.output_directory import open_output_directory


@pytest.fixture
def output_dir(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_adapt_holds_the_lock_during_training(tiny_model, scenes, tmp_path, monkeypatch):
    def acquire_lock():
        with open_output_directory(tmp_path):
            return "acquired"

    # The lock is reentrant within a thread, so another thread represents the second process.
    with ThreadPoolExecutor(1) as executor:
        errors = []
        runs.record_steps(monkeypatch, lambda *_: errors.append(executor.submit(acquire_lock).exception()))
        runs.adapt(tiny_model, scenes, tmp_path, max_steps=2)
        assert ["another process is writing" in str(error) for error in errors] == [True, True]
        assert executor.submit(acquire_lock).result() == "acquired"


def test_adapt_lists_every_output_file_in_the_manifest(finished_run):
    entries = read_manifest(finished_run)
    assert {name: entry.role for name, entry in entries.items()} == {
        **dict.fromkeys(
            ["config.json", "model.safetensors", "preprocessor_config.json", "modeling_hf_sfod.py"], "model"
        ),
        **dict.fromkeys(["README.md", "run.json", "log.jsonl"], "run"),
    }
    assert all(entry.matches_file(finished_run / name) for name, entry in entries.items())


@pytest.mark.parametrize("options", [{}, {"overwrite_output_dir": True}, {"resume_from_checkpoint": "latest"}])
@pytest.mark.parametrize(
    "name",
    ["run.json", "log.jsonl", "report.html", "README.md", "preprocessor_config.json", "source_model/config.json"],
)
def test_adapt_never_replaces_a_user_file(name, options, tiny_model, scenes, tmp_path):
    model = hf_sfod.load_model(tiny_model)
    model.config.nms_iou = 0.4  # modified, so that the run would write `source_model/`
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name} already exists"):
        runs.adapt(model, scenes, tmp_path, **options)
    assert runs.read_files(tmp_path) == {name: b"{}"}


def test_adapt_replaces_a_run_only_on_request(tiny_model, scenes, output_dir):
    with pytest.raises(InputError, match=r"finished run.*overwrite_output_dir"):
        runs.adapt(tiny_model, scenes, output_dir)
    (output_dir / "report.html").write_text("the report of the previous model")
    with open_output_directory(output_dir) as output:
        output.register_files(["report.html"], "report")
    runs.adapt(tiny_model, scenes, output_dir, overwrite_output_dir=True, max_steps=1, save_steps=1)
    assert not (output_dir / "report.html").exists()
    assert runs.list_checkpoint_names(output_dir) == ["checkpoint-1"]
    assert [entry["step"] for entry in runs.read_log(output_dir)] == [1]

    (output_dir / "run.json").unlink()
    with pytest.raises(InputError, match="unfinished run"):
        runs.adapt(tiny_model, scenes, output_dir)


@pytest.mark.parametrize("name", [".", "checkpoint-3"])
def test_adapt_never_replaces_the_initial_model(name, scenes, output_dir):
    with pytest.raises(InputError, match="contains the initial model"):
        runs.adapt(output_dir / name, scenes, output_dir, overwrite_output_dir=True)


@pytest.mark.parametrize(("has_checkpoints", "overwrite"), [(True, False), (True, True), (False, False)])
def test_resume_changes_nothing_in_a_finished_run(
    has_checkpoints, overwrite, tiny_model, scenes, output_dir, monkeypatch
):
    if not has_checkpoints:
        for directory in output_dir.glob("checkpoint-*"):
            shutil.rmtree(directory)
    (output_dir / "README.md").write_text("An edited card.")
    expected_files = runs.read_files(output_dir)
    steps = runs.record_steps(monkeypatch)
    options = {"resume_from_checkpoint": "latest", "overwrite_output_dir": overwrite}
    result = runs.adapt(tiny_model, scenes, output_dir, **options)
    assert result.verdict == runs.read_record(output_dir)["verdict"]
    with pytest.raises(InputError, match="seed was 42, is 1"):
        runs.adapt(tiny_model, scenes, output_dir, seed=1, **options)
    assert steps == []
    assert runs.read_files(output_dir) == expected_files


def test_resume_continues_a_run_that_overwrites_a_finished_one(tiny_model, scenes, output_dir, monkeypatch):
    with monkeypatch.context() as patch:
        runs.record_steps(patch, lambda step, _: step == 7 and signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit):
            runs.adapt(tiny_model, scenes, output_dir, overwrite_output_dir=True)
    steps = runs.record_steps(monkeypatch)
    runs.adapt(tiny_model, scenes, output_dir, overwrite_output_dir=True, resume_from_checkpoint="latest")
    assert steps == [7, 8]


@pytest.mark.parametrize("options", [{}, {"overwrite_output_dir": True}, {"resume_from_checkpoint": "latest"}])
def test_adapt_keeps_user_directories_named_like_checkpoints(options, tiny_model, scenes, tmp_path):
    data = shutil.copytree(scenes / "train", tmp_path / "checkpoint-1")
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2/checkpoint.json").write_text('{"step": 2}')
    user_files = runs.read_files(tmp_path)
    runs.adapt(tiny_model, data, tmp_path, max_steps=2, save_steps=1, save_total_limit=1, **options)
    assert user_files.items() <= runs.read_files(tmp_path).items()
    assert runs.list_checkpoint_names(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-2-1"]
    assert runs.have_identical_weights(tmp_path, tmp_path / "checkpoint-2-1")


def test_remove_checkpoint_keeps_user_files_inside_it(tiny_model, scenes, output_dir):
    (output_dir / "checkpoint-3/notes.txt").write_text("notes")
    runs.adapt(tiny_model, scenes, output_dir, overwrite_output_dir=True, max_steps=1)
    assert runs.read_files(output_dir / "checkpoint-3") == {"notes.txt": b"notes"}

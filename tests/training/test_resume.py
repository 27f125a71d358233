"""Checkpoints and `resume_from_checkpoint`."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import runs

import hf_sfod
from hf_sfod import InputError, TrainingOptions


@pytest.fixture
def unfinished_run(finished_run, tmp_path):
    for name in ("checkpoint-3", "checkpoint-6"):
        shutil.copytree(finished_run / name, tmp_path / "run" / name)
    return tmp_path / "run"


def resume(model, data, output_dir, method="lpld", **options):
    return runs.adapt(model, data, output_dir, method, **{"resume_from_checkpoint": "latest", **options})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mean_teacher", "lpu", "irg", "pseudo_label", "auto"])
def test_resume_matches_an_uninterrupted_run(method, tiny_model, scenes, tmp_path, monkeypatch):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    runs.adapt(tiny_model, scenes, uninterrupted, method, save_steps=5)
    shutil.copytree(uninterrupted / "checkpoint-5", resumed / "checkpoint-5")
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, scenes, resumed, method)
    assert steps == [6, 7, 8]
    assert runs.have_identical_weights(uninterrupted, resumed)
    assert runs.read_record(resumed)["run_id"] == runs.read_record(uninterrupted)["run_id"]


def test_resume_of_supervised_training_matches_an_uninterrupted_run(tiny_model, scenes, tmp_path, monkeypatch):
    options = {**runs.FAST_OPTIONS, "model": tiny_model, "save_steps": 5}
    hf_sfod.train(scenes, tmp_path / "first", **options)
    steps = runs.record_steps(monkeypatch)
    hf_sfod.train(scenes, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "first/checkpoint-5", **options)
    assert steps == [6, 7, 8]
    assert runs.have_identical_weights(tmp_path / "first", tmp_path / "resumed")


@pytest.mark.slow
def test_resume_of_a_stream_matches_an_uninterrupted_run(tiny_model, scenes, tmp_path, monkeypatch):
    data = tmp_path / "data"
    hf_sfod.prepare([scenes], data)
    options = {"streaming": True, "save_steps": 5, "eval_dataset_name": data}
    result = runs.adapt(tiny_model, data, tmp_path / "first", **options)
    assert result.source_scores == hf_sfod.evaluate(tiny_model, scenes)
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, data, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "first/checkpoint-5", **options)
    assert steps == [6, 7, 8]
    assert runs.have_identical_weights(tmp_path / "first", tmp_path / "resumed")


def test_resume_latest_starts_at_step_1_without_a_checkpoint(tiny_model, scenes, tmp_path, monkeypatch):
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, scenes, tmp_path, max_steps=2)
    assert steps == [1, 2]


def test_resume_keeps_the_saved_batch_size_and_learning_rate_if_unset(
    tiny_model, scenes, finished_run, unfinished_run, monkeypatch
):
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, scenes, unfinished_run, learning_rate=None, per_device_train_batch_size=None)
    assert steps == [7, 8]
    assert runs.have_identical_weights(finished_run, unfinished_run)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(True, "latest"), ("true", "latest"), ("True", "latest"), ("false", None), (False, None), (Path("a"), "a")],
)
def test_training_options_parse_boolean_resume_values(value, expected):
    assert TrainingOptions(resume_from_checkpoint=value).resume_from_checkpoint == expected


def test_prune_checkpoints_keeps_the_newest_as_loadable_models(tiny_model, scenes, tmp_path):
    runs.adapt(tiny_model, scenes, tmp_path, save_steps=2, save_total_limit=3)
    assert runs.list_checkpoint_names(tmp_path) == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]
    assert hf_sfod.evaluate(tmp_path / "checkpoint-8", scenes) == hf_sfod.evaluate(tmp_path, scenes)


def test_resume_names_changed_options_and_weights(tiny_model, scenes, finished_run, unfinished_run):
    with pytest.raises(InputError, match=r"seed was 42, is 1; class_threshold was 0\.9, is 0\.5"):
        resume(tiny_model, scenes, unfinished_run, seed=1, class_threshold=0.5)
    with pytest.raises(InputError, match="the initial model has different weights"):
        resume(finished_run, scenes, unfinished_run)
    assert runs.list_checkpoint_names(unfinished_run) == ["checkpoint-3", "checkpoint-6"]


def test_resume_names_added_and_removed_images(tiny_model, scenes, unfinished_run, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    shutil.copy(data / "val/0000.png", data / "train/new.png")
    with pytest.raises(InputError, match=r"had 7 images and now has 8 \(\S*new\.png was added\)"):
        resume(tiny_model, data, unfinished_run)
    for name in ("0002.png", "0005.png"):
        (data / "train" / name).unlink()
    with pytest.raises(InputError, match=r"now has 6 \(\S*new\.png was added, \S*0002\.png and 1 more were removed"):
        resume(tiny_model, data, unfinished_run)


def test_resume_rejects_a_modified_image_and_skips_an_unreadable_one(
    tiny_model, scenes, unfinished_run, tmp_path, monkeypatch
):
    data = shutil.copytree(scenes, tmp_path / "data")
    shutil.copy(data / "val/0000.png", data / "train/0003.png")
    with pytest.raises(InputError, match=r"0003\.png has changed"):
        resume(tiny_model, data, unfinished_run)
    os.truncate(data / "train/0003.png", 50)
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, data, unfinished_run, resume_from_checkpoint=unfinished_run / "checkpoint-3")
    assert steps == [4, 5, 6, 7, 8]
    assert "0003.png" in runs.read_record(unfinished_run)["unreadable_images"][0]


@pytest.mark.parametrize("name", ["model.safetensors", "training_state.pt", "checkpoint.json"])
def test_resume_rejects_a_truncated_checkpoint_and_latest_skips_it(
    name, tiny_model, scenes, finished_run, unfinished_run, caplog, monkeypatch
):
    os.truncate(unfinished_run / "checkpoint-6" / name, 100)
    with pytest.raises(InputError, match=f"checkpoint-6.{name}"):
        resume(tiny_model, scenes, unfinished_run, resume_from_checkpoint=unfinished_run / "checkpoint-6")
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, scenes, unfinished_run, save_steps=3)
    assert steps == [4, 5, 6, 7, 8]
    assert "checkpoint-6 is corrupt" in caplog.text
    assert runs.list_checkpoint_names(unfinished_run) == ["checkpoint-3", "checkpoint-6"]
    assert runs.have_identical_weights(finished_run, unfinished_run)


def test_save_checkpoint_on_a_full_disk_keeps_the_previous_one(tiny_model, scenes, finished_run, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_partially(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        runs.record_steps(patch, lambda step, _: step == 5 and patch.setattr(Path, "write_bytes", write_partially))
        with pytest.raises(InputError, match=r"checkpoint-6: could not be written \(No space left"):
            runs.adapt(tiny_model, scenes, tmp_path, save_steps=3, save_total_limit=1)
    assert runs.list_checkpoint_names(tmp_path) == ["checkpoint-3"]
    steps = runs.record_steps(monkeypatch)
    resume(tiny_model, scenes, tmp_path)
    assert steps == [4, 5, 6, 7, 8]
    assert runs.have_identical_weights(finished_run, tmp_path)

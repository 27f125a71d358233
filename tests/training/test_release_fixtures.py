"""What commit 8fdbb79 stored can still be loaded, resumed, reported and overwritten."""

import copy
import json
import shutil

import pytest
import runs
import torch

import hf_sfod
from hf_sfod import InputError
from hf_sfod.run_record import load_run_record
from hf_sfod.training.checkpoints import read_checkpoint
from hf_sfod.training.trainer import Trainer

RELEASE_OPTIONS = {"per_device_train_batch_size": 2, "max_steps": 6, "save_steps": 4, "learning_rate": 1e-4}


def resume_release_run(release_files, output_dir, method, **options):
    options = {**RELEASE_OPTIONS, "resume_from_checkpoint": "latest", "disable_tqdm": True, **options}
    return hf_sfod.adapt(release_files / "source", release_files / "foggy", output_dir, method=method, **options)


@pytest.mark.parametrize("dataset_name", ["foggy", "prepared"])
def test_evaluate_reproduces_the_scores_of_the_release(dataset_name, release_files):
    record = load_run_record(release_files / "lpld_finished")
    assert record.source_scores["map_50"] > 0.4
    for model_name, expected_scores in (("source", record.source_scores), ("lpld_finished", record.scores)):
        scores = hf_sfod.evaluate(release_files / model_name, release_files / dataset_name)
        assert scores["per_class"] == pytest.approx(expected_scores["per_class"])


def test_load_run_record_reads_format_version_1(release_files):
    record = load_run_record(release_files / "lpld_finished")
    assert (record.run_id, record.method, record.steps, record.images) == (None, "lpld", 6, 6)
    assert record.verdict.status == "healthy"


@pytest.mark.parametrize("method", ["lpld", "auto"])
def test_resume_runs_the_remaining_steps_of_a_release_checkpoint(method, release_files, tmp_path, monkeypatch):
    output_dir = shutil.copytree(release_files / f"{method}_unfinished", tmp_path / "run")
    saved_log = [entry for entry in runs.read_log(output_dir) if entry["step"] <= 4]
    steps, restored_state, restored_weights = runs.record_steps(monkeypatch), {}, {}
    train = Trainer.train

    def train_after_copying_state(trainer):
        restored_state.update(copy.deepcopy(trainer.training_step.state_dict()))
        restored_weights.update(copy.deepcopy(trainer.model.state_dict()))
        train(trainer)

    monkeypatch.setattr(Trainer, "train", train_after_copying_state)
    result = resume_release_run(release_files, output_dir, method)
    assert steps == [5, 6]
    assert result.verdict["status"] == "healthy"
    assert runs.read_log(output_dir)[: len(saved_log)] == saved_log
    checkpoint = output_dir / "checkpoint-4"
    assert runs.compute_weight_distance(output_dir, checkpoint) > 0
    saved_state = torch.load(checkpoint / "training_state.pt")["learner"]
    for state in (restored_state, saved_state):
        state["optimizer"] = state["optimizer"]["state"]
    torch.testing.assert_close(restored_state, saved_state, rtol=0, atol=0)
    torch.testing.assert_close(restored_weights, runs.load_weights(checkpoint), rtol=0, atol=0)

    resume_release_run(release_files, output_dir, method)
    assert steps == [5, 6]


def test_load_training_state_migrates_the_position_and_the_pseudo_label_counts(release_files):
    checkpoint = release_files / "lpld_unfinished/checkpoint-4"
    state = read_checkpoint(checkpoint).load_training_state()["trainer_state"]
    assert (state["step"], state["epoch"], state["epoch_offset"], state["images_since_ema_update"]) == (4, 1, 2, 2)
    first, second = (
        entry for entry in torch.load(checkpoint / "training_state.pt")["progress"]["history"] if "loss" in entry
    )
    expected_count = sum(
        6 * first[f"pseudo_labels/{name}"] + 2 * second[f"pseudo_labels/{name}"] for name in ("car", "person", "sign")
    )
    assert state["pseudo_labeled_image_count"] == 8
    assert state["pseudo_label_count"] == pytest.approx(expected_count)


def test_resume_accepts_a_later_option_only_at_its_default(release_files, tmp_path, monkeypatch):
    output_dir = shutil.copytree(release_files / "lpld_unfinished", tmp_path / "run")
    metadata_path = output_dir / "checkpoint-4/checkpoint.json"
    metadata = json.loads(metadata_path.read_text())
    del metadata["identity"]["momentum"], metadata["identity"]["class_threshold"]
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=r"class_threshold did not exist, is 0\.5"):
        resume_release_run(release_files, output_dir, "lpld", class_threshold=0.5)
    steps = runs.record_steps(monkeypatch)
    resume_release_run(release_files, output_dir, "lpld")
    assert steps == [5, 6]


def test_resume_changes_nothing_in_a_finished_release_run(release_files, tmp_path):
    output_dir = shutil.copytree(release_files / "lpld_finished", tmp_path / "run")
    shutil.copytree(release_files / "lpld_unfinished/checkpoint-4", output_dir / "checkpoint-4")
    expected_files = runs.read_files(output_dir)
    result = resume_release_run(release_files, output_dir, "lpld")
    assert result.scores == runs.read_record(output_dir)["scores"]
    assert runs.read_files(output_dir) == expected_files


def test_adapt_overwrites_a_release_run_only_on_request(release_files, tmp_path):
    output_dir = shutil.copytree(release_files / "lpld_finished", tmp_path / "run")
    model = hf_sfod.load_model(release_files / "source")
    model.config.nms_iou = 0.4  # modified, so that `source_model/` is replaced too
    with pytest.raises(InputError, match="overwrite_output_dir"):
        runs.adapt(model, release_files / "foggy", output_dir, "lpu", max_steps=1)
    runs.adapt(model, release_files / "foggy", output_dir, "lpu", max_steps=1, overwrite_output_dir=True)
    assert runs.read_record(output_dir)["method"] == "lpu"
    assert [entry["step"] for entry in runs.read_log(output_dir)] == [1]
    assert hf_sfod.load_model(output_dir / "source_model").config.nms_iou == 0.4
    assert not (output_dir / "report.html").exists()


@pytest.mark.slow
def test_report_reads_a_release_run(release_files, tmp_path):
    output_dir = shutil.copytree(release_files / "lpld_finished", tmp_path / "run")
    (output_dir / "report.html").unlink()
    page = hf_sfod.report(output_dir).read_text(encoding="utf-8")
    assert f"{100 * runs.read_record(output_dir)['scores']['map_50']:.1f}" in page

"""Non-finite losses, loss scaling and unreadable images."""

import shutil

import pytest
import runs
import torch

import hf_sfod
from hf_sfod import InputError
from hf_sfod.training import run


@pytest.mark.parametrize("method", ["lpld", "lpu", "irg", "auto", "supervised"])
def test_training_step_skips_a_nan_loss(method, tiny_model, scenes, tmp_path, monkeypatch):
    runs.record_steps(monkeypatch, lambda step, batch: step == 2 and runs.inject_nan(batch))
    if method == "supervised":  # its forward pass alone would write NaN into the BatchNorm statistics
        hf_sfod.train(scenes, tmp_path, model=tiny_model, max_steps=3, save_steps=2, **runs.FAST_OPTIONS)
    else:
        runs.adapt(tiny_model, scenes, tmp_path, method, max_steps=3, save_steps=2)
    assert runs.read_record(tmp_path)["skipped_steps"] == 1
    for directory in (tmp_path, tmp_path / "checkpoint-2"):
        assert all(tensor.isfinite().all() for tensor in runs.load_weights(directory).values())


def test_trainer_stops_after_consecutive_nan_losses(tiny_model, scenes, tmp_path, monkeypatch):
    runs.record_steps(monkeypatch, lambda step, batch: step > 2 and runs.inject_nan(batch))
    with pytest.raises(InputError, match="stopped at step 22: 20 consecutive steps"):
        runs.adapt(tiny_model, scenes, tmp_path, max_steps=50, save_steps=2, save_total_limit=1)
    assert not (tmp_path / "model.safetensors").exists()
    assert runs.list_checkpoint_names(tmp_path) == ["checkpoint-2"]


def test_trainer_reports_an_unreadable_image_once(tiny_model, scenes, tmp_path, monkeypatch, caplog):
    data = shutil.copytree(scenes, tmp_path / "data")

    def corrupt_images(step, batch):
        for path in data.glob("*/0003.png"):
            path.write_bytes(b"corrupt")

    runs.record_steps(monkeypatch, corrupt_images)
    runs.adapt(tiny_model, data, tmp_path / "run", num_train_epochs=3, eval_dataset_name=data)
    (message,) = runs.read_record(tmp_path / "run")["unreadable_images"]
    assert "0003.png" in message
    assert caplog.text.count(message) == 1
    assert not runs.have_identical_weights(tmp_path / "run", tiny_model)


@pytest.mark.slow
def test_fp16_skips_steps_until_the_loss_scale_converges(source_model, scenes, tmp_path, monkeypatch):
    start_accelerator = run.start_accelerator

    def start_accelerator_with_scaler(*arguments):
        accelerator = start_accelerator(*arguments)
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=2.0**20)
        return accelerator

    monkeypatch.setattr(run, "start_accelerator", start_accelerator_with_scaler)
    result = runs.adapt(source_model, scenes, tmp_path, fp16=True, max_steps=14, save_steps=14, image_size=32)
    skipped_steps = runs.read_record(tmp_path)["skipped_steps"]
    scaler_state = torch.load(tmp_path / "checkpoint-14/training_state.pt")["learner"]["scaler"]
    assert 0 < skipped_steps < 14
    assert scaler_state["scale"] == 2.0 ** (20 - skipped_steps)
    for parameter in result.model.parameters():
        assert parameter.dtype == torch.float32
        assert parameter.isfinite().all()

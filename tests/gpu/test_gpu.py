"""Tests that need a CUDA device."""

import copy

import pytest
import runs
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from model_factories import build_detector, make_images
from step_factories import METHOD_NAMES, build_training_step, make_batch, run_step

import hf_sfod

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"), pytest.mark.slow]
ARCHITECTURES = ["resnet18-lite", "resnet50-c4", "resnet50-fpn"]


@pytest.fixture(autouse=True)
def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def use_exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_detections_equal_those_on_a_cpu(architecture, use_exact_convolutions):
    model, images = build_detector(architecture), make_images((64, 96), (80, 64), (64, 96))
    expected = model.detect(images)
    actual = copy.deepcopy(model).cuda().detect([image.cuda() for image in images]).to("cpu")
    assert expected.mask.any()
    for actual_image, expected_image in zip(actual, expected, strict=True):
        torch.testing.assert_close(vars(actual_image), vars(expected_image), rtol=0, atol=0.01)


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", METHOD_NAMES)
def test_step_does_not_synchronize(name, architecture, precision):
    model = build_detector(architecture).to("cuda", memory_format=torch.channels_last)
    training_step = build_training_step(name, model, Accelerator(mixed_precision=precision))
    batch = make_batch(2, is_labeled=name == "supervised").pin_memory()
    run_step(training_step, batch)  # caches the constants and the pseudo-labels
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run_step(training_step, batch, number=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.tensor(list(result.metrics[0].read().losses.values())).isfinite().all()


@pytest.mark.parametrize("method", ["lpld", "auto"])
def test_resumed_run_equals_uninterrupted_run(method, source_model, scenes, tmp_path, use_exact_convolutions):
    options = {"method": method, "save_steps": 3, "save_total_limit": 5, "bf16": False}
    runs.adapt(source_model, scenes, tmp_path / "complete", **options)
    checkpoint = str(tmp_path / "complete/checkpoint-3")
    runs.adapt(source_model, scenes, tmp_path / "resumed", resume_from_checkpoint=checkpoint, **options)
    # The backward passes of gather and index_select use atomics, whose order varies.
    update_norm = runs.compute_weight_distance(tmp_path / "complete", source_model)
    assert runs.compute_weight_distance(tmp_path / "complete", tmp_path / "resumed") < 0.01 * update_norm


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_run_updates_float32_weights(precision, source_model, scenes, tmp_path):
    result = runs.adapt(source_model, scenes, tmp_path, max_steps=30, **{precision: True})
    assert {parameter.dtype for parameter in result.model.parameters()} == {torch.float32}
    assert runs.read_record(tmp_path)["skipped_steps"] < 20
    assert 0 < runs.compute_weight_distance(tmp_path, source_model) < 1


def test_default_method_raises_accuracy_on_synthetic_fog(tmp_path):
    result = hf_sfod.run_demo(tmp_path)
    assert result.after > result.before + 0.1

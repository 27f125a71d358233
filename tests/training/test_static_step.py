"""The accelerator's step, checked without one: on the `meta` device, under compilation, and forced on a CPU."""

import copy
import sys
from functools import cache

import pytest
import runs
import torch
from model_factories import build_detector
from PIL import Image
from step_factories import METHOD_NAMES, build_training_step, make_batch, run_step
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.functional import pil_to_tensor

import hf_sfod
from hf_sfod import nms
from hf_sfod.data.scenes import CLASSES
from hf_sfod.methods import lpld
from hf_sfod.training.step import TrainingStep
from hf_sfod.utils.static_shapes import static_shapes

ARCHITECTURES = ["resnet50-c4", "resnet50-fpn"]


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        if operator is torch.ops.aten._fused_sgd_.default:  # in place, and without a kernel for the meta device
            return None
        return operator(*args, **(kwargs or {}))


@cache
def build_meta_model(architecture):
    with torch.device("meta"):
        return hf_sfod.build_model(architecture, CLASSES, pretrained=False)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", METHOD_NAMES)
def test_step_reads_no_value_and_its_operator_count_is_independent_of_the_batch_size(name, architecture, monkeypatch):
    """On the `meta` device, reading a value or producing a data-dependent shape raises."""
    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    operator_counts = []
    for batch_size in (2, 8):
        training_step = build_training_step(name, copy.deepcopy(build_meta_model(architecture)))
        batch = make_batch(batch_size, is_labeled=name == "supervised", size=(320, 640))
        with OperatorCounter() as counter:
            result = run_step(training_step, batch)
        assert result.is_skipped.is_meta
        operator_counts.append(counter.count)
    assert operator_counts[1] == pytest.approx(operator_counts[0], rel=0.1)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_forward_with_labels_reads_no_value(architecture):
    model = copy.deepcopy(build_meta_model(architecture)).train()
    with torch.device("meta"):
        labels = [{"boxes": torch.empty(n, 4), "class_labels": torch.empty(n, dtype=torch.long)} for n in (3, 0)]
        pixel_values = torch.empty(2, 3, 320, 640)
    model(pixel_values, labels=labels).loss.backward()
    assert model.classifier.weight.grad.shape == model.classifier.weight.shape


@pytest.mark.slow
def test_lpld_step_compiles_to_one_graph_that_serves_the_next_batch(monkeypatch):
    torch._dynamo.reset()
    backend, compile_function = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **_: compile_function(function, backend=backend, fullgraph=True, dynamic=False),
    )
    compiled, eager = (
        build_training_step("lpld", build_detector(), torch_compile=is_compiled, per_device_train_batch_size=2)
        for is_compiled in (True, False)
    )
    for number in range(2):
        actual, expected = (
            run_step(step, make_batch(2, number), number).metrics[0].read() for step in (compiled, eager)
        )
        assert actual.losses == pytest.approx(expected.losses, rel=1e-3)
        assert actual.pseudo_label_counts == expected.pseudo_label_counts
        assert actual.counts == {**expected.counts, "unconverged_nms": 0}
    assert backend.frame_count == 1


def test_skipped_first_step_leaves_the_weights_and_the_momentum_unchanged():
    training_step, batch = build_training_step("lpld", build_detector()), make_batch(2)
    runs.inject_nan(batch)
    initial_weights = copy.deepcopy(training_step.student.state_dict())
    with static_shapes():
        assert run_step(training_step, batch).is_skipped
    torch.testing.assert_close(training_step.student.state_dict(), initial_weights, rtol=0, atol=0)
    assert not any(state["momentum_buffer"].any() for state in training_step.optimizer.state.values())


@torch.no_grad()
def test_fixed_iteration_nms_equals_torchvision_on_the_proposals_of_a_trained_model(tiny_model, scenes):
    model = hf_sfod.load_model(tiny_model)
    model.config.train_proposals_before_nms, model.config.train_proposals = 12_000, 2_000
    images = [pil_to_tensor(Image.open(path).resize((768, 384))) for path in sorted(scenes.glob("train/*.png"))[:2]]
    features = model.extract_features(images)
    features.objectness = features.objectness.argsort(dim=1).argsort(dim=1).float()  # the same order, without ties
    expected = model.propose(features, for_training=True)
    with static_shapes() as unconverged_counts:
        actual = model.propose(features, for_training=True)
    assert len(features.anchors) > 2 * nms.BLOCK_SIZE and sum(unconverged_counts) == 0
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


@pytest.fixture
def force_static_shapes(monkeypatch):
    initialize = TrainingStep.__init__

    def initialize_with_static_shapes(training_step, *arguments):
        initialize(training_step, *arguments)
        training_step.uses_static_shapes = True

    monkeypatch.setattr(TrainingStep, "__init__", initialize_with_static_shapes)


@pytest.mark.slow
def test_static_run_raises_an_overflowing_capacity_and_resumes_exactly(
    force_static_shapes, source_model, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(lpld, "INITIAL_MINED_CAPACITY", 1)
    options = {"class_threshold": 0, "overlap_threshold": 1, "save_steps": 3, "save_total_limit": 5}
    runs.adapt(source_model, scenes, tmp_path / "complete", logging_steps=1, **options)
    overflows = [entry["overflow/mined"] for entry in runs.read_log(tmp_path / "complete")]
    assert overflows[0] > 0
    state = torch.load(tmp_path / "complete/checkpoint-3/training_state.pt")["trainer_state"]
    assert state["capacity_levels"] == {"mined": 2} and state["overflowed_capacities"] == ["mined"]

    checkpoint = tmp_path / "complete/checkpoint-3"
    runs.adapt(source_model, scenes, tmp_path / "resumed", resume_from_checkpoint=str(checkpoint), **options)
    assert runs.have_identical_weights(tmp_path / "complete", tmp_path / "resumed")

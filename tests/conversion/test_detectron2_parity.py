"""Comparison with Detectron2's outputs, which benchmarks/detectron2_reference.py recorded."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import model_factories
import peers
import pytest
import seeded_inputs
import torch

import hf_sfod
from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.detectron2_layout import load_detectron2
from hf_sfod.conversion.settings import read_settings
from hf_sfod.models import Targets

pytestmark = pytest.mark.slow

REFERENCE_DIRECTORY = Path(__file__).with_name("detectron2_reference")
CLASS_NAMES = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]
IMAGES = seeded_inputs.generate_images()
DETECTRON2_LOSS_NAMES = {
    "rpn_objectness": "loss_rpn_cls",
    "rpn_box": "loss_rpn_loc",
    "roi_class": "loss_cls",
    "roi_box": "loss_box_reg",
    "distillation": "distillation",
}


def to_state_dict(weights):
    return {name: torch.from_numpy(array) for name, array in weights.items()}


def to_detectron2_losses(losses):
    return {DETECTRON2_LOSS_NAMES[name]: loss.item() for name, loss in losses.items()}


@pytest.fixture(scope="module", params=["c4_version_1", "c4_mlp_head", "fpn_mask_rcnn", "fpn_custom"])
def reference(request, tmp_path_factory):
    """Detectron2's recorded outputs, with the converted `teacher` (saved in `model_directory`) and `student`."""
    config_path = REFERENCE_DIRECTORY / f"{request.param}.yaml"
    recorded = json.loads(config_path.with_suffix(".json").read_text())
    weights = seeded_inputs.generate_weights(recorded["shapes"], recorded["calibration"])
    directory = tmp_path_factory.mktemp(request.param)
    torch.save({"model": to_state_dict(weights)}, directory / "model_final.pth")
    teacher = hf_sfod.convert(directory / "model_final.pth", directory / "model", config_path, CLASS_NAMES)
    student_checkpoint = Checkpoint("student", to_state_dict(seeded_inputs.perturb_weights(weights)))
    student = load_detectron2(student_checkpoint, read_settings(config_path), CLASS_NAMES)
    pixels = hf_sfod.FasterRcnnImageProcessor.from_config(teacher.config).to_tensor(IMAGES[0])
    return SimpleNamespace(
        **recorded, model_directory=directory / "model", teacher=teacher, student=student, pixels=pixels
    )


def test_predict_matches_detectron2_detections(reference, tmp_path):
    detections = peers.predict_with_cli(reference.model_directory, IMAGES, tmp_path)
    assert peers.compute_agreement(reference.detections, detections) >= 0.98


@torch.no_grad()
def test_supervised_losses_match_detectron2(reference):
    targets = Targets(torch.tensor(reference.ground_truth["boxes"]), torch.tensor(reference.ground_truth["labels"]))
    losses = reference.student.supervised_losses(reference.student.extract_features([reference.pixels]), [targets])
    assert to_detectron2_losses(losses) == pytest.approx(reference.losses["supervised"], rel=2e-4)


@torch.no_grad()
def test_lpld_losses_match_detectron2(reference, monkeypatch):
    monkeypatch.setattr(hf_sfod.Step, "strong_views", lambda step: step.images)
    method = hf_sfod.LPLD()
    losses = method.losses(model_factories.make_step(method, reference.student, [reference.pixels], reference.teacher))
    assert to_detectron2_losses(losses) == pytest.approx(reference.losses["lpld"], rel=2e-4)


@peers.requires_detectron2
def test_export_loads_strictly_in_detectron2_with_the_same_detections(reference, tmp_path):
    model = copy.deepcopy(reference.student)
    model.config.image_size = 112
    hf_sfod.export(model, tmp_path, "detectron2")
    detections = [peers.detect_with_hf_sfod(model, image) for image in IMAGES]
    assert peers.compute_agreement(peers.detect_with_detectron2(tmp_path), detections) >= 0.98

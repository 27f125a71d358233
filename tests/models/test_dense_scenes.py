"""The caps on proposals and detections, on a model that detects one object per feature map cell."""

import pytest
import torch
from model_factories import make_step
from PIL import Image

from hf_sfod import MeanTeacher, build_model, predict
from hf_sfod.methods.step import DETECTION_CAPS
from hf_sfod.utils.static_shapes import static_shapes

OBJECT_COUNT = 14 * 15
IMAGE = torch.zeros(3, 14 * 16, 15 * 16, dtype=torch.uint8)


@torch.no_grad()
def build_grid_detector(**settings):
    settings = {"anchor_sizes": [[8]], "anchor_ratios": [1.0], "head_widths": [8], **settings}
    model = build_model("resnet18-lite", ["cell"], pretrained=False, **settings).eval()
    for layer in (model.rpn.deltas, model.classifier, model.regressor):
        layer.weight.zero_()
    model.classifier.bias[0] = 4
    return model


def test_detect_raises_the_default_caps_for_a_dense_image_only():
    model = build_grid_detector()
    dense, sparse = model.detect([IMAGE, IMAGE[:, :48, :64]])
    assert (len(dense), len(sparse)) == (OBJECT_COUNT, 12)
    assert not dense.is_truncated and not sparse.is_truncated
    assert (model(IMAGE[None] / 255).scores > 0.9).sum() == OBJECT_COUNT


@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [({"converted_from": "detectron2"}, 100), ({"max_detections": 10}, 10), ({"test_proposals": 50}, 50)],
)
def test_fixed_caps_are_reported_and_never_cut_pseudo_labels(settings, expected_count):
    model = build_grid_detector(**settings)
    (detections,) = model.detect([IMAGE])
    assert len(detections) == expected_count and detections.is_truncated
    step = make_step(MeanTeacher(), model, [IMAGE])
    MeanTeacher().losses(step)
    assert step.pseudo_labels[0].mask.sum() == OBJECT_COUNT


def test_teacher_view_with_static_shapes_excludes_a_dense_image_until_the_capacity_is_raised():
    step = make_step(MeanTeacher(), build_grid_detector(), [IMAGE])
    with static_shapes():
        step.teacher_view()
        assert step.excluded_images.tolist() == [True] and step.overflow_counts[DETECTION_CAPS] == 1
        step.capacity_levels[DETECTION_CAPS] = 2
        assert len(step.teacher_view().detections[0]) == OBJECT_COUNT
        assert step.excluded_images.tolist() == [False]


def test_predict_names_an_image_that_reaches_a_fixed_cap(tmp_path, caplog):
    Image.new("RGB", (240, 224)).save(tmp_path / "dense.png")
    (prediction,) = predict(build_grid_detector(image_size=224), tmp_path)
    assert len(prediction.boxes) == OBJECT_COUNT and "cap" not in caplog.text
    (prediction,) = predict(build_grid_detector(image_size=224, converted_from="torchvision"), tmp_path)
    assert len(prediction.boxes) == 100 and "1 of 1 images, such as dense.png, reach the model's cap" in caplog.text

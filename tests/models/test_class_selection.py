"""`--class_names`, on Faster R-CNN and on the detectors of transformers."""

import copy
import json

import pytest
import runs
import torch
from model_factories import make_images
from transformers_factories import assert_same_detections, build_processor, build_transformers_model

import hf_sfod
from hf_sfod.cli import run_command
from hf_sfod.models.transformers_detector.class_heads import get_class_head

SIGN, CAR = 2, 0


def build_detector(model_type, **settings):
    return hf_sfod.TransformersDetector(build_transformers_model(model_type, **settings), build_processor(model_type))


@torch.no_grad()
def compute_scores(detector, images):
    """Return `(image_count, region_count, class_count)`."""
    logits = detector.predict_batch(detector.extract_features(images)).regions.logits
    return logits.softmax(dim=2)[..., :-1] if detector.config.score_type == "softmax" else logits[..., :-1].sigmoid()


@pytest.mark.parametrize("model_type", ["detr", "yolos", "rt_detr", "lw_detr"])
def test_select_classes_keeps_the_scores(model_type):
    detector, images = build_detector(model_type), make_images((64, 64))
    expected = compute_scores(detector, images)[..., [SIGN, CAR]]
    detector.select_classes([SIGN, CAR])
    assert detector.config.class_names == ["sign", "car"]
    torch.testing.assert_close(compute_scores(detector, images), expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("conditional_detr", {}),
        ("deformable_detr", {}),
        ("deformable_detr", {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 4}),
    ],
)
def test_commit_class_selection_is_exact_for_sigmoid_scores(model_type, settings, tmp_path):
    detector, images = build_detector(model_type, **settings), make_images((128, 128))
    expected = compute_scores(detector, images)[..., [SIGN, CAR]]
    detector.select_classes([SIGN, CAR])
    detector.commit_class_selection([])
    hf_sfod.save_model(detector, tmp_path)
    torch.testing.assert_close(compute_scores(hf_sfod.load_model(tmp_path), images), expected)


@pytest.mark.parametrize("model_type", ["detr", "yolos"])
def test_commit_class_selection_fits_a_softmax_head_for_new_images(model_type):
    detector, images = build_detector(model_type), make_images(*[(64, 64)] * 24)
    get_class_head(detector.model).bias.data[1] = 2  # the dropped class
    expected = compute_scores(detector, images[:4])[..., [SIGN, CAR]]
    unfitted_detector = copy.deepcopy(detector)
    unfitted_detector.replace_classes(["sign", "car"], {0: SIGN, 1: CAR})
    detector.select_classes([SIGN, CAR])
    detector.commit_class_selection([images[4:]])
    assert get_class_head(detector.model).weight.shape[0] == 3
    error, unfitted_error = (
        (compute_scores(model, images[:4]) - expected).abs().mean() for model in (detector, unfitted_detector)
    )
    assert error < min(0.02, unfitted_error / 4)


def test_adapt_saves_faster_rcnn_with_the_selected_classes_and_their_scores(source_model, scenes, tmp_path):
    runs.adapt(source_model, scenes, tmp_path, class_names=["Sign", "car"], learning_rate=0, max_steps=1)
    assert json.loads((tmp_path / "config.json").read_text())["id2label"] == {"0": "sign", "1": "car"}
    source = hf_sfod.load_model(source_model)
    selected_predictions = hf_sfod.predict(source, scenes, threshold=0.2, class_names=["sign", "car"])
    saved_predictions = hf_sfod.predict(tmp_path, scenes, threshold=0.2)
    for index, prediction in enumerate(hf_sfod.predict(source, scenes, threshold=0.2)):
        mask = prediction.labels != 1
        expected = prediction.boxes[mask], prediction.scores[mask], (prediction.labels[mask] == CAR).astype(int)
        for actual in (selected_predictions[index], saved_predictions[index]):
            assert_same_detections((actual.boxes, actual.scores, actual.labels), expected)


def test_evaluate_command_scores_only_the_selected_classes(source_model, scenes, capsys):
    arguments = ["--model_name_or_path", str(source_model), "--dataset_name", str(scenes), "--json"]
    run_command("evaluate", [*arguments, "--class_names", "person", "--image_size", "96"])
    source = hf_sfod.load_model(source_model)
    source.config.set_image_size(96)
    expected = hf_sfod.evaluate(source, scenes)["per_class"]["person"]
    assert json.loads(capsys.readouterr().out)["per_class"] == {"person": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("class_names", "message"),
    [(["persn"], "no class persn. Choose from: person, car"), (["car", "Car"], "named twice"), ([], "is empty")],
)
def test_predict_refuses_invalid_class_names(class_names, message, source_model, scenes):
    with pytest.raises(hf_sfod.InputError, match=message):
        hf_sfod.predict(source_model, scenes, class_names=class_names)

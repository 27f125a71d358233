"""The VOC rules and the false-negative rates, compared with manually computed values."""

import json

import numpy as np
import pytest
import torch

from hf_sfod.errors import InputError
from hf_sfod.evaluation.scores import format_scores, precision_recall_curves, score_detections

BOX, DISJOINT_BOX = [0, 0, 10, 10], [500, 500, 510, 510]
EMPTY_PREDICTION = {"boxes": [], "scores": [], "labels": []}


def make_prediction(boxes, scores, labels=None):
    return {"boxes": boxes, "scores": scores, "labels": labels or [0] * len(boxes)}


def make_reference(boxes, labels=None, **flags):
    return {"boxes": boxes, "labels": labels or [0] * len(boxes), **flags}


def compute_ap(prediction, reference, metric="voc07"):
    return score_detections([prediction], [reference], ["car"], metric)["map_50"]


def test_iou_threshold_is_exclusive_for_voc_and_inclusive_for_coco():
    half_box_prediction = make_prediction([[0, 0, 10, 5]], [0.9])
    assert compute_ap(half_box_prediction, make_reference([BOX])) == 0
    assert compute_ap(half_box_prediction, make_reference([BOX]), "coco") == 1


def test_voc_ap_rounds_coordinates_to_one_decimal():
    assert compute_ap(make_prediction([[0, 0, 10, 5.04]], [0.9]), make_reference([BOX])) == 0
    assert compute_ap(make_prediction([[0, 0, 10, 5.06]], [0.9]), make_reference([BOX])) == 1


def test_voc_ap_rounds_scores_to_three_decimals_and_sorts_stably():
    assert compute_ap(make_prediction([DISJOINT_BOX, BOX], [0.9001, 0.9004]), make_reference([BOX])) == 0.5
    assert compute_ap(make_prediction([DISJOINT_BOX, BOX], [0.9001, 0.9006]), make_reference([BOX])) == 1
    assert compute_ap(make_prediction([BOX, DISJOINT_BOX], [0.9001, 0.9004]), make_reference([BOX])) == 1


def test_matching_falls_back_to_the_second_best_box_only_for_coco():
    duplicate_prediction, overlapping_reference = (
        make_prediction([BOX, BOX], [0.9, 0.8]),
        make_reference([BOX, [0, 0, 10, 12]]),
    )
    assert compute_ap(duplicate_prediction, overlapping_reference) == pytest.approx(6 / 11)
    assert compute_ap(duplicate_prediction, overlapping_reference, "voc") == 0.5
    assert compute_ap(duplicate_prediction, overlapping_reference, "coco") == 1


def test_voc_matching_prefers_the_higher_score_to_the_higher_iou():
    assert compute_ap(make_prediction([BOX, [0, 0, 10, 6]], [0.8, 0.9]), make_reference([BOX])) == 1


@pytest.mark.parametrize("flag", ["difficult", "iscrowd"])
def test_voc_ap_ignores_detections_on_difficult_and_crowd_boxes(flag):
    prediction = make_prediction([DISJOINT_BOX, DISJOINT_BOX, BOX], [0.9, 0.8, 0.7])
    assert compute_ap(prediction, make_reference([BOX])) == pytest.approx(1 / 3)
    assert compute_ap(prediction, make_reference([BOX, DISJOINT_BOX], **{flag: [False, True]})) == 1


def test_voc07_ap_excludes_a_recall_of_exactly_thirty_percent():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(10)]
    assert compute_ap(make_prediction(boxes[:3], [0.9] * 3), make_reference(boxes)) == pytest.approx(3 / 11)
    assert compute_ap(make_prediction(boxes[:4], [0.9] * 4), make_reference(boxes)) == pytest.approx(5 / 11)


@pytest.mark.parametrize("metric", ["voc07", "voc", "coco"])
def test_map_averages_only_classes_with_evaluated_boxes(metric):
    predictions = [make_prediction([BOX, BOX], [0.9, 0.9], [0, 2]), EMPTY_PREDICTION, EMPTY_PREDICTION]
    references = [make_reference([BOX]), make_reference([]), make_reference([BOX, BOX], [1, 3], difficult=[0, 1])]
    scores = score_detections(predictions, references, ["car", "bus", "absent", "hard"], metric)
    assert (scores["per_class"], scores["map_50"]) == ({"car": 1, "bus": 0}, 0.5)
    assert scores["boxes_per_class"] == {"car": 1, "bus": 1}
    assert repr(json.loads(json.dumps(scores, allow_nan=False))) == repr(scores)


@pytest.mark.parametrize("metric", ["voc07", "voc", "coco"])
def test_ap_is_zero_for_empty_and_degenerate_detections(metric):
    assert compute_ap(EMPTY_PREDICTION, make_reference([BOX]), metric) == 0
    assert compute_ap(make_prediction([[5, 5, 5, 5], [np.nan] * 4], [0.9, 0.8]), make_reference([BOX]), metric) == 0


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_score_detections_accepts_arrays_and_tensors(convert):
    rows = [make_prediction([DISJOINT_BOX, BOX], [0.9, 0.8]), make_reference([BOX], difficult=[False])]
    assert compute_ap(*({key: convert(value) for key, value in row.items()} for row in rows)) == 0.5


def score_street_example(class_names):
    """Class 0 has a small box detected, a medium one undetected and a large one at score 0.4. Class 1 is detected."""
    boxes = [[0, 0, 31, 32], [100, 0, 132, 32], [200, 0, 296, 96], [300, 0, 340, 40], DISJOINT_BOX]
    prediction = make_prediction([boxes[0], boxes[2], boxes[3]], [0.5, 0.4, 0.9], [0, 0, 1])
    return score_detections(
        [prediction], [make_reference(boxes, [0, 0, 0, 1, 0], difficult=[0, 0, 0, 0, 1])], class_names
    )


def test_false_negative_rates_match_computed_values():
    assert score_street_example(["truck", "rider"])["false_negative_rate"] == {
        "score_threshold": 0.5,
        "all": 0.5,
        "small": 0,
        "medium": 0.5,
        "large": 1,
        "major": 0,
        "minor": 2 / 3,
        "major_classes": ["rider"],
        "minor_classes": ["truck"],
        "per_class": {"truck": 2 / 3, "rider": 0},
    }


def test_major_classes_are_selected_by_box_count_outside_cityscapes():
    rates = score_street_example(["truck", "tram"])["false_negative_rate"]
    assert (rates["major_classes"], rates["major"], rates["minor"]) == (["truck"], 2 / 3, 0)


def test_false_negative_rates_use_the_reference_area():
    rates = score_detections([EMPTY_PREDICTION], [make_reference([BOX], area=[10_000])], ["car"])["false_negative_rate"]
    assert (rates["small"], rates["medium"], rates["large"]) == (None, None, 1)


def test_format_scores_prints_one_row_per_class():
    assert format_scores(score_street_example(["truck", "rider"])).splitlines() == [
        "class    boxes     AP50   missed",
        "truck        3     63.6     66.7",
        "rider        1    100.0      0.0",
        "--------------------------------",
        "all          4     81.8     50.0",
        "",
        "VOC07 11-point AP50: 81.8",
        "Missed at score >= 0.5: small 0.0%, medium 50.0%, large 100.0%, major 0.0%, minor 66.7%",
    ]


def test_precision_recall_curves_are_sorted_by_descending_score():
    second_box = [20, 0, 30, 10]
    curves = precision_recall_curves(
        [make_prediction([second_box, BOX, DISJOINT_BOX], [0.7, 0.9, 0.8])],
        [make_reference([BOX, second_box])],
        ["car"],
    )
    assert curves == {"car": {"precision": [1, 0.5, 2 / 3], "recall": [0.5, 0.5, 1], "scores": [0.9, 0.8, 0.7]}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"predictions": []}, "0 predictions and 1 references"),
        ({"predictions": [make_reference([BOX])]}, r"predictions\[0\] has no 'scores'"),
        ({"predictions": [make_prediction([BOX], [0.9, 0.8])]}, "1 boxes, but 'scores'"),
        ({"predictions": [make_prediction([[*BOX, 1]], [0.9])]}, r"shape \(1, 5\)"),
        ({"references": [make_reference([BOX], [1])]}, r"references\[0\]: label 1, but class_names lists 1"),
        ({"references": [make_reference([])]}, "no box to score"),
        ({"class_names": ["car", "car"]}, "has duplicates"),
        ({"metric": "voc12"}, "Choose from: voc07, voc, coco"),
        ({"iou_threshold": 50}, "iou_threshold must be in the range .* but is 50"),
        ({"metric": "coco", "iou_threshold": 0.3}, "fixed IoU thresholds"),
    ],
)
def test_score_detections_names_invalid_input(overrides, message):
    with pytest.raises(InputError, match=message):
        score_detections(
            **{
                "predictions": [EMPTY_PREDICTION],
                "references": [make_reference([BOX])],
                "class_names": ["car"],
                **overrides,
            }
        )


def test_detection_ap_accumulates_single_images_and_batches(tmp_path):
    from hf_sfod.evaluation.metric import DetectionAP

    predictions = [
        EMPTY_PREDICTION,
        make_prediction([DISJOINT_BOX, BOX], [0.9, 0.8]),
        make_prediction(torch.tensor([BOX]), torch.tensor([0.7])),
    ]
    references = [
        make_reference([]),
        make_reference([BOX, DISJOINT_BOX], difficult=[False, True], name="extra"),
        make_reference(np.array([DISJOINT_BOX])),
    ]
    metric = DetectionAP(cache_dir=str(tmp_path))
    metric.add(prediction=predictions[0], reference=references[0])
    metric.add_batch(predictions=predictions[1:], references=references[1:])
    assert metric.compute(class_names=["car"])["map_50"] == pytest.approx(6 / 11)
    coco_scores = metric.compute(predictions=predictions, references=references, class_names=["car"], metric="coco")
    assert coco_scores == score_detections(predictions, references, ["car"], "coco")


@pytest.mark.parametrize(
    ("box_count", "expected_ap"), [(100, 100 / 101 * 99 / 100), (101, 101 / 102), (199, 199 / 200)]
)
def test_coco_limit_applies_only_up_to_one_hundred_ground_truth_boxes(box_count, expected_ap):
    # One false positive outranks a true positive for every box. With the limit, recall stops at 0.99.
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(box_count)]
    prediction = make_prediction([DISJOINT_BOX, *boxes], [0.9] + [0.8] * box_count)
    assert compute_ap(prediction, make_reference(boxes), "coco") == pytest.approx(expected_ap)

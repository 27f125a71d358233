"""The computations behind the report, against hand-computed values."""

import model_factories
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from hf_sfod.data import LabeledImage
from hf_sfod.methods import LPLD, Step
from hf_sfod.models import Boxes, Detections, Targets
from hf_sfod.reporting import analyses
from hf_sfod.reporting.comparison import MAX_CURVE_POINTS, count_added_and_removed, downsample_curve, rank_by_change
from hf_sfod.reporting.dataset import sample_indices
from hf_sfod.reporting.labeled_sections import extract_rates_by_epoch
from hf_sfod.reporting.unlabeled_sections import extract_log_lines


def make_boxes(*x_offsets):
    """Return a 10 x 10 box at each x offset."""
    return torch.tensor([[x, 0, x + 10, 10] for x in x_offsets], dtype=torch.float32).reshape(-1, 4)


def make_image(*detections):
    """Return an image with one 10 x 10 detection per `(x_offset, label, score)`."""
    x_offsets, labels, scores = np.array(detections).reshape(-1, 3).T
    return LabeledImage("a.png", 200, 10, make_boxes(*x_offsets).numpy(), labels.astype(int), scores)


def test_count_added_and_removed_ignores_shift_but_counts_class_change():
    before = make_image((0, 0, 0.9), (20, 0, 0.9), (40, 1, 0.4))
    after = make_image((1, 0, 0.6), (20, 1, 0.9), (40, 1, 0.8), (60, 0, 0.3))
    assert count_added_and_removed(before, after) == (2, 1)
    assert count_added_and_removed(make_image(), make_image()) == (0, 0)


def test_rank_by_change_sorts_by_box_count_then_score():
    before = [make_image((0, 0, 0.9)), make_image((0, 0, 0.9)), make_image(), make_image((0, 0, 0.9), (20, 0, 0.9))]
    after = [make_image((0, 0, 0.9)), make_image((0, 0, 0.6)), make_image((0, 0, 0.6)), make_image()]
    assert rank_by_change(before, after) == [3, 2, 1, 0]


def test_compute_top_probability_excludes_background_without_renormalizing():
    regions = model_factories.make_regions([[0, 0, 1, 1]] * 2, [[0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
    assert analyses.compute_top_probability(regions)[0, :2].tolist() == pytest.approx([0.2, 0.6])


def test_evaluate_assignments_requires_ground_truth_box_of_same_class():
    scores = torch.tensor([0.95, 0.55, 0.35, 0.25])
    pseudo_labels = Detections.from_images([Detections(make_boxes(0, 20, 40, 60), scores, torch.tensor([0, 0, 0, 0]))])
    ignore_mask = torch.tensor([False, False, False, True])
    ground_truth = Targets.from_images(
        [Targets(make_boxes(2, 20, 80, 60), torch.tensor([0, 1, 0, 0]), ignore_mask=ignore_mask)]
    )
    # Correct; IoU 7/13 with the pseudo-label but 5/15 with the object; wrong class; no object; ignored; unassigned.
    proposals = Boxes.from_images([make_boxes(1, -3, 20, 40, 60, 80)])
    assignments = analyses.evaluate_assignments(proposals, pseudo_labels, ground_truth)
    np.testing.assert_allclose(assignments, [[0.95, 1], [0.95, 0], [0.55, 0], [0.35, 0]])
    mean_scores, accuracies = analyses.compute_accuracy_by_score(assignments.numpy())
    assert mean_scores == pytest.approx([0.35, 0.55, 0.95])
    assert accuracies == pytest.approx([0, 0, 0.5])

    empty_targets = ground_truth[ground_truth.labels < 0]
    assert analyses.evaluate_assignments(proposals, pseudo_labels, empty_targets)[:, 1].tolist() == [0] * 5
    assert analyses.evaluate_assignments(proposals, pseudo_labels[pseudo_labels.scores > 1], ground_truth).shape == (
        0,
        2,
    )


def test_shift_boxes_reaches_half_iou_toward_center_in_ten_steps():
    boxes = torch.tensor([[0.0, 5, 30, 15], [70, 5, 100, 15]])
    shifted_boxes = analyses.shift_boxes(boxes, image_width=100)
    assert shifted_boxes[0, :, 0].tolist() == pytest.approx(range(11))
    assert shifted_boxes[1, -1].tolist() == [60, 5, 90, 15]
    np.testing.assert_allclose(box_iou(boxes[:1], shifted_boxes[0])[0], analyses.SHIFT_IOUS, rtol=1e-5)
    assert analyses.SHIFT_IOUS[[0, -1]] == pytest.approx([1, 0.5])


def test_compute_iou_by_distance_uses_quantile_bins():
    distances, ious = 2.0 ** -np.arange(20)[::-1], np.arange(20) / 20
    mean_distances, mean_ious = analyses.compute_iou_by_distance(np.stack([distances, ious], axis=1))
    assert mean_ious == pytest.approx(np.arange(10) / 10 + 0.025)
    assert mean_distances[-2:] == pytest.approx([0.1875, 0.75])
    assert [len(means) for means in analyses.compute_iou_by_distance(np.empty((0, 2)))] == [0, 0]


def test_analyze_model_rescales_ground_truth_to_input_size(tmp_path, monkeypatch):
    model = model_factories.build_detector()
    image_path = tmp_path / "double_size.png"
    Image.fromarray(model_factories.make_images((128, 192))[0].permute(1, 2, 0).numpy()).save(image_path)
    rows = [{"image": {"bytes": None, "path": str(image_path)}, "file_name": image_path.name}]
    reference = {
        "boxes": np.array([[0.0, 0, 20, 20], [80, 0, 100, 20]]),
        "labels": np.array([0, 1]),
        "difficult": np.array([False, True]),
        "iscrowd": np.array([False, False]),
    }
    monkeypatch.setattr(model.rpn, "propose", lambda *_: Boxes.from_images([make_boxes(0, 5, 20, 40)]))
    # These thresholds mine every proposal.
    method = LPLD(confidence_threshold=1, class_threshold=0, background_threshold=1, mine_without_labels=True)

    measurements = analyses.analyze_model(model, rows, [reference], method)
    assert measurements.proposals[:, 1] == pytest.approx([1, 1 / 3, 0, 1])
    assert measurements.mined_proposals[:, 1] == pytest.approx([1, 1 / 3, 0, 1])
    assert measurements.mined_proposals[:, 0].min() > 1e-4
    assert measurements.shifted_box_scores.shape == (1, 11)
    assert measurements.shifted_box_scores[0, 0] == pytest.approx(measurements.proposals[0, 0], rel=1e-3)

    monkeypatch.setattr(Step, "strong_views", lambda step: step.images)
    distances = analyses.analyze_model(model, rows, [reference], method).mined_proposals[:, 0]
    assert distances == pytest.approx([0] * 4, abs=1e-5)


def test_downsample_curve_preserves_shape_and_last_point():
    recall = np.concatenate([np.linspace(0, 0.8, 1000), np.full(50_000, 0.8)])
    precision = np.concatenate([1 - recall[:1000] / 2, np.linspace(0.6, 0.01, 50_000)])
    x, y = downsample_curve(recall, precision)
    assert 300 < len(x) <= MAX_CURVE_POINTS
    assert y[:-1] == pytest.approx(1 - x[:-1] / 2)
    assert (x[-1], y[-1]) == pytest.approx((0.8, 0.01))
    assert [values.tolist() for values in downsample_curve([0.5, 0.5], [1, 0.5])] == [[0.5, 0.5], [1, 0.5]]


def test_sample_indices_is_bounded_sorted_and_deterministic():
    indices = sample_indices(100_000, 500)
    assert indices == sample_indices(100_000, 500) == sorted(set(indices))
    assert len(indices) == 500 and indices[0] < 5_000 and indices[-1] > 95_000
    assert sample_indices(3, 500) == [0, 1, 2]


def test_extract_log_lines_adds_total_and_fills_missing_values():
    entries = [{"step": 2, "loss/a": 1, "loss/b/c": 2}, {"step": 4, "loss/b/c": 5, "mined": 9}]
    expected = {"sum": ([2, 4], [3, 5]), "b/c": ([2, 4], [2, 5]), "a": ([2, 4], [1, 0])}
    assert extract_log_lines(entries, "loss/", "sum") == expected


def test_extract_rates_by_epoch_omits_empty_groups():
    entries = [
        {"epoch": 0, "scores": {"false_negative_rate": {"major": 0.5, "minor": None}}},
        {"epoch": 1, "scores": {"false_negative_rate": {"major": 0.25, "minor": None}}},
    ]
    assert extract_rates_by_epoch(entries, ["major", "minor"]) == {"major": ([0, 1], [50, 25])}

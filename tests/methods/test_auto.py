"""The parts of `auto`, against hand-computed cases."""

import math

import pytest
import torch
from model_factories import build_detector, make_detections, make_images, make_regions, make_step

from hf_sfod import Auto, FasterRcnnConfig
from hf_sfod.methods.auto.low_score_classes import compute_logit_drift, is_low_score_class
from hf_sfod.methods.auto.pseudo_labels import (
    apply_box_voting,
    compute_class_weights,
    compute_image_weights,
    merge_student_detections,
)
from hf_sfod.methods.label_cache import PseudoLabelCache
from hf_sfod.models.batch_norm import compute_largest_shift
from hf_sfod.models.faster_rcnn.roi_losses import compute_soft_labels
from hf_sfod.structures import ImageBatch, Targets


def test_box_voting_keeps_the_best_score_and_the_weighted_box():
    rows = [[0, 0, 10, 10, 0.9, 0], [50, 0, 60, 10, 0.6, 0], [0, 0, 14, 10, 0.3, 0], [0, 0, 10, 10, 0.45, 1]]
    merged, empty = apply_box_voting(make_detections(rows, []))
    assert merged.labels.tolist() == [0, 0, 1]
    assert merged.scores.tolist() == pytest.approx([0.9, 0.6, 0.45])
    assert merged.boxes[0].tolist() == pytest.approx([0, 0, 11, 10])
    assert len(empty) == 0


def test_merge_student_detections_adds_objects_and_never_lowers_or_reclassifies_a_label():
    labels = [[0, 0, 10, 10, 0.7, 0], [20, 0, 30, 10, 0.4, 0]]
    rows = [[0, 0, 10, 10, 0.85, 0], [20, 0, 30, 10, 0.96, 0], [40, 0, 50, 10, 0.9, 1], [60, 0, 70, 10, 0.75, 1]]
    student_detections = make_detections(rows, [[0, 0, 10, 9, 0.99, 1]], [[0, 0, 5, 5, 1, 1]])
    merged, conflicting, saturated = merge_student_detections(
        make_detections(labels, labels, []), student_detections, 0.8
    )
    assert merged.boxes[:, 0].tolist() == pytest.approx([20, 0, 40]) and merged.labels.tolist() == [0, 0, 1]
    assert merged.scores.tolist() == pytest.approx([6 / 7, 0.7, 9 / 13])  # odds of 24 and 9, over odds of 4
    assert conflicting.labels.tolist() == [0, 0]
    assert saturated.scores.tolist() == [1]


def test_student_detections_label_two_images_in_three_when_the_teacher_detects_nothing():
    model, method = build_detector(), Auto(confidence_threshold=0.6)
    images = make_images((32, 48)) * 90
    step = make_step(method, model, images)
    step.teacher.classifier.bias[-1] += 100
    with torch.no_grad():
        method.losses(step)
    label_counts = [len(labels) for labels in step.pseudo_labels[0]]
    expected_count = int((model.detect(images[:1])[0].scores > 0.6).sum())
    assert expected_count and set(label_counts) == {0, expected_count}
    assert label_counts.count(expected_count) == pytest.approx(60, abs=12)


def test_image_weight_is_that_of_the_rarest_class():
    frequent, rare, low_score = [0, 0, 5, 5, 0.9, 0], [0, 0, 5, 5, 0.9, 1], [0, 0, 5, 5, 0.4, 2]
    labels = make_detections(*[[frequent, rare, rare]] * 9, *[[frequent, low_score]] * 27, [low_score])
    class_weights = compute_class_weights(labels, 3)
    assert class_weights.tolist() == [1, 2, 4]  # 36, 9 and 0 images; the last is capped
    assert compute_image_weights(labels[[0, 9, 36]], class_weights).tolist() == [2, 1, 0.5]
    assert compute_class_weights(make_detections([]), 2).tolist() == [1, 1]


def test_balance_multiplies_the_losses_by_the_image_weight():
    def compute_total_loss(method):
        step = make_step(method, build_detector())
        step.modules.class_weights.fill_(3)
        step.modules.mean_weight.fill_(2)
        return sum(method.losses(step).values())

    torch.testing.assert_close(compute_total_loss(Auto()), 1.5 * compute_total_loss(Auto(balance=False)))


def test_largest_shift_is_the_maximum_over_layers():
    source = torch.tensor([[0.0, 5], [1, 2]])
    shifted, scaled = torch.tensor([[0.5, 6], [1, 2]]), torch.tensor([[0.0, 5], [7, 14]])
    assert compute_largest_shift([source, source], [source, shifted]) == pytest.approx(0.5)
    assert compute_largest_shift([source, source], [scaled, shifted]) == pytest.approx(6 / 5)


def test_soft_labels_take_the_best_score_per_class_and_sum_to_one():
    rows = [[0, 0, 10, 10, 0.6, 0], [0, 0, 10, 9, 0.3, 1], [0, 0, 10, 6, 0.2, 1], [0, 4, 10, 14, 0.9, 1]]
    labels = make_detections(rows, [])
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 2, 10, 12], [0, 12, 10, 30]]).expand(2, -1, -1)
    expected = torch.tensor([[[0.6, 0.3, 0.1], [0.6 / 1.5, 0.9 / 1.5, 0], [0, 0, 1]], [[0, 0, 1]] * 3])
    targets = Targets(labels.boxes, labels.labels, labels.scores, labels.mask)
    torch.testing.assert_close(compute_soft_labels(boxes, targets, 2), expected)


@pytest.mark.parametrize(
    ("image_count", "expected"),
    [(1, 50), (20, 50), (100, 10), (150, 7), (3000, 7), (10_000, 3), (70_000, 1), (None, 7)],
)
def test_schedule_has_more_epochs_for_fewer_images(image_count, expected):
    assert Auto().schedule(FasterRcnnConfig(), image_count)["num_train_epochs"] == expected


def test_label_cache_computes_each_row_once_and_never_caches_a_stream():
    cache, computed_rows = PseudoLabelCache(), []

    def compute_labels(images):
        computed_rows.extend(images.row_indices.tolist())
        return make_detections([[0, 0, 5, 5, 0.5, len(computed_rows)]] * 150)

    def get_labels(row_indices):
        images = ImageBatch.from_images(make_images((4, 6)) * len(row_indices))
        images.row_indices = torch.tensor(row_indices)
        return [(len(labels), labels.labels[0].item()) for labels in cache.get_or_compute(images, compute_labels)]

    assert get_labels([4, 7, -1]) == [(150, 1), (150, 2), (150, 3)]
    assert get_labels([7, -1, 4]) == [(150, 2), (150, 4), (150, 1)]
    assert computed_rows == [4, 7, -1, -1]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.1] * 100, True),  # ten objects
        ([0.9] + [0.1] * 100, True),  # one high score gives too few labels
        ([0.1] * 30, False),  # too few objects
        ([0.9] * 20 + [0.05] * 20, False),
        ([], False),
    ],
)
def test_is_low_score_class_on_100_images(scores, expected):
    assert is_low_score_class(torch.tensor(scores), 100) == expected


@pytest.mark.parametrize(
    ("probabilities", "delta", "expected"),
    [([0.1, 0.1, 0.8], 0, 0.2 * math.log(9 / 4)), ([0.1, 0.5, 0.4], 0, 0), ([0.1, 0.5, 0.4], 0.5, 0.2 * 4 * 0.5)],
)
def test_logit_drift_counts_lower_scores_and_moved_boxes(probabilities, delta, expected):
    teacher_regions = make_regions([[0, 0, 5, 5]], [[0.6, 0.2, 0.2]])
    student_regions = make_regions([[0, 0, 5, 5]], [probabilities], deltas=[[[delta] * 4] * 2])
    drift = compute_logit_drift(student_regions, teacher_regions, torch.tensor([False, True]))
    assert drift.item() == pytest.approx(expected)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_retention_loss_raises_a_low_score_class_also_after_a_resume(is_enabled):
    method, model = Auto(hold_faint=is_enabled, adapt_statistics=False), build_detector()
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([0.1] + [1e-3] * (model.config.num_labels - 1) + [0.9]).log()
    step, initial_state = make_step(method, model), method.build_modules(model)
    method.start(step.teacher, initial_state, lambda _: [step.images])
    step.modules.load_state_dict(initial_state.state_dict())
    step.student.classifier.bias.data[0] -= 1
    sum(method.losses(step).values()).sum().backward()
    assert step.modules.faint.nonzero().tolist() == [[0]] * is_enabled
    assert (step.student.classifier.bias.grad[0] < 0) == is_enabled

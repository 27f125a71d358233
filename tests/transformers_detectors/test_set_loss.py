import math

import pytest
import torch
from torchvision.ops import box_convert
from transformers import DeformableDetrConfig, DetrConfig
from transformers.loss.loss_deformable_detr import DeformableDetrForObjectDetectionLoss
from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

from hf_sfod.models.transformers_detector.set_loss import QueryOutputs, compute_set_losses
from hf_sfod.structures import Targets

# One class. The first query covers the left half of the image, and the second the bottom right quarter.
PROBABILITIES = torch.tensor([[[0.5, 0.5], [0.2, 0.8]]])
QUERY_BOXES = torch.tensor([[[0.25, 0.5, 0.5, 1.0], [0.75, 0.75, 0.5, 0.5]]])
TOP_LEFT_QUARTER, BOTTOM_RIGHT_QUARTER = [0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]


def make_targets(boxes, scores, ignored=None):
    ignore_mask = None if ignored is None else torch.tensor(ignored)
    boxes, labels = torch.tensor(boxes).reshape(-1, 4), torch.zeros(len(boxes), dtype=torch.long)
    return Targets.from_images([Targets(boxes, labels, torch.tensor(scores), ignore_mask=ignore_mask)])


def compute_terms(targets, logits=None, score_type="softmax", **options):
    outputs = QueryOutputs(PROBABILITIES.log() if logits is None else logits, QUERY_BOXES)
    return [loss.item() for loss in compute_set_losses(outputs, targets, score_type, **options).values()]


def test_set_loss_with_a_soft_label_matches_a_worked_example():
    # The label matches the first query: L1 0.25 + 0.5, GIoU 0.5. That query's weight is 0.6 + 0.1 * 0.4.
    class_loss = (0.64 * math.log(2) - 0.1 * math.log(0.8)) / 0.74
    expected = [class_loss, 5 * 0.6 * 0.75, 2 * 0.6 * 0.5]
    assert compute_terms(make_targets([TOP_LEFT_QUARTER], [0.6])) == pytest.approx(expected, abs=1e-5)


def test_set_loss_with_sigmoid_scores_matches_a_worked_example():
    matched_loss = (0.25 * 0.6 + 0.75 * 0.4) * 0.1**2 * math.log(2)
    background_loss = -0.75 * 0.2**2 * math.log(0.8)
    terms = compute_terms(make_targets([TOP_LEFT_QUARTER], [0.6]), PROBABILITIES[..., :1].logit(), "sigmoid")
    assert terms[0] == pytest.approx(2 * (matched_loss + background_loss), abs=1e-6)


def test_set_loss_omits_ignored_labels_and_masked_queries():
    targets = make_targets([TOP_LEFT_QUARTER, BOTTOM_RIGHT_QUARTER], [1.0, 1.0], ignored=[False, True])
    assert compute_terms(targets) == pytest.approx([math.log(2), 5 * 0.75, 2 * 0.5], abs=1e-5)
    terms = compute_terms(make_targets([], []), background_mask=torch.tensor([[False, True]]))
    assert terms == pytest.approx([-math.log(0.8), 0, 0], abs=1e-6)


def test_set_loss_keeps_the_best_labels_if_they_outnumber_the_queries():
    boxes = [[0, 0, 0.5, 1], TOP_LEFT_QUARTER, BOTTOM_RIGHT_QUARTER]
    assert compute_terms(make_targets(boxes, [0.1, 0.9, 0.8])) == compute_terms(make_targets(boxes[1:], [0.9, 0.8]))


@pytest.mark.parametrize("score_type", ["softmax", "sigmoid"])
def test_set_loss_is_stationary_at_the_score_of_a_soft_label(score_type):
    logits = (PROBABILITIES.log() if score_type == "softmax" else PROBABILITIES[..., :1].logit()).requires_grad_()
    losses = compute_set_losses(QueryOutputs(logits, QUERY_BOXES), make_targets([TOP_LEFT_QUARTER], [0.5]), score_type)
    losses["set_class"].sum().backward()
    assert logits.grad[0, 0].abs().max() < 1e-7 < logits.grad[0, 1, 0]


def test_set_loss_is_nan_for_nan_logits_without_raising():
    assert math.isnan(compute_terms(make_targets([TOP_LEFT_QUARTER], [1.0]), PROBABILITIES * torch.nan)[0])


@pytest.mark.parametrize("score_type", ["softmax", "sigmoid"])
@pytest.mark.parametrize("target_count", [0, 1, 5])
def test_set_loss_with_hard_labels_equals_transformers(score_type, target_count):
    torch.manual_seed(target_count)
    logits = torch.randn(1, 10, 4 if score_type == "softmax" else 3)
    query_boxes, boxes = (torch.rand(count, 4) * 0.4 + 0.2 for count in (10, target_count))
    labels = torch.randint(3, [target_count])
    if score_type == "softmax":
        config, loss_function, class_weight = DetrConfig(num_labels=3), ForObjectDetectionLoss, 1
    else:  # transformers doubles the class term only in the matching cost, and the paper in the loss too
        config, class_weight = DeformableDetrConfig(num_labels=3, class_cost=2), 2
        loss_function = DeformableDetrForObjectDetectionLoss
    _, terms, _ = loss_function(logits, [{"class_labels": labels, "boxes": boxes}], "cpu", query_boxes[None], config)

    targets = Targets.from_images([Targets(box_convert(boxes, "cxcywh", "xyxy"), labels)])
    losses = compute_set_losses(QueryOutputs(logits, query_boxes[None]), targets, score_type)
    expected = [class_weight * terms["loss_ce"], 5 * terms["loss_bbox"], 2 * terms["loss_giou"]]
    torch.testing.assert_close(torch.cat(list(losses.values())), torch.stack(expected))

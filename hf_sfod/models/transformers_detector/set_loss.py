"""DETR's set prediction loss, per image, with soft labels and ignored boxes.

Unlike transformers' implementation it has no collective operation, so a process without images may skip it, and a
non-finite prediction gives a non-finite loss instead of an exception.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, generalized_box_iou_loss

from hf_sfod.box_ops import is_larger_than
from hf_sfod.models.detector import Losses
from hf_sfod.models.transformers_detector.configuration import ScoreType
from hf_sfod.structures import Targets

# The weights of DETR (softmax) and Deformable DETR (sigmoid), in both the matching cost and the loss.
CLASS_WEIGHTS = {"softmax": 1.0, "sigmoid": 2.0}
L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0
BACKGROUND_WEIGHT = 0.1
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2


@dataclass
class QueryOutputs:
    """The predictions of one decoder layer."""

    logits: Tensor  # (batch_size, query_count, class_count), plus a last column for the background of a softmax
    boxes: Tensor  # (batch_size, query_count, 4) as center x, center y, width and height, from 0 to 1


def _compute_focal_loss(logits: Tensor, probabilities: Tensor) -> Tensor:
    """The focal loss per element, generalized so that its minimum is at soft target `probabilities`."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, probabilities, reduction="none")
    alpha = FOCAL_ALPHA * probabilities + (1 - FOCAL_ALPHA) * (1 - probabilities)
    return alpha * (logits.sigmoid() - probabilities).abs() ** FOCAL_GAMMA * cross_entropy


@torch.no_grad()
def match_queries(logits: Tensor, boxes: Tensor, targets: Targets, score_type: ScoreType) -> Tensor:
    """Return `(target_count,)`: the query of each target of one image, by Hungarian matching.

    A target's costs are weighted by its score, so that a confident label has priority for a query.
    """
    assert targets.scores is not None
    if score_type == "softmax":
        class_costs = -logits.softmax(dim=1)[:, targets.labels]
    else:
        target_logits = logits[:, targets.labels]
        positive_costs = _compute_focal_loss(target_logits, torch.ones_like(target_logits))
        class_costs = positive_costs - _compute_focal_loss(target_logits, torch.zeros_like(target_logits))
    l1_costs = torch.cdist(boxes, box_convert(targets.boxes, "xyxy", "cxcywh"), p=1)
    giou = generalized_box_iou(box_convert(boxes, "cxcywh", "xyxy"), targets.boxes)
    costs = (CLASS_WEIGHTS[score_type] * class_costs + L1_WEIGHT * l1_costs - GIOU_WEIGHT * giou) * targets.scores
    _, query_indices = linear_sum_assignment(costs.T.nan_to_num(0, 0, 0).cpu().numpy())
    return torch.as_tensor(query_indices, device=logits.device)


def _compute_image_losses(
    logits: Tensor, boxes: Tensor, targets: Targets, background_mask: Tensor, score_type: ScoreType
) -> Tensor:
    """Return the weighted classification, L1 and GIoU losses of one image, as `(3,)`."""
    assert targets.scores is not None and targets.ignore_mask is not None
    query_indices = match_queries(logits, boxes, targets, score_type)
    query_weights = background_mask.float()
    query_weights[query_indices] = (~targets.ignore_mask).float()
    object_weights = targets.scores * ~targets.ignore_mask
    object_count = object_weights.sum().clamp(min=1)

    probabilities = torch.zeros_like(logits)
    probabilities[query_indices, targets.labels] = targets.scores
    if score_type == "softmax":
        background_probabilities = 1 - probabilities.sum(dim=1)
        probabilities[:, -1] = background_probabilities
        # The weight applies to a query, because a weight on the background class would inflate each soft label.
        query_weights = query_weights * (1 - (1 - BACKGROUND_WEIGHT) * background_probabilities)
        cross_entropy = F.cross_entropy(logits, probabilities, reduction="none")
        class_loss = (query_weights * cross_entropy).sum() / query_weights.sum().clamp(min=BACKGROUND_WEIGHT)
    else:
        class_loss = (query_weights[:, None] * _compute_focal_loss(logits, probabilities)).sum() / object_count

    matched_boxes = boxes[query_indices]
    l1_losses = (matched_boxes - box_convert(targets.boxes, "xyxy", "cxcywh")).abs().sum(dim=1)
    giou_losses = generalized_box_iou_loss(box_convert(matched_boxes, "cxcywh", "xyxy"), targets.boxes)
    l1_loss, giou_loss = ((object_weights * losses).sum() / object_count for losses in (l1_losses, giou_losses))
    return torch.stack([CLASS_WEIGHTS[score_type] * class_loss, L1_WEIGHT * l1_loss, GIOU_WEIGHT * giou_loss])


def _select_targets(targets: Targets, query_count: int) -> list[Targets]:
    """Return each image's targets that have an area: the best `query_count`, with `scores` and `ignore_mask` set."""
    scores = torch.ones_like(targets.labels).float() if targets.scores is None else targets.scores
    targets = replace(targets, scores=scores, ignore_mask=~targets.object_mask, seeds=None)
    targets = targets[is_larger_than(targets.boxes, 0)]
    priorities = torch.where(targets.mask, scores * targets.object_mask, -1)
    return list(targets.gather(priorities.argsort(dim=1, descending=True, stable=True)[:, :query_count]))


def compute_set_losses(
    outputs: QueryOutputs, targets: Targets, score_type: ScoreType, background_mask: Tensor | None = None
) -> Losses:
    """Return the weighted terms `set_class`, `set_l1` and `set_giou`, each `(batch_size,)`.

    A matched query learns its target's score as the class probability, and its box losses are weighted by that score.
    A query that is matched to an ignored target has no loss.

    Args:
        targets: with boxes as x1, y1, x2, y2, from 0 to 1.
        background_mask: `(batch_size, query_count)`, the queries that learn the background if they are unmatched.
            By default all of them.
    """
    if background_mask is None:
        background_mask = torch.ones_like(outputs.logits[..., 0], dtype=torch.bool)
    image_targets = _select_targets(targets, outputs.logits.shape[1])
    image_losses = [
        _compute_image_losses(*arguments, score_type)
        for arguments in zip(outputs.logits, outputs.boxes, image_targets, background_mask)
    ]
    return dict(zip(("set_class", "set_l1", "set_giou"), torch.stack(image_losses).unbind(1)))

"""How `auto` retains a class that the teacher detects often, but never with a score high enough for a label."""

import torch
from torch import Tensor

from hf_sfod.methods.step import Step
from hf_sfod.structures import Regions, Targets
from hf_sfod.utils.tensors import compute_masked_sum

LOW_SCORE_THRESHOLD = 0.2
MIN_OBJECTS_PER_IMAGE = 0.04  # fewer may be the false detections of an absent class
DRIFT_WEIGHT = 0.5


def is_low_score_class(scores: Tensor, image_count: int) -> bool:
    """Whether a class with these detection `scores` has objects, which score too low to become labels."""
    object_count = round(scores.sum().item())
    if object_count <= MIN_OBJECTS_PER_IMAGE * image_count:
        return False
    return scores.topk(object_count).values[-1].item() < LOW_SCORE_THRESHOLD


def compute_logit_drift(student_regions: Regions, teacher_regions: Regions, class_mask: Tensor) -> Tensor:
    """Return per image how far the log-odds fell and the boxes moved, weighted by the teacher's probability.

    Cross-entropy has too small a gradient at such low probabilities. A score may rise at no cost.

    Args:
        class_mask: `(class_count,)`, the classes to measure.
    """
    student_log_odds = student_regions.logits.softmax(dim=-1)[..., :-1].logit(1e-6)
    teacher_log_odds = teacher_regions.logits.softmax(dim=-1)[..., :-1].logit(1e-6)
    box_drift = (student_regions.deltas - teacher_regions.deltas).abs().sum(dim=-1)
    drift = teacher_log_odds.sigmoid() * ((teacher_log_odds - student_log_odds).relu() + box_drift)
    return compute_masked_sum(compute_masked_sum(drift, class_mask), student_regions.mask)


def compute_retention_loss(step: Step, class_mask: Tensor) -> Tensor:
    """Return per image the head's drift, plus the proposal losses with the low-score detections as objects.

    Both use the weakly augmented image: a class retained only under strong augmentation still loses its scores.
    """
    student, teacher_view = step.student, step.teacher_view()
    features = student.extract_features(step.images)
    student_regions = student.classify(features, teacher_view.regions)
    drift = compute_logit_drift(student_regions, teacher_view.regions, class_mask)

    detections = teacher_view.detections
    is_object = (detections.scores > LOW_SCORE_THRESHOLD) | class_mask[detections.labels]
    targets = Targets(
        detections.boxes, detections.labels, mask=detections.mask, ignore_mask=~is_object, seeds=step.draw_seeds()
    )
    proposal_losses = student.compute_proposal_losses(features, targets)
    return torch.stack([DRIFT_WEIGHT * drift, *proposal_losses.values()]).sum(dim=0)

"""How `auto` merges detections into pseudo-labels, and weights images by their classes."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_sfod.box_ops import compute_pairwise_iou
from hf_sfod.nms import apply_nms
from hf_sfod.structures import Boxes, Detections
from hf_sfod.utils.tensors import disable_autocast

OBJECT_SCORE_THRESHOLD = 0.5
DUPLICATE_IOU, CLASS_CONFLICT_IOU = 0.5, 0.3
# An absent class still has a few false detections, which must not dominate the loss.
MAX_CLASS_WEIGHT = 4.0
# An image without objects may be one on which the teacher failed.
EMPTY_IMAGE_WEIGHT = 0.5


def select_objects(labels: Detections) -> Detections:
    return labels[labels.scores > OBJECT_SCORE_THRESHOLD]


def apply_box_voting(detections: Detections) -> Detections:
    """Return each object once, with its best score and the score-weighted mean of its boxes."""
    keep_indices, keep_mask = apply_nms(
        Boxes.from_images(detections), detections.scores, detections.labels, DUPLICATE_IOU, detections.mask.shape[1]
    )
    objects = detections.gather(keep_indices)[keep_mask]
    is_duplicate = compute_pairwise_iou(objects.boxes, detections.boxes) > DUPLICATE_IOU
    is_duplicate = is_duplicate & (objects.labels[:, :, None] == detections.labels[:, None]) & detections.mask[:, None]
    weights = torch.where(is_duplicate, detections.scores[:, None], 0)
    with disable_autocast(weights):
        boxes = weights @ detections.boxes / weights.sum(dim=2, keepdim=True).clamp(min=1e-12)
    return replace(objects, boxes=boxes)


def merge_student_detections(labels: Detections, student_detections: Detections, threshold: float) -> Detections:
    """Add the student's detections above `threshold`, except those that give a labeled object another class."""
    objects = select_objects(labels)
    overlaps = compute_pairwise_iou(student_detections.boxes, objects.boxes) > CLASS_CONFLICT_IOU
    has_other_class = student_detections.labels[:, :, None] != objects.labels[:, None]
    has_conflict = (overlaps & has_other_class & objects.mask[:, None]).any(dim=2)
    scores = student_detections.scores
    additions = student_detections[(scores > threshold) & ~has_conflict]
    # The student grows overconfident, so its odds are divided by those of `threshold`.
    scores = scores * (1 - threshold) / (scores * (1 - threshold) + (1 - scores) * threshold)
    return apply_box_voting(labels.concatenate(replace(additions, scores=scores)))


def compute_class_weights(labels: Detections, class_count: int) -> Tensor:
    """Return `(class_count,)`: the square root of the most frequent class's image count over each class's."""
    objects = select_objects(labels)
    is_present = objects.labels.new_zeros(len(objects), class_count).scatter_add(1, objects.labels, objects.mask.long())
    image_counts = (is_present > 0).sum(dim=0)
    return (image_counts.max() / image_counts.clamp(min=1)).sqrt().clamp(1, MAX_CLASS_WEIGHT)


def compute_image_weights(labels: Detections, class_weights: Tensor) -> Tensor:
    """Return `(batch_size,)`: the weight of each image's rarest class."""
    objects = select_objects(labels)
    return torch.where(objects.mask, class_weights[objects.labels], EMPTY_IMAGE_WEIGHT).amax(dim=1)

"""Soft pseudo-labels that are fused from several scales and flips of an image, for any `Detector`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_sfod.augmentation import flip_boxes
from hf_sfod.box_ops import clip_boxes, compute_pairwise_iou, is_larger_than, to_box_extents
from hf_sfod.models.detector import Detector, Images
from hf_sfod.nms import apply_nms
from hf_sfod.structures import Boxes, Detections
from hf_sfod.utils.image import to_float_image

SAME_OBJECT_IOU = 0.5
# Multi-scale training covers about a third more than the stored size. Beyond twice the student's size, a view finds
# objects that are too small for the student to learn.
MIN_LARGEST_SCALE, MAX_LARGEST_SCALE = 4 / 3, 2.0


@dataclass(frozen=True)
class View:
    scale: float
    is_flipped: bool = False


def select_views(config: Any, flip: bool = True) -> list[View]:
    """Return the image as it is, and two views that are enlarged toward the sizes at which the model was trained.

    Within those sizes, two of the three views are not resized, so that the enlarged one cannot outvote them.
    """
    largest_scale = min(max(config.min_training_size / config.image_size, MIN_LARGEST_SCALE), MAX_LARGEST_SCALE)
    return [View(1.0), View(largest_scale / MIN_LARGEST_SCALE, flip), View(largest_scale)]


def render_view(detector: Detector, image: Tensor, view: View) -> Tensor:
    """Return `image` `(3, height, width)` resized to a size that `detector` accepts, and flipped if `view` says so."""
    if view.scale != 1:
        size = [detector.round_image_length(length * view.scale) for length in image.shape[1:]]
        image = F.interpolate(to_float_image(image)[None], size, mode="bilinear", antialias=True)[0]
    return image.flip(2) if view.is_flipped else image


def _detect_in_view(detector: Detector, images: Sequence[Tensor], view: View) -> Detections:
    """Return the detections in `view`, in the coordinates of `images` and clipped to them."""
    view_images = [render_view(detector, image, view) for image in images]
    detections = detector.detect(view_images, for_pseudo_labels=True)
    image_sizes, view_sizes = (
        detections.boxes.new_tensor([image.shape[1:] for image in batch]) for batch in (images, view_images)
    )
    boxes = detections.boxes * to_box_extents(image_sizes / view_sizes)
    boxes = flip_boxes(boxes, image_sizes, torch.full_like(detections.mask[:, 0], view.is_flipped))
    boxes = clip_boxes(boxes, image_sizes)
    return Detections(boxes, detections.scores, detections.labels, detections.mask & is_larger_than(boxes, 0))


def fuse_detections(view_detections: Sequence[Detections]) -> Detections:
    """Return each object of any view once, by descending score.

    An object's score is the mean over the views of its best matching score, which is 0 in a view that misses it. Its
    box is the mean of those matches, weighted by their squared scores.
    """
    candidates = reduce(Detections.concatenate, view_detections)
    keep_indices, keep_mask = apply_nms(
        Boxes.from_images(candidates), candidates.scores, candidates.labels, SAME_OBJECT_IOU, candidates.mask.shape[1]
    )
    objects = candidates.gather(keep_indices)[keep_mask]
    view_scores, view_boxes = [], []
    for detections in view_detections:
        is_match = compute_pairwise_iou(objects.boxes, detections.boxes) > SAME_OBJECT_IOU
        is_match &= (objects.labels[:, :, None] == detections.labels[:, None]) & detections.mask[:, None]
        best_scores, best_indices = torch.where(is_match, detections.scores[:, None], 0).max(dim=2)
        view_scores.append(best_scores)
        view_boxes.append(detections.gather(best_indices).boxes)

    scores = torch.stack(view_scores) * objects.mask
    weights = scores.square()[..., None]
    boxes = (weights * torch.stack(view_boxes)).sum(dim=0) / weights.sum(dim=0).clamp(min=1e-12)
    objects = replace(objects, boxes=boxes, scores=scores.mean(dim=0))
    return objects.gather(objects.scores.argsort(dim=1, descending=True, stable=True))


def detect_in_views(detector: Detector, images: Images, views: Sequence[View]) -> Detections:
    """Return the detections of `detector` in all `views` of `images`, fused. Boxes are in the pixels of `images`."""
    unpadded_images = list(images)
    return fuse_detections([_detect_in_view(detector, unpadded_images, view) for view in views])

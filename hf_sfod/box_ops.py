"""Box arithmetic on padded batches: deltas, IoU, matching and sampling. Boxes are `(..., 4)` as x1, y1, x2, y2."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_sfod.structures import PaddedRows, Targets
from hf_sfod.utils.random_keys import KEY_LIMIT, draw_keys
from hf_sfod.utils.tensors import get_constant

MAX_LOG_SCALE = math.log(1000 / 16)
UNIT_WEIGHTS = (1.0, 1.0, 1.0, 1.0)
# Matching holds an IoU per target and anchor, so a crowded image is matched in several passes.
MAX_TARGETS_PER_PASS = 128
_MIN_POSITIVE = torch.finfo(torch.float32).tiny


def _compute_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sizes, sizes


def encode_boxes(reference_boxes: Tensor, boxes: Tensor, weights: Sequence[float] = UNIT_WEIGHTS) -> Tensor:
    """Return the deltas that move `reference_boxes` onto `boxes`. They are not finite for a box without area."""
    reference_centers, reference_sizes = _compute_centers_and_sizes(reference_boxes)
    centers, sizes = _compute_centers_and_sizes(boxes)
    deltas = torch.cat([(centers - reference_centers) / reference_sizes, (sizes / reference_sizes).log()], dim=-1)
    return deltas * get_constant(weights, deltas)


def decode_boxes(reference_boxes: Tensor, deltas: Tensor, weights: Sequence[float] = UNIT_WEIGHTS) -> Tensor:
    """Return `reference_boxes` moved by `deltas`. The two broadcast against each other."""
    deltas = deltas / get_constant(weights, reference_boxes)
    reference_centers, reference_sizes = _compute_centers_and_sizes(reference_boxes)
    centers = reference_centers + deltas[..., :2] * reference_sizes
    half_sizes = 0.5 * reference_sizes * deltas[..., 2:].clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def to_box_extents(image_sizes: Tensor, ndim: int = 3) -> Tensor:
    """Turn `(batch_size, 2)` heights and widths into width, height, width, height, for boxes of `ndim` dimensions."""
    return image_sizes.flip(1).repeat(1, 2).reshape(-1, *(1 for _ in range(ndim - 2)), 4)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip `boxes` `(batch_size, ..., 4)` to `image_sizes` `(batch_size, 2)`."""
    return boxes.clamp(min=0).minimum(to_box_extents(image_sizes, boxes.ndim).to(boxes.dtype))


def rescale_boxes(boxes: Tensor, from_size: Sequence[int], to_size: Sequence[int]) -> Tensor:
    """Return one image's boxes after resizing the image. Sizes are height and width."""
    return boxes * boxes.new_tensor([to_size[1] / from_size[1], to_size[0] / from_size[0]] * 2)


def is_larger_than(boxes: Tensor, size: float) -> Tensor:
    """Whether each box exceeds `size` in both width and height. A box with NaN does not."""
    return (boxes[..., 2] - boxes[..., 0] > size) & (boxes[..., 3] - boxes[..., 1] > size)


def compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_pairwise_iou(first_boxes: Tensor, second_boxes: Tensor) -> Tensor:
    """Return `(..., first_count, second_count)`. The IoU of two boxes without area is 0."""
    # One contiguous tensor per coordinate, so that the pairwise operators vectorize.
    first_x1, first_y1, first_x2, first_y2 = first_boxes.movedim(-1, 0).contiguous()[..., :, None].unbind()
    second_x1, second_y1, second_x2, second_y2 = second_boxes.movedim(-1, 0).contiguous()[..., None, :].unbind()
    widths = (first_x2.minimum(second_x2) - first_x1.maximum(second_x1)).clamp(min=0)
    heights = (first_y2.minimum(second_y2) - first_y1.maximum(second_y1)).clamp(min=0)
    intersections = widths * heights
    unions = compute_areas(first_boxes)[..., :, None] + compute_areas(second_boxes)[..., None, :] - intersections
    return intersections / unions.clamp(min=_MIN_POSITIVE)


def _compute_masked_iou(candidate_boxes: Tensor, mask: Tensor, boxes: Tensor) -> Tensor:
    """`compute_pairwise_iou`, with 0 for each candidate whose `mask` is false."""
    return compute_pairwise_iou(torch.where(mask[..., None], candidate_boxes, 0), boxes)


def compute_max_iou(boxes: Tensor, candidates: PaddedRows) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU with a valid candidate, and that candidate's index.

    Args:
        boxes: `(batch_size, box_count, 4)`.

    Returns:
        Two tensors `(batch_size, box_count)`. Where the IoU is 0, the index is arbitrary and may point at padding.
    """
    max_iou, indices = _compute_masked_iou(candidates.boxes, candidates.mask, boxes).max(dim=1)
    return max_iou, indices


def match_boxes(
    boxes: Tensor, targets: Targets, negative_iou: float, positive_iou: float, allow_low_quality_matches: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the positive mask, the negative mask and the matched target's index, each `(batch_size, box_count)`.

    Args:
        boxes: `(batch_size, box_count, 4)`, or `(box_count, 4)` if all images share them.
        allow_low_quality_matches: each target's best boxes are positive, however little they overlap it.
    """
    target_count = targets.boxes.shape[1]
    results = []
    for start in range(0, target_count, MAX_TARGETS_PER_PASS):
        chunk = slice(start, start + MAX_TARGETS_PER_PASS)
        iou = _compute_masked_iou(targets.boxes[:, chunk], targets.mask[:, chunk], boxes)
        max_iou_with_ignored = iou.amax(dim=1)
        if targets.ignore_mask is not None:
            iou = iou * ~targets.ignore_mask[:, chunk, None]
        max_iou, indices = iou.max(dim=1)
        is_positive = max_iou >= max(positive_iou, _MIN_POSITIVE)
        if allow_low_quality_matches:
            max_iou_per_target = iou.amax(dim=2, keepdim=True).clamp(min=_MIN_POSITIVE)
            is_positive = is_positive | (iou == max_iou_per_target).any(dim=1)
        results.append((is_positive, max_iou_with_ignored < negative_iou, max_iou, indices + start))

    positive_mask, negative_mask, best_iou, matched_indices = results[0]
    for is_positive, is_negative, max_iou, indices in results[1:]:
        positive_mask, negative_mask = positive_mask | is_positive, negative_mask & is_negative
        matched_indices = torch.where(max_iou > best_iou, indices, matched_indices)
        best_iou = best_iou.maximum(max_iou)
    return positive_mask, negative_mask & ~positive_mask, matched_indices


def subsample_labels(
    positive_mask: Tensor, negative_mask: Tensor, sample_count: int, positive_fraction: float, seeds: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample up to `sample_count` boxes per image: positives first, then negatives to fill.

    Args:
        positive_mask, negative_mask: `(batch_size, box_count)`.
        seeds: `(batch_size,)`.

    Returns:
        The sampled indices, which of them are valid and which are positive, each `(batch_size, sampled_count)`.
    """
    box_count = positive_mask.shape[1]
    # A key depends on the box's rank among the candidates, which padding does not change.
    keys = draw_keys(seeds, (positive_mask | negative_mask).cumsum(dim=1))
    positive_keys = torch.where(positive_mask, keys, -1)
    max_positive_count = min(int(sample_count * positive_fraction), box_count)
    priorities = torch.where(negative_mask, keys, -1)
    if max_positive_count:
        lowest_key = positive_keys.topk(max_positive_count, dim=1).values[:, -1:]
        priorities = torch.where(positive_mask & (keys >= lowest_key), keys + KEY_LIMIT, priorities)
    sampled_priorities, sampled_indices = priorities.topk(min(sample_count, box_count), dim=1)
    return sampled_indices, sampled_priorities >= 0, sampled_priorities >= KEY_LIMIT

"""Greedy non-maximum suppression on padded batches."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms

from hf_sfod.box_ops import compute_pairwise_iou
from hf_sfod.structures import Boxes, pad_rows
from hf_sfod.utils.static_shapes import is_static, record_unconverged_nms, skips_masked_rows
from hf_sfod.utils.tensors import disable_autocast, find_true_indices, gather_rows

# The suppression matrix is quadratic in this count.
BLOCK_SIZE = 2048
# An even count, after which a result that has not converged keeps too many boxes rather than too few.
ITERATION_COUNT = 24


def apply_nms(
    candidates: Boxes, scores: Tensor, groups: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    """Return the best `max_count` boxes that survive NMS within their group, by descending score.

    The result is exact, except in the static-shape mode on an image that needs more than `ITERATION_COUNT` iterations.

    Args:
        scores, groups: `(batch_size, box_count)`.

    Returns:
        The indices of the surviving boxes and their mask, each `(batch_size, at most max_count)`.
    """
    if torch.onnx.is_in_onnx_export():
        return _apply_nms_for_onnx(candidates, scores, groups, iou_threshold, max_count)
    if skips_masked_rows(scores):
        return _apply_nms_per_image(candidates, scores, groups, iou_threshold, max_count)
    return _apply_nms_in_blocks(candidates, scores, groups, iou_threshold, max_count)


def _apply_nms_per_image(
    candidates: Boxes, scores: Tensor, groups: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    indices_per_image = []
    for image_boxes, mask, image_scores, image_groups in zip(candidates.boxes, candidates.mask, scores, groups):
        valid_indices = mask.nonzero()[:, 0]
        order = valid_indices[image_scores[valid_indices].argsort(descending=True, stable=True)]
        # Only a better box can suppress a box, so a prefix of the order often yields `max_count` survivors already.
        prefix_length = 3 * max_count
        while True:
            prefix = order[:prefix_length] if 2 * prefix_length <= len(order) else order
            keep_indices = batched_nms(image_boxes[prefix], image_scores[prefix], image_groups[prefix], iou_threshold)
            if len(keep_indices) >= max_count or len(prefix) == len(order):
                break
            prefix_length *= 2
        indices_per_image.append(prefix[keep_indices[:max_count]])
    padded_indices = pad_rows(pad_sequence(indices_per_image, batch_first=True), 1)
    keep_counts = torch.tensor([len(indices) for indices in indices_per_image])
    return padded_indices, torch.arange(padded_indices.shape[1]) < keep_counts[:, None]


@torch.library.custom_op("hf_sfod::compute_nms_mask", mutates_args=())
def compute_nms_mask(boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int) -> Tensor:
    """Return `(batch_size, box_count)`, true for the best `max_count` survivors. A score of -inf marks padding.

    This is an operator so that the ONNX export can translate it to NonMaxSuppression.
    """
    candidates, groups = Boxes(boxes, scores > -torch.inf), torch.zeros_like(scores, dtype=torch.long)
    keep_indices, keep_mask = _apply_nms_per_image(candidates, scores, groups, iou_threshold, max_count)
    return groups.scatter_add(1, keep_indices, keep_mask.long()).bool()


@compute_nms_mask.register_fake
def _create_fake_nms_mask(boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


def _apply_nms_for_onnx(
    candidates: Boxes, scores: Tensor, groups: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    # Each group is shifted to a coordinate range that no other group overlaps. The boxes are clipped at 0.
    boxes = torch.where(candidates.mask[..., None], candidates.boxes, 0)
    boxes = boxes + groups[..., None] * (boxes.amax(dim=(1, 2), keepdim=True) + 1)
    keep_mask = compute_nms_mask(boxes, torch.where(candidates.mask, scores, -torch.inf), iou_threshold, max_count)
    keep_indices = torch.where(keep_mask, scores, -torch.inf).topk(min(max_count, scores.shape[1]), dim=1).indices
    return keep_indices, keep_mask.gather(1, keep_indices)


def _find_overlaps(
    boxes: Tensor, groups: Tensor, first_indices: Tensor, second_indices: Tensor, iou_threshold: float
) -> Tensor:
    """Return `(batch_size, first_count, second_count)`, true for the pairs of one group above `iou_threshold`."""
    iou = compute_pairwise_iou(gather_rows(boxes, first_indices), gather_rows(boxes, second_indices))
    is_same_group = groups.gather(1, first_indices)[:, :, None] == groups.gather(1, second_indices)[:, None, :]
    return (iou > iou_threshold) & is_same_group


def _find_fixed_point(overlaps: Tensor, valid_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat keep ← valid ∧ (keep · M = 0), where M is the upper triangle of `overlaps`. Its fixed point is greedy NMS.

    Returns:
        The keep mask `(batch_size, box_count)`, and per image whether the last iteration still changed it.
    """
    # The products are counts that are only compared with 0, so half precision is exact.
    dtype = torch.float16 if overlaps.is_cuda else torch.float32
    suppression_matrix = overlaps.triu(diagonal=1).to(dtype)
    valid = keep = valid_mask[:, None].to(dtype)
    with disable_autocast(overlaps):
        while True:
            for _ in range(ITERATION_COUNT):
                previous_keep, keep = keep, torch.baddbmm(valid, keep, suppression_matrix, alpha=-1).relu()
            has_changed = (keep != previous_keep)[:, 0].any(dim=1)
            if is_static(overlaps) or not has_changed.any():
                return keep[:, 0] > 0, has_changed


def _apply_nms_in_blocks(
    candidates: Boxes, scores: Tensor, groups: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    """Suppress each block of the sorted boxes with the survivors so far, and then within the block."""
    order = torch.where(candidates.mask, scores, -torch.inf).argsort(dim=1, descending=True, stable=True)
    if not is_static(scores):
        order = order[:, : max(int(candidates.mask.sum(dim=1).max()), 1)]
    keep_indices, keep_mask = order[:, :0], candidates.mask[:, :0]
    is_unconverged = torch.zeros_like(candidates.mask[:, 0])
    for block_number, block_indices in enumerate(order.split(BLOCK_SIZE, dim=1)):
        valid_mask = candidates.mask.gather(1, block_indices)
        if block_number:
            overlaps = _find_overlaps(candidates.boxes, groups, keep_indices, block_indices, iou_threshold)
            valid_mask = valid_mask & ~(overlaps & keep_mask[..., None]).any(dim=1)
        overlaps = _find_overlaps(candidates.boxes, groups, block_indices, block_indices, iou_threshold)
        block_keep_mask, has_changed = _find_fixed_point(overlaps, valid_mask)
        is_unconverged = is_unconverged | (has_changed & (keep_mask.sum(dim=1) < max_count))

        keep_indices = torch.cat([keep_indices, block_indices], dim=1)
        keep_mask = torch.cat([keep_mask, block_keep_mask], dim=1)
        survivors = find_true_indices(keep_mask, max_count)
        keep_indices, keep_mask = keep_indices.gather(1, survivors), keep_mask.gather(1, survivors)
        if not is_static(scores) and keep_mask.sum(dim=1).min() == max_count:
            break
    record_unconverged_nms(is_unconverged.sum())
    return keep_indices, keep_mask

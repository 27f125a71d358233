"""The region proposal network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_sfod.box_ops import clip_boxes, decode_boxes, encode_boxes, is_larger_than, match_boxes, subsample_labels
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.features import ImageFeatures
from hf_sfod.models.faster_rcnn.layers import FusedConv, linear
from hf_sfod.models.faster_rcnn.roi_losses import MIN_SOFT_LABEL_SCORE
from hf_sfod.nms import apply_nms
from hf_sfod.structures import Boxes, Targets
from hf_sfod.utils.tensors import compute_masked_sum, gather_rows, get_constant

# Objectness is binary: a soft label above this score is an object, and a weaker one is ignored.
MIN_OBJECT_SCORE = 0.5


def _gather_patches(features: ImageFeatures, positions: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Return the features around `positions` `(batch_size, count)`, and which of them lie on the feature map.

    Returns:
        `(batch_size * count, side, side, channels)` and `(batch_size * count, side, side)`, with side = 2 * radius + 1.
    """
    batch_size, position_count = features.flat_features.shape[:2]
    levels = get_constant([tuple(level) for level in features.levels], positions)
    level_indices = (positions[..., None] >= levels[:, 0]).sum(dim=2) - 1
    starts, heights, widths, _ = levels[level_indices][..., None, None].unbind(2)
    offsets = torch.arange(-radius, radius + 1, device=positions.device)
    level_positions = positions[..., None, None] - starts
    y = level_positions // widths + offsets[:, None]
    x = level_positions % widths + offsets
    inside_mask = (y >= 0) & (y < heights) & (x >= 0) & (x < widths)

    image_starts = torch.arange(batch_size, device=positions.device)[:, None, None, None] * position_count
    indices = ((starts + y * widths + x) * inside_mask + image_starts).flatten(0, 1)
    patches = features.flat_features.flatten(0, 1).index_select(0, indices.flatten())
    return patches.unflatten(0, indices.shape), inside_mask.flatten(0, 1)


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: FasterRcnnConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.anchors_per_position = len(config.anchor_sizes[0]) * len(config.anchor_ratios)
        self.convs: Any = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(config.rpn_convs))
        self.objectness = nn.Conv2d(channels, self.anchors_per_position, 1)
        self.deltas = nn.Conv2d(channels, 4 * self.anchors_per_position, 1)

    def _fuse_output_layers(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of both output layers as one, which reads the hidden map once."""
        layers: list[Any] = [self.objectness, self.deltas]
        return torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split the fused layer's outputs into objectness `(..., anchors_per_position)` and deltas `(..., 4)`."""
        outputs, anchor_count = outputs.float(), self.anchors_per_position
        return outputs[..., :anchor_count], outputs[..., anchor_count:].unflatten(-1, (anchor_count, 4))

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return objectness `(batch_size, anchor_count)` and deltas `(batch_size, anchor_count, 4)`."""
        weight, bias = self._fuse_output_layers()
        convs, outputs = [FusedConv(conv) for conv in self.convs], []
        for hidden in feature_maps:
            for conv in convs:
                hidden = conv(hidden)
            outputs.append(F.conv2d(hidden, weight, bias).flatten(2).transpose(1, 2))
        objectness, deltas = self._split_outputs(torch.cat(outputs, dim=1))
        return objectness.flatten(1), deltas.flatten(1, 2)

    def score_anchors(self, features: ImageFeatures, anchor_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return `forward`'s outputs at `anchor_indices` `(batch_size, count)`, from their receptive fields alone.

        Only sampled anchors carry gradient, so the backward pass skips nearly all of the feature map.
        """
        patches, inside_mask = _gather_patches(features, anchor_indices // self.anchors_per_position, len(self.convs))
        *inner_convs, last_conv = self.convs
        for conv in inner_convs:
            hidden = F.conv2d((patches * inside_mask[..., None]).permute(0, 3, 1, 2), conv.weight, conv.bias)
            patches, inside_mask = hidden.relu().permute(0, 2, 3, 1), inside_mask[:, 1:-1, 1:-1]
        patches = (patches * inside_mask[..., None]).flatten(1)
        hidden = linear(patches, last_conv.weight.permute(0, 2, 3, 1).flatten(1), last_conv.bias).relu()
        weight, bias = self._fuse_output_layers()
        objectness, deltas = self._split_outputs(F.linear(hidden, weight.flatten(1), bias))

        cell_indices = (anchor_indices % self.anchors_per_position).reshape(-1, 1)
        objectness, deltas = objectness.gather(1, cell_indices), gather_rows(deltas, cell_indices)
        return objectness.reshape(anchor_indices.shape), deltas.reshape(*anchor_indices.shape, 4)

    def propose(self, features: ImageFeatures, count_before_nms: int, count_after_nms: int) -> Boxes:
        """Return each image's best boxes by descending objectness. `count_before_nms` applies per level."""
        anchor_indices, level_indices = [], []
        for level_index, level in enumerate(features.levels):
            start = level.start * self.anchors_per_position
            anchor_count = level.height * level.width * self.anchors_per_position
            level_objectness = features.objectness[:, start : start + anchor_count]
            anchor_indices.append(level_objectness.topk(min(anchor_count, count_before_nms), dim=1).indices + start)
            level_indices.append(torch.full_like(anchor_indices[-1], level_index))
        indices = torch.cat(anchor_indices, dim=1)
        boxes = decode_boxes(features.anchors[indices], gather_rows(features.anchor_deltas, indices))
        boxes = clip_boxes(boxes, features.image_sizes)
        objectness = features.objectness.gather(1, indices)
        valid_mask = is_larger_than(boxes, self.config.min_proposal_size)
        if self.config.rpn_score_threshold:
            valid_mask = valid_mask & (objectness.sigmoid() >= self.config.rpn_score_threshold)

        keep_indices, keep_mask = apply_nms(
            Boxes(boxes, valid_mask),
            objectness,
            torch.cat(level_indices, dim=1),
            self.config.rpn_nms_iou,
            count_after_nms,
        )
        return Boxes(torch.where(keep_mask[..., None], gather_rows(boxes, keep_indices), 0), keep_mask)

    def compute_losses(self, features: ImageFeatures, targets: Targets, seeds: Tensor) -> dict[str, Tensor]:
        """Return the objectness and box losses, each `(batch_size,)`."""
        config = self.config
        if targets.scores is not None:
            ignore_mask = ~(targets.object_mask & (targets.scores > MIN_OBJECT_SCORE))
            targets = replace(targets[targets.scores > MIN_SOFT_LABEL_SCORE], ignore_mask=ignore_mask)
        positive_mask, negative_mask, matched_indices = match_boxes(
            features.anchors, targets, config.rpn_negative_iou, config.rpn_positive_iou, allow_low_quality_matches=True
        )
        sampled_indices, valid_mask, is_object = subsample_labels(
            positive_mask, negative_mask, config.rpn_samples, config.rpn_positive_fraction, seeds
        )
        matched_boxes = gather_rows(targets.boxes, matched_indices.gather(1, sampled_indices))
        target_deltas = encode_boxes(features.anchors[sampled_indices], matched_boxes)
        target_deltas = torch.where(is_object[..., None], target_deltas, 0)

        objectness, deltas = self.score_anchors(features, sampled_indices)
        objectness_losses = F.binary_cross_entropy_with_logits(objectness, is_object.float(), reduction="none")
        box_losses = F.smooth_l1_loss(deltas, target_deltas, beta=config.rpn_smooth_l1_beta, reduction="none")
        return {
            "rpn_objectness": compute_masked_sum(objectness_losses, valid_mask) / config.rpn_samples,
            "rpn_box": compute_masked_sum(box_losses.sum(dim=2), is_object) / config.rpn_samples,
        }

"""Anchor boxes, in the order of the RPN's outputs: level, row, column, size, aspect ratio."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.features import Level
from hf_sfod.utils.tensors import cache_on_device, get_constant


@cache_on_device
def _build_anchors(
    levels: tuple[Level, ...],
    sizes_per_level: tuple[tuple[float, ...], ...],
    aspect_ratios: tuple[float, ...],
    padded_size: tuple[int, int] | None,
    device: torch.device,
) -> Tensor:
    """`padded_size` selects torchvision's convention: integer coordinates, spaced by padded size // map size."""
    anchors = []
    for level, sizes in zip(levels, sizes_per_level, strict=True):
        stride_y = stride_x = level.stride
        if padded_size is not None:
            stride_y, stride_x = padded_size[0] // level.height, padded_size[1] // level.width
        rows = torch.arange(level.height, device=device, dtype=torch.float32) * stride_y
        columns = torch.arange(level.width, device=device, dtype=torch.float32) * stride_x
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        centers = torch.stack([x, y, x, y], dim=-1).reshape(-1, 1, 4)

        half_sizes = [(size / ratio**0.5 / 2, size * ratio**0.5 / 2) for size in sizes for ratio in aspect_ratios]
        cell_anchors = get_constant([(-width, -height, width, height) for width, height in half_sizes], centers)
        anchors.append((centers + (cell_anchors if padded_size is None else cell_anchors.round())).reshape(-1, 4))
    return torch.cat(anchors)


def get_anchors(config: FasterRcnnConfig, levels: Sequence[Level], pixels: Tensor) -> Tensor:
    """Return `(anchor_count, 4)` for the padded `pixels` `(..., height, width)`, cached on their device."""
    padded_size = (pixels.shape[-2], pixels.shape[-1]) if config.round_anchors else None
    sizes_per_level = tuple(tuple(sizes) for sizes in config.anchor_sizes)
    return _build_anchors(tuple(levels), sizes_per_level, tuple(config.anchor_ratios), padded_size, pixels.device)

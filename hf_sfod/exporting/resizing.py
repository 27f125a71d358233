"""The image processor's resizing, in operators that ONNX has."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Pillow's filter weights are fixed-point numbers with 22 fractional bits.
FIXED_POINT_ONE = 2**22
# "pillow" and "torch_uint8" are antialiased and round to 8 bits after each axis. "torchvision" interpolates floats.
CONVENTIONS = ("pillow", "torch_uint8", "torchvision")


def _compute_int16_scale(max_weight: Tensor) -> Tensor:
    """Return the fixed-point scale of torch's uint8 filter: the largest power of 2 with which its weights fit int16."""
    scales = torch.tensor([2**exponent for exponent in range(FIXED_POINT_ONE.bit_length())])
    return (scales * (scales * max_weight + 0.5 < 2**15)).max()


def _resample_axis(pixels: Tensor, dim: int, output_length: int, convention: str) -> Tensor:
    """Apply the antialiased bilinear filter along `dim` of int32 `pixels`, bit for bit."""
    input_length = pixels.shape[dim]
    # Input pixels are `2 * output_length` units apart and output pixels `2 * input_length`, so distances are integers.
    radius = 2 * torch.sym_max(input_length, output_length)
    centers = (2 * torch.arange(output_length)[:, None] + 1) * input_length
    first_taps = (centers + (output_length - radius)).clamp(min=0) // (2 * output_length)
    taps = first_taps + torch.arange(radius // output_length + 1)
    distances = ((2 * taps + 1) * output_length - centers).abs()
    triangle_weights = (-distances + radius).clamp(min=0) * (taps < input_length)
    weight_sums = triangle_weights.sum(dim=1, keepdim=True)
    scale = torch.tensor(FIXED_POINT_ONE)
    if convention == "torch_uint8":
        scale = _compute_int16_scale((triangle_weights / weight_sums).max())
    weights = ((2 * scale * triangle_weights + weight_sums) // (2 * weight_sums)).int()

    tap_pixels = pixels.index_select(dim, taps.clamp(max=input_length - 1).flatten()).unflatten(dim, taps.shape)
    weighted_pixels = tap_pixels * weights.reshape(*taps.shape, *(1 for _ in pixels.shape[dim + 1 :]))
    return (weighted_pixels.sum(dim=dim + 1, dtype=torch.int32) + scale.int() // 2) // scale.int()


def resize_images(images: Tensor, size: Sequence[int], convention: str) -> Tensor:
    """Return the processor's resized pixels `(batch_size, 3, *size)` from 0 to 1, if Pillow resizes the width first.

    Args:
        images: uint8 `(batch_size, height, width, 3)`.
        convention: one of `CONVENTIONS`.
    """
    if convention == "torchvision":
        return F.interpolate(images.float().permute(0, 3, 1, 2) / 255, tuple(size), mode="bilinear")
    height, width = size
    pixels = _resample_axis(_resample_axis(images.int(), 2, width, convention), 1, height, convention)
    return pixels.permute(0, 3, 1, 2).float() / 255


def compute_shortest_edge_sides(sides: Tensor, shortest_edge: int, longest_edge: int | None) -> Tensor:
    """transformers' `get_size_with_aspect_ratio` for a `(2,)` tensor, with the same floating-point operations."""
    sides = sides.double()
    short_side, long_side = sides.min(), sides.max()
    exact_edge = torch.tensor(shortest_edge, dtype=torch.float64)
    if longest_edge is not None:
        exceeds_limit = long_side / short_side * shortest_edge > longest_edge
        exact_edge = torch.where(exceeds_limit, longest_edge * short_side / long_side, exact_edge)
    resized_sides = torch.where(sides == short_side, exact_edge.round(), exact_edge * long_side / short_side)
    is_unchanged = short_side == exact_edge.round()
    return torch.where(is_unchanged, sides, resized_sides).long().clamp(min=1)

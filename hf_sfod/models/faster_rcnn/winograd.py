"""3×3 convolution on a CPU by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

It needs 36 multiplications per 4×4 output tile and channel pair, where the direct form needs 144. PyTorch's CPU
backend has no such kernel for float32. The result differs from `F.conv2d` by about 3e-6, relative.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from hf_sfod.utils.static_shapes import skips_masked_rows
from hf_sfod.utils.tensors import cache_on_device

INPUT_TILE, OUTPUT_TILE = 6, 4
# Below these, the transforms cost more than the multiplications that they save.
MIN_CHANNELS, MIN_POSITIONS = 128, 640
# Tiles times channels per pass, so that the transformed tiles stay in the cache.
CHUNK_ELEMENTS = 2**17

_INPUT_MATRIX = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_WEIGHT_MATRIX = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT_MATRIX = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


@cache_on_device
def _get_transform(matrix: tuple[tuple[float, ...], ...], dtype: torch.dtype) -> Tensor:
    """Return the matrix that applies `matrix` along both axes of a flattened tile."""
    axis_transform = torch.tensor(matrix, dtype=torch.float64)
    return torch.kron(axis_transform, axis_transform).to(dtype)


def _index_tiles(shape: torch.Size, tile_size: int) -> Tensor:
    """Return `(tile_size ** 2, tile_count)`: each tile pixel's row, which is one past the last outside the map."""
    batch_size, _, height, width = shape
    offsets = torch.arange(tile_size)[:, None] - (tile_size - OUTPUT_TILE) // 2
    y = (offsets + torch.arange(0, height, OUTPUT_TILE))[:, None, None, :, None]
    x = (offsets + torch.arange(0, width, OUTPUT_TILE))[None, :, None, None, :]
    row_indices = (torch.arange(batch_size)[:, None, None] * height + y) * width + x
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return torch.where(is_inside, row_indices, batch_size * height * width).reshape(tile_size**2, -1)


def _iterate_tile_chunks(shape: torch.Size) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the flat row indices of the input tiles and of the output tiles."""
    chunk_size = max(CHUNK_ELEMENTS // shape[1], 1)
    input_chunks, output_chunks = (_index_tiles(shape, size).split(chunk_size, 1) for size in (INPUT_TILE, OUTPUT_TILE))
    for input_indices, output_indices in zip(input_chunks, output_chunks):
        yield input_indices.flatten(), output_indices.flatten()


def _to_rows(feature_map: Tensor) -> Tensor:
    """Return a row per position, and a final row of zeros."""
    return F.pad(feature_map.permute(0, 2, 3, 1).flatten(0, 2), (0, 0, 0, 1))


def _to_feature_map(rows: Tensor, shape: torch.Size) -> Tensor:
    """Drop the final row, and return a channels-last tensor that autograd does not track as a view."""
    batch_size, _, height, width = shape
    return rows[:-1].view(batch_size, height, width, -1).permute(0, 3, 1, 2).detach()


def _transform_tiles(transform: Tensor, tiles: Tensor) -> Tensor:
    """Apply `transform` to `tiles`, whose outermost axis is the tile's pixels, to give `(pixels, tiles, channels)`."""
    return (transform @ tiles.view(transform.shape[1], -1)).view(len(transform), -1, tiles.shape[-1])


class _WinogradConvolution(torch.autograd.Function):
    """The backward pass transforms the input again, because the transformed tiles are 2.25 times its size."""

    @staticmethod
    def forward(ctx: Any, feature_map: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(feature_map, weight)
        input_transform, output_transform = (_get_transform(m, weight.dtype) for m in (_INPUT_MATRIX, _OUTPUT_MATRIX))
        rows = _to_rows(feature_map)
        output_rows = rows.new_empty(len(rows), weight.shape[2])
        for input_indices, output_indices in _iterate_tile_chunks(feature_map.shape):
            products = _transform_tiles(input_transform, rows.index_select(0, input_indices)) @ weight
            output_rows.index_copy_(0, output_indices, _transform_tiles(output_transform, products).flatten(0, 1))
        return _to_feature_map(output_rows, feature_map.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        feature_map, weight = ctx.saved_tensors
        input_transform, output_transform = (_get_transform(m, weight.dtype) for m in (_INPUT_MATRIX, _OUTPUT_MATRIX))
        needs_input_gradient, needs_weight_gradient = ctx.needs_input_grad
        rows, output_gradient_rows = _to_rows(feature_map), _to_rows(output_gradient)
        gradient_rows = torch.zeros_like(rows)
        weight_gradient: Tensor | None = None
        for input_indices, output_indices in _iterate_tile_chunks(feature_map.shape):
            gradients = _transform_tiles(output_transform.T, output_gradient_rows.index_select(0, output_indices))
            if needs_weight_gradient:
                tiles = _transform_tiles(input_transform, rows.index_select(0, input_indices)).transpose(1, 2)
                if weight_gradient is None:
                    weight_gradient = tiles @ gradients
                else:
                    weight_gradient.baddbmm_(tiles, gradients)
            if needs_input_gradient:
                tile_gradients = _transform_tiles(input_transform.T, gradients @ weight.transpose(1, 2))
                gradient_rows.index_add_(0, input_indices, tile_gradients.flatten(0, 1))
        return _to_feature_map(gradient_rows, feature_map.shape) if needs_input_gradient else None, weight_gradient


def is_winograd_faster(conv: nn.Conv2d, feature_map: Tensor) -> bool:
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    return (
        skips_masked_rows(feature_map)
        and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
        and feature_map.dtype.itemsize >= 4
        and not torch.is_autocast_enabled("cpu")
        and conv.in_channels >= MIN_CHANNELS
        and feature_map.numel() >= MIN_POSITIONS * conv.in_channels
    )


def transform_weight(weight: Tensor) -> Tensor:
    """Turn a weight `(out_channels, in_channels, 3, 3)` into `(36, in_channels, out_channels)`."""
    return _transform_tiles(_get_transform(_WEIGHT_MATRIX, weight.dtype), weight.permute(2, 3, 1, 0).contiguous())


def convolve_winograd(feature_map: Tensor, transformed_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.conv2d` with padding 1, for a weight from `transform_weight`."""
    output = _WinogradConvolution.apply(feature_map, transformed_weight)
    return output if bias is None else output.add_(bias[:, None, None])

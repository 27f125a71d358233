"""RoIAlign on flat features, as a sparse sum on a CPU and as dense operators with static shapes elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import ops

from hf_sfod.box_ops import compute_areas
from hf_sfod.models.faster_rcnn.features import Level
from hf_sfod.utils.static_shapes import skips_masked_rows

# The intermediate product of the matrix form has `bins × map side × channels` values per region.
MATMUL_REGION_COUNT = 384
# Tensor cores need the contracted dimension to be a multiple of this.
MATMUL_ALIGNMENT = 8
# Adaptive sampling spaces its points more than half a cell apart, so at most this many contribute to one cell.
MAX_SAMPLES_PER_CELL = 5
OUTSIDE_COORDINATE = -1e4


class PoolingGrid(NamedTuple):
    size: int  # bins per axis
    sampling_ratio: int  # samples per bin and axis, or 0 for about one per cell
    aligned: bool
    step: int = 1  # only every `step`-th bin along each axis is computed


def assign_levels(boxes: Tensor, levels: Sequence[Level]) -> Tensor:
    """Return the level from which each box is pooled: a box of 224 pixels belongs to stride 16 (FPN, Eq. 1)."""
    strides = 16 * compute_areas(boxes).sqrt() / 224
    return torch.log2(strides / levels[0].stride + 1e-8).floor().clamp(0, len(levels) - 1).long()


def _convert_to_cells(boxes: Tensor, stride: Tensor | int, grid: PoolingGrid) -> tuple[Tensor, Tensor]:
    """Return the boxes' starts and bin lengths in feature map cells, each `(..., 2)` as x and y."""
    corners = boxes / stride - (0.5 if grid.aligned else 0.0)
    lengths = (corners[..., 2:] - corners[..., :2]).clamp(min=0 if grid.aligned else 1)
    return corners[..., :2], lengths / grid.size


def _count_samples(bin_lengths: Tensor, grid: PoolingGrid) -> Tensor:
    return torch.full_like(bin_lengths, grid.sampling_ratio) if grid.sampling_ratio else bin_lengths.ceil()


def _compute_sparse_taps(
    starts: Tensor, bin_lengths: Tensor, cell_counts: Tensor, grid: PoolingGrid
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis, return each bin's first cell, its count of cells, and their weights."""
    starts, bin_lengths, cell_counts = (values[:, None, None] for values in (starts, bin_lengths, cell_counts))
    sample_counts = _count_samples(bin_lengths, grid)
    sample_indices = torch.arange(max(int(sample_counts.max()), 1))
    divisors = sample_counts.clamp(min=1)
    bin_indices = torch.arange(0, grid.size, grid.step)[:, None]
    points = starts + bin_indices * bin_lengths + (sample_indices + 0.5) * bin_lengths / divisors
    sample_weights = ((sample_indices < sample_counts) & (points >= -1) & (points <= cell_counts)) / divisors

    points = points.clamp(min=0).minimum(cell_counts - 1)
    first_cells = points[..., :1].floor()
    offsets = (points - first_cells) * (sample_weights > 0)
    lower_offsets = offsets.long()
    fractions = offsets - lower_offsets
    tap_counts = offsets.amax(dim=-1).ceil().long() + 1
    weights = points.new_zeros(*tap_counts.shape, int(tap_counts.max()) + 1)
    weights.scatter_add_(-1, lower_offsets, sample_weights * (1 - fractions))
    weights.scatter_add_(-1, lower_offsets + 1, sample_weights * fractions)
    return first_cells[..., 0].long(), tap_counts, weights


def _pool_as_sparse_sum(flat_features: Tensor, levels: Sequence[Level], boxes: Tensor, grid: PoolingGrid) -> Tensor:
    """Each bin is a weighted sum of a few feature rows, which `embedding_bag` computes on all threads."""
    batch_size, box_count = boxes.shape[:2]
    boxes = boxes.flatten(0, 1)
    level_starts, heights, widths, strides = torch.tensor(levels)[assign_levels(boxes, levels)].unbind(1)
    level_starts = level_starts + torch.arange(batch_size).repeat_interleave(box_count) * flat_features.shape[1]
    starts, bin_lengths = _convert_to_cells(boxes, strides[:, None], grid)
    first_rows, row_counts, row_weights = _compute_sparse_taps(starts[:, 1], bin_lengths[:, 1], heights, grid)
    first_columns, column_counts, column_weights = _compute_sparse_taps(starts[:, 0], bin_lengths[:, 0], widths, grid)

    bin_count = first_rows.shape[1]
    tap_counts = (row_counts[:, :, None] * column_counts[:, None, :]).flatten()
    bag_offsets = tap_counts.cumsum(0) - tap_counts
    bag_indices = torch.repeat_interleave(tap_counts)

    def expand_to_taps(values_per_bin: Tensor) -> Tensor:
        return values_per_bin.expand(-1, bin_count, bin_count).flatten().index_select(0, bag_indices)

    tap_indices = torch.arange(len(bag_indices)) - bag_offsets.index_select(0, bag_indices)
    columns_per_tap = expand_to_taps(column_counts[:, None, :])
    row_offsets = tap_indices.div(columns_per_tap, rounding_mode="trunc")
    column_offsets = tap_indices - row_offsets * columns_per_tap
    first_positions = (level_starts[:, None] + first_rows * widths[:, None])[:, :, None] + first_columns[:, None, :]
    positions = expand_to_taps(first_positions) + row_offsets * expand_to_taps(widths[:, None, None]) + column_offsets

    axis_bin_indices = torch.arange(first_rows.numel()).view_as(first_rows)
    row_weight_starts = expand_to_taps(axis_bin_indices[:, :, None] * row_weights.shape[-1])
    column_weight_starts = expand_to_taps(axis_bin_indices[:, None, :] * column_weights.shape[-1])
    weights = row_weights.take(row_weight_starts + row_offsets)
    weights *= column_weights.take(column_weight_starts + column_offsets)
    rows = flat_features.flatten(0, 1).to(boxes.dtype)
    pooled = F.embedding_bag(positions, rows, bag_offsets, mode="sum", per_sample_weights=weights)
    return pooled.view(len(boxes), bin_count, bin_count, -1).to(flat_features.dtype)


def _compute_dense_weights(starts: Tensor, bin_lengths: Tensor, cell_count: int, grid: PoolingGrid) -> Tensor:
    """Along one axis, return each bin's weight for each cell: `(batch_size, box_count, bin_count, cell_count)`."""
    device = starts.device
    starts, bin_lengths = starts[..., None, None, None], bin_lengths[..., None, None, None]
    sample_counts = _count_samples(bin_lengths, grid)
    divisors = sample_counts.clamp(min=1)
    spacings = bin_lengths / divisors
    bin_starts = starts + torch.arange(0, grid.size, grid.step, device=device)[:, None, None] * bin_lengths
    cells = torch.arange(cell_count, device=device)[:, None]
    sample_indices = torch.arange(grid.sampling_ratio or MAX_SAMPLES_PER_CELL, device=device)
    if not grid.sampling_ratio:  # begin at the last sample before the cell's bilinear support
        first_samples = ((cells - 1 - bin_starts) / spacings.clamp(min=1e-6) - 0.5).floor().clamp(min=0)
        sample_indices = sample_indices + first_samples
    points = bin_starts + (sample_indices + 0.5) * spacings
    is_sampled = (sample_indices < sample_counts) & (points >= -1) & (points <= cell_count)
    bilinear_weights = (1 - (points.clamp(0, cell_count - 1) - cells).abs()).clamp(min=0)
    return (bilinear_weights * is_sampled).sum(dim=-1) / divisors[..., 0]


def _pool_as_matrix_products(flat_features: Tensor, level: Level, boxes: Tensor, grid: PoolingGrid) -> Tensor:
    """Bilinear weights are separable, so pooling from one map is a matrix product per axis, and needs no atomics."""
    batch_size, channel_count = flat_features.shape[0], flat_features.shape[2]
    feature_maps = flat_features[:, : level.height * level.width].unflatten(1, (level.height, level.width))
    starts, bin_lengths = _convert_to_cells(boxes, level.stride, grid)
    axis_weights = []
    for axis, cell_count in ((1, level.height), (0, level.width)):
        weights = _compute_dense_weights(starts[..., axis], bin_lengths[..., axis], cell_count, grid)
        axis_weights.append(F.pad(weights.to(flat_features.dtype), (0, -cell_count % MATMUL_ALIGNMENT)))
    feature_maps = F.pad(feature_maps, (0, 0, 0, -level.width % MATMUL_ALIGNMENT, 0, -level.height % MATMUL_ALIGNMENT))

    # Contracting the longer axis first leaves the smaller intermediate product.
    is_transposed = level.width > level.height
    if is_transposed:
        feature_maps, axis_weights = feature_maps.transpose(1, 2), axis_weights[::-1]
    flat_maps, bin_count = feature_maps.flatten(2), axis_weights[0].shape[2]
    chunks = []
    for first_weights, second_weights in zip(*(weights.split(MATMUL_REGION_COUNT, dim=1) for weights in axis_weights)):
        partial = first_weights.flatten(1, 2) @ flat_maps
        partial = partial.reshape(batch_size, -1, bin_count, feature_maps.shape[2], channel_count)
        pooled = second_weights[:, :, None] @ partial
        chunks.append(pooled.transpose(2, 3) if is_transposed else pooled)
    return torch.cat(chunks, dim=1).flatten(0, 1)


def _pool_with_torchvision(flat_features: Tensor, levels: Sequence[Level], boxes: Tensor, grid: PoolingGrid) -> Tensor:
    """Pool every box from every level, after moving the other levels' boxes outside the map, where they give zeros."""
    batch_size, box_count = boxes.shape[:2]
    image_indices = torch.arange(batch_size, device=boxes.device)[:, None, None].expand(-1, box_count, 1)
    assigned_levels = assign_levels(boxes, levels)[..., None]
    level_sizes = [level.height * level.width for level in levels]
    # One split, rather than a slice per level, so that the backward pass fills no zeros per level.
    level_features = flat_features.split([*level_sizes, flat_features.shape[1] - sum(level_sizes)], dim=1)
    total = None
    for index, (level, features) in enumerate(zip(levels, level_features)):
        feature_maps = features.transpose(1, 2).unflatten(2, (level.height, level.width))
        feature_maps = feature_maps.to(boxes.dtype, memory_format=torch.contiguous_format)
        level_boxes = torch.where(assigned_levels == index, boxes, OUTSIDE_COORDINATE)
        rois = torch.cat([image_indices.to(boxes.dtype), level_boxes], dim=2).flatten(0, 1)
        pooled = ops.roi_align(feature_maps, rois, grid.size, 1 / level.stride, grid.sampling_ratio, grid.aligned)
        total = pooled if total is None else total + pooled
    assert total is not None
    return total[:, :, :: grid.step, :: grid.step].permute(0, 2, 3, 1).to(flat_features.dtype)


def roi_align(flat_features: Tensor, levels: Sequence[Level], boxes: Tensor, grid: PoolingGrid) -> Tensor:
    """Pool each box from its level into `(batch_size * box_count, bin_count, bin_count, channels)`.

    Args:
        flat_features: `(batch_size, position_count, channels)`, laid out as `levels` says.
        boxes: `(batch_size, box_count, 4)`.
    """
    if skips_masked_rows(boxes) and boxes.shape[1]:
        return _pool_as_sparse_sum(flat_features, levels, boxes, grid)
    # The exporter translates torchvision's operator to ONNX's RoiAlign.
    if len(levels) == 1 and not torch.onnx.is_in_onnx_export() and boxes.shape[1]:
        return _pool_as_matrix_products(flat_features, levels[0], boxes, grid)
    return _pool_with_torchvision(flat_features, levels, boxes, grid)

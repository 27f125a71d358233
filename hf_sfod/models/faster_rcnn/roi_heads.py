"""The RoI heads, which turn boxes into embeddings."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.features import ImageFeatures
from hf_sfod.models.faster_rcnn.layers import ConvNorm, fuse_conv_bn, linear
from hf_sfod.models.faster_rcnn.resnet import FusedBlock, move_stride_to_1x1
from hf_sfod.models.faster_rcnn.roi_align import PoolingGrid, roi_align
from hf_sfod.structures import Boxes
from hf_sfod.utils.static_shapes import skips_masked_rows

# Regions per pass through res5 on a CPU, so that their activations stay in the cache.
CPU_CHUNK_SIZE = 64


def pool_regions(
    config: FasterRcnnConfig, features: ImageFeatures, flat_features: Tensor, boxes: Tensor, step: int = 1
) -> Tensor:
    """Apply the config's RoIAlign to `flat_features`, which has the levels of `features`."""
    grid = PoolingGrid(config.roi_size, config.roi_sampling_ratio, config.roi_aligned, step)
    return roi_align(flat_features, features.levels[: len(config.feature_strides)], boxes, grid)


def _iterate_chunks(features: ImageFeatures, boxes: Boxes, chunk_size: int) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Yield pooling features with their boxes: the entire batch or, on a CPU, chunks of each image's valid boxes."""
    if not skips_masked_rows(boxes.boxes):
        yield features.pooling_features, torch.where(boxes.mask[..., None], boxes.boxes, 0)
        return
    # Splitting a batch of one would cost the backward pass a copy.
    splits = [projection.split(1) if len(boxes) > 1 else [projection] for projection in features.pooling_features]
    for image_boxes, *projections in zip(boxes, *splits):
        for chunk in image_boxes[None].split(chunk_size, dim=1):
            yield projections, chunk


def _restore_padding(embeddings: Tensor, boxes: Boxes) -> Tensor:
    """Arrange the rows that were computed for `_iterate_chunks` as `(batch_size, box_count, embedding_size)`."""
    padded_shape = (*boxes.mask.shape, embeddings.shape[1])
    if embeddings.shape[0] == boxes.mask.numel():
        return embeddings.reshape(padded_shape)
    return embeddings.new_zeros(padded_shape).index_put((boxes.mask,), embeddings)


def _compute_rectified_mean(feature_maps: Tensor) -> Tensor:
    """ReLU, then the mean over positions. The backward pass needs only a mask, a quarter the size of the values."""
    values = feature_maps.permute(0, 2, 3, 1).flatten(1, 2)
    rectified = values.masked_fill(values <= 0, 0) if values.requires_grad else values.relu_()
    return rectified.sum(dim=1, dtype=torch.float32).div(values.shape[1]).to(values.dtype)


class Res5Head(nn.Module):
    """The ResNet's last stage, then a spatial mean.

    The stage begins with two 1×1 convolutions. They and RoIAlign are linear, so they run once on the feature map
    instead of on every region, and where they have stride 2 only the bins that they would read are pooled.
    """

    def __init__(self, config: FasterRcnnConfig) -> None:
        super().__init__()
        self.config = config
        self.res5: Any = timm.create_model(config.timm_backbone).layer4
        if config.stride_in_1x1:
            move_stride_to_1x1(self.res5)
        self.width = self.res5[-1].conv3.out_channels

    def project_features(self, flat_features: Tensor) -> list[Tensor]:
        """Apply the two 1×1 convolutions without their biases, because a sample outside the map must stay zero."""
        block = self.res5[0]
        layers = [(block.conv1, block.bn1), (block.downsample[0], block.downsample[1])]
        return [linear(flat_features, fuse_conv_bn(conv, norm)[0].flatten(1)) for conv, norm in layers]

    def forward(self, features: ImageFeatures, boxes: Boxes) -> Tensor:
        """Return embeddings `(batch_size, box_count, width)`."""
        first_block, *middle_blocks, last_block = [FusedBlock(block) for block in self.res5]
        input_layers: list[Any] = [first_block.convs[0], first_block.downsample]

        def embed_chunk(projections: list[Tensor], chunk_boxes: Tensor) -> Tensor:
            outputs = []
            for projection, layer in zip(projections, input_layers):
                pooled = pool_regions(self.config, features, projection, chunk_boxes, step=layer.conv.stride[0])
                outputs.append((pooled + layer.bias.to(pooled.dtype)).permute(0, 3, 1, 2))
            hidden, shortcut = outputs
            hidden = first_block.apply_remaining_convs(hidden.relu(), shortcut)
            for block in middle_blocks:
                hidden = block(hidden)
            return _compute_rectified_mean(last_block(hidden, relu=False))

        embeddings, has_full_chunk = [], False
        for projections, chunk_boxes in _iterate_chunks(features, boxes, CPU_CHUNK_SIZE):
            # res5's activations are most of a step's memory, so the backward pass computes them again. The chunks up
            # to the first full one are stored, because they build the transformed weights that the others reuse.
            if has_full_chunk and torch.is_grad_enabled():
                embeddings.append(checkpoint(embed_chunk, projections, chunk_boxes, use_reentrant=False))
            else:
                embeddings.append(embed_chunk(projections, chunk_boxes))
            has_full_chunk = has_full_chunk or chunk_boxes.shape[1] == CPU_CHUNK_SIZE
        return _restore_padding(torch.cat(embeddings), boxes)


class MlpHead(nn.Module):
    """Optional convolutions, then linear layers. The first linear layer reads a region as row, column, channel."""

    def __init__(self, config: FasterRcnnConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.reduce = nn.Linear(channels, config.head_input_channels) if config.head_input_channels else None
        channels = config.head_input_channels or channels
        self.convs = nn.Sequential(*(ConvNorm(channels, channels, 3, True, True) for _ in range(config.head_convs)))
        widths = [channels * config.roi_size**2, *config.head_widths]
        self.layers: Any = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.width = widths[-1]

    def project_features(self, flat_features: Tensor) -> list[Tensor]:
        if self.reduce is None:
            return [flat_features]
        return [linear(flat_features, self.reduce.weight, self.reduce.bias).relu()]

    def forward(self, features: ImageFeatures, boxes: Boxes) -> Tensor:
        """Return embeddings `(batch_size, box_count, width)`."""
        chunks = [
            pool_regions(self.config, features, projections[0], chunk_boxes)
            for projections, chunk_boxes in _iterate_chunks(features, boxes, boxes.mask.shape[1])
        ]
        pooled = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        hidden = self.convs(pooled.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)
        for layer in self.layers:
            hidden = linear(hidden, layer.weight, layer.bias).relu()
        return _restore_padding(hidden, boxes)

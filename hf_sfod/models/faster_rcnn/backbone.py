"""A timm backbone, with an optional feature pyramid network (FPN)."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_sfod.errors import InputError
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.layers import ConvNorm
from hf_sfod.models.faster_rcnn.resnet import is_standard_resnet, move_stride_to_1x1, run_fused_resnet


def create_body(config: FasterRcnnConfig, pretrained: str | None = None) -> Any:
    """Create the timm feature extractor that returns the feature maps of `config.feature_strides`.

    Args:
        pretrained: the timm name of the weights to load, such as `resnet50.tv_in1k`. With None they are random.
    """
    name = config.timm_backbone
    if not timm.is_model(name) or ":" in name:
        raise InputError(f"timm has no backbone {name!r}. `timm.list_models()` lists the valid names.")
    try:
        with torch.device("meta"):
            stages = timm.create_model(name, features_only=True).feature_info.info
        last_index_by_stride = {stage["reduction"]: index for index, stage in enumerate(stages)}
        out_indices = [last_index_by_stride[stride] for stride in config.feature_strides]
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"{name} has no feature maps at strides {config.feature_strides}. Choose a hierarchical backbone, "
            "such as resnet34 or convnext_tiny."
        ) from error
    body = timm.create_model(
        pretrained or name, pretrained=bool(pretrained), features_only=True, out_indices=out_indices
    )
    if config.stride_in_1x1:
        move_stride_to_1x1(body)
    return body


def _get_output_channels(block: nn.Module) -> int:
    convs = [module for module in block.modules() if isinstance(module, nn.Conv2d)]
    return convs[-1].out_channels


def _run_mobilenet(body: Any, pixel_values: Tensor, block_names: Sequence[str]) -> list[Tensor]:
    """Return the outputs of the blocks in `block_names`. timm itself returns only the last block of a stage."""
    hidden = body.act1(body.bn1(body.conv_stem(pixel_values)))
    feature_maps = []
    for stage_index, stage in enumerate(body.blocks):
        for block_index, block in enumerate(stage):
            hidden = block(hidden)
            if f"blocks.{stage_index}.{block_index}" in block_names:
                feature_maps.append(hidden)
    return feature_maps


class FeaturePyramid(nn.Module):
    """The FPN of Lin et al. It appends one subsampled level, which only the RPN uses."""

    def __init__(self, input_channels: Sequence[int], output_channels: int, batch_norm: bool) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(ConvNorm(channels, output_channels, 1, batch_norm) for channels in input_channels)
        self.output = nn.ModuleList(ConvNorm(output_channels, output_channels, 3, batch_norm) for _ in input_channels)

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        merged_maps = [conv(feature_map) for conv, feature_map in zip(self.lateral, feature_maps)]
        for index in reversed(range(len(merged_maps) - 1)):
            size = merged_maps[index].shape[-2:]
            merged_maps[index] += F.interpolate(merged_maps[index + 1], size=size, mode="nearest")
        output_maps = [conv(merged_map) for conv, merged_map in zip(self.output, merged_maps)]
        return [*output_maps, output_maps[-1][:, :, ::2, ::2]]


class Backbone(nn.Module):
    """Computes one feature map for each entry of `strides`, each with `channels` channels."""

    def __init__(self, config: FasterRcnnConfig) -> None:
        super().__init__()
        self.body = create_body(config)
        self.uses_fused_resnet = is_standard_resnet(self.body) and min(config.feature_strides) >= 4
        self.fpn_input_blocks = list(config.fpn_input_blocks)
        if self.fpn_input_blocks:
            body_channels = [_get_output_channels(self.body.get_submodule(name)) for name in self.fpn_input_blocks]
            self.strides = [config.feature_strides[0]] * len(body_channels)
        else:
            body_channels = self.body.feature_info.channels()
            self.strides = list(config.feature_strides)
        self.channels = config.fpn_channels or body_channels[-1]
        self.fpn = None
        if config.fpn_channels:
            self.fpn = FeaturePyramid(body_channels, self.channels, config.fpn_batch_norm)
            self.strides.append(2 * self.strides[-1])

    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        """Return a `(batch_size, channels, height / stride, width / stride)` feature map for each of `strides`.

        Args:
            pixel_values: `(batch_size, 3, height, width)`, normalized.
        """
        if self.uses_fused_resnet:
            feature_maps = run_fused_resnet(self.body, pixel_values)
        elif self.fpn_input_blocks:
            feature_maps = _run_mobilenet(self.body, pixel_values, self.fpn_input_blocks)
        else:
            feature_maps = self.body(pixel_values)
        if str(getattr(self.body, "output_fmt", "")).endswith("NHWC"):
            feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return feature_maps if self.fpn is None else self.fpn(feature_maps)

    def freeze_up_to(self, stride: int) -> None:
        """Disable the gradients of all layers up to and including the feature map of `stride`."""
        # timm flattens some module names, so that `features.8` becomes `features_8`.
        frozen_stage_names = {
            stage["module"].replace(".", "_") for stage in self.body.feature_info.info if stage["reduction"] <= stride
        }
        preceding_parameters: list[nn.Parameter] = []
        for name, module in self.body.named_modules():
            preceding_parameters += module.parameters(recurse=False)
            if name.replace(".", "_") in frozen_stage_names:
                for parameter in (*preceding_parameters, *module.parameters()):
                    parameter.requires_grad_(False)

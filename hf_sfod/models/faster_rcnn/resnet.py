"""The forward pass of timm's standard ResNets, with each frozen BatchNorm fused into its convolution."""

from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from hf_sfod.models.faster_rcnn.layers import FusedConv

_STANDARD_MODULE_TYPES = (
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.MaxPool2d,
    nn.Identity,
    nn.Sequential,
    BasicBlock,
    Bottleneck,
)


def is_standard_resnet(body: nn.Module) -> bool:
    """Whether `body` is a ResNet without a deep stem, attention, anti-aliasing or pooled shortcuts."""
    submodules = list(body.modules())[1:]
    return (
        isinstance(getattr(body, "conv1", None), nn.Conv2d)
        and hasattr(body, "layer1")
        and all(type(module) in _STANDARD_MODULE_TYPES for module in submodules)
    )


def move_stride_to_1x1(network: nn.Module) -> None:
    """Move each bottleneck's stride from its 3×3 convolution to its first 1×1 convolution, as in MSRA's ResNets."""
    for block in network.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride


class FusedBlock:
    """A residual block with fused BatchNorm. It is valid for one forward pass, because it copies the weights."""

    def __init__(self, block: Any) -> None:
        conv_count = 3 if isinstance(block, Bottleneck) else 2
        self.convs = [
            FusedConv(getattr(block, f"conv{number}"), getattr(block, f"bn{number}"))
            for number in range(1, conv_count + 1)
        ]
        self.downsample = FusedConv(*block.downsample) if block.downsample is not None else None

    def __call__(self, feature_map: Tensor, *, relu: bool = True) -> Tensor:
        shortcut = feature_map if self.downsample is None else self.downsample(feature_map, relu=False)
        return self.apply_remaining_convs(self.convs[0](feature_map), shortcut, relu=relu)

    def apply_remaining_convs(self, hidden: Tensor, shortcut: Tensor, *, relu: bool = True) -> Tensor:
        """Apply the remaining convolutions to `hidden`, the output of the first, and add `shortcut`."""
        for conv in self.convs[1:-1]:
            hidden = conv(hidden)
        return self.convs[-1](hidden, shortcut=shortcut, relu=relu)


def run_fused_resnet(body: Any, pixel_values: Tensor) -> list[Tensor]:
    """Return the same feature maps as `body(pixel_values)`."""
    stem_output = FusedConv(body.conv1, body.bn1)(pixel_values, relu=False)
    # ReLU commutes with max pooling, and after it processes a quarter of the values.
    hidden = body.maxpool(stem_output).relu()
    feature_maps = []
    for name, stage in body.named_children():
        if name.startswith("layer"):
            for block in stage:
                hidden = FusedBlock(block)(hidden)
            if name in body.return_layers:
                feature_maps.append(hidden)
    return feature_maps

"""The torchvision backbones that have an equivalent in timm."""

from typing import Any, NamedTuple

from torch import nn

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.errors import InputError


class MobileNet(NamedTuple):
    torchvision_name: str
    output_channels: int
    fpn_inputs: dict[str, str]  # timm's name of each block that feeds the FPN, by torchvision's name


MOBILENETS = {
    "mobilenetv3_large_100": MobileNet("mobilenet_v3_large", 960, {"13": "blocks.5.0", "16": "blocks.6.0"}),
    "mobilenetv3_small_100": MobileNet("mobilenet_v3_small", 576, {"9": "blocks.4.0", "12": "blocks.5.0"}),
}
# By the number of blocks in layer3, the number of convolutions per block, and the output and input channels
# (per group) of layer1's conv2. timm and torchvision use the same names for these models and for their tensors.
RESNETS: dict[tuple[int, ...], str] = {
    (2, 2, 64, 64): "resnet18",
    (6, 2, 64, 64): "resnet34",
    (6, 3, 64, 64): "resnet50",
    (23, 3, 64, 64): "resnet101",
    (36, 3, 64, 64): "resnet152",
    (6, 3, 128, 4): "resnext50_32x4d",
    (23, 3, 256, 8): "resnext101_32x8d",
    (23, 3, 256, 4): "resnext101_64x4d",
    (6, 3, 128, 128): "wide_resnet50_2",
    (23, 3, 128, 128): "wide_resnet101_2",
}


def infer_backbone(checkpoint: Checkpoint) -> str:
    """Return the timm name of a torchvision detector's backbone, or raise `InputError` if it is not supported."""
    if checkpoint.has_prefix("backbone.body.layer1."):
        signature = (
            checkpoint.count_modules(r"backbone\.body\.layer3\.(\d+)\."),
            checkpoint.count_modules(r"backbone\.body\.layer1\.0\.conv(\d)\."),
            *checkpoint["backbone.body.layer1.0.conv2.weight"].shape[:2],
        )
        if signature in RESNETS:
            return RESNETS[signature]
    for timm_name, mobilenet in MOBILENETS.items():
        last_conv_name = f"backbone.body.{list(mobilenet.fpn_inputs)[-1]}.0"
        has_last_conv = checkpoint.has_prefix(f"{last_conv_name}.weight")
        if has_last_conv and checkpoint.get_output_size(last_conv_name) == mobilenet.output_channels:
            return timm_name
    raise InputError(
        f"{checkpoint.origin}: its backbone is not supported. "
        "Pass a torchvision detector with an FPN on a ResNet, ResNeXt, Wide ResNet or MobileNetV3."
    )


def map_mobilenet_modules(body: Any) -> dict[str, str]:
    """Return torchvision's name for each module with weights in timm's MobileNetV3 `body`.

    torchvision numbers the blocks consecutively from 1, after the stem. Within a block it numbers the layers, each of
    which is a (convolution, BatchNorm) pair or a squeeze-and-excitation module.
    """
    names = {"conv_stem": "0.0", "bn1": "0.1"}
    blocks = [
        (f"blocks.{stage_index}.{block_index}", block)
        for stage_index, stage in enumerate(body.blocks)
        for block_index, block in enumerate(stage)
    ]
    *residual_blocks, (last_block_name, _) = blocks
    for block_number, (block_name, block) in enumerate(residual_blocks, start=1):
        layer_index = -1
        for module_name, module in block.named_children():
            if isinstance(module, nn.Conv2d):
                layer_index += 1
                names[f"{block_name}.{module_name}"] = f"{block_number}.block.{layer_index}.0"
            elif isinstance(module, nn.BatchNorm2d):
                names[f"{block_name}.{module_name}"] = f"{block_number}.block.{layer_index}.1"
            elif module_name == "se" and not isinstance(module, nn.Identity):
                layer_index += 1
                names[f"{block_name}.se.conv_reduce"] = f"{block_number}.block.{layer_index}.fc1"
                names[f"{block_name}.se.conv_expand"] = f"{block_number}.block.{layer_index}.fc2"
    return names | {f"{last_block_name}.conv": f"{len(blocks)}.0", f"{last_block_name}.bn1": f"{len(blocks)}.1"}

"""MSRA's ImageNet ResNets, in Caffe2's layout, as the initialization for source training."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.detectron2_config import from_detectron2
from hf_sfod.conversion.detectron2_layout import LPLD_SETTINGS, Detectron2Layout
from hf_sfod.conversion.settings import Settings
from hf_sfod.models import FasterRcnnForObjectDetection

RESNET_PREFIXES = ("backbone.body.", "head.res5.")
BRANCH_NAMES = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}
BATCH_NORM_SUFFIXES = {"weight": "s", "bias": "b", "running_mean": "rm", "running_var": "riv"}
# Some files use these long suffixes instead.
LONG_BATCH_NORM_SUFFIXES = {"gamma": "s", "beta": "b", "running_mean": "rm", "running_var": "riv"}


class MsraLayout(Detectron2Layout):
    # The ImageNet classifier, the optimizer state and the convolution biases, which Detectron2 also drops.
    ignored_pattern = r"^(fc1000|pred)_|_momentum$|^(conv1|res\d_\d+_branch\w\w?)_b$"

    def get_rename_rules(self) -> Iterator[tuple[str, str]]:
        yield from super().get_rename_rules()
        yield r"^.*stem\.conv1\.norm", "res_conv1.norm"
        yield r"^.*stem\.", ""
        for conv_name, branch_name in BRANCH_NAMES.items():
            yield rf"^.*(res\d)\.(\d+)\.{conv_name}", rf"\1_\2_branch{branch_name}"
        for tensor_name, suffix in BATCH_NORM_SUFFIXES.items():
            yield rf"\.norm\.{tensor_name}$", f"_bn_{suffix}"
        yield r"\.weight$", "_w"

    def map_names(self, model: FasterRcnnForObjectDetection) -> dict[str, str]:
        names = super().map_names(model)
        return {internal: external for internal, external in names.items() if internal.startswith(RESNET_PREFIXES)}


def load_msra(checkpoint: Checkpoint, settings: Settings | None) -> FasterRcnnForObjectDetection:
    """Build the detector that `settings` describes, by default LPLD's C4. Only its ResNet has trained weights."""
    tensors = checkpoint.tensors
    for long_suffix, suffix in LONG_BATCH_NORM_SUFFIXES.items():
        tensors = {re.sub(f"_bn_{long_suffix}$", f"_bn_{suffix}", name): tensor for name, tensor in tensors.items()}
    if not any(name.endswith(("_bn_rm", "_bn_riv")) for name in tensors):
        # The statistics are already fused into the scale and the bias.
        scales = {name.removesuffix("_s"): tensor for name, tensor in tensors.items() if name.endswith("_bn_s")}
        for layer_name, scale in scales.items():
            tensors[f"{layer_name}_rm"] = torch.zeros_like(scale)
            tensors[f"{layer_name}_riv"] = torch.ones_like(scale)
    if settings is None:
        inferred_settings = {"MODEL.RESNETS.DEPTH": checkpoint.infer_resnet_depth("res4_")}
        settings = Settings(checkpoint.origin, [inferred_settings, LPLD_SETTINGS])
    config = from_detectron2(settings, ["untrained"])
    config.converted_from = "msra"
    return MsraLayout(config).load_model(replace(checkpoint, tensors=tensors))

"""torchvision's Faster R-CNN with an FPN, and the box branch of its Mask R-CNN and Keypoint R-CNN."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.layout import Layout, resolve_class_names
from hf_sfod.conversion.settings import Settings
from hf_sfod.conversion.torchvision_backbones import MOBILENETS, map_mobilenet_modules
from hf_sfod.conversion.torchvision_config import COCO_CLASS_NAMES, infer_config
from hf_sfod.models import FasterRcnnForObjectDetection

logger = logging.getLogger(__name__)

# Before torchvision 0.13, and in the published COCO weights, these convolutions were not inside a Sequential.
LEGACY_RENAME_RULES = {
    r"^(backbone\.fpn\.\w+\.\d)\.(weight|bias)$": r"\1.0.\2",
    r"^(rpn\.head\.conv)\.(weight|bias)$": r"\1.0.0.\2",
}
PER_ANCHOR_PREFIXES = ("rpn.objectness.", "rpn.deltas.")
BODY_PREFIX = "backbone.body."


def _transpose_anchor_axes(tensor: Tensor, outer_count: int, inner_count: int) -> Tensor:
    """Reorder the first dimension from (outer, inner, values per anchor) to (inner, outer, values per anchor)."""
    return tensor.unflatten(0, (outer_count, inner_count, -1)).transpose(0, 1).flatten(0, 2)


class TorchvisionLayout(Layout):
    """The background is class 0 and has unused box deltas. Anchors are ordered by ratio, then by size."""

    def get_rename_rules(self) -> Iterator[tuple[str, str]]:
        conv_count = self.config.head_convs
        yield r"\.(\d)\.conv\.", r".\1.0."
        yield r"\.(\d)\.norm\.", r".\1.1."
        yield r"\.lateral\.", ".inner_blocks."
        yield r"\.output\.", ".layer_blocks."
        yield r"^rpn\.convs\.(\d)", r"rpn.head.conv.\1.0"
        yield r"^rpn\.objectness", "rpn.head.cls_logits"
        yield r"^rpn\.deltas", "rpn.head.bbox_pred"
        yield r"^head\.convs", "roi_heads.box_head"
        yield r"^head\.layers\.0", f"roi_heads.box_head.{conv_count + 1 if conv_count else 'fc6'}"
        yield r"^head\.layers\.1", "roi_heads.box_head.fc7"
        yield r"^classifier", "roi_heads.box_predictor.cls_score"
        yield r"^regressor", "roi_heads.box_predictor.bbox_pred"

    def map_names(self, model: FasterRcnnForObjectDetection) -> dict[str, str]:
        names = super().map_names(model)
        if self.config.timm_backbone in MOBILENETS:
            module_names = map_mobilenet_modules(model.backbone.body)
            for internal_name in names:
                if internal_name.startswith(BODY_PREFIX):
                    module_name, tensor_name = internal_name.removeprefix(BODY_PREFIX).rsplit(".", 1)
                    names[internal_name] = f"{BODY_PREFIX}{module_names[module_name]}.{tensor_name}"
        return names

    def to_external(self, internal_name: str, tensor: Tensor) -> Tensor:
        if internal_name.startswith("classifier."):
            return tensor.roll(1, 0)
        if internal_name.startswith("regressor."):
            return torch.cat([torch.zeros_like(tensor[:4]), tensor])
        if internal_name.startswith(PER_ANCHOR_PREFIXES):
            return _transpose_anchor_axes(tensor, len(self.config.anchor_sizes[0]), len(self.config.anchor_ratios))
        return super().to_external(internal_name, tensor)

    def to_internal(self, internal_name: str, tensor: Tensor) -> Tensor:
        if internal_name.startswith("classifier."):
            return tensor.roll(-1, 0)
        if internal_name.startswith("regressor."):
            return tensor[4:]
        if internal_name.startswith(PER_ANCHOR_PREFIXES):
            return _transpose_anchor_axes(tensor, len(self.config.anchor_ratios), len(self.config.anchor_sizes[0]))
        return super().to_internal(internal_name, tensor)


def _resolve_torchvision_class_names(origin: str, class_names: Sequence[str] | None, class_count: int) -> list[str]:
    if class_names is None and class_count == len(COCO_CLASS_NAMES) - 1:
        logger.warning("The model has as many classes as COCO, and gets COCO's names. Override with --class_names.")
        class_names = COCO_CLASS_NAMES
    if class_names is not None and not isinstance(class_names, str):
        if len(class_names) == class_count + 1 and "background" in class_names[0].lower():
            class_names = class_names[1:]
        # In torchvision's list, all unused COCO ids have the name N/A.
        class_names = [f"unused_{label}" if name == "N/A" else name for label, name in enumerate(class_names, start=1)]
    return resolve_class_names(origin, class_names, class_count)


def load_torchvision(
    checkpoint: Checkpoint, settings: Settings, class_names: Sequence[str] | None
) -> FasterRcnnForObjectDetection:
    """Convert a torchvision state dict. `settings` contains the non-default `FasterRCNN` arguments."""
    tensors = checkpoint.tensors
    for pattern, replacement in LEGACY_RENAME_RULES.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    checkpoint = replace(checkpoint, tensors=tensors)
    class_count = checkpoint.get_output_size("roi_heads.box_predictor.cls_score") - 1
    class_names = _resolve_torchvision_class_names(checkpoint.origin, class_names, class_count)
    return TorchvisionLayout(infer_config(checkpoint, settings, class_names)).load_model(checkpoint)

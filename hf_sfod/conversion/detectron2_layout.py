"""Detectron2's checkpoints, including the released LPLD and IRG weights."""

from collections.abc import Iterator, Sequence
from typing import Any

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.detectron2_config import DEFAULT_ANCHOR_SIZES, FPN_SETTINGS, MLP_HEAD_SETTINGS, from_detectron2
from hf_sfod.conversion.layout import Layout, resolve_class_names
from hf_sfod.conversion.settings import Settings
from hf_sfod.errors import InputError
from hf_sfod.models import FasterRcnnForObjectDetection

# The settings of LPLD and IRG that differ from Detectron2's defaults.
LPLD_SETTINGS = {
    "MODEL.ANCHOR_GENERATOR.SIZES": [[128, 256, 512]],
    "INPUT.MIN_SIZE_TEST": 600,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 300,
}
MODEL_ZOO_C4_SETTINGS = {"MODEL.ANCHOR_GENERATOR.SIZES": DEFAULT_ANCHOR_SIZES}
MODEL_ZOO_FPN_SETTINGS = {
    **FPN_SETTINGS,
    **MLP_HEAD_SETTINGS,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 2000,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
}
# By a key prefix that identifies the architecture, and the number of anchors per location.
PUBLISHED_SETTINGS: dict[tuple[str, int], dict[str, Any]] = {
    ("roi_heads.res5.", 9): LPLD_SETTINGS,
    ("roi_heads.res5.", 15): MODEL_ZOO_C4_SETTINGS,
    ("backbone.bottom_up.", 3): MODEL_ZOO_FPN_SETTINGS,
}


class Detectron2Layout(Layout):
    # Constants derived from the config, and IRG's graph network.
    ignored_pattern = rf"{Layout.ignored_pattern}|^pixel_(mean|std)$|\.cell_anchors\.|^(GraphCN|Graph_conloss)\."

    def get_rename_rules(self) -> Iterator[tuple[str, str]]:
        config = self.config
        body_name = "backbone.bottom_up" if config.fpn_channels else "backbone"
        yield r"\.bn(\d)\.", r".conv\1.norm."
        yield r"\.downsample\.0\.", ".shortcut."
        yield r"\.downsample\.1\.", ".shortcut.norm."
        yield r"^backbone\.body\.conv1\.", f"{body_name}.stem.conv1."
        for index in range(4):
            yield rf"^backbone\.body\.layer{index + 1}\.", f"{body_name}.res{index + 2}."
            yield rf"^backbone\.fpn\.(lateral|output)\.{index}(\.conv)?", rf"backbone.fpn_\g<1>{index + 2}"
        yield r"^rpn\.convs\.(\d+)", "rpn.conv" if config.rpn_convs == 1 else r"rpn.conv.conv\1"
        yield r"^rpn\.objectness", "rpn.objectness_logits"
        yield r"^rpn\.deltas", "rpn.anchor_deltas"
        yield r"^rpn\.", "proposal_generator.rpn_head."
        for index in range(config.head_convs):
            yield rf"^head\.convs\.{index}(\.conv)?", f"head.box_head.conv{index + 1}"
        for index in range(len(config.head_widths)):
            yield rf"^head\.layers\.{index}", f"head.box_head.fc{index + 1}"
        yield r"^head\.", "roi_heads."
        yield r"^classifier", "roi_heads.box_predictor.cls_score"
        yield r"^regressor", "roi_heads.box_predictor.bbox_pred"


def _infer_settings(checkpoint: Checkpoint) -> Settings:
    """Return the published config that matches the tensor shapes, or raise `InputError` if none does."""
    advice = "Pass the config.yaml of its training run as --config."
    anchor_count = checkpoint.get_output_size("proposal_generator.rpn_head.objectness_logits")
    matching_settings = [
        settings
        for (prefix, published_anchor_count), settings in PUBLISHED_SETTINGS.items()
        if published_anchor_count == anchor_count and checkpoint.has_prefix(prefix)
    ]
    if not matching_settings:
        raise InputError(
            f"{checkpoint.origin}: its layers and {anchor_count} anchors per location match no published config. "
            f"{advice}"
        )
    if "pixel_std" in checkpoint.tensors and (checkpoint["pixel_std"] != 1).any():
        raise InputError(
            f"{checkpoint.origin}: its pixel_std differs from MSRA's, so STRIDE_IN_1X1 is unknown. {advice}"
        )
    if checkpoint.has_prefix("backbone.bottom_up."):
        inferred_settings = {
            "MODEL.RESNETS.DEPTH": checkpoint.infer_resnet_depth("backbone.bottom_up.res4."),
            "MODEL.FPN.OUT_CHANNELS": checkpoint.get_output_size("backbone.fpn_output2"),
            "MODEL.ROI_BOX_HEAD.FC_DIM": checkpoint.get_output_size("roi_heads.box_head.fc1"),
        }
    else:
        inferred_settings = {"MODEL.RESNETS.DEPTH": checkpoint.infer_resnet_depth("backbone.res4.")}
    return Settings(checkpoint.origin, [inferred_settings, matching_settings[0]])


def load_detectron2(
    checkpoint: Checkpoint, settings: Settings | None, class_names: Sequence[str] | None
) -> FasterRcnnForObjectDetection:
    """Convert a Detectron2 checkpoint. Without `settings`, they are inferred from the tensor shapes."""
    if checkpoint.has_prefix("roi_heads.box_predictor.0."):
        raise InputError(f"{checkpoint.origin}: this is a Cascade R-CNN, which is not supported. Pass a Faster R-CNN.")
    if settings is None:
        settings = _infer_settings(checkpoint)
    elif settings.get_raw("MODEL") is None:
        raise InputError(f"{settings.origin}: it has no MODEL section. Pass Detectron2's config.yaml as --config.")
    class_count = checkpoint.get_output_size("roi_heads.box_predictor.cls_score") - 1
    if settings.get("MODEL.ROI_HEADS.NUM_CLASSES", class_count) != class_count:
        settings.reject_value(
            "MODEL.ROI_HEADS.NUM_CLASSES", f"the checkpoint has {class_count}. Pass the config that it was trained with"
        )
    config = from_detectron2(settings, resolve_class_names(checkpoint.origin, class_names, class_count))
    return Detectron2Layout(config).load_model(checkpoint)

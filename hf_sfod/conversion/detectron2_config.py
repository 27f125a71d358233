"""Translation between Detectron2's YAML config and `FasterRcnnConfig`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hf_sfod.conversion.settings import FieldMapping, Settings, get_nested_value
from hf_sfod.errors import InputError
from hf_sfod.models import FasterRcnnConfig

logger = logging.getLogger(__name__)

CONFIG_FIELDS: FieldMapping = {
    "INPUT.MIN_SIZE_TEST": ("image_size", 800),
    "INPUT.MAX_SIZE_TEST": ("max_image_size", 1333),
    "MODEL.RESNETS.STRIDE_IN_1X1": ("stride_in_1x1", True),
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": ("min_proposal_size", 0),
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": ("rpn_samples", 256),
    "MODEL.RPN.POSITIVE_FRACTION": ("rpn_positive_fraction", 0.5),
    "MODEL.RPN.SMOOTH_L1_BETA": ("rpn_smooth_l1_beta", 0.0),
    "MODEL.RPN.NMS_THRESH": ("rpn_nms_iou", 0.7),
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": ("train_proposals_before_nms", 12000),
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": ("train_proposals", 2000),
    "MODEL.RPN.PRE_NMS_TOPK_TEST": ("test_proposals_before_nms", 6000),
    "MODEL.RPN.POST_NMS_TOPK_TEST": ("test_proposals", 1000),
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": ("roi_samples", 512),
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": ("roi_positive_fraction", 0.25),
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": ("score_threshold", 0.05),
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": ("nms_iou", 0.5),
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": ("roi_size", 14),
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": ("roi_sampling_ratio", 0),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": ("roi_box_weights", [10.0, 10.0, 5.0, 5.0]),
    "MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA": ("roi_smooth_l1_beta", 0.0),
    "TEST.DETECTIONS_PER_IMAGE": ("max_detections", 100),
}
# Detectron2's defaults. Any other value changes the detections in a way that hf_sfod does not implement.
REQUIRED_SETTINGS = {
    "MODEL.LOAD_PROPOSALS": False,
    "MODEL.RESNETS.NUM_GROUPS": 1,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 64,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 256,
    "MODEL.RESNETS.RES5_DILATION": 1,
    "MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False] * 4,
    "MODEL.FPN.FUSE_TYPE": "sum",
    "MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator",
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0.0,
    "MODEL.RPN.HEAD_NAME": "StandardRPNHead",
    "MODEL.RPN.BBOX_REG_WEIGHTS": [1.0] * 4,
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "TEST.AUG.ENABLED": False,
}
# Detectron2's defaults. Any other value changes only the training losses.
TRAINING_SETTINGS = {
    "MODEL.RPN.BBOX_REG_LOSS_TYPE": "smooth_l1",
    "MODEL.RPN.BBOX_REG_LOSS_WEIGHT": 1.0,
    "MODEL.RPN.LOSS_WEIGHT": 1.0,
    "MODEL.RPN.BOUNDARY_THRESH": -1,
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "smooth_l1",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 1.0,
}
# The names that keys had in config versions 0 and 1. LPLD's and IRG's configs use version 1.
LEGACY_KEYS = {
    "MODEL.ANCHOR_GENERATOR.SIZES": "MODEL.RPN.ANCHOR_SIZES",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": "MODEL.RPN.ANCHOR_ASPECT_RATIOS",
    "MODEL.RPN.HEAD_NAME": "MODEL.RPN_HEAD.NAME",
    "MODEL.RPN.LOSS_WEIGHT": "MODEL.PANOPTIC_FPN.RPN_LOSS_SCALE",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "MODEL.ROI_HEADS.SCORE_THRESH",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": "MODEL.ROI_HEADS.NMS",
    "TEST.DETECTIONS_PER_IMAGE": "TEST.DETECTIONS_PER_IMG",
    "TEST.AUG.ENABLED": "TEST.AUG_ON",
}
C4_SETTINGS: dict[str, Any] = {
    "MODEL.BACKBONE.NAME": "build_resnet_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res4"],
    "MODEL.RPN.IN_FEATURES": ["res4"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["res4"],
}
FPN_SETTINGS: dict[str, Any] = {
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
}
RES5_HEAD_SETTINGS = {"MODEL.ROI_HEADS.NAME": "Res5ROIHeads"}
MLP_HEAD_SETTINGS = {"MODEL.ROI_HEADS.NAME": "StandardROIHeads", "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead"}
# Research code registers subclasses under longer names, such as student_sfda_RCNN or PseudoLabRPN.
REQUIRED_SUBSTRINGS = {"MODEL.META_ARCHITECTURE": "RCNN", "MODEL.PROPOSAL_GENERATOR.NAME": "RPN"}
BATCH_NORM_TYPES = dict.fromkeys(("FrozenBN", "BN", "SyncBN", "nnSyncBN", "naiveSyncBN"), True)
IS_ALIGNED_BY_POOLER_TYPE = {"ROIAlignV2": True, "ROIAlign": False}
DEFAULT_ANCHOR_SIZES = [[32.0, 64.0, 128.0, 256.0, 512.0]]


def _check_legacy_keys(settings: Settings) -> None:
    """Raise if one file sets a key to different values under its two names, unless VERSION selects the current one."""
    if settings.get("VERSION", 1) >= 2:
        return
    for layer in settings.layers:
        for key, legacy_key in LEGACY_KEYS.items():
            value, legacy_value = get_nested_value(layer, key), get_nested_value(layer, legacy_key)
            if value is not None and legacy_value is not None and value != legacy_value:
                raise InputError(
                    f"{settings.origin}: {key} and its former name {legacy_key} have different values. Remove one."
                )


def _check_supported(settings: Settings) -> None:
    model_sections = [section for layer in settings.layers if (section := layer.get("model"))]
    has_uppercase_keys = any(isinstance(section, dict) and any(map(str.isupper, section)) for section in model_sections)
    if model_sections and not has_uppercase_keys:
        raise InputError(f"{settings.origin}: a LazyConfig is not supported. Pass a YAML config with a MODEL section.")
    _check_legacy_keys(settings)
    for key, substring in REQUIRED_SUBSTRINGS.items():
        if substring not in settings.get(key, substring):
            settings.reject_value(key, "only Faster R-CNN is supported")
    settings.require_values(REQUIRED_SETTINGS)
    settings.get_choice("MODEL.RESNETS.NORM", "FrozenBN", BATCH_NORM_TYPES)
    for key, default in TRAINING_SETTINGS.items():
        if settings.get(key, default) != default:
            logger.warning(
                "%s is %s. The detections are the same, but training uses %s.", key, settings.get_raw(key), default
            )


def _get_fpn_fields(settings: Settings) -> dict[str, Any]:
    return {
        "feature_strides": [4, 8, 16, 32],
        "pad_multiple": 32,
        "fpn_channels": settings.get("MODEL.FPN.OUT_CHANNELS", 256),
        "fpn_batch_norm": settings.get_choice("MODEL.FPN.NORM", "", {"": False, **BATCH_NORM_TYPES}),
    }


def _get_head_fields(settings: Settings, has_fpn: bool) -> dict[str, Any]:
    # Subclasses have longer names, such as Adaptive Teacher's StandardROIHeadsPseudoLab.
    class_name = settings.get("MODEL.ROI_HEADS.NAME", "StandardROIHeads" if has_fpn else "Res5ROIHeads")
    if "Res5ROIHeads" in class_name and not has_fpn:
        return {"head": "res5"}
    if "StandardROIHeads" not in class_name:
        settings.reject_value("MODEL.ROI_HEADS.NAME", "only StandardROIHeads, and Res5ROIHeads on C4, are supported")
    settings.require_values({"MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead"})
    conv_count = settings.get("MODEL.ROI_BOX_HEAD.NUM_CONV", 0)
    if conv_count:
        settings.get_choice("MODEL.ROI_BOX_HEAD.NORM", "", BATCH_NORM_TYPES)
    linear_count = settings.get_choice("MODEL.ROI_BOX_HEAD.NUM_FC", 0, {count: count for count in range(1, 5)})
    return {
        "head": "mlp",
        "head_convs": conv_count,
        "head_widths": [settings.get("MODEL.ROI_BOX_HEAD.FC_DIM", 1024)] * linear_count,
    }


def from_detectron2(settings: Settings, class_names: Sequence[str]) -> FasterRcnnConfig:
    """Translate a Detectron2 config of any version. Keys that it omits have Detectron2's defaults."""
    settings = replace(settings, aliases=LEGACY_KEYS)
    _check_supported(settings)
    c4_builder, fpn_builder = C4_SETTINGS["MODEL.BACKBONE.NAME"], FPN_SETTINGS["MODEL.BACKBONE.NAME"]
    has_fpn = settings.get_choice("MODEL.BACKBONE.NAME", c4_builder, {c4_builder: False, fpn_builder: True})
    settings.require_values(FPN_SETTINGS if has_fpn else C4_SETTINGS)
    backbone = settings.get_choice("MODEL.RESNETS.DEPTH", 50, {depth: f"resnet{depth}" for depth in (50, 101, 152)})
    negative_iou, positive_iou = settings.get_numbers("MODEL.RPN.IOU_THRESHOLDS", [0.3, 0.7])
    anchor_fields = settings.get_anchor_fields(
        "MODEL.ANCHOR_GENERATOR.SIZES",
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
        DEFAULT_ANCHOR_SIZES,
        level_count=5 if has_fpn else 1,
    )
    return FasterRcnnConfig(
        architecture=f"{backbone}-{'fpn' if has_fpn else 'c4'}",
        converted_from="detectron2",
        id2label=dict(enumerate(class_names)),
        timm_backbone=backbone,
        pixel_order=settings.get_choice("INPUT.FORMAT", "BGR", {"BGR": "bgr", "RGB": "rgb"}),
        pixel_mean=[value / 255 for value in settings.get_numbers("MODEL.PIXEL_MEAN", [103.53, 116.28, 123.675])],
        pixel_std=[value / 255 for value in settings.get_numbers("MODEL.PIXEL_STD", [1.0, 1.0, 1.0])],
        frozen_stride=settings.get_choice("MODEL.BACKBONE.FREEZE_AT", 2, {stage: 2**stage for stage in range(6)}),
        rpn_convs=len(settings.get("MODEL.RPN.CONV_DIMS", [-1])),
        rpn_negative_iou=negative_iou,
        rpn_positive_iou=positive_iou,
        roi_aligned=settings.get_choice("MODEL.ROI_BOX_HEAD.POOLER_TYPE", "ROIAlignV2", IS_ALIGNED_BY_POOLER_TYPE),
        roi_positive_iou=settings.get_numbers("MODEL.ROI_HEADS.IOU_THRESHOLDS", [0.5])[0],
        **anchor_fields,
        **(_get_fpn_fields(settings) if has_fpn else {}),
        **_get_head_fields(settings, has_fpn),
        **settings.get_config_fields(CONFIG_FIELDS),
    )


def _nest_dotted_keys(flat_settings: dict[str, Any]) -> dict[str, Any]:
    nested_settings: dict[str, Any] = {}
    for key, value in flat_settings.items():
        *section_names, name = key.split(".")
        section = nested_settings
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return nested_settings


def to_detectron2(config: FasterRcnnConfig) -> dict[str, Any]:
    """Return the nested settings that, merged into Detectron2's defaults, build this model."""
    settings = {
        **{key: type(default)(getattr(config, field_name)) for key, (field_name, default) in CONFIG_FIELDS.items()},
        **(FPN_SETTINGS if config.fpn_channels else C4_SETTINGS),
        **(RES5_HEAD_SETTINGS if config.head == "res5" else MLP_HEAD_SETTINGS),
        "VERSION": 2,
        "INPUT.FORMAT": config.pixel_order.upper(),
        "INPUT.MIN_SIZE_TRAIN": [config.image_size],
        "INPUT.MAX_SIZE_TRAIN": config.max_image_size,
        "MODEL.PIXEL_MEAN": [round(value * 255, 6) for value in config.pixel_mean],
        "MODEL.PIXEL_STD": [round(value * 255, 6) for value in config.pixel_std],
        "MODEL.BACKBONE.FREEZE_AT": int(math.log2(max(config.frozen_stride, 1))),
        "MODEL.RESNETS.DEPTH": int(config.timm_backbone.removeprefix("resnet")),
        "MODEL.ANCHOR_GENERATOR.SIZES": config.anchor_sizes,
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [config.anchor_ratios],
        "MODEL.RPN.CONV_DIMS": [-1] * config.rpn_convs,
        "MODEL.RPN.IOU_THRESHOLDS": [config.rpn_negative_iou, config.rpn_positive_iou],
        "MODEL.ROI_HEADS.NUM_CLASSES": config.num_labels,
        "MODEL.ROI_HEADS.IOU_THRESHOLDS": [config.roi_positive_iou],
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignV2" if config.roi_aligned else "ROIAlign",
    }
    if config.fpn_channels:
        settings |= {
            "MODEL.FPN.OUT_CHANNELS": config.fpn_channels,
            "MODEL.FPN.NORM": "FrozenBN" if config.fpn_batch_norm else "",
        }
    if config.head == "mlp":
        settings |= {
            "MODEL.ROI_BOX_HEAD.NUM_CONV": config.head_convs,
            "MODEL.ROI_BOX_HEAD.CONV_DIM": config.fpn_channels or 1024,  # res4 has 1024 channels
            "MODEL.ROI_BOX_HEAD.NORM": "FrozenBN" if config.head_convs else "",
            "MODEL.ROI_BOX_HEAD.NUM_FC": len(config.head_widths),
            "MODEL.ROI_BOX_HEAD.FC_DIM": config.head_widths[0],
        }
    return _nest_dotted_keys(settings)

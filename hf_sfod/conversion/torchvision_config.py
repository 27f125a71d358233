"""Translation between torchvision's `FasterRCNN` arguments and `FasterRcnnConfig`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.layout import BATCH_COUNTER
from hf_sfod.conversion.settings import FieldMapping, Settings
from hf_sfod.conversion.torchvision_backbones import MOBILENETS, infer_backbone
from hf_sfod.errors import InputError
from hf_sfod.models import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.architectures import make_config

logger = logging.getLogger(__name__)

# The keyword arguments of torchvision's FasterRCNN.
CONFIG_FIELDS: FieldMapping = {
    "min_size": ("image_size", 800),
    "max_size": ("max_image_size", 1333),
    "image_mean": ("pixel_mean", [0.485, 0.456, 0.406]),
    "image_std": ("pixel_std", [0.229, 0.224, 0.225]),
    "size_divisible": ("pad_multiple", 32),
    "rpn_pre_nms_top_n_train": ("train_proposals_before_nms", 2000),
    "rpn_pre_nms_top_n_test": ("test_proposals_before_nms", 1000),
    "rpn_post_nms_top_n_train": ("train_proposals", 2000),
    "rpn_post_nms_top_n_test": ("test_proposals", 1000),
    "rpn_nms_thresh": ("rpn_nms_iou", 0.7),
    "rpn_fg_iou_thresh": ("rpn_positive_iou", 0.7),
    "rpn_bg_iou_thresh": ("rpn_negative_iou", 0.3),
    "rpn_batch_size_per_image": ("rpn_samples", 256),
    "rpn_positive_fraction": ("rpn_positive_fraction", 0.5),
    "rpn_score_thresh": ("rpn_score_threshold", 0.0),
    "box_score_thresh": ("score_threshold", 0.05),
    "box_nms_thresh": ("nms_iou", 0.5),
    "box_detections_per_img": ("max_detections", 100),
    "box_fg_iou_thresh": ("roi_positive_iou", 0.5),
    "box_batch_size_per_image": ("roi_samples", 512),
    "box_positive_fraction": ("roi_positive_fraction", 0.25),
    "bbox_reg_weights": ("roi_box_weights", [10.0, 10.0, 5.0, 5.0]),
}
SUPPORTED_KEYS = (*CONFIG_FIELDS, "anchor_sizes", "aspect_ratios", "batch_norm_eps", "num_classes", "box_bg_iou_thresh")
CONVENTIONS: dict[str, Any] = {
    "converted_from": "torchvision",
    "resize": "torchvision",
    "round_anchors": True,
    "min_proposal_size": 1e-3,
    "min_detection_size": 1e-2,
    "rpn_smooth_l1_beta": 1 / 9,
    "roi_smooth_l1_beta": 1 / 9,
    "roi_sampling_ratio": 2,
    "roi_aligned": False,
}
RESNET_DEFAULTS = {"anchor_sizes": [[32], [64], [128], [256], [512]]}
MOBILENET_DEFAULTS = {"anchor_sizes": [[32, 64, 128, 256, 512]], "rpn_score_thresh": 0.05}
MOBILENET_320_DEFAULTS = {
    **MOBILENET_DEFAULTS,
    "min_size": 320,
    "max_size": 640,
    "rpn_pre_nms_top_n_test": 150,
    "rpn_post_nms_top_n_test": 150,
}
COCO_CLASS_NAMES = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
DEFAULT_BACKGROUND_IOU = 0.5
DEFAULT_BATCH_NORM_EPS = 1e-5
# Below this running variance, an epsilon of 0 instead of 1e-5 changes a channel's scale by more than 0.01%.
MIN_INSENSITIVE_VARIANCE = 0.05


def _infer_batch_norm_eps(checkpoint: Checkpoint, config: FasterRcnnConfig) -> float:
    """Return the BatchNorm epsilon, which a checkpoint does not store.

    torchvision sets it to 0 when it loads `COCO_V1` weights into a ResNet-50 FPN with frozen BatchNorm, and it stays 0
    during fine-tuning. All other models use 1e-5. Raises `InputError` if both values are possible and a running
    variance is below `MIN_INSENSITIVE_VARIANCE`.
    """
    is_frozen = f"backbone.body.bn1.{BATCH_COUNTER}" not in checkpoint.tensors
    if config.timm_backbone != "resnet50" or config.fpn_batch_norm or not is_frozen:
        return DEFAULT_BATCH_NORM_EPS
    variances = [
        tensor.flatten()
        for name, tensor in checkpoint.tensors.items()
        if re.fullmatch(r"backbone\.body\..*\.running_var", name)
    ]
    min_variance = float(torch.cat([checkpoint["backbone.body.bn1.running_var"].flatten(), *variances]).min())
    if min_variance <= 0:  # an epsilon of 0 would have produced NaN
        return DEFAULT_BATCH_NORM_EPS
    if config.num_labels == len(COCO_CLASS_NAMES) - 1:
        return 0.0
    if min_variance < MIN_INSENSITIVE_VARIANCE:
        raise InputError(
            f"{checkpoint.origin}: the detections depend on the BatchNorm epsilon, which the file does not store. "
            'Pass --batch_norm_eps 0 if the model was built with weights="DEFAULT", weights="COCO_V1" or '
            "pretrained=True, and otherwise --batch_norm_eps 1e-5."
        )
    return DEFAULT_BATCH_NORM_EPS


def _infer_head_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the sizes of the FPN, the RPN head and the box head, from the tensor shapes."""
    conv_count = checkpoint.count_modules(r"roi_heads\.box_head\.(\d+)\.0\.weight")
    # FastRCNNConvFCHead is a Sequential: the convolutions, Flatten, then Linear and ReLU.
    linear_names = [str(conv_count + 1)] if conv_count else ["fc6", "fc7"]
    return {
        "fpn_channels": checkpoint.get_output_size("backbone.fpn.layer_blocks.0.0"),
        "fpn_batch_norm": checkpoint.has_prefix("backbone.fpn.layer_blocks.0.1."),
        "rpn_convs": max(checkpoint.count_modules(r"rpn\.head\.conv\.(\d+)\.0\.weight"), 1),
        "head_convs": conv_count,
        "head_widths": [checkpoint.get_output_size(f"roi_heads.box_head.{name}") for name in linear_names],
    }


def infer_config(checkpoint: Checkpoint, settings: Settings, class_names: Sequence[str]) -> FasterRcnnConfig:
    """Build the config from the tensor shapes and `settings`. Omitted settings have the model builder's defaults."""
    for key in (key for layer in settings.layers for key in layer):
        if key not in (*SUPPORTED_KEYS, "_base_"):
            raise InputError(
                f"{settings.origin}: {key} is not a supported setting of a torchvision model. "
                f"Choose from: {', '.join(SUPPORTED_KEYS)}."
            )
    output_count = len(class_names) + 1
    if settings.get("num_classes", output_count) != output_count:
        settings.reject_value("num_classes", f"the checkpoint has {output_count}, including the background")

    backbone_name = infer_backbone(checkpoint)
    defaults: dict[str, Any] = RESNET_DEFAULTS
    backbone_fields: dict[str, Any] = {}
    level_count = 5
    if backbone_name in MOBILENETS:
        # The two MobileNet detectors have the same tensors, so only the file name can distinguish them.
        is_low_resolution = "320_fpn" in Path(checkpoint.origin).name.lower()
        defaults = MOBILENET_320_DEFAULTS if is_low_resolution else MOBILENET_DEFAULTS
        fpn_input_blocks = list(MOBILENETS[backbone_name].fpn_inputs.values())
        backbone_fields = {"feature_strides": [32], "frozen_stride": 8, "fpn_input_blocks": fpn_input_blocks}
        level_count = len(fpn_input_blocks) + 1
    settings = replace(settings, layers=[*settings.layers, defaults])
    config = make_config(
        f"{backbone_name}-fpn",
        class_names,
        **settings.get_config_fields(CONFIG_FIELDS),
        **settings.get_anchor_fields("anchor_sizes", "aspect_ratios", [[32.0]], level_count),
        **_infer_head_fields(checkpoint),
        **backbone_fields,
        **CONVENTIONS,
    )
    if (background_iou := settings.get("box_bg_iou_thresh", DEFAULT_BACKGROUND_IOU)) != config.roi_positive_iou:
        logger.warning(
            f"{settings.origin}: box_bg_iou_thresh={background_iou:g} is ignored. In training, every proposal with an "
            f"IoU below box_fg_iou_thresh={config.roi_positive_iou:g} is background. Inference is not affected."
        )
    if settings.get_raw("batch_norm_eps") is None:
        config.batch_norm_eps = _infer_batch_norm_eps(checkpoint, config)
    else:
        config.batch_norm_eps = settings.get("batch_norm_eps", DEFAULT_BATCH_NORM_EPS)
    return config


def to_torchvision(config: FasterRcnnConfig) -> dict[str, Any]:
    """Return the settings from which `infer_config` rebuilds `config`."""
    return {
        "num_classes": config.num_labels + 1,
        **{key: getattr(config, field_name) for key, (field_name, _) in CONFIG_FIELDS.items()},
        "box_bg_iou_thresh": config.roi_positive_iou,
        "anchor_sizes": config.anchor_sizes,
        "aspect_ratios": config.anchor_ratios,
        "batch_norm_eps": config.batch_norm_eps,
    }

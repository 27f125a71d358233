"""Conversion of a torchvision model in memory, which has the settings that its state dict lacks."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.ops import FrozenBatchNorm2d

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.settings import Settings
from hf_sfod.conversion.torchvision_backbones import infer_backbone
from hf_sfod.conversion.torchvision_layout import load_torchvision
from hf_sfod.errors import InputError
from hf_sfod.models import FasterRcnnForObjectDetection

ORIGIN = "the torchvision model"


def _list_box_branch_modules(model: Any) -> list[nn.Module]:
    return [*model.backbone.modules(), *model.rpn.modules(), *model.roi_heads.box_head.modules()]


def _get_batch_norm_epsilons(model: Any) -> set[float]:
    modules = _list_box_branch_modules(model)
    return {module.eps for module in modules if isinstance(module, nn.BatchNorm2d | FrozenBatchNorm2d)}


def _check_supported(model: Any) -> None:
    """Raise for settings that change the detections without changing a tensor's shape."""
    pooler = model.roi_heads.box_roi_pool
    level_names = list(model.backbone.body.return_layers.values())
    pooled_level_names = [name for name in (*level_names, "pool") if name in pooler.featmap_names]
    dilations = {module.dilation for module in _list_box_branch_modules(model) if isinstance(module, nn.Conv2d)}
    actual_and_supported_values = {
        "fixed_size": (model.transform.fixed_size, None),
        "box_roi_pool.featmap_names": (pooled_level_names, level_names),
        "box_roi_pool.output_size": (tuple(pooler.output_size), (7, 7)),
        "box_roi_pool.sampling_ratio": (pooler.sampling_ratio, 2),
        "box_roi_pool.canonical_scale": (pooler.canonical_scale, 224),
        "box_roi_pool.canonical_level": (pooler.canonical_level, 4),
        "rpn.box_coder.weights": (tuple(model.rpn.box_coder.weights), (1, 1, 1, 1)),
        "the largest dilation": (max(dilations), (1, 1)),
        "the number of distinct BatchNorm eps values": (len(_get_batch_norm_epsilons(model)), 1),
    }
    for name, (actual, supported) in actual_and_supported_values.items():
        if actual != supported:
            raise InputError(f"{ORIGIN}: {name} is {actual}, but only {supported} is supported.")


def _get_arguments(model: Any) -> dict[str, Any]:
    """Return the `FasterRCNN` keyword arguments that `model` currently uses."""
    transform, rpn, roi_heads = model.transform, model.rpn, model.roi_heads
    arguments = {
        "min_size": transform.min_size[-1],  # the other sizes are used only in training
        "max_size": transform.max_size,
        "image_mean": list(transform.image_mean),
        "image_std": list(transform.image_std),
        "size_divisible": transform.size_divisible,
        "batch_norm_eps": _get_batch_norm_epsilons(model).pop(),
        "anchor_sizes": rpn.anchor_generator.sizes,
        "aspect_ratios": rpn.anchor_generator.aspect_ratios,
        "rpn_pre_nms_top_n_train": rpn._pre_nms_top_n["training"],
        "rpn_pre_nms_top_n_test": rpn._pre_nms_top_n["testing"],
        "rpn_post_nms_top_n_train": rpn._post_nms_top_n["training"],
        "rpn_post_nms_top_n_test": rpn._post_nms_top_n["testing"],
        "box_detections_per_img": roi_heads.detections_per_img,
        "bbox_reg_weights": roi_heads.box_coder.weights,
    }
    for prefix, stage in (("rpn", rpn), ("box", roi_heads)):
        arguments |= {
            f"{prefix}_score_thresh": stage.score_thresh,
            f"{prefix}_nms_thresh": stage.nms_thresh,
            f"{prefix}_fg_iou_thresh": stage.proposal_matcher.high_threshold,
            f"{prefix}_bg_iou_thresh": stage.proposal_matcher.low_threshold,
            f"{prefix}_batch_size_per_image": stage.fg_bg_sampler.batch_size_per_image,
            f"{prefix}_positive_fraction": stage.fg_bg_sampler.positive_fraction,
        }
    return arguments


def from_torchvision(model: nn.Module, class_names: Sequence[str] | None = None) -> FasterRcnnForObjectDetection:
    """Convert a torchvision Faster R-CNN, or the box branch of a Mask or Keypoint R-CNN. `model` is not modified.

    The result has the model's image sizes, anchors, thresholds and BatchNorm epsilon.

    Args:
        class_names: the names of torchvision's labels 1, 2, and so on.
    """
    if not isinstance(model, FasterRCNN):
        raise InputError(f"a {type(model).__name__} is not a torchvision FasterRCNN. For a file, call hf_sfod.convert.")
    checkpoint = Checkpoint(ORIGIN, dict(model.state_dict()))
    infer_backbone(checkpoint)  # raises for a backbone without the attributes that `_check_supported` reads
    _check_supported(model)
    return load_torchvision(checkpoint, Settings(ORIGIN, [_get_arguments(model)]), class_names)

"""Architecture presets, ImageNet initialization and class replacement."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch

from hf_sfod.errors import InputError
from hf_sfod.models.faster_rcnn.backbone import create_body
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.modeling import FasterRcnnForObjectDetection

FPN: dict[str, Any] = {
    "feature_strides": [4, 8, 16, 32],
    "fpn_channels": 256,
    "pad_multiple": 32,
    "anchor_sizes": [[32], [64], [128], [256], [512]],
    "train_proposals_before_nms": 2000,
    "train_proposals": 1000,
    "test_proposals_before_nms": 1000,
    "head": "mlp",
    "head_widths": [1024, 1024],
    "roi_size": 7,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "resnet50-c4": {"timm_backbone": "resnet50"},
    "resnet101-c4": {"timm_backbone": "resnet101"},
    "resnet50-fpn": {"timm_backbone": "resnet50", **FPN},
    "vgg16": {"timm_backbone": "vgg16", "frozen_stride": 2, "head": "mlp", "head_widths": [4096, 4096], "roi_size": 7},
    "resnet18-lite": {
        "timm_backbone": "resnet18",
        "image_size": 320,
        "max_image_size": 712,
        "live_batch_norm": True,
        "source_statistics": True,
        "anchor_sizes": [[16, 32, 64, 128]],
        "rpn_samples": 128,
        "train_proposals_before_nms": 600,
        "train_proposals": 200,
        "test_proposals_before_nms": 600,
        "test_proposals": 100,
        "head": "mlp",
        "head_input_channels": 96,
        "head_widths": [512, 512],
        "roi_size": 5,
        "roi_samples": 128,
    },
}
# torchvision's original ImageNet weights, which fine-tune well with frozen BatchNorm and SGD.
WEIGHT_TAGS = dict.fromkeys(("resnet18", "resnet34", "resnet50", "resnet101", "vgg16"), "tv_in1k")


def make_config(architecture: str, class_names: Sequence[str], **settings: Any) -> FasterRcnnConfig:
    """Return the config of a preset in `ARCHITECTURES` or of `<timm name>-fpn`. `settings` override its fields."""
    if architecture in ARCHITECTURES:
        preset = ARCHITECTURES[architecture]
    elif architecture.endswith("-fpn"):
        preset = {"timm_backbone": architecture.removesuffix("-fpn"), **FPN}
    else:
        raise InputError(
            f"there is no architecture {architecture!r}. Choose from {', '.join(ARCHITECTURES)}, "
            "or add -fpn to the name of a timm backbone."
        )
    return FasterRcnnConfig(architecture=architecture, id2label=dict(enumerate(class_names)), **{**preset, **settings})


def build_model(
    architecture: str, class_names: Sequence[str], *, pretrained: bool = True, **settings: Any
) -> FasterRcnnForObjectDetection:
    """Return a new detector. If `pretrained`, its backbone has timm's ImageNet weights and input normalization."""
    model = FasterRcnnForObjectDetection(make_config(architecture, class_names, **settings))
    if pretrained:
        _load_imagenet_weights(model)
    return model


@torch.no_grad()
def _load_imagenet_weights(model: FasterRcnnForObjectDetection) -> None:
    config, backbone_name = model.config, model.config.timm_backbone
    head: Any = model.head
    if config.stride_in_1x1:
        raise InputError("timm's weights have the stride in the 3×3 convolution. Convert MSRA's R-50.pkl instead.")
    weights_name = f"{backbone_name}.{WEIGHT_TAGS[backbone_name]}" if backbone_name in WEIGHT_TAGS else backbone_name
    try:
        body = create_body(config, weights_name)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"the ImageNet weights {weights_name} could not be downloaded ({error}). "
            "Check the connection, or start from random weights with --pretrained false."
        ) from error
    model.backbone.body.load_state_dict(body.state_dict())
    config.pixel_mean, config.pixel_std = list(body.pretrained_cfg["mean"]), list(body.pretrained_cfg["std"])
    if config.head == "res5":
        head.res5.load_state_dict(timm.create_model(weights_name, pretrained=True).layer4.state_dict())
    elif config.architecture == "vgg16":
        classifier = timm.create_model(weights_name, pretrained=True).pre_logits
        for layer, conv in zip(head.layers, (classifier.fc1, classifier.fc2)):
            layer.weight.copy_(conv.weight.permute(0, 2, 3, 1).flatten(1))
            layer.bias.copy_(conv.bias)


@torch.no_grad()
def copy_with_classes(
    model: FasterRcnnForObjectDetection, class_names: Sequence[str], source_labels: Mapping[int, int]
) -> FasterRcnnForObjectDetection:
    """Return a copy of `model` that predicts `class_names`.

    Args:
        source_labels: maps an index into `class_names` to the label of `model` whose classifier and regressor weights
            it inherits. The background always inherits its weights; the other classes are initialized randomly.
    """
    config = copy.deepcopy(model.config)
    config.dropped_class_count = 0
    config.id2label = dict(enumerate(class_names))
    config.label2id = {name: index for index, name in enumerate(class_names)}
    if config.converted_from == "msra":  # with trained heads, an MSRA backbone is a detector in Detectron2's layout
        config.converted_from = "detectron2"
    new_model = FasterRcnnForObjectDetection(config)
    predictor_prefixes = ("classifier.", "regressor.")
    state_dict = {key: value for key, value in model.state_dict().items() if not key.startswith(predictor_prefixes)}
    new_model.load_state_dict(state_dict, strict=False)

    for parameter, source_parameter in zip(new_model.classifier.parameters(), model.classifier.parameters()):
        parameter[-1] = source_parameter[-1]  # the background
        for label, source_label in source_labels.items():
            parameter[label] = source_parameter[source_label]
    for parameter, source_parameter in zip(new_model.regressor.parameters(), model.regressor.parameters()):
        for label, source_label in source_labels.items():
            parameter[4 * label : 4 * label + 4] = source_parameter[4 * source_label : 4 * source_label + 4]
    return new_model

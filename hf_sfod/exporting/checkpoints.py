"""Export to Detectron2 and torchvision checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image
from torch import Tensor, nn
from torchvision.models import get_model
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.transforms.functional import to_tensor

from hf_sfod.box_ops import rescale_boxes
from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.conversion.detectron2_config import to_detectron2
from hf_sfod.conversion.detectron2_layout import Detectron2Layout, load_detectron2
from hf_sfod.conversion.settings import read_settings
from hf_sfod.conversion.torchvision_backbones import MOBILENETS
from hf_sfod.conversion.torchvision_config import to_torchvision
from hf_sfod.conversion.torchvision_layout import TorchvisionLayout
from hf_sfod.exporting.agreement import check_pictures, require_agreement
from hf_sfod.models import Detections, FasterRcnnConfig, FasterRcnnForObjectDetection, FasterRcnnImageProcessor

CONFIG_FILE = "config.yaml"
DETECTRON2_FILE = "model_final.pth"
TORCHVISION_FILE = "model.pth"


def serialize_settings(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, default_flow_style=None)


def _save_checkpoint(content: dict[str, Any], path: Path) -> None:
    try:
        torch.save(content, path)
    except RuntimeError as error:  # how torch reports a failed write, such as on a full disk
        raise OSError(f"{path.name} could not be written") from error


def _detect_objects(model: FasterRcnnForObjectDetection, image: Image.Image) -> Detections:
    """Return the detections in the coordinates of `image`."""
    # With its score thresholds, a well-trained detector may detect nothing in a synthetic image.
    model.config.score_threshold = model.config.rpn_score_threshold = 0.0
    pixels = FasterRcnnImageProcessor.from_config(model.config).to_tensor(image)
    [detections] = model.detect([pixels])
    boxes = rescale_boxes(detections.boxes, pixels.shape[1:], (image.height, image.width))
    return Detections(boxes, detections.scores, detections.labels)


def _verify_export(model: FasterRcnnForObjectDetection, run_export: Callable[[Image.Image], Detections]) -> float:
    images = check_pictures(model.config.image_size)
    return require_agreement([(_detect_objects(model, image), run_export(image)) for image in images])


def write_detectron2(model: FasterRcnnForObjectDetection, directory: Path) -> float:
    """Write the checkpoint and its config, and return the fraction of detections that they reproduce when reloaded."""
    checkpoint_path, config_path = directory / DETECTRON2_FILE, directory / CONFIG_FILE
    _save_checkpoint({"model": Detectron2Layout(model.config).their_tensors(model)}, checkpoint_path)
    config_path.write_text(serialize_settings(to_detectron2(model.config)), encoding="utf-8")
    checkpoint = Checkpoint(DETECTRON2_FILE, torch.load(checkpoint_path, weights_only=True)["model"])
    reloaded_model = load_detectron2(checkpoint, read_settings(config_path), model.config.class_names)
    return _verify_export(model, lambda image: _detect_objects(reloaded_model, image))


def _build_torchvision_backbone(config: FasterRcnnConfig, state_dict: dict[str, Tensor]) -> Any:
    if mobilenet := MOBILENETS.get(config.timm_backbone):
        body = get_model(mobilenet.torchvision_name).get_submodule("features")
        layer_names = list(mobilenet.fpn_inputs)
    else:
        body = get_model(config.timm_backbone)
        layer_names = ["layer1", "layer2", "layer3", "layer4"]
    return_layers = {name: str(level) for level, name in enumerate(layer_names)}
    lateral_weights = [state_dict[f"backbone.fpn.inner_blocks.{level}.0.weight"] for level in return_layers.values()]
    return BackboneWithFPN(
        body,
        return_layers,
        in_channels_list=[weight.shape[1] for weight in lateral_weights],
        out_channels=config.fpn_channels,
        norm_layer=nn.BatchNorm2d if config.fpn_batch_norm else None,
    )


def _load_torchvision_model(config: FasterRcnnConfig, state_dict: dict[str, Tensor]) -> FasterRCNN:
    """Build the torchvision model of `config`, without score thresholds, and load `state_dict` strictly."""
    arguments: dict[str, Any] = to_torchvision(config) | {"box_score_thresh": 0.0, "rpn_score_thresh": 0.0}
    sizes, ratios = arguments.pop("anchor_sizes"), arguments.pop("aspect_ratios")
    batch_norm_eps, output_count = arguments.pop("batch_norm_eps"), arguments.pop("num_classes")
    backbone = _build_torchvision_backbone(config, state_dict)
    channels = backbone.out_channels
    if config.head_convs:
        conv_channels = [channels] * config.head_convs
        box_head = FastRCNNConvFCHead((channels, 7, 7), conv_channels, config.head_widths, nn.BatchNorm2d)
    else:
        box_head = TwoMLPHead(channels * 7 * 7, config.head_widths[0])
    model = FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(tuple(map(tuple, sizes)), (tuple(ratios),) * len(sizes)),
        rpn_head=RPNHead(channels, len(sizes[0]) * len(ratios), config.rpn_convs),
        box_head=box_head,
        box_predictor=FastRCNNPredictor(config.head_widths[-1], output_count),
        **arguments,
    )
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = batch_norm_eps
    model.load_state_dict(state_dict)
    return model.eval()


def write_torchvision(model: FasterRcnnForObjectDetection, directory: Path) -> float:
    """Write the state dict and its settings, and return the fraction of detections that torchvision reproduces."""
    checkpoint_path = directory / TORCHVISION_FILE
    _save_checkpoint(TorchvisionLayout(model.config).their_tensors(model), checkpoint_path)
    (directory / CONFIG_FILE).write_text(serialize_settings(to_torchvision(model.config)), encoding="utf-8")
    torchvision_model = _load_torchvision_model(model.config, torch.load(checkpoint_path, weights_only=True))

    def run_export(image: Image.Image) -> Detections:
        [output] = torchvision_model([to_tensor(image)])
        return Detections(output["boxes"], output["scores"], output["labels"] - 1)

    return _verify_export(model, run_export)

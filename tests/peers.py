"""Reference models from torchvision and Detectron2, and comparison of their detections with hf_sfod's."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import detection
from torchvision.transforms.functional import to_tensor

from hf_sfod import FasterRcnnImageProcessor
from hf_sfod.data.scenes import draw_scene

REFERENCE_SCRIPT = Path(__file__).parents[1] / "benchmarks" / "detectron2_reference.py"
CLASS_NAMES = ["car", "person", "sign"]
# The batch sizes exceed the number of candidates, so sampling is deterministic.
SMALL_ARGUMENTS = {
    "min_size": 96,
    "max_size": 170,
    "rpn_post_nms_top_n_train": 14,
    "rpn_post_nms_top_n_test": 20,
    "rpn_batch_size_per_image": 8192,
    "box_batch_size_per_image": 32,
    "box_positive_fraction": 0.5,
}


def generate_image(width, height, seed=0):
    """Return a noisy synthetic scene."""
    generator = np.random.default_rng(seed)
    pixels = np.asarray(draw_scene(generator, fog=0)[0].resize((width, height)))
    return Image.fromarray((pixels + generator.normal(0, 10, pixels.shape)).clip(0, 255).astype(np.uint8))


@torch.no_grad()
def calibrate_torchvision_model(model):
    """Estimate the BatchNorm statistics on a batch, and rescale the output layers so that scores range from 0 to 1."""
    model.eval()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.8, 1.2).mul_(0.3 if name.endswith("bn3") else 1)
            module.bias.normal_(std=0.1)
            module.train().momentum = None
    model.rpn.head.cls_logits.weight *= 10  # near 0.5, float32 probabilities would tie
    predictor, predictor_inputs = model.roi_heads.box_predictor, []
    with predictor.register_forward_pre_hook(lambda _, inputs: predictor_inputs.extend(inputs)):
        model([to_tensor(generate_image(160, 96, seed)) for seed in (0, 1)])
    [embeddings], classifier = predictor_inputs, predictor.cls_score
    classifier.weight *= 2 / (embeddings @ classifier.weight.T).std(0)[:, None]
    classifier.bias.copy_(-classifier.weight @ embeddings.mean(0))
    return model.eval()


def build_torchvision_model(builder_name="fasterrcnn_resnet50_fpn", **arguments):
    """Build one of torchvision's detectors with seeded, calibrated weights."""
    torch.manual_seed(0)
    build_model = getattr(detection, builder_name)
    model = build_model(weights_backbone=None, num_classes=len(CLASS_NAMES) + 1, **(SMALL_ARGUMENTS | arguments))
    return calibrate_torchvision_model(model)


@torch.no_grad()
def detect_with_torchvision(model, image):
    [output] = model([to_tensor(image)])
    return {**output, "labels": output["labels"] - 1}


@torch.no_grad()
def detect_with_hf_sfod(model, image):
    processor = FasterRcnnImageProcessor.from_config(model.config)
    outputs = model(**processor(image))
    return processor.post_process_object_detection(outputs, 0, [(image.height, image.width)])[0]


def predict_with_cli(model_directory, images, directory):
    """Return the detections that `hf-sfod predict` writes for each of `images`."""
    from hf_sfod.cli import run_command

    (directory / "images").mkdir()
    for index, image in enumerate(images):
        image.save(directory / "images" / f"{index}.png")
    arguments = ["--model_name_or_path", model_directory, "--dataset_name", directory / "images", "--threshold", 0]
    run_command("predict", [*map(str, arguments), "--output_dir", str(directory / "predictions")])
    coco = json.loads((directory / "predictions" / "predictions.json").read_text())
    label_by_name = json.loads((model_directory / "config.json").read_text())["label2id"]
    label_by_id = {category["id"]: label_by_name[category["name"]] for category in coco["categories"]}
    detections = []
    for image in sorted(coco["images"], key=lambda image: image["file_name"]):
        annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] == image["id"]]
        xywh_boxes = [annotation["bbox"] for annotation in annotations]
        detections.append(
            {
                "boxes": [[x, y, x + width, y + height] for x, y, width, height in xywh_boxes],
                "scores": [annotation["score"] for annotation in annotations],
                "labels": [label_by_id[annotation["category_id"]] for annotation in annotations],
            }
        )
    return detections


def compute_agreement(expected_detections, actual_detections):
    """Return the fraction of detections, over all images, that match within 0.5 pixels and 0.002 in score."""
    match_count = detection_count = 0
    for expected, actual in zip(expected_detections, actual_detections, strict=True):
        actual_boxes = np.asarray(actual["boxes"]).reshape(-1, 4)
        detection_count += max(len(expected["boxes"]), len(actual_boxes))
        for box, score, label in zip(expected["boxes"], expected["scores"], expected["labels"], strict=True):
            match_mask = np.abs(actual_boxes - np.asarray(box)).max(1) <= 0.5
            match_mask &= np.abs(np.asarray(actual["scores"]) - float(score)) <= 0.002
            match_mask &= np.asarray(actual["labels"]) == int(label)
            match_count += int(match_mask.any())
    assert detection_count >= 10, "too few detections to compare"
    return match_count / detection_count


def detect_with_detectron2(directory):
    """Return Detectron2's detections on the seeded images, for the checkpoint and the config in `directory`."""
    command = [os.environ["DETECTRON2_PYTHON"], "-B", REFERENCE_SCRIPT, "detect", directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


requires_detectron2 = pytest.mark.skipif(
    not os.environ.get("DETECTRON2_PYTHON"), reason="set DETECTRON2_PYTHON to an interpreter that has Detectron2"
)

"""Detectron2's outputs for the parity tests. This script runs in the same environment as detectron2_peer.py.

    detectron2_reference.py record tests/conversion/detectron2_reference
    detectron2_reference.py detect DIRECTORY

`record` builds each NAME.yaml of the directory with seeded weights, and writes its tensor shapes, detections and losses
to NAME.json. `detect` prints the detections of DIRECTORY/model_final.pth and config.yaml on the seeded images, as JSON.
"""

import argparse
import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from detectron2_peer import (
    calibrate_classifier,
    compute_lpld_losses,
    detect_objects,
    load_config,
    load_model,
    preprocess_image,
)
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from seeded_inputs import generate_images, generate_weights, perturb_weights

GROUND_TRUTH = {"boxes": [[10.0, 12.0, 70.0, 80.0], [100.0, 30.0, 180.0, 90.0]], "labels": [2, 5]}


def load_weights(model: Any, weights: dict[str, Any]) -> None:
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


@torch.no_grad()
def compute_losses(teacher: Any, student: Any, image: Tensor) -> dict[str, Any]:
    """Return the student's supervised and LPLD losses.

    They do not depend on the random generator, because the configs' batch sizes exceed the number of candidates.
    """
    ground_truth = Instances(
        image.shape[1:],
        gt_boxes=Boxes(torch.tensor(GROUND_TRUTH["boxes"])),
        gt_classes=torch.tensor(GROUND_TRUTH["labels"]),
    )
    student.train()
    student.roi_heads.mask_on = False
    with EventStorage():
        student.roi_heads.proposal_append_gt = True
        supervised_losses = student([{"image": image, "instances": ground_truth}])
        student.roi_heads.proposal_append_gt = False
        lpld_losses, label_counts = compute_lpld_losses(teacher, student, image)
    if not all(label_counts):
        raise ValueError(f"the numbers of high- and low-confidence pseudo-labels are {label_counts}; both must be > 0")
    return {
        "supervised": {name: loss.item() for name, loss in supervised_losses.items()},
        "lpld": {name: loss.item() for name, loss in lpld_losses.items()},
    }


def compute_reference(config_path: Path) -> dict[str, Any]:
    cfg, images = load_config(config_path), generate_images()
    teacher = build_model(cfg).eval()
    shapes = {name: list(tensor.shape) for name, tensor in teacher.state_dict().items()}
    load_weights(teacher, generate_weights(shapes))
    first_image = preprocess_image(images[0], cfg)
    scales = calibrate_classifier(teacher, [first_image], logit_std=4.0)
    calibration = {"scales": scales.tolist(), "bias": teacher.roi_heads.box_predictor.cls_score.bias.tolist()}
    weights = generate_weights(shapes, calibration)
    load_weights(teacher, weights)
    student = copy.deepcopy(teacher)
    load_weights(student, perturb_weights(weights))

    detections = [detect_objects(teacher, image, cfg) for image in images]
    for image_detections in detections:
        image_detections["boxes"] = [[round(value, 2) for value in box] for box in image_detections["boxes"]]
        image_detections["scores"] = [round(score, 5) for score in image_detections["scores"]]
    return {
        "ground_truth": GROUND_TRUTH,
        "losses": compute_losses(teacher, student, first_image),
        "detections": detections,
        "calibration": calibration,
        "shapes": shapes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["record", "detect"])
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    if args.command == "detect":
        model, cfg = load_model(args.directory)
        print(json.dumps([detect_objects(model, image, cfg) for image in generate_images()]))
        return
    for config_path in sorted(args.directory.glob("*.yaml")):
        reference = compute_reference(config_path)
        config_path.with_suffix(".json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()

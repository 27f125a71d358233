"""The speed baseline: Detectron2's Faster R-CNN, called as the published LPLD code calls it.

This script runs in a separate environment. The last line that each command prints is JSON.

    micromamba create -p ./detectron2 -c conda-forge python=3.12 'detectron2=0.6=cpu*' 'pytorch=*=cpu_mkl*'
    detectron2/bin/python benchmarks/detectron2_peer.py fixture c4
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import get_cfg
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from PIL import Image, ImageDraw
from torch import Tensor

CLASS_COUNT = 8
# (width, height) by subdirectory. `images` are timed and need no resizing; `odd_sizes` also test the resizing.
IMAGE_SIZES = {"images": [(1200, 600)] * 4, "odd_sizes": [(2048, 1024), (1242, 375), (333, 501)]}

COMMON_SETTINGS: dict[str, Any] = {
    "MODEL.ROI_HEADS.NUM_CLASSES": CLASS_COUNT,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 300,
    "INPUT.MIN_SIZE_TRAIN": (600,),
    "INPUT.MIN_SIZE_TEST": 600,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "c4": {
        "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
        "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT": False,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[128, 256, 512]],
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 6000,
    },
    "fpn": {
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
        "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
        "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 2000,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000,
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
    },
}


def generate_image(seed: int) -> Image.Image:
    """Return a noisy image of random rectangles and ellipses."""
    generator = np.random.default_rng(seed)
    background = Image.fromarray(generator.integers(0, 128, (4, 8, 3), np.uint8))
    image = background.resize((640, 320), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    for draw_shape in [canvas.rectangle, canvas.ellipse] * 20:
        top_left = generator.uniform(0, image.size)
        bottom_right = top_left + generator.uniform(8, 120, 2)
        draw_shape([*top_left, *bottom_right], tuple(generator.integers(0, 200, 3).tolist()))
    pixels = np.asarray(image) + generator.normal(0, 4, (320, 640, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def preprocess_image(image: Image.Image, cfg: Any) -> Tensor:
    """Return the resized `(3, height, width)` BGR tensor that Detectron2's test loader passes to the model."""
    pixels = np.asarray(image.convert("RGB"))[:, :, ::-1]
    resize = ResizeShortestEdge([cfg.INPUT.MIN_SIZE_TEST] * 2, cfg.INPUT.MAX_SIZE_TEST)
    return torch.from_numpy(resize.get_transform(pixels).apply_image(pixels).copy()).permute(2, 0, 1)


@torch.no_grad()
def detect_objects(model: Any, image: Image.Image, cfg: Any) -> dict[str, list[Any]]:
    """Return the `boxes`, `scores` and `labels` of one image, in its original coordinates."""
    [output] = model([{"image": preprocess_image(image, cfg), "height": image.height, "width": image.width}])
    instances = output["instances"]
    return {
        "boxes": instances.pred_boxes.tensor.tolist(),
        "scores": instances.scores.tolist(),
        "labels": instances.pred_classes.tolist(),
    }


def compute_embeddings(model: Any, features: dict[str, Tensor], boxes: Boxes) -> Tensor:
    """Return the `(box_count, channels)` RoI embeddings of one image's boxes."""
    roi_heads = model.roi_heads
    feature_maps = [features[name] for name in roi_heads.in_features]
    if hasattr(roi_heads, "res5"):
        return roi_heads.res5(roi_heads.pooler(feature_maps, [boxes])).mean((2, 3))
    return roi_heads.box_head(roi_heads.box_pooler(feature_maps, [boxes]))


@torch.no_grad()
def randomize_batch_norm(model: Any) -> None:
    """Fill the frozen BatchNorm layers with random values that keep the activations near unit variance."""
    for name, buffer in model.named_buffers():
        if name.endswith("norm.weight"):
            scale = 0.05 if "stem" in name else 0.3 if "conv3" in name else 1.0
            buffer.uniform_(0.8 * scale, 1.2 * scale)
        elif name.endswith(("norm.bias", "norm.running_mean")):
            buffer.normal_(std=0.01)
        elif name.endswith("norm.running_var"):
            buffer.uniform_(0.8, 1.2)


@torch.no_grad()
def calibrate_classifier(model: Any, images: list[Tensor], logit_std: float = 2.5) -> Tensor:
    """Rescale the classifier so that its scores on `images` range from 0 to 1. Return the scale of each row.

    Args:
        logit_std: the standard deviation of each class's logit over the proposals.
    """
    image_embeddings = []
    for image in images:
        batch = model.preprocess_image([{"image": image}])
        features = model.backbone(batch.tensor)
        proposals, _ = model.proposal_generator(batch, features)
        image_embeddings.append(compute_embeddings(model, features, proposals[0].proposal_boxes))
    embeddings = torch.cat(image_embeddings)
    classifier = model.roi_heads.box_predictor.cls_score
    scales = logit_std / (embeddings @ classifier.weight.T).std(0)
    scales[-1] = 0  # the background logit is constant, and exceeds the foreground's for 85% of the proposals
    classifier.weight *= scales[:, None]
    classifier.bias.copy_(-classifier.weight @ embeddings.mean(0))
    classifier.bias[-1] = classifier(embeddings)[:, :-1].logsumexp(1).quantile(0.85)
    return scales


def write_fixture(args: argparse.Namespace) -> dict[str, Any]:
    """Write a seeded checkpoint, its config, input images and Detectron2's detections."""
    torch.manual_seed(args.seed)
    cfg = get_cfg()
    for key, value in {**COMMON_SETTINGS, **ARCHITECTURES[args.architecture], "MODEL.DEVICE": "cpu"}.items():
        cfg.merge_from_list([key, value])
    photo_paths = sorted(args.photos.glob("*.jpg")) if args.photos else []
    sizes = {f"{name}/{index}.png": size for name in IMAGE_SIZES for index, size in enumerate(IMAGE_SIZES[name])}
    images = {}
    for (name, size), index in zip(sizes.items(), torch.randperm(len(photo_paths) or 1000).tolist()):
        image = Image.open(photo_paths[index]) if photo_paths else generate_image(index)
        images[name] = image.resize(size, Image.Resampling.BICUBIC)
        (args.directory / name).parent.mkdir(parents=True, exist_ok=True)
        images[name].save(args.directory / name)
    model = build_model(cfg).eval()
    randomize_batch_norm(model)
    calibrate_classifier(model, [preprocess_image(images[name], cfg) for name in images if name.startswith("images/")])
    torch.save({"model": model.state_dict()}, args.directory / "model_final.pth")
    (args.directory / "config.yaml").write_text(cfg.dump())
    detections = {name: detect_objects(model, image, cfg) for name, image in images.items()}
    (args.directory / "detections.json").write_text(json.dumps(detections))
    return {"detections": {name: len(detections[name]["scores"]) for name in detections}}


def load_config(path: Path, device: str = "cpu") -> Any:
    cfg = get_cfg()
    cfg.merge_from_file(str(path), allow_unsafe=False)
    cfg.MODEL.DEVICE = device
    return cfg


def load_model(directory: Path, device: str = "cpu") -> tuple[Any, Any]:
    """Return the model of `config.yaml`, with `model_final.pth` loaded strictly, and its config."""
    cfg = load_config(directory / "config.yaml", device)
    model = build_model(cfg).eval()
    model.load_state_dict(torch.load(directory / "model_final.pth")["model"])
    return model, cfg


def measure_time(process_image: Callable[[Tensor], Any], cfg: Any, args: argparse.Namespace) -> dict[str, Any]:
    """Return the median duration of `process_image`, after one warm-up call, and the peak memory."""
    images = [preprocess_image(Image.open(path), cfg) for path in sorted((args.directory / "images").iterdir())]
    durations = []
    for index in range(args.runs + 1):
        start_time = time.perf_counter()
        process_image(images[index % len(images)])
        if args.device == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    # Not ru_maxrss, which a process inherits from its parent.
    peak_kb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {
        "threads": torch.get_num_threads(),
        "seconds_per_image": round(statistics.median(durations[1:]), 4),
        "peak_rss_gb": round(peak_kb / 2**20, 2),
    }


@torch.no_grad()
def benchmark_inference(args: argparse.Namespace) -> dict[str, Any]:
    model, cfg = load_model(args.directory, args.device)
    return measure_time(lambda image: model([{"image": image}]), cfg, args)


def compute_lpld_losses(teacher: Any, student: Any, image: Tensor) -> tuple[dict[str, Tensor], tuple[int, int]]:
    """Return LPLD's weighted losses on one image, and the numbers of high- and low-confidence pseudo-labels."""
    batch = teacher.preprocess_image([{"image": image}])
    with torch.no_grad():
        teacher_features = teacher.backbone(batch.tensor)
        teacher_proposals, _ = teacher.proposal_generator(batch, teacher_features)
        [detections], _ = teacher.roi_heads(batch, teacher_features, teacher_proposals)
    pseudo_labels = detections[detections.scores > 0.7]
    targets = [
        Instances(pseudo_labels.image_size, gt_boxes=pseudo_labels.pred_boxes, gt_classes=pseudo_labels.pred_classes)
    ]

    student_features = student.backbone(batch.tensor)
    student_proposals, rpn_losses = student.proposal_generator(batch, student_features, targets)
    _, roi_losses = student.roi_heads(batch, student_features, student_proposals, targets)

    # As in the published code, both heads process all teacher proposals, the teacher's a second time with autograd.
    boxes = teacher_proposals[0].proposal_boxes
    student_embeddings = compute_embeddings(student, student_features, boxes)
    teacher_embeddings = compute_embeddings(teacher, teacher_features, boxes)
    student_logits, _ = student.roi_heads.box_predictor(student_embeddings)
    predictor = teacher.roi_heads.box_predictor
    teacher_logits, teacher_deltas = (output.detach() for output in predictor(teacher_embeddings))
    class_boxes = predictor.box2box_transform.apply_deltas(teacher_deltas, boxes.tensor).view(-1, CLASS_COUNT, 4)
    class_boxes = torch.cat([class_boxes, boxes.tensor[:, None]], 1)  # the background's box is the proposal
    refined_boxes = class_boxes[torch.arange(len(boxes)), teacher_logits.argmax(1)]
    foreground_probabilities = teacher_logits[:, :-1].softmax(1)
    mined_mask = (pairwise_iou(Boxes(refined_boxes), pseudo_labels.pred_boxes) <= 0.4).all(1)
    mined_mask &= (teacher_logits.softmax(1)[:, -1] <= 0.99) & (foreground_probabilities.amax(1) >= 0.9)
    cosine_distances = 1 - F.cosine_similarity(student_embeddings, teacher_embeddings).detach()
    divergences = F.kl_div(student_logits.log_softmax(1)[:, :-1], foreground_probabilities, reduction="none").sum(1)
    distillation_loss = (cosine_distances * divergences)[mined_mask].sum() / mined_mask.sum().clamp(min=1)
    losses = {**rpn_losses, **roi_losses, "distillation": 0.1 * distillation_loss}
    return losses, (len(pseudo_labels), int(mined_mask.sum()))


def benchmark_lpld_step(args: argparse.Namespace) -> dict[str, Any]:
    """Time an LPLD step.

    This is a lower bound for the published code, which also loads and augments images, pools in float64, and
    backpropagates through the teacher's head.
    """
    teacher, cfg = load_model(args.directory, args.device)
    student = copy.deepcopy(teacher).train()
    trainable_parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable_parameters, lr=1e-7, momentum=0.9, weight_decay=1e-4)
    label_counts = []

    def run_step(image: Tensor) -> None:
        losses, counts = compute_lpld_losses(teacher, student, image)
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        label_counts.append(counts)

    with EventStorage():
        return {**measure_time(run_step, cfg, args), "high_and_low_labels": label_counts}


def main() -> None:
    commands = {"fixture": write_fixture, "infer": benchmark_inference, "step": benchmark_lpld_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("directory", type=Path, help="written by `fixture`, and read by the other commands")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="c4")
    parser.add_argument("--photos", type=Path, help="a directory of at least 7 JPEG files (default: synthetic images)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(json.dumps(commands[args.command](args)))


if __name__ == "__main__":
    main()

"""Small random detectors and inputs, for tests that need no trained model."""

import copy

import torch

from hf_sfod import build_model
from hf_sfod.box_ops import decode_boxes
from hf_sfod.data.scenes import CLASSES
from hf_sfod.methods import Step
from hf_sfod.structures import Detections, Regions

SMALL_SETTINGS = {
    "image_size": 64,
    "max_image_size": 142,
    "rpn_samples": 32,
    "roi_samples": 12,
    "train_proposals": 24,
    "test_proposals": 12,
}
NARROW_HEADS = {
    "resnet18-lite": {"head_widths": [64, 64], "head_input_channels": 16},
    "vgg16": {"head_widths": [64, 64]},
    "resnet50-fpn": {"head_widths": [64, 64], "fpn_channels": 32},
    "resnet18-fpn": {"head_widths": [64, 64], "fpn_channels": 16},
}


def make_images(*sizes, seed=0):
    """Return smooth random uint8 images, whose regions differ from each other as they do in photographs."""
    generator = torch.Generator().manual_seed(seed)
    images = []
    for size in sizes:
        coarse_pixels = torch.rand(1, 3, 5, 7, generator=generator)
        images.append((torch.nn.functional.interpolate(coarse_pixels, size, mode="bilinear")[0] * 255).byte())
    return images


def make_random_boxes(count, extent):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + torch.rand(count, 2) ** 2 * extent + 1], dim=1)


@torch.no_grad()
def build_detector(architecture="resnet18-lite", classes=CLASSES, seed=0, pixels=None, prepare=None, **settings):
    """Return a detector with random weights, scaled so that its scores range from 0 to 1 on `pixels`."""
    torch.manual_seed(seed)
    settings = {**SMALL_SETTINGS, **NARROW_HEADS.get(architecture, {}), **settings}
    if not architecture.endswith("-fpn"):
        settings.setdefault("anchor_sizes", [[16, 32]])
    model = build_model(architecture, classes, pretrained=False, **settings).eval()
    for norm in model.get_batch_norms():
        norm.weight.uniform_(0.8, 1.2)
        norm.bias.normal_(std=0.1)
        norm.running_mean.normal_(std=0.1)
        norm.running_var.uniform_(0.8, 1.2)
    if prepare:
        prepare(model)
    features = model.extract_features(pixels or make_images((64, 96), (64, 96)))
    embeddings = torch.cat([regions.embeddings for regions in model.classify(features, model.propose(features))])
    weight = model.classifier.weight
    weight *= 3 / (embeddings @ weight.T).std(0)[:, None]
    model.classifier.bias.copy_(-weight @ embeddings.mean(0))
    return model


def make_step(method, model, pixels=None, teacher=None):
    """Return the `Step` that the trainer would pass to `method`."""
    pixels = pixels or make_images((64, 96), (64, 96))
    student = copy.deepcopy(model)
    student.freeze_batch_norm()
    teacher = copy.deepcopy(teacher or student).requires_grad_(False).eval()
    torch.manual_seed(0)
    generators = [torch.Generator().manual_seed(index) for index in range(len(pixels))]
    return Step(student.train(), teacher, method.build_modules(student), pixels, generators)


def make_regions(boxes, probabilities, embeddings=None, deltas=None):
    """Return a batch of one image, with one row of padding. `probabilities` have the background last."""
    logits = torch.tensor(probabilities, dtype=torch.float32).log()
    region_count, class_count = len(boxes), logits.shape[-1] - 1
    boxes = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    embeddings = torch.ones(region_count, 2) if embeddings is None else torch.tensor(embeddings).float()
    deltas = torch.zeros(region_count, class_count, 4) if deltas is None else torch.tensor(deltas).float()
    class_boxes = decode_boxes(boxes[:, None], deltas, (10, 10, 5, 5))
    return Regions.from_images([Regions(boxes, embeddings, logits, deltas, class_boxes)], region_count + 1)


def make_detections(*images):
    """Return a padded batch from one list per image, whose rows are x1, y1, x2, y2, score and label."""
    tables = [torch.tensor(rows, dtype=torch.float32).reshape(-1, 6) for rows in images]
    per_image = [Detections(table[:, :4], table[:, 4], table[:, 5].long()) for table in tables]
    return Detections.from_images(per_image, max(map(len, tables)) + 1)

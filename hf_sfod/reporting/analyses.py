"""The analyses of the LPLD and LPU papers, computed from a detector's proposals, embeddings and class probabilities."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_sfod.box_ops import compute_max_iou, match_boxes
from hf_sfod.data.images import load_resized_image
from hf_sfod.data.loading import Row
from hf_sfod.evaluation.inference import use_eval_mode
from hf_sfod.evaluation.references import to_targets
from hf_sfod.methods import LPLD, LPU, Step
from hf_sfod.methods.lpld import compute_feature_distance
from hf_sfod.methods.mean_teacher import filter_by_score
from hf_sfod.models import Detections, Detector, Regions, Targets
from hf_sfod.run_record import RunRecord
from hf_sfod.structures import ImageBatch, PaddedRows

SHIFT_STEP_COUNT = 10
# A box shifted by a fraction s of its width has IoU (1 - s) / (1 + s) with the original, which is 0.5 at s = 1/3.
SHIFT_FRACTIONS = np.linspace(0, 1 / 3, SHIFT_STEP_COUNT + 1)
SHIFT_IOUS = (1 - SHIFT_FRACTIONS) / (1 + SHIFT_FRACTIONS)
MAX_SHIFTED_BOXES_PER_IMAGE = 16
BIN_COUNT = 10


class Measurements(NamedTuple):
    """One model's measurements, concatenated over images. "IoU" is the maximum over the ground-truth boxes."""

    proposals: np.ndarray  # (proposal_count, 2): top foreground probability, IoU
    mined_proposals: np.ndarray  # (mined_count, 2): feature distance, IoU
    assignments: np.ndarray  # (assigned_count, 2): see `evaluate_assignments`
    shifted_box_scores: np.ndarray  # (box_count, len(SHIFT_IOUS)): top foreground probability


def compute_top_probability(regions: Regions) -> Tensor:
    """Return each region's highest foreground probability, without renormalization."""
    return regions.logits.softmax(dim=-1)[..., :-1].amax(dim=-1)


def evaluate_assignments(proposals: PaddedRows, pseudo_labels: Detections, ground_truth: Targets) -> Tensor:
    """Compare the class that pseudo-labels assign to each proposal with the class that the ground truth assigns.

    Args:
        proposals: a batch. Those that match no pseudo-label, or only an ignored box, are omitted.

    Returns:
        `(assigned_count, 2)`: the score of the matched pseudo-label, and 1 if its class is correct, else 0.
    """
    threshold = LPU.match_iou
    pseudo_label_ious, pseudo_label_indices = compute_max_iou(proposals.boxes, pseudo_labels)
    foreground_mask, background_mask, gt_indices = match_boxes(proposals.boxes, ground_truth, threshold, threshold)
    evaluated_mask = proposals.mask & (pseudo_label_ious >= threshold) & (foreground_mask | background_mask)
    assigned_labels = pseudo_labels.gather(pseudo_label_indices)
    correct_mask = foreground_mask & (ground_truth.labels.gather(1, gt_indices) == assigned_labels.labels)
    return torch.stack([assigned_labels.scores, correct_mask.float()], dim=2)[evaluated_mask]


def shift_boxes(boxes: Tensor, image_width: int) -> Tensor:
    """Shift `(box_count, 4)` boxes horizontally toward the image center, to `(box_count, len(SHIFT_IOUS), 4)`."""
    directions = torch.where(boxes[:, 0] + boxes[:, 2] <= image_width, 1, -1)
    widths = boxes[:, 2] - boxes[:, 0]
    x_offsets = (directions * widths)[:, None] * boxes.new_tensor(SHIFT_FRACTIONS)
    return boxes[:, None] + x_offsets[..., None] * boxes.new_tensor([1, 0, 1, 0])


def _compute_binned_means(points: np.ndarray, bin_edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bin `(point_count, 2)` points by x, and return the mean x and the mean y of each non-empty bin."""
    x, y = points.T
    counts = np.histogram(x, bin_edges)[0]
    x_sums = np.histogram(x, bin_edges, weights=x)[0]
    y_sums = np.histogram(x, bin_edges, weights=y)[0]
    nonempty_mask = counts > 0
    return x_sums[nonempty_mask] / counts[nonempty_mask], y_sums[nonempty_mask] / counts[nonempty_mask]


def compute_iou_by_distance(mined_proposals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return mean distance and mean IoU in quantile bins, since the scale of the distances depends on the model."""
    distances = mined_proposals[:, 0] if len(mined_proposals) else [0]
    return _compute_binned_means(mined_proposals, np.quantile(distances, np.linspace(0, 1, BIN_COUNT + 1)))


def compute_accuracy_by_score(assignments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return mean pseudo-label score and assignment accuracy in bins of equal width."""
    return _compute_binned_means(assignments, np.linspace(0, 1, BIN_COUNT + 1))


def build_mining_method(record: RunRecord) -> LPLD:
    """Return LPLD with the run's options if the run used LPLD, else with the published ones."""
    return LPLD(**record.method_options) if record.method == LPLD.name else LPLD()


def _analyze_image(
    model: Detector, pixel_values: Tensor, ground_truth: Targets, method: LPLD, seed: int
) -> list[Tensor]:
    """Return the fields of `Measurements` for one `(3, height, width)` image.

    A run saves no student, so `model` acts as both the teacher and the student.
    """
    generator = torch.Generator().manual_seed(seed)
    step = Step(model, model, None, ImageBatch.from_images([pixel_values]), [generator])
    weak_view = step.teacher_view()
    regions, targets = weak_view.regions, Targets.from_images([ground_truth])
    gt_ious, _ = compute_max_iou(regions.boxes, targets)
    proposals = torch.stack([compute_top_probability(regions), gt_ious], dim=2)[regions.mask]

    mined_mask = method.mine_proposals(regions, filter_by_score(weak_view.detections, method.confidence_threshold))
    strong_regions = model.classify(model.extract_features(step.strong_views()), regions[mined_mask])
    distances = compute_feature_distance(strong_regions.embeddings, regions.embeddings)
    mined_proposals = torch.stack([distances, gt_ious], dim=2)[strong_regions.mask]

    assignments = evaluate_assignments(regions, filter_by_score(weak_view.detections, LPU.low_threshold), targets)

    object_boxes = targets.boxes[targets.object_mask]
    sampled_indices = torch.randperm(len(object_boxes), generator=generator)[:MAX_SHIFTED_BOXES_PER_IMAGE]
    shifted_boxes = shift_boxes(object_boxes[sampled_indices], image_width=pixel_values.shape[2])
    shifted_regions = model.classify(weak_view.features, [shifted_boxes.flatten(0, 1)])
    shifted_box_scores = compute_top_probability(shifted_regions)[0, : shifted_boxes.shape[:2].numel()]
    return [proposals, mined_proposals, assignments, shifted_box_scores.reshape(-1, len(SHIFT_IOUS))]


@torch.no_grad()
def analyze_model(
    model: Detector,
    rows: Iterable[Row],
    references: Iterable[Mapping[str, np.ndarray]],
    method: LPLD,
) -> Measurements:
    """Measure `model` on `rows`, whose ground truth is `references`. `method` supplies the mining thresholds."""
    processor = model.get_image_processor()
    image_measurements = []
    with use_eval_mode(model):
        for index, (row, reference) in enumerate(zip(rows, references)):
            image = load_resized_image(row, processor.to_tensor)
            pixel_values = image.pixels.to(model.device)
            ignore_mask = reference["difficult"] | reference["iscrowd"]
            ground_truth = to_targets(reference, ignore_mask, image.original_size, pixel_values)
            image_measurements.append(_analyze_image(model, pixel_values, ground_truth, method, seed=index))
    field_tensors = [torch.cat(tensors) for tensors in zip(*image_measurements)]
    return Measurements(*(tensor.double().cpu().numpy() for tensor in field_tensors))

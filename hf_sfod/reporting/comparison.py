"""Each model's detections and metrics, and the images on which two models differ most."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

from hf_sfod.data import LabeledImage
from hf_sfod.evaluation.health import DETECTION_SCORE_THRESHOLD
from hf_sfod.evaluation.inference import detect_rows, filter_by_score
from hf_sfod.evaluation.scores import Metric, precision_recall_curves
from hf_sfod.models import Detector
from hf_sfod.reporting.dataset import ReportDataset
from hf_sfod.utils.distributed import ProcessContext

MATCH_IOU_THRESHOLD = 0.5
MAX_CURVE_POINTS = 400


@dataclass
class ModelResults:
    """One model's `detections` on the sampled images and, with labels, its metrics on the entire split."""

    detections: list[LabeledImage]
    scores: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # (recall, precision) by class


def downsample_curve(recall: Sequence[float], precision: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Keep at most `MAX_CURVE_POINTS` points, evenly spaced in recall, since most points are false positives."""
    recalls, precisions = np.asarray(recall), np.asarray(precision)
    if len(recalls) <= MAX_CURVE_POINTS:
        return recalls, precisions
    indices = recalls.searchsorted(np.linspace(0, 1, MAX_CURVE_POINTS))
    keep_indices = np.unique(indices.clip(max=len(recalls) - 1))
    return recalls[keep_indices], precisions[keep_indices]


def run_model(model: Detector, dataset: ReportDataset, metric: Metric, context: ProcessContext) -> ModelResults:
    """Run `model` on the sample of an unlabeled dataset, or on all of a labeled one. Every process calls this."""
    evaluator = dataset.evaluator
    if evaluator is None:
        return ModelResults(detect_rows(model, dataset.select_rows(dataset.sampled_indices), context))
    detections = detect_rows(model, evaluator.rows, context, "scoring")
    predictions = [image._asdict() for image in detections]
    curves = precision_recall_curves(predictions, evaluator.references, evaluator.class_names, metric)
    return ModelResults(
        detections=[detections[index] for index in dataset.sampled_indices],
        scores=evaluator.score_detections(detections, metric),
        curves={name: downsample_curve(curve["recall"], curve["precision"]) for name, curve in curves.items()},
    )


def count_added_and_removed(before: LabeledImage, after: LabeledImage) -> tuple[int, int]:
    """Count the detections above the score threshold that only `after` has, and those that only `before` has.

    A detection whose class changed counts once in each.
    """
    before = filter_by_score(before, DETECTION_SCORE_THRESHOLD)
    after = filter_by_score(after, DETECTION_SCORE_THRESHOLD)
    ious = box_iou(torch.from_numpy(before.boxes), torch.from_numpy(after.boxes)).numpy()
    match_mask = (ious >= MATCH_IOU_THRESHOLD) & (before.labels[:, None] == after.labels)
    added_mask, removed_mask = ~match_mask.any(axis=0), ~match_mask.any(axis=1)
    return int(added_mask.sum()), int(removed_mask.sum())


def rank_by_change(before: Sequence[LabeledImage], after: Sequence[LabeledImage]) -> list[int]:
    """Return image indices by descending count of added and removed detections, then by change in summed score."""

    def compute_change(index: int) -> tuple[int, float]:
        changed_count = sum(count_added_and_removed(before[index], after[index]))
        score_change = concatenate_scores([after[index]]).sum() - concatenate_scores([before[index]]).sum()
        return changed_count, abs(score_change)

    return sorted(range(len(after)), key=compute_change, reverse=True)


def concatenate_scores(images: Sequence[LabeledImage]) -> np.ndarray:
    return np.concatenate([image.scores for image in images if image.scores is not None])

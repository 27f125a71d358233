"""False-negative rates: the fraction of ground-truth boxes without a matching detection, by size and by class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_sfod.evaluation.boxes import DetectionTable, GroundTruthTable
from hf_sfod.evaluation.matching import match_voc, round_like_voc

SIZES = ("small", "medium", "large")
AREA_THRESHOLDS = (32**2, 96**2)  # COCO's boundaries between `SIZES`, in square pixels
CITYSCAPES_MAJOR_CLASSES = {"person", "rider", "car", "bicycle"}
CITYSCAPES_MINOR_CLASSES = {"truck", "bus", "train", "motorcycle"}


def select_major_classes(box_counts: dict[str, int]) -> list[str]:
    """Return LPLD's major classes for Cityscapes names, and otherwise the classes with at least the mean box count."""
    if box_counts.keys() <= CITYSCAPES_MAJOR_CLASSES | CITYSCAPES_MINOR_CLASSES:
        return [name for name in box_counts if name in CITYSCAPES_MAJOR_CLASSES]
    mean_count = sum(box_counts.values()) / len(box_counts)
    return [name for name, count in box_counts.items() if count >= mean_count]


def count_boxes(ground_truth: GroundTruthTable, class_names: Sequence[str]) -> dict[str, int]:
    """Return the number of evaluated boxes by class name, omitting the classes that have none."""
    counts = np.bincount(ground_truth.labels[ground_truth.evaluated_mask])
    return {name: int(count) for name, count in zip(class_names, counts) if count}


def compute_false_negative_rates(
    detections: DetectionTable,
    ground_truth: GroundTruthTable,
    class_names: Sequence[str],
    iou_threshold: float,
    score_threshold: float,
) -> dict[str, Any]:
    """Return unmatched boxes / evaluated boxes for each group of boxes, or `None` for an empty group."""
    detections = round_like_voc(detections)
    matches = match_voc(detections.select_rows(detections.scores >= score_threshold), ground_truth, iou_threshold)
    unmatched_mask = ~np.isin(np.arange(len(ground_truth.labels)), matches)

    def compute_rate(group_mask: np.ndarray) -> float | None:
        is_unmatched = unmatched_mask[group_mask & ground_truth.evaluated_mask]
        return float(is_unmatched.mean()) if is_unmatched.size else None

    box_counts = count_boxes(ground_truth, class_names)
    major_classes = select_major_classes(box_counts)
    major_mask = np.array([name in major_classes for name in class_names])[ground_truth.labels]
    size_indices = np.digitize(ground_truth.areas, AREA_THRESHOLDS)
    return {
        "score_threshold": float(score_threshold),
        "all": compute_rate(ground_truth.evaluated_mask),
        **{size: compute_rate(size_indices == index) for index, size in enumerate(SIZES)},
        "major": compute_rate(major_mask),
        "minor": compute_rate(~major_mask),
        "major_classes": major_classes,
        "minor_classes": [name for name in box_counts if name not in major_classes],
        "per_class": {name: compute_rate(ground_truth.labels == class_names.index(name)) for name in box_counts},
    }

"""Precision-recall curves, and average precision (AP) as VOC 2007, VOC 2010 and COCO define it."""

from typing import NamedTuple

import numpy as np

from hf_sfod.evaluation.boxes import DetectionTable, GroundTruthTable
from hf_sfod.evaluation.matching import UNMATCHED

RECALL_THRESHOLDS = {
    # As in the papers' code, 0.3, 0.6 and 0.7 have a positive rounding error, so a recall of exactly 0.3 is below it.
    "voc07": np.arange(11) * 0.1,
    "coco": np.linspace(0, 1, 101),
}


class PrecisionRecallCurve(NamedTuple):
    """One point per true or false positive of a class, by descending score."""

    precision: np.ndarray
    recall: np.ndarray
    scores: np.ndarray


def compute_class_curves(
    detections: DetectionTable, ground_truth: GroundTruthTable, matches: np.ndarray
) -> dict[int, list[PrecisionRecallCurve]]:
    """Return one curve per IoU threshold for each label that has evaluated ground-truth boxes.

    Args:
        matches: `(threshold_count, detection_count)` ground-truth indices, or `UNMATCHED`.
    """
    # The sort is stable: equal scores stay in input order.
    order = np.lexsort((-detections.scores, detections.labels))
    sorted_labels = detections.labels[order]
    labels, gt_counts = np.unique(ground_truth.labels[ground_truth.evaluated_mask], return_counts=True)
    curves: dict[int, list[PrecisionRecallCurve]] = {int(label): [] for label in labels}
    for label, gt_count in zip(curves, gt_counts):
        start, stop = sorted_labels.searchsorted([label, label + 1])
        detection_indices = order[start:stop]
        scores = detections.scores[detection_indices]
        for gt_indices in matches[:, detection_indices]:
            evaluated_mask = (gt_indices == UNMATCHED) | ground_truth.evaluated_mask[gt_indices]
            true_positive_counts = np.cumsum(gt_indices[evaluated_mask] != UNMATCHED)
            precision = true_positive_counts / np.arange(1, len(true_positive_counts) + 1)
            recall = true_positive_counts / gt_count
            curves[label].append(PrecisionRecallCurve(precision, recall, scores[evaluated_mask]))
    return curves


def compute_average_precision(curve: PrecisionRecallCurve, metric: str) -> float:
    """Return the mean interpolated precision at the metric's recall thresholds, or for `voc` its integral."""
    interpolated_precision = np.maximum.accumulate(curve.precision[::-1])[::-1]
    if metric == "voc":
        return float((np.diff(curve.recall, prepend=0) * interpolated_precision).sum())
    point_indices = curve.recall.searchsorted(RECALL_THRESHOLDS[metric])
    return float(np.append(interpolated_precision, 0)[point_indices].mean())

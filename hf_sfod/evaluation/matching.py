"""Match detections to ground-truth boxes, by the rules of Pascal VOC and of COCO.

A match is a row index into the ground truth, or `UNMATCHED` for a false positive. A detection that is matched to a
difficult or crowd box is neither a true nor a false positive.
"""

from dataclasses import replace

import numpy as np

from hf_sfod.evaluation.boxes import DetectionTable, GroundTruthTable, compute_box_areas

UNMATCHED = -1
COCO_MAX_DETECTIONS = 100  # per image and class


def round_like_voc(detections: DetectionTable) -> DetectionTable:
    """Round to the precision of the text files that the papers' evaluation code writes and parses."""
    return replace(detections, boxes=detections.boxes.round(1), scores=detections.scores.round(3))


def find_overlapping_pairs(
    detections: DetectionTable, ground_truth: GroundTruthTable, min_iou: float, crowd_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection index, ground-truth index and IoU of each same-image, same-class pair with IoU >= `min_iou`.

    Args:
        crowd_mask: the ground-truth boxes for which the IoU's denominator is the detection's area, not the union.
    """
    image_indices = np.intersect1d(detections.image_indices, ground_truth.image_indices)
    image_bounds = np.stack([image_indices, image_indices + 1], axis=1)
    detection_ranges = detections.image_indices.searchsorted(image_bounds)
    gt_ranges = ground_truth.image_indices.searchsorted(image_bounds)
    detection_corners, gt_corners = detections.boxes.T.copy(), ground_truth.boxes.T.copy()  # (4, box_count)
    detection_areas, gt_areas = compute_box_areas(detections.boxes), compute_box_areas(ground_truth.boxes)

    pairs = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for (start, stop), (gt_start, gt_stop) in zip(detection_ranges.tolist(), gt_ranges.tolist()):
        x1, _, x2, _ = detection_corners[:, start:stop, None]
        gt_x1, _, gt_x2, _ = gt_corners[:, gt_start:gt_stop]
        same_class_mask = detections.labels[start:stop, None] == ground_truth.labels[gt_start:gt_stop]
        # The class and x-range tests reject most pairs before any IoU is computed.
        detection_indices, gt_indices = np.nonzero(same_class_mask & (x1 < gt_x2) & (gt_x1 < x2))
        detection_indices, gt_indices = detection_indices + start, gt_indices + gt_start

        pair_corners = detection_corners.take(detection_indices, axis=1)
        pair_gt_corners = gt_corners.take(gt_indices, axis=1)
        top_left = np.maximum(pair_corners[:2], pair_gt_corners[:2])
        bottom_right = np.minimum(pair_corners[2:], pair_gt_corners[2:])
        widths, heights = np.maximum(bottom_right - top_left, 0)
        intersections = widths * heights
        areas = detection_areas[detection_indices]
        unions = np.where(crowd_mask[gt_indices], areas, areas + gt_areas[gt_indices] - intersections)
        ious = np.divide(intersections, unions, out=np.zeros_like(intersections), where=intersections > 0)
        keep_mask = ious >= min_iou
        pairs.append((detection_indices[keep_mask], gt_indices[keep_mask], ious[keep_mask]))
    detection_indices, gt_indices, ious = (np.concatenate(column) for column in zip(*pairs))
    return detection_indices, gt_indices, ious


def match_voc(detections: DetectionTable, ground_truth: GroundTruthTable, iou_threshold: float) -> np.ndarray:
    """Return `(detection_count,)` matches. Each detection is compared with its highest-IoU box only.

    Of several detections on one evaluated box, the highest-scoring is the true positive.
    """
    crowd_mask = np.zeros_like(ground_truth.crowd_mask)  # VOC uses the plain IoU for crowd boxes too
    detection_indices, gt_indices, ious = find_overlapping_pairs(detections, ground_truth, iou_threshold, crowd_mask)
    order = np.lexsort((-ious, detection_indices))
    best_pairs = order[_find_group_starts(detection_indices[order])]
    best_pairs = best_pairs[ious[best_pairs] > iou_threshold]
    detection_indices, gt_indices = detection_indices[best_pairs], gt_indices[best_pairs]

    order = np.lexsort((-detections.scores[detection_indices], gt_indices))
    keep_mask = ~ground_truth.evaluated_mask[gt_indices]
    keep_mask[order[_find_group_starts(gt_indices[order])]] = True
    matches = np.full(len(detections.scores), UNMATCHED)
    matches[detection_indices[keep_mask]] = gt_indices[keep_mask]
    return matches


def match_coco(
    detections: DetectionTable, ground_truth: GroundTruthTable, iou_thresholds: np.ndarray
) -> tuple[DetectionTable, np.ndarray]:
    """Match greedily by descending score, each detection to the best unmatched box. A crowd box matches repeatedly.

    Returns:
        The detections within COCO's limit, and their matches: `(threshold_count, detection_count)`.
    """
    detections, ranks = _apply_coco_limit(detections, ground_truth)
    detection_indices, gt_indices, ious = find_overlapping_pairs(
        detections, ground_truth, iou_thresholds.min(), ground_truth.crowd_mask
    )
    # A detection's last pair has the highest priority: evaluated boxes precede ignored ones, then the IoU decides.
    order = np.lexsort((ious, ground_truth.evaluated_mask[gt_indices], detection_indices, ranks[detection_indices]))
    rank_starts = _find_group_starts(ranks[detection_indices[order]])

    matches = np.full((len(iou_thresholds), len(ranks)), UNMATCHED)
    matched_gt_mask = np.zeros((len(iou_thresholds), len(ground_truth.labels)), dtype=bool)
    # Detections of equal rank differ in image or class, so one iteration covers all images, classes and thresholds.
    for pair_indices in np.split(order, rank_starts)[1:]:
        candidate_mask = (ious[pair_indices] >= iou_thresholds[:, None]) & ~matched_gt_mask[:, gt_indices[pair_indices]]
        candidate_offsets = np.where(candidate_mask, np.arange(len(pair_indices)), -1)
        detection_starts = _find_group_starts(detection_indices[pair_indices])
        best_offsets = np.maximum.reduceat(candidate_offsets, detection_starts, axis=1)
        threshold_indices, _ = np.nonzero(best_offsets >= 0)
        best_pairs = pair_indices[best_offsets[best_offsets >= 0]]
        best_gt_indices = gt_indices[best_pairs]
        matches[threshold_indices, detection_indices[best_pairs]] = best_gt_indices
        matched_gt_mask[threshold_indices, best_gt_indices] = ~ground_truth.crowd_mask[best_gt_indices]
    return detections, matches


def _find_group_starts(values: np.ndarray) -> np.ndarray:
    """Return the start index of each group of consecutive equal values, which are non-negative integers."""
    return np.flatnonzero(np.diff(values, prepend=-1))


def _apply_coco_limit(detections: DetectionTable, ground_truth: GroundTruthTable) -> tuple[DetectionTable, np.ndarray]:
    """Return the top `COCO_MAX_DETECTIONS` of each image and class, and their 0-based ranks by score.

    An image and class with more ground-truth boxes than that has no limit, which would cap its recall.
    """
    class_count = max(detections.labels.max(initial=0), ground_truth.labels.max(initial=0)) + 1
    group_ids = detections.image_indices * class_count + detections.labels
    order = np.lexsort((-detections.scores, group_ids))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - group_ids[order].searchsorted(group_ids[order])

    gt_group_ids, gt_counts = np.unique(
        ground_truth.image_indices * class_count + ground_truth.labels, return_counts=True
    )
    dense_mask = np.isin(group_ids, gt_group_ids[gt_counts > COCO_MAX_DETECTIONS])
    keep_mask = (ranks < COCO_MAX_DETECTIONS) | dense_mask
    return detections.select_rows(keep_mask), ranks[keep_mask]

"""Compute and format the metrics of detections."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

import numpy as np

from hf_sfod.errors import InputError
from hf_sfod.evaluation.average_precision import PrecisionRecallCurve, compute_average_precision, compute_class_curves
from hf_sfod.evaluation.boxes import DetectionTable, GroundTruthTable, PerImage, build_box_tables
from hf_sfod.evaluation.false_negatives import SIZES, compute_false_negative_rates, count_boxes
from hf_sfod.evaluation.matching import match_coco, match_voc, round_like_voc

Metric = Literal["voc07", "voc", "coco"]
METRIC_TITLES = {"voc07": "VOC07 11-point", "voc": "VOC all-point", "coco": "COCO 101-point"}
COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
COCO_IOU_75_INDEX = 5


def check_metric(metric: str) -> None:
    if metric not in METRIC_TITLES:
        raise InputError(f"There is no metric {metric!r}. Choose from: {', '.join(METRIC_TITLES)}.")


def _compute_curves(
    detections: DetectionTable, ground_truth: GroundTruthTable, metric: Metric, iou_threshold: float
) -> dict[int, list[PrecisionRecallCurve]]:
    """Return each label's curves, one per IoU threshold of `metric`. The first is at `iou_threshold`."""
    check_metric(metric)
    if not 0 <= iou_threshold < 1:
        raise InputError(f"iou_threshold must be in the range [0, 1), but is {iou_threshold}.")
    if metric == "coco":
        if iou_threshold != 0.5:
            raise InputError("COCO AP has fixed IoU thresholds. Omit iou_threshold, or use voc07 or voc.")
        detections, matches = match_coco(detections, ground_truth, COCO_IOU_THRESHOLDS)
    else:
        detections = round_like_voc(detections)
        matches = match_voc(detections, ground_truth, iou_threshold)[None]
    return compute_class_curves(detections, ground_truth, matches)


def score_detections(
    predictions: PerImage,
    references: PerImage,
    class_names: Sequence[str],
    metric: Metric = "voc07",
    iou_threshold: float = 0.5,
    score_threshold: float = 0.5,
) -> dict[str, Any]:
    """Return mAP, AP per class and false-negative rates, as fractions in JSON-serializable types.

    Classes without an evaluated ground-truth box are excluded from every table and mean.

    Args:
        predictions: per image, `boxes` `(box_count, 4)` in pixel x1, y1, x2, y2, `scores` and `labels`, as lists,
            arrays or CPU tensors.
        references: per image, `boxes` and `labels`, and optionally `difficult`, `iscrowd` and `area`.
        class_names: the names that `labels` index.
        iou_threshold: for `voc07` and `voc`, the IoU that a match must exceed. `map_50` is the mAP at this IoU.
        score_threshold: the minimum score of a detection in the false-negative rates. AP does not use it.
    """
    class_names = [str(name) for name in class_names]
    detections, ground_truth = build_box_tables(predictions, references, class_names)
    class_aps = {
        class_names[label]: [compute_average_precision(curve, metric) for curve in curves]
        for label, curves in _compute_curves(detections, ground_truth, metric, iou_threshold).items()
    }
    mean_aps = [fmean(threshold_aps) for threshold_aps in zip(*class_aps.values())]  # one per IoU threshold
    coco_metrics = {"map": fmean(mean_aps), "map_75": mean_aps[COCO_IOU_75_INDEX]} if metric == "coco" else {}
    return {
        "metric": metric,
        "iou_threshold": float(iou_threshold),
        "map_50": mean_aps[0],
        **coco_metrics,
        "per_class": {name: aps[0] for name, aps in class_aps.items()},
        "boxes_per_class": count_boxes(ground_truth, class_names),
        "false_negative_rate": compute_false_negative_rates(
            detections, ground_truth, class_names, iou_threshold, score_threshold
        ),
    }


def precision_recall_curves(
    predictions: PerImage,
    references: PerImage,
    class_names: Sequence[str],
    metric: Metric = "voc07",
    iou_threshold: float = 0.5,
) -> dict[str, dict[str, list[float]]]:
    """Return each class's `precision`, `recall` and `scores` at `iou_threshold`, by descending score."""
    detections, ground_truth = build_box_tables(predictions, references, class_names)
    return {
        str(class_names[label]): {key: values.tolist() for key, values in curves[0]._asdict().items()}
        for label, curves in _compute_curves(detections, ground_truth, metric, iou_threshold).items()
    }


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def format_ap_title(scores: Mapping[str, Any]) -> str:
    """Return `AP50`, or the equivalent for another `iou_threshold`."""
    return f"AP{100 * scores.get('iou_threshold', 0.5):g}"


def _format_class_table(scores: Mapping[str, Any]) -> list[str]:
    rates, box_counts = scores["false_negative_rate"], scores["boxes_per_class"]
    rows: list[tuple[str, int | str, str, str]] = [("class", "boxes", format_ap_title(scores), "missed")]
    for name, class_ap in scores["per_class"].items():
        rows.append((name, box_counts[name], format_percent(class_ap), format_percent(rates["per_class"][name])))
    rows.append(("all", sum(box_counts.values()), format_percent(scores["map_50"]), format_percent(rates["all"])))
    name_width = max(len(row[0]) for row in rows)
    lines = [name.ljust(name_width) + "".join(f"{cell:>9}" for cell in cells) for name, *cells in rows]
    lines.insert(-1, "-" * len(lines[0]))
    return lines


def format_scores(scores: Mapping[str, Any]) -> str:
    """Format a result of `score_detections` as a table with one row per class, in percent."""
    ap_summary = f"{METRIC_TITLES[scores['metric']]} {format_ap_title(scores)}: {format_percent(scores['map_50'])}"
    if "map" in scores:
        ap_summary += f", AP75: {format_percent(scores['map_75'])}, AP50:95: {format_percent(scores['map'])}"
    rates = scores["false_negative_rate"]
    groups = [group for group in (*SIZES, "major", "minor") if rates[group] is not None]
    group_rates = ", ".join(f"{group} {format_percent(rates[group])}%" for group in groups)
    rate_summary = f"Missed at score >= {rates['score_threshold']:g}: {group_rates}"
    return "\n".join([*_format_class_table(scores), "", ap_summary, rate_summary])

"""Label-free health checks: compare the adapted model's detections with the source model's on the same images."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from hf_sfod.box_ops import compute_pairwise_iou
from hf_sfod.data import LabeledImage
from hf_sfod.evaluation.inference import filter_by_score
from hf_sfod.run_record import Verdict

LOW_SCORE_THRESHOLD = 0.2
DETECTION_SCORE_THRESHOLD = 0.5
HIGH_SCORE_THRESHOLD = 0.8
SATURATED_SCORE_THRESHOLD = 0.999
MIN_DETECTION_COUNT = 10  # a smaller count is too noisy for a comparison
MIN_DETECTIONS_PER_IMAGE = 0.02  # also applies to pseudo-labels
MAX_BLANK_FRACTION = 0.5

# Under-detection: the limits are fractions of the source model's counts.
MIN_DETECTION_RATIO = 0.4
MIN_RETAINED_FRACTION = 0.6
RETAINED_IOU_THRESHOLD = 0.5
MIN_CLASS_DETECTION_COUNT = 5
MIN_CLASS_DETECTION_RATIO = 0.25

# Over-detection: the limit is `MAX_DETECTION_RATIO` times the baseline count, plus a margin.
MAX_DETECTION_RATIO = 3
MARGIN_PER_IMAGE = 3
CLASS_MARGIN_PER_IMAGE = 1.5

# Saturation: fractions of the detections above `LOW_SCORE_THRESHOLD`.
MAX_SOURCE_SATURATED_FRACTION = 0.3
MAX_SATURATED_FRACTION = 0.9


def count_detections(images: Sequence[LabeledImage], score_threshold: float, class_count: int) -> np.ndarray:
    """Return the `(class_count,)` number of detections with at least `score_threshold`, summed over `images`."""
    counts = np.zeros(class_count, int)
    for image in images:
        counts += np.bincount(filter_by_score(image, score_threshold).labels, minlength=class_count)
    return counts


def _count_retained_detections(
    source_detections: Sequence[LabeledImage], adapted_detections: Sequence[LabeledImage]
) -> int:
    """Count the source boxes above `HIGH_SCORE_THRESHOLD` that overlap an adapted box above `LOW_SCORE_THRESHOLD`."""
    retained_count = 0
    for source_image, adapted_image in zip(source_detections, adapted_detections):
        source_boxes = filter_by_score(source_image, HIGH_SCORE_THRESHOLD).boxes
        adapted_boxes = filter_by_score(adapted_image, LOW_SCORE_THRESHOLD).boxes
        iou = compute_pairwise_iou(torch.from_numpy(source_boxes), torch.from_numpy(adapted_boxes))
        retained_count += int((iou >= RETAINED_IOU_THRESHOLD).any(dim=1).sum())
    return retained_count


def _describe_count_change(source_counts: np.ndarray, adapted_counts: np.ndarray, image_count: int) -> str:
    return f"from {source_counts.sum() / image_count:.2f} to {adapted_counts.sum() / image_count:.2f}"


def _check_under_detection(
    source_detections: Sequence[LabeledImage], adapted_detections: Sequence[LabeledImage], class_names: Sequence[str]
) -> Iterator[str]:
    class_count = len(class_names)
    source_counts = count_detections(source_detections, DETECTION_SCORE_THRESHOLD, class_count)
    adapted_counts = count_detections(adapted_detections, DETECTION_SCORE_THRESHOLD, class_count)
    if source_counts.sum() >= MIN_DETECTION_COUNT and adapted_counts.sum() < MIN_DETECTION_RATIO * source_counts.sum():
        change = _describe_count_change(source_counts, adapted_counts, len(source_detections))
        yield f"Detections per image collapsed, {change}."
        return

    confident_counts = count_detections(source_detections, HIGH_SCORE_THRESHOLD, class_count)
    confident_count = confident_counts.sum()
    retained_count = _count_retained_detections(source_detections, adapted_detections)
    if confident_count >= MIN_DETECTION_COUNT and retained_count < MIN_RETAINED_FRACTION * confident_count:
        yield f"Only {retained_count} of the source model's {confident_count} high-confidence detections remain."
        return

    low_score_counts = count_detections(adapted_detections, LOW_SCORE_THRESHOLD, class_count)
    is_frequent_class = confident_counts >= MIN_CLASS_DETECTION_COUNT
    missing_mask = is_frequent_class & (low_score_counts < MIN_CLASS_DETECTION_RATIO * confident_counts)
    for label in np.flatnonzero(missing_mask).tolist():
        yield (
            f"The class {class_names[label]} is no longer detected: from {confident_counts[label]} detections above "
            f"{HIGH_SCORE_THRESHOLD} to {low_score_counts[label]} above {LOW_SCORE_THRESHOLD}."
        )


def _check_over_detection(
    source_detections: Sequence[LabeledImage],
    adapted_detections: Sequence[LabeledImage],
    class_names: Sequence[str],
    baseline_counts: np.ndarray,
) -> Iterator[str]:
    image_count = len(source_detections)
    source_counts = count_detections(source_detections, DETECTION_SCORE_THRESHOLD, len(class_names))
    adapted_counts = count_detections(adapted_detections, DETECTION_SCORE_THRESHOLD, len(class_names))
    if adapted_counts.sum() > MAX_DETECTION_RATIO * baseline_counts.sum() + MARGIN_PER_IMAGE * image_count:
        change = _describe_count_change(source_counts, adapted_counts, image_count)
        yield f"Over-detection: detections per image rose {change}."
        return
    max_counts = MAX_DETECTION_RATIO * baseline_counts + max(CLASS_MARGIN_PER_IMAGE * image_count, MIN_DETECTION_COUNT)
    for label in np.flatnonzero(adapted_counts > max_counts).tolist():
        yield (
            f"The class {class_names[label]} is over-detected: "
            f"from {source_counts[label]} detections to {adapted_counts[label]}."
        )


def _check_saturation(
    source_detections: Sequence[LabeledImage], adapted_detections: Sequence[LabeledImage], class_count: int
) -> Iterator[str]:
    source_count = count_detections(source_detections, LOW_SCORE_THRESHOLD, class_count).sum()
    adapted_count = count_detections(adapted_detections, LOW_SCORE_THRESHOLD, class_count).sum()
    source_saturated_count = count_detections(source_detections, SATURATED_SCORE_THRESHOLD, class_count).sum()
    adapted_saturated_count = count_detections(adapted_detections, SATURATED_SCORE_THRESHOLD, class_count).sum()
    was_saturated = source_saturated_count > MAX_SOURCE_SATURATED_FRACTION * source_count
    is_saturated = adapted_saturated_count > MAX_SATURATED_FRACTION * adapted_count
    if adapted_count >= MIN_DETECTION_COUNT and is_saturated and not was_saturated:
        yield (
            f"Scores have saturated: over {MAX_SATURATED_FRACTION:.0%} of the detections score above "
            f"{SATURATED_SCORE_THRESHOLD}, so scores no longer rank them."
        )


def compare_detections(
    source_detections: Sequence[LabeledImage],
    adapted_detections: Sequence[LabeledImage],
    class_names: Sequence[str],
    baseline_counts: np.ndarray,
) -> Iterator[str]:
    """Yield one finding per failed check. The thresholds tolerate the higher counts and scores of a normal run.

    Args:
        source_detections: the source model's detections, one entry per image.
        adapted_detections: the adapted model's detections on the same images.
        baseline_counts: `(class_count,)` detections above `LOW_SCORE_THRESHOLD` before the first optimizer step.
    """
    yield from _check_under_detection(source_detections, adapted_detections, class_names)
    yield from _check_over_detection(source_detections, adapted_detections, class_names, baseline_counts)
    yield from _check_saturation(source_detections, adapted_detections, len(class_names))


def has_min_detection_rate(images: Sequence[LabeledImage]) -> bool:
    detection_count = sum(len(filter_by_score(image, DETECTION_SCORE_THRESHOLD).labels) for image in images)
    return detection_count >= MIN_DETECTIONS_PER_IMAGE * len(images)


def check_detection_rate(
    source_detections: Sequence[LabeledImage], adapted_detections: Sequence[LabeledImage], class_count: int
) -> Iterator[str]:
    """Yield a finding if the adapted model is below `MIN_DETECTIONS_PER_IMAGE`, even if the source model is too."""
    image_count = len(source_detections)
    source_count = count_detections(source_detections, DETECTION_SCORE_THRESHOLD, class_count).sum()
    adapted_count = count_detections(adapted_detections, DETECTION_SCORE_THRESHOLD, class_count).sum()
    if has_min_detection_rate(adapted_detections):
        return
    finding = (
        f"The model has {'too few' if adapted_count else 'no'} detections on the sampled target images: "
        f"{adapted_count} detections above {DETECTION_SCORE_THRESHOLD} in {image_count} images"
    )
    if has_min_detection_rate(source_detections):
        yield f"{finding}, where the source model has {source_count}."
    else:
        yield (
            f"{finding}, and the source model has {source_count}. "
            "Check that the images contain the model's classes, and that the objects are large enough at --image_size."
        )


def check_training_signal(pseudo_labels_per_image: float | None, blank_fraction: float) -> Iterator[str]:
    """Yield findings about the training signal. `pseudo_labels_per_image` is None if the method logs none."""
    if blank_fraction > MAX_BLANK_FRACTION:
        yield f"{blank_fraction:.0%} of the images are blank."
    if pseudo_labels_per_image is not None and pseudo_labels_per_image < MIN_DETECTIONS_PER_IMAGE:
        yield f"There were too few pseudo-labels to learn from: {pseudo_labels_per_image:.3f} per image."


def build_verdict(
    findings: list[str], image_count: int, rollback_step: int | None = None, skip_reason: str | None = None
) -> Verdict:
    """Summarize the findings of the last health check.

    Args:
        image_count: the number of target images that were checked.
        rollback_step: the step that a guarded run rolls back to (0 is the source model); None without a guard.
        skip_reason: why the method did not train, if it did not.
    """
    if not findings and skip_reason:
        return Verdict(True, skip_reason, findings, "skipped")
    if not findings:
        summary = f"Healthy: all checks passed on {image_count} target images. Measuring mAP requires labels."
        return Verdict(True, summary, findings, "healthy")
    if skip_reason:
        summary = "Unhealthy: the method did not train, and the model fails a health check on the target images."
        return Verdict(False, summary, findings, "unhealthy")
    if rollback_step is None:
        summary = "Unhealthy: this model may be worse than the source model. Run `hf-sfod report` before using it."
        return Verdict(False, summary, findings, "unhealthy")
    result = f"the last healthy model, from step {rollback_step}" if rollback_step else "the source model, unchanged"
    summary = f"Stopped: a health check failed, so the result is {result}. Check the images and the options."
    return Verdict(False, summary, findings, "stopped")

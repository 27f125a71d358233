"""Runs the health checks on a fixed sample of the target images, and stores the last weights that passed."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from accelerate import Accelerator
from PIL import Image
from torch import Tensor

from hf_sfod.box_ops import rescale_boxes
from hf_sfod.data import LabeledImage, open_image
from hf_sfod.data.loading import Row
from hf_sfod.errors import InputError
from hf_sfod.evaluation import health
from hf_sfod.evaluation.inference import detect_rows
from hf_sfod.models import Detector
from hf_sfod.models.detector import ImageProcessor
from hf_sfod.run_record import Verdict
from hf_sfod.structures import Detections
from hf_sfod.utils.distributed import run_on_main_process

MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 2, 128
MAX_BLANK_RANGE = 2  # an image is blank if its 8-bit gray levels differ by at most this


def compute_sample_size(trained_image_count: int) -> int:
    """Return a sample size that keeps the checks cheap relative to a run on `trained_image_count` images."""
    if not trained_image_count:
        return MAX_SAMPLE_SIZE
    return min(max(trained_image_count // 4, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)


def _copy_weights_to_cpu(model: Detector) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def _has_weights(model: Detector, weights: dict[str, Tensor]) -> bool:
    return all(tensor.cpu().equal(weights[name]) for name, tensor in model.state_dict().items())


def _cache_sample_rows(rows: Iterable[Row], processor: ImageProcessor) -> tuple[list[Row], float]:
    """Return the readable `rows` with resized in-memory images, and the fraction of them that is blank."""
    cached_rows = []
    blank_count = 0
    for row in rows:
        try:
            image = open_image(row["image"], row["file_name"])
        except InputError:
            continue  # the trainer reports unreadable images
        height, width = processor.resized_size(image.height, image.width)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        blank_count += int(np.ptp(np.asarray(image.convert("L"))) <= MAX_BLANK_RANGE)
        buffer = io.BytesIO()
        image.save(buffer, "BMP")
        cached_rows.append({"image": {"bytes": buffer.getvalue(), "path": None}, "file_name": row["file_name"]})
    if not cached_rows:
        raise InputError("none of the sampled images could be read. Check the dataset.")
    return cached_rows, blank_count / len(cached_rows)


class HealthMonitor:
    """Create it before anything modifies the source model. Every process makes every call.

    Args:
        sample_rows: returns the given number of target rows, the same ones on every call.
        is_guarded: whether a failed check rolls the model back to the last weights that passed.
    """

    def __init__(
        self,
        source_model: Detector,
        sample_rows: Callable[[int], Iterable[Row]],
        sample_size: int,
        accelerator: Accelerator,
        is_guarded: bool,
    ) -> None:
        self.accelerator = accelerator
        self.class_names = source_model.config.class_names
        self.processor = source_model.get_image_processor()
        self.sample_rows = sample_rows
        self.rows, self.blank_fraction = self._load_sample(sample_size)
        self.is_reduced_sample = len(self.rows) < MAX_SAMPLE_SIZE
        self.source_detections = self._detect_objects(source_model)
        self.baseline_counts = self._count_low_score_detections(self.source_detections)
        self.healthy_weights = _copy_weights_to_cpu(source_model) if is_guarded else None
        self.healthy_step = 0
        self.findings: list[str] = []

    def _load_sample(self, sample_size: int) -> tuple[list[Row], float]:
        rows = self.sample_rows(sample_size)
        return run_on_main_process(self.accelerator, lambda: _cache_sample_rows(rows, self.processor))

    def _check_detection_rate(self, model: Detector, detections: list[LabeledImage]) -> list[str]:
        """Return the findings of `health.check_detection_rate`, unless the sample has only background images."""
        class_count = len(self.class_names)
        findings = list(health.check_detection_rate(self.source_detections, detections, class_count))
        if findings and self.is_reduced_sample and not health.has_min_detection_rate(self.source_detections):
            rows, _ = self._load_sample(MAX_SAMPLE_SIZE)
            detections = detect_rows(model, rows, self.accelerator, "checking health", report_truncation=False)
            if health.has_min_detection_rate(detections):
                return []
        return findings

    def _detect_objects(self, model: Detector) -> list[LabeledImage]:
        return detect_rows(model, self.rows, self.accelerator, "checking health", report_truncation=False)

    def _count_low_score_detections(self, detections: list[LabeledImage]) -> np.ndarray:
        return health.count_detections(detections, health.LOW_SCORE_THRESHOLD, len(self.class_names))

    def set_reference_labels(self, labeled_images: Iterable[tuple[Tensor, Detections]]) -> None:
        """Compare with these detections of the source model instead. There is a resized image for each of `rows`."""
        for index, (pixels, labels) in enumerate(labeled_images):
            image = self.source_detections[index]
            boxes = rescale_boxes(labels.boxes, pixels.shape[1:], (image.height, image.width))
            self.source_detections[index] = image._replace(
                boxes=boxes.numpy(force=True),
                labels=labels.labels.numpy(force=True),
                scores=labels.scores.numpy(force=True),
            )

    def update_baseline_counts(self, model: Detector) -> None:
        """Raise the over-detection limit to `model`'s counts. Under a severe shift, the source model's are too low."""
        if self.healthy_weights is not None and _has_weights(model, self.healthy_weights):
            return  # it is the source model
        counts = self._count_low_score_detections(self._detect_objects(model))
        self.baseline_counts = np.maximum(self.baseline_counts, counts)

    def run_checks(self, model: Detector, pseudo_labels_per_image: float | None, is_final: bool) -> list[str]:
        """Return the findings for `model`, without changing any state."""
        detections = self._detect_objects(model)
        findings = [
            *health.check_training_signal(pseudo_labels_per_image, self.blank_fraction),
            *health.compare_detections(self.source_detections, detections, self.class_names, self.baseline_counts),
        ]
        # A sample of a sparse domain may contain no object, so this finding alone does not stop a run early.
        if findings or is_final:
            findings += self._check_detection_rate(model, detections)
        return findings

    def record_findings(self, model: Detector, step: int, findings: list[str]) -> None:
        """Store `findings`. If guarded, roll `model` back if there are any, and otherwise store its weights."""
        self.findings = findings
        if self.healthy_weights is None:
            return
        if findings:
            model.load_state_dict(self.healthy_weights)
        else:
            self.healthy_weights, self.healthy_step = _copy_weights_to_cpu(model), step

    def build_verdict(self, skip_reason: str | None) -> Verdict:
        rollback_step = None if self.healthy_weights is None else self.healthy_step
        return health.build_verdict(self.findings, len(self.rows), rollback_step, skip_reason)

    def state_dict(self) -> dict[str, Any]:
        return {
            "healthy_weights": self.healthy_weights,
            "healthy_step": self.healthy_step,
            "baseline_counts": self.baseline_counts.tolist(),
            "findings": self.findings,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.healthy_weights = state["healthy_weights"]
        self.healthy_step = state["healthy_step"]
        self.baseline_counts = np.array(state["baseline_counts"])
        self.findings = state["findings"]

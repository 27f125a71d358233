"""`auto`: the detector is self-trained on strongly augmented images."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from hf_sfod.augmentation import ScaleJitter, add_sensor_noise, apply_random_gamma, flip_boxes, flip_images
from hf_sfod.box_ops import clip_boxes, compute_areas
from hf_sfod.methods.auto import low_score_classes
from hf_sfod.methods.auto.fusion import detect_in_views, select_views
from hf_sfod.methods.auto.pseudo_labels import (
    compute_class_weights,
    compute_image_weights,
    merge_student_detections,
    select_objects,
)
from hf_sfod.methods.base import ImageSampler, Method, register_method
from hf_sfod.methods.label_cache import PseudoLabelCache
from hf_sfod.methods.step import Step
from hf_sfod.models.batch_norm import compute_largest_shift, copy_statistics, estimate_statistics
from hf_sfod.models.detector import Detector, Losses
from hf_sfod.options import option, require
from hf_sfod.structures import Detections, ImageBatch, Targets
from hf_sfod.utils.random_keys import draw_uniform
from hf_sfod.utils.static_shapes import is_static

SAMPLE_IMAGE_COUNT = 256
DEFAULT_EPOCHS, MAX_EPOCHS = 7, 50
MIN_TRAINING_IMAGES, MAX_TRAINING_IMAGES = 1_000, 30_000
LEARNING_RATE_PER_IMAGE, MAX_GRAD_NORM = 7.5e-4, 10.0
STUDENT_DETECTION_PROBABILITY = 2 / 3
MIN_VISIBLE_FRACTION = 0.5
MAX_STRETCH = 1.4
# A query detector learns fixed, fused labels under milder augmentation, and so needs fewer steps.
QUERY_DEFAULT_EPOCHS, QUERY_MAX_EPOCHS, QUERY_MIN_TRAINING_IMAGES = 2.5, 10, 480
QUERY_DETECTOR_DEFAULTS = {
    "fuse_views": True,
    "flip": True,
    "adapt_statistics": False,
    "hold_faint": False,
    "confidence_threshold": 1.0,
    "balance": False,
    "max_zoom": 1.5,
    "distort": False,
}
NO_SHIFT_MESSAGE = (
    "Nothing to adapt: the images have the source domain's statistics, so the result is the source model, unchanged. "
    "To train on them anyway, add --min_shift 0."
)


def compute_default_epochs(image_count: int) -> float:
    """Strong augmentation first lowers the student's accuracy, so a run on few images needs more epochs to recover."""
    training_image_count = min(max(DEFAULT_EPOCHS * image_count, MIN_TRAINING_IMAGES), MAX_TRAINING_IMAGES)
    return min(max(training_image_count / image_count, 1), MAX_EPOCHS)


def compute_query_detector_epochs(image_count: int) -> float:
    training_image_count = min(max(QUERY_DEFAULT_EPOCHS * image_count, QUERY_MIN_TRAINING_IMAGES), MAX_TRAINING_IMAGES)
    return min(max(training_image_count / image_count, 1), QUERY_MAX_EPOCHS)


class AutoState(nn.Module):
    """What `Auto.start` measures, and the teacher's cached labels. The buffers' names are checkpoint keys."""

    faint: Tensor  # (class_count,), true for the low-score classes
    class_weights: Tensor  # (class_count,)
    mean_weight: Tensor  # the mean image weight

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.label_cache = PseudoLabelCache()
        self.register_buffer("faint", torch.zeros(class_count, dtype=torch.bool))
        self.register_buffer("class_weights", torch.ones(class_count))
        self.register_buffer("mean_weight", torch.ones(()))
        self.has_low_score_classes = False  # a host copy, so that a step need not read `faint`
        self.register_load_state_dict_post_hook(lambda module, _: module.set_low_score_classes(module.faint))

    def set_low_score_classes(self, class_mask: Tensor) -> None:
        self.faint.copy_(class_mask)
        self.has_low_score_classes = bool(class_mask.any())


@register_method("auto")
@dataclass
class Auto(Method):
    summary = (
        "hf_sfod's default method: the detector is self-trained on strongly augmented images, "
        "and health checks roll it back to the last healthy model."
    )
    result = "student"
    guarded = True
    tunes_for_device = True

    adapt_statistics: bool = option(True, "start with AdaBN, if BatchNorm's statistics come from source training")
    min_shift: float = option(0.1, "train only if AdaBN shifts some layer by this many standard deviations")
    hold_faint: bool = option(True, "add a retention loss for classes that score too low to become labels")
    confidence_threshold: float = option(0.8, "the student's detections above this become labels; 1 for none")
    balance: bool = option(True, "give more weight to images with rare classes")
    max_zoom: float = option(1.8, "the student's image is zoomed in or out by up to this factor")
    distort: bool = option(True, "also change the aspect ratio and gamma of the student's image, and add noise")
    fuse_views: bool = option(False, "fuse the teacher's labels from three scales; on for transformers detectors")
    flip: bool = option(False, "flip the student's image and one fused view; on for transformers detectors")

    def __post_init__(self) -> None:
        require(self, "confidence_threshold", lambda score: 0 < score <= 1, "above 0 and at most 1")
        require(self, "min_shift", lambda shift: shift >= 0, "at least 0")
        require(self, "max_zoom", lambda zoom: 1 <= zoom <= 4, "from 1 to 4")

    def get_model_defaults(self, config: Any) -> dict[str, Any]:
        return {} if config.has_roi_head else QUERY_DETECTOR_DEFAULTS

    def schedule(self, config: Any, images: int | None) -> dict[str, Any]:
        defaults = super().schedule(config, images)
        defaults.update(lr_scheduler_type="cosine", warmup_steps=0.05)
        if not config.has_roi_head:
            epoch_count = compute_query_detector_epochs(images) if images else QUERY_DEFAULT_EPOCHS
            return {**defaults, "num_train_epochs": epoch_count}
        return {
            **defaults,
            "learning_rate": LEARNING_RATE_PER_IMAGE * defaults["per_device_train_batch_size"],
            "max_grad_norm": MAX_GRAD_NORM,
            "num_train_epochs": compute_default_epochs(images) if images else DEFAULT_EPOCHS,
        }

    def build_modules(self, model: Detector) -> nn.Module:
        return AutoState(model.config.num_labels)

    def label_images(self, teacher: Detector, images: ImageBatch) -> Detections:
        """Detect on the unpadded images, so that a label does not depend on the batch in which it was computed."""
        if self.fuse_views:
            return detect_in_views(teacher, images, select_views(teacher.config, self.flip))
        return teacher.detect(images if is_static(images.pixel_values) else list(images), for_pseudo_labels=True)

    def start(self, model: Detector, modules: AutoState, sample: ImageSampler) -> str | None:
        if self.adapt_statistics and model.config.source_statistics:
            source_buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            source_statistics = copy_statistics(model)
            estimate_statistics(model, sample(SAMPLE_IMAGE_COUNT))
            if compute_largest_shift(source_statistics, copy_statistics(model)) < self.min_shift:
                model.load_state_dict(source_buffers, strict=False)
                return NO_SHIFT_MESSAGE

        if not (self.hold_faint or self.balance):
            return None

        label_images = partial(self.label_images, model)
        batches = [modules.label_cache.get_or_compute(images, label_images) for images in sample(SAMPLE_IMAGE_COUNT)]
        labels = Detections.from_images([image_labels for batch in batches for image_labels in batch])
        class_count = model.config.num_labels
        if self.hold_faint:
            class_scores = [labels.scores[labels.mask & (labels.labels == label)] for label in range(class_count)]
            is_low_score = [low_score_classes.is_low_score_class(scores, len(labels)) for scores in class_scores]
            modules.set_low_score_classes(torch.tensor(is_low_score))
        modules.class_weights = compute_class_weights(labels, class_count)
        modules.mean_weight = compute_image_weights(labels, modules.class_weights).mean()
        return None

    def get_fixed_labels(self, step: Step) -> Detections:
        """The teacher is never updated, so each image is labeled once and no label can lose its score."""
        return step.modules.label_cache.get_or_compute(step.images, partial(self.label_images, step.teacher))

    def compute_reference_labels(
        self, teacher: Detector, modules: AutoState, batches: Iterable[ImageBatch]
    ) -> list[tuple[Tensor, Detections]] | None:
        """Fusion removes the false detections of a single view, and a student that drops them has not collapsed."""
        if not self.fuse_views:
            return None
        label_images = partial(self.label_images, teacher)
        batches = tqdm(batches, "labeling", unit="batch", leave=False, disable=None)
        return [
            pair for images in batches for pair in zip(images, modules.label_cache.get_or_compute(images, label_images))
        ]

    @torch.no_grad()
    def detect_with_student(self, step: Step) -> Detections:
        """Return the student's detections on a random subset of the images, and no detection on the others."""
        is_selected = draw_uniform(step.draw_seeds()) < STUDENT_DETECTION_PROBABILITY
        if is_static(is_selected):
            return step.student.detect(step.images, for_pseudo_labels=True)[is_selected[:, None]]
        boxes = torch.zeros(0, 4, device=is_selected.device)
        per_image = [Detections(boxes, boxes[:, 0], boxes[:, 0].long())] * len(step.images)
        if indices := is_selected.nonzero()[:, 0].tolist():
            for index, detections in zip(indices, step.student.detect(step.images[indices], for_pseudo_labels=True)):
                per_image[index] = Detections(detections.boxes, detections.scores, detections.labels)
        return Detections.from_images(per_image)

    def augment_images(self, step: Step, labels: Detections) -> tuple[ImageBatch, Targets]:
        """Return the student's images with their soft labels. A label that the crop cuts by half is ignored."""
        # Erasing would hide objects that stay labeled, and so train the student to predict false positives.
        images = step.strong_views(erase=False)
        label_boxes = labels.boxes
        if self.flip:
            flip_mask = draw_uniform(step.draw_seeds()) < 0.5
            images, label_boxes = flip_images(images, flip_mask), flip_boxes(label_boxes, images.image_sizes, flip_mask)
        max_stretch = MAX_STRETCH if self.distort else 1
        jitter = ScaleJitter.sample(images.image_sizes, self.max_zoom, max_stretch, step.draw_seeds())
        if self.distort:
            images = apply_random_gamma(images, step.draw_seeds())
            images = add_sensor_noise(jitter.transform_images(images), images, step.draw_seeds())
        else:
            images = jitter.transform_images(images)
        unclipped_boxes = jitter.transform_boxes(label_boxes)
        boxes = clip_boxes(unclipped_boxes, images.image_sizes)
        is_visible = compute_areas(boxes) > MIN_VISIBLE_FRACTION * compute_areas(unclipped_boxes)
        return images, Targets(boxes, labels.labels, labels.scores, labels.mask, ~is_visible, step.draw_seeds())

    def losses(self, step: Step) -> Losses:
        student, state = step.student, step.modules
        labels = self.get_fixed_labels(step) if step.fixed_labels is None else step.fixed_labels
        if self.confidence_threshold < 1:
            labels = merge_student_detections(labels, self.detect_with_student(step), self.confidence_threshold)
        step.log_pseudo_labels(select_objects(labels))

        images, targets = self.augment_images(step, labels)
        features = student.extract_features(images)
        losses, _ = student.detection_losses(features, student.propose(features, for_training=True), targets)
        if self.balance:
            image_weights = compute_image_weights(labels, state.class_weights) / state.mean_weight
            losses = {name: image_weights * loss for name, loss in losses.items()}
        if state.has_low_score_classes:
            losses["holding"] = low_score_classes.compute_retention_loss(step, state.faint)
        return losses

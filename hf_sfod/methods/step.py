"""`Step`: the networks and the images that a method's `losses` receives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hf_sfod.augmentation import apply_strong_augmentation
from hf_sfod.models.detector import CAP_GROWTH_FACTOR, Detector, Prediction
from hf_sfod.structures import Detections, ImageBatch, PaddedRows, Targets
from hf_sfod.utils.random_keys import KEY_LIMIT, derive_seeds
from hf_sfod.utils.static_shapes import is_static

# The papers blur 600-pixel images by up to 2 pixels, which would erase the objects of a small image.
MAX_BLUR_SIGMA, PIXELS_PER_BLUR_SIGMA = 2.0, 160
DETECTION_CAPS = "detection_caps"


@dataclass
class Step:
    """One forward pass of training. Every per-image value has an entry for each image of `images`.

    Args:
        student, teacher: the two networks. They are the same object in supervised training.
        modules: what the method's `build_modules` returned.
        images: the weakly augmented images, which are only resized.
        generators: a seeded CPU generator per image. `draw_seeds` is the alternative that stays on the device.
        ground_truth: the labels in supervised training, and None in adaptation.
        number: the count of optimizer steps before this one.
        epoch: the count of completed epochs.
        fixed_labels: what the method's `get_fixed_labels` returned.
        capacity_levels: by name, how often the trainer has raised a capacity of `compact`.
        counts: sums over the images, as numbers or tensors. The log reports each one per image.
    """

    student: Detector
    teacher: Detector
    modules: Any
    images: ImageBatch
    generators: list[torch.Generator]
    ground_truth: Targets | None = None
    number: int = 0
    epoch: int = 0
    fixed_labels: Detections | None = None
    capacity_levels: dict[str, int] = field(default_factory=dict)
    counts: dict[str, Any] = field(default_factory=lambda: defaultdict(int))
    # The following are collected for the trainer.
    pseudo_labels: list[Detections] = field(default_factory=list)
    overflow_counts: dict[str, Tensor] = field(default_factory=dict)
    excluded_images: Tensor | None = None  # (batch_size,), true for images whose losses are discarded
    draw_count: int = 0

    def __post_init__(self) -> None:
        self.images = ImageBatch.from_images(self.images)
        if self.images.seeds is None:
            seeds = [generator.initial_seed() % KEY_LIMIT for generator in self.generators]
            self.images.seeds = torch.tensor(seeds, device=self.images.pixel_values.device)

    @property
    def row_indices(self) -> Tensor | None:
        """`(batch_size,)` on the host: each image's row in the dataset, or -1 for a streamed dataset."""
        return self.images.row_indices

    def draw_seeds(self) -> Tensor:
        """Return new seeds `(batch_size,)` for `hf_sfod.utils.random_keys`, which depend on each image alone."""
        assert self.images.seeds is not None
        self.draw_count += 1
        return derive_seeds(self.images.seeds, self.draw_count)

    @torch.no_grad()
    def teacher_view(self) -> Prediction:
        """Return the teacher's features, regions and detections on `images`, with no object lost to a cap.

        With static shapes, an image that needs higher caps than the run has so far is excluded from this step.
        """
        features = self.teacher.extract_features(self.images)
        max_cap_scale = CAP_GROWTH_FACTOR ** self.capacity_levels.get(DETECTION_CAPS, 0)
        prediction = self.teacher.predict_batch(features, for_pseudo_labels=True, max_cap_scale=max_cap_scale)
        if is_static(self.images.pixel_values):
            self.excluded_images = prediction.detections.is_truncated
            self.overflow_counts[DETECTION_CAPS] = prediction.detections.is_truncated.sum()
        return prediction

    def strong_views(self, *, erase: bool = True) -> ImageBatch:
        """Return `images` after the papers' strong augmentation, which leaves the geometry unchanged."""
        config = self.student.config
        max_blur_sigma = min(MAX_BLUR_SIGMA, config.image_size / PIXELS_PER_BLUR_SIGMA)
        is_bgr = config.pixel_order == "bgr"
        seeds = self.draw_seeds()
        return apply_strong_augmentation(self.images, seeds, max_blur_sigma=max_blur_sigma, is_bgr=is_bgr, erase=erase)

    def targets(self, labels: Detections | Sequence[Detections]) -> Targets:
        """Return detections as hard labels, and count them for the log."""
        batch = Detections.from_images(labels)
        self.log_pseudo_labels(batch)
        return Targets(batch.boxes, batch.labels, mask=batch.mask, seeds=self.draw_seeds())

    def log_pseudo_labels(self, labels: Detections) -> None:
        self.pseudo_labels.append(labels)

    def compact[Rows: PaddedRows](self, name: str, rows: Rows, initial_capacity: int) -> Rows:
        """Return the valid rows without most of the padding, and log their count as `name`.

        With static shapes, an image keeps its first rows up to a capacity, which the trainer doubles after an overflow.
        """
        row_counts = rows.mask.sum(dim=1)
        self.counts[name] += row_counts.sum()
        if not is_static(rows.mask):
            return rows.compact()
        capacity = initial_capacity * 2 ** self.capacity_levels.get(name, 0)
        self.overflow_counts[name] = (row_counts > capacity).sum()
        return rows.compact(capacity)

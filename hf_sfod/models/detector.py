"""The interface through which the methods, the trainer, evaluation and the report use any detector."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from PIL import Image
from torch import Tensor, nn

from hf_sfod.structures import Boxes, Detections, ImageBatch, PaddedRows, Regions, Targets

# The step and the upper bound of the factor by which `predict_batch` raises the caps for a dense image.
CAP_GROWTH_FACTOR, MAX_CAP_SCALE = 4, 256

Images = ImageBatch | Sequence[Tensor]
"""A batch, or resized RGB images `(3, height, width)` as uint8 or as floats from 0 to 1."""
BoxesLike = PaddedRows | Sequence[Tensor]
TargetsLike = Targets | Sequence[Targets]
Losses = dict[str, Tensor]
"""Weighted loss terms by name, each `(batch_size,)`. The trainer sums the terms and averages the images."""


class ImageProcessor(Protocol):
    """Resizes images for a detector, which normalizes them itself."""

    @property
    def image_size(self) -> int: ...

    def resized_size(self, height: int, width: int) -> tuple[int, int]: ...

    def to_tensor(self, image: Image.Image) -> Tensor: ...


def merge_background_logits(logits: Tensor, class_count: int) -> Tensor:
    """Return `(..., class_count + 1)` logits, in which the later columns of `logits` are one background class."""
    if logits.shape[-1] == class_count + 1:
        return logits
    return torch.cat([logits[..., :class_count], logits[..., class_count:].logsumexp(dim=-1, keepdim=True)], dim=-1)


@dataclass
class Prediction:
    """The outputs of all inference stages for one batch."""

    features: Any
    regions: Regions
    detections: Detections


def _join_results(results: list[Any]) -> Any:
    """Join a stage's results for batches of one image."""
    first = results[0]
    if isinstance(first, tuple):
        return tuple(_join_results(list(parts)) for parts in zip(*results))
    if isinstance(first, dict):
        return {name: torch.cat([losses[name] for losses in results]) for name in first}
    return type(first).from_images([result[0] for result in results])


def accept_feature_list[Stage: Callable[..., Any]](stage: Stage) -> Stage:
    """Let a stage take a list with each image's features, which `extract_features` returns for mixed sizes."""

    @wraps(stage)
    def run_stage(self: Detector, features: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(features, list | tuple):
            return stage(self, features, *args, **kwargs)

        def select_image(argument: Any, index: int) -> Any:
            return argument[index : index + 1] if isinstance(argument, PaddedRows | list | tuple) else argument

        results = []
        for index, image_features in enumerate(features):
            image_args = [select_image(argument, index) for argument in args]
            image_kwargs = {name: select_image(argument, index) for name, argument in kwargs.items()}
            results.append(stage(self, image_features, *image_args, **image_kwargs))
        return _join_results(results)

    return run_stage  # type: ignore[return-value]


class Detector(nn.Module):
    """A detector as five stages over padded batches. Each stage also accepts a list with an entry per image.

    The features are opaque: callers only pass them to the other stages.
    """

    # Has `num_labels`, `class_names`, `architecture`, `image_size`, `min_training_size`, `set_image_size`,
    # `pixel_order`, `source_statistics`, `score_type`, `score_threshold`, `has_roi_head` and `converted_from`.
    config: Any
    device: torch.device
    name_or_path: str
    live_batch_norm: bool  # whether training mode updates BatchNorm
    supports_static_shapes = True  # whether a training step can run without reading values on the host

    @abstractmethod
    def extract_features(self, images: Images) -> Any:
        """Normalize the images and run the backbone."""

    @abstractmethod
    def propose(self, features: Any, *, for_training: bool = False) -> Boxes:
        """Return candidate boxes, without gradient."""

    @abstractmethod
    def classify(self, features: Any, boxes: BoxesLike) -> Regions:
        """Return the head's outputs for `boxes`, row for row."""

    @abstractmethod
    def select(self, features: Any, regions: Regions | Sequence[Regions]) -> Detections:
        """Return the detections among `regions`."""

    @abstractmethod
    def detection_losses(
        self, features: Any, proposals: BoxesLike, targets: TargetsLike, extra_boxes: BoxesLike | None = None
    ) -> tuple[Losses, Regions]:
        """Return the detection losses, and the head's outputs for `extra_boxes` from the same pass."""

    @abstractmethod
    def predict_batch(
        self,
        features: Any,
        *,
        score_threshold: float | None = None,
        for_pseudo_labels: bool = False,
        max_cap_scale: int = 1,
    ) -> Prediction:
        """Run `propose`, `classify` and `select` on one batch, and set `detections.is_truncated`.

        Args:
            score_threshold: replaces the model's lowest reported score.
            for_pseudo_labels: also raise the caps that a converted model or the user fixed.
            max_cap_scale: in the static-shape mode, the largest factor by which the caps on proposals and detections
                are raised for a dense image.
        """

    @abstractmethod
    def get_image_processor(self) -> ImageProcessor:
        """Return the processor for the current `config.image_size`."""

    @abstractmethod
    def write_files(self, directory: Path) -> None:
        """Write the weights, the config and the image processor."""

    @abstractmethod
    def reset_frozen_layers(self) -> None:
        """Make exactly those parameters trainable that a run trains."""

    @abstractmethod
    def select_classes(self, labels: Sequence[int]) -> None:
        """Predict only `labels`, in their order and with unchanged scores. The other classes become background."""

    def commit_class_selection(self, batches: Iterable[Images]) -> None:
        """Make the result of `select_classes` trainable and savable. An approximation is fitted on `batches`."""

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        return 1.0

    def round_image_length(self, length: float) -> int:
        """Return the nearest height or width that the detector accepts."""
        return max(round(length), 1)

    def compute_proposal_losses(self, features: Any, targets: TargetsLike) -> Losses:
        """Return those detection losses that train the proposals, if the detector has a separate stage for them."""
        return {}

    def supervised_losses(self, features: Any, targets: TargetsLike) -> Losses:
        """Return the detection losses with the targets' boxes among the proposals."""
        targets = Targets.from_images(targets)
        return self.detection_losses(features, self.propose_with_targets(features, targets), targets)[0]

    def propose_with_targets(self, features: Any, targets: Targets) -> Boxes:
        return self.propose(features, for_training=True).concatenate(Boxes(targets.boxes, targets.object_mask))

    def compute_padded_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size to which an image can be padded with no effect on its result."""
        return height, width

    @torch.no_grad()
    def detect(
        self, images: Images, *, score_threshold: float | None = None, for_pseudo_labels: bool = False
    ) -> Detections:
        """Run all inference stages. Boxes are in the pixels of `images`.

        The images of a list share a pass only if their padded sizes are equal, so that none affects another's result.
        """
        options: dict[str, Any] = {"score_threshold": score_threshold, "for_pseudo_labels": for_pseudo_labels}
        if isinstance(images, ImageBatch):
            return self.predict_batch(self.extract_features(images), **options).detections
        if not images:
            no_scores = torch.zeros(0, 1)
            return Detections(torch.zeros(0, 1, 4), no_scores, no_scores.long(), no_scores.bool())
        groups = self.group_by_padded_size(images)
        batches = [self.detect(ImageBatch.from_images([images[i] for i in group]), **options) for group in groups]
        if len(batches) == 1:
            return batches[0]
        by_index = {index: result for group, batch in zip(groups, batches) for index, result in zip(group, batch)}
        return Detections.from_images([by_index[index] for index in range(len(images))])

    def group_by_padded_size(self, images: Sequence[Tensor]) -> list[list[int]]:
        """Return the indices of the images of each padded size."""
        groups = defaultdict(list)
        for index, image in enumerate(images):
            groups[self.compute_padded_size(*image.shape[1:])].append(index)
        return list(groups.values())

    def run_batch_norms(self, images: Images) -> None:
        """Run every BatchNorm layer on `images`, which in training mode updates the live ones."""
        self.extract_features(images)

    def get_batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]

    def freeze_batch_norm(self) -> None:
        """Fix every BatchNorm's statistics and parameters, in training mode too."""
        self.live_batch_norm = False
        for norm in self.get_batch_norms():
            norm.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self.get_batch_norms():
            norm.train(mode and self.live_batch_norm)
        return self


class RoiDetector(Detector):
    """A detector whose head pools features from any box. Some methods and options need one."""

    @property
    @abstractmethod
    def embedding_size(self) -> int:
        """The last dimension of `Regions.embeddings`."""

    @abstractmethod
    def classify_embeddings(self, embeddings: Tensor) -> Tensor:
        """Return the logits `(..., class_count + 1)` of `embeddings` `(..., embedding_size)`."""

    @abstractmethod
    def pool_features(self, features: Any, boxes: PaddedRows) -> Tensor:
        """Return the backbone's features pooled from `boxes`, `(batch_size, box_count, feature_count)`."""

    @abstractmethod
    def compute_box_losses(self, regions: Regions, labels: Tensor, target_boxes: Tensor) -> Tensor:
        """Return `(batch_size, region_count)`: each region's loss for the deltas of its entry in `labels`."""

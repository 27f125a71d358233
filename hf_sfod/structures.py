"""The padded batches that pass between a detector's stages. Boxes are pixel x1, y1, x2, y2.

A batch has the shape `(batch_size, row_count, ...)` and a boolean `mask` that is false on padding. It is also a
sequence of its images: `batch[0]` is the first image's valid rows, in the same class but without the batch dimension
and with `mask=None`. Indexing by image reads the mask on the host, so a step that must not wait avoids it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_sfod.utils.image import to_float_image
from hf_sfod.utils.tensors import find_true_indices, gather_rows

UNKNOWN_ROW_INDEX = -1


def pad_rows(values: Tensor, row_count: int, dim: int = 1) -> Tensor:
    """Append zeros along `dim`, up to `row_count` rows."""
    missing_count = row_count - values.shape[dim]
    if isinstance(missing_count, int) and missing_count <= 0:  # an export must not branch on a symbolic count
        return values
    return F.pad(values, (0, 0) * (values.ndim - dim - 1) + (0, max(missing_count, 0)))


def _copy_to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Only a copy from the host may be asynchronous. The host could read one to it before it completes."""
    return tensor.to(device, non_blocking=tensor.device.type == "cpu")


class ImageSequence:
    """List operations for a class that is indexed by image."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]


@dataclass
class ImageBatch(ImageSequence):
    """Resized RGB images, padded at the right and the bottom. Iteration gives each one as `(3, height, width)`."""

    pixel_values: Tensor  # (batch_size, 3, height, width), uint8 or float from 0 to 1; the padding is arbitrary
    image_sizes: Tensor  # (batch_size, 2), height and width without padding
    seeds: Tensor | None = None  # (batch_size,), int64; they determine each image's augmentation and sampling
    row_indices: Tensor | None = None  # (batch_size,), on the host; the dataset row, or `UNKNOWN_ROW_INDEX`

    @classmethod
    def from_images(cls, images: ImageBatch | Sequence[Tensor], size: Sequence[int] | None = None) -> ImageBatch:
        """Pad `images` to `size`, by default their largest height and width. A batch is returned as it is."""
        if isinstance(images, ImageBatch):
            return images
        if len({image.dtype for image in images}) > 1:
            images = [to_float_image(image) for image in images]
        image_sizes = [image.shape[1:] for image in images]
        height, width = size or (max(sides) for sides in zip(*image_sizes))
        padded_images = [pad_rows(pad_rows(image, height, dim=1), width, dim=2) for image in images]
        return cls(torch.stack(padded_images), torch.tensor(image_sizes, device=images[0].device))

    def __len__(self) -> int:
        return self.pixel_values.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """An integer gives one unpadded image. A slice or a list of indices gives a batch."""
        if isinstance(index, int):
            height, width = self.image_sizes[index].tolist()
            return self.pixel_values[index, :, :height, :width]
        tensors = (self.pixel_values, self.image_sizes, self.seeds, self.row_indices)
        return ImageBatch(*(None if tensor is None else tensor[index] for tensor in tensors))  # type: ignore[arg-type]

    def build_pixel_mask(self) -> Tensor:
        """Return `(batch_size, 1, height, width)`, true on each image and false on its padding."""
        height, width = self.pixel_values.shape[2:]
        row_mask = torch.arange(height, device=self.image_sizes.device) < self.image_sizes[:, :1]
        column_mask = torch.arange(width, device=self.image_sizes.device) < self.image_sizes[:, 1:]
        return row_mask[:, None, :, None] & column_mask[:, None, None, :]

    def with_pixels(self, pixel_values: Tensor) -> ImageBatch:
        return ImageBatch(pixel_values, self.image_sizes, self.seeds, self.row_indices)

    def to(self, device: torch.device | str) -> ImageBatch:
        """Copy to `device`. `row_indices` stay on the host."""
        seeds = None if self.seeds is None else _copy_to_device(self.seeds, device)
        pixel_values = _copy_to_device(self.pixel_values, device)
        return ImageBatch(pixel_values, _copy_to_device(self.image_sizes, device), seeds, self.row_indices)

    def pin_memory(self) -> ImageBatch:
        seeds = None if self.seeds is None else self.seeds.pin_memory()
        return ImageBatch(self.pixel_values.pin_memory(), self.image_sizes.pin_memory(), seeds, self.row_indices)


class PaddedRows(ImageSequence):
    """The base of the dataclasses that have a row per box. A batch has at least one row, which may be padding."""

    # Fields with one value per image rather than one per row.
    image_fields: ClassVar[tuple[str, ...]] = ()
    boxes: Tensor
    mask: Any

    @classmethod
    def from_images(cls, images: Self | Sequence[Any], row_count: int = 1) -> Self:
        """Pad per-image instances into a batch of at least `row_count` rows. A batch is returned as it is."""
        if isinstance(images, PaddedRows):
            return images
        row_count = max(row_count, *(len(image) for image in images))
        device = images[0].boxes.device
        columns: dict[str, Any] = {}
        for name in images[0]._get_tensor_names():
            values = [getattr(image, name) for image in images]
            if name in cls.image_fields and any(value is None for value in values):
                continue
            if name not in cls.image_fields:
                values = [pad_rows(value, row_count, dim=0) for value in values]
            columns[name] = torch.stack(values)
        valid_counts = torch.tensor([len(image) for image in images], device=device)
        return cls(**columns | {"mask": torch.arange(row_count, device=device) < valid_counts[:, None]})

    def _get_tensor_names(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]  # type: ignore[arg-type]

    def _map_tensors(self, function: Callable[[Tensor], Tensor], *, rows_only: bool = False) -> Self:
        columns = {name: getattr(self, name) for name in self._get_tensor_names()}
        for name, value in columns.items():
            if not (rows_only and name in self.image_fields):
                columns[name] = function(value)
        return type(self)(**columns)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to each tensor that has a row per box, `mask` included."""
        return self._map_tensors(function, rows_only=True)

    def __len__(self) -> int:
        """The image count of a batch, or the row count of one image."""
        return self.boxes.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Select rows by a boolean mask, as in `detections[detections.scores > 0.5]`, or images of a batch.

        In a batch, a boolean `(batch_size, row_count)` index only narrows `mask`, so that no shape changes.
        """
        if self.mask is None:
            return self.map_rows(lambda values: values[index])
        if isinstance(index, Tensor) and index.ndim == 2:
            return replace(self, mask=self.mask & index)  # type: ignore[type-var]
        selected = self._map_tensors(lambda values: values[index])
        if selected.mask.ndim == 2:
            return selected
        valid_indices, selected.mask = selected.mask.nonzero()[:, 0], None
        return selected[valid_indices]

    def gather(self, indices: Tensor) -> Self:
        """Return the rows at `indices` `(batch_size, index_count)`."""
        return self.map_rows(lambda values: gather_rows(values, indices))

    def compact(self, capacity: int | None = None) -> Self:
        """Move the valid rows to the front, in order, and drop the rows past `capacity`; see `find_true_indices`."""
        return self.gather(find_true_indices(self.mask, capacity))

    def pad(self, row_count: int) -> Self:
        return self.map_rows(lambda values: pad_rows(values, row_count))

    def concatenate(self, other: Self) -> Self:
        """Return each image's rows followed by its rows in `other`."""
        names = [name for name in self._get_tensor_names() if name not in self.image_fields]
        columns = {name: torch.cat([getattr(self, name), getattr(other, name)], dim=1) for name in names}
        return replace(self, **columns)  # type: ignore[type-var]

    def merge(self, other: Self, use_other: Tensor) -> Self:
        """Return the images of `other` where `use_other` `(batch_size,)` is true, and otherwise those of `self`."""
        row_count = max(self.boxes.shape[1], other.boxes.shape[1])
        first, second = self.pad(row_count), other.pad(row_count)
        columns = {}
        for name in first._get_tensor_names():
            values = getattr(first, name)
            condition = use_other.reshape(-1, *(1 for _ in values.shape[1:]))
            columns[name] = torch.where(condition, getattr(second, name), values)
        return type(self)(**columns)

    def to(self, device: torch.device | str) -> Self:
        return self._map_tensors(lambda values: _copy_to_device(values, device))

    def pin_memory(self) -> Self:
        return self._map_tensors(Tensor.pin_memory)


@dataclass
class Boxes(PaddedRows):
    """Boxes without labels, such as proposals. One image of it is a plain `(box_count, 4)` tensor."""

    boxes: Tensor  # (batch_size, box_count, 4)
    mask: Any = None  # (batch_size, box_count)

    @classmethod
    def from_images(cls, images: PaddedRows | Sequence[Tensor], row_count: int = 1) -> Self:
        """Pad `(box_count, 4)` tensors into a batch, or take the boxes of any batch."""
        if isinstance(images, PaddedRows):
            return cls(images.boxes, images.mask)
        return super().from_images([cls(boxes) for boxes in images], row_count)

    def __getitem__(self, index: Any) -> Any:
        selected = super().__getitem__(index)
        return selected.boxes if self.mask is not None and selected.mask is None else selected


@dataclass
class Regions(PaddedRows):
    """The detection head's outputs for a set of boxes."""

    boxes: Tensor  # (batch_size, region_count, 4)
    embeddings: Tensor  # (batch_size, region_count, embedding_size)
    logits: Tensor  # (batch_size, region_count, class_count + 1), background last
    deltas: Tensor  # (batch_size, region_count, class_count, 4), the regression from `boxes` to `class_boxes`
    class_boxes: Tensor  # (batch_size, region_count, class_count, 4), unclipped and without gradient
    mask: Any = None  # (batch_size, region_count)


@dataclass
class Detections(PaddedRows):
    """A detector's final boxes, by descending score."""

    image_fields = ("is_truncated",)

    boxes: Tensor  # (batch_size, detection_count, 4)
    scores: Tensor  # (batch_size, detection_count)
    labels: Tensor  # (batch_size, detection_count)
    mask: Any = None  # (batch_size, detection_count)
    is_truncated: Any = None  # (batch_size,), true where a cap on proposals or detections may have cut objects


@dataclass
class Targets(PaddedRows):
    """The labels of a detection loss: ground truth or pseudo-labels."""

    image_fields = ("seeds",)

    boxes: Tensor  # (batch_size, target_count, 4)
    labels: Tensor  # (batch_size, target_count)
    scores: Tensor | None = None  # (batch_size, target_count), the probabilities of soft labels; None for hard labels
    mask: Any = None  # (batch_size, target_count)
    ignore_mask: Tensor | None = None  # (batch_size, target_count), true for boxes that are not objects or background
    seeds: Tensor | None = None  # (batch_size,), for sampling anchors and regions; None uses the global generator

    @property
    def object_mask(self) -> Tensor:
        """`(batch_size, target_count)`, true for the boxes that are neither padding nor ignored."""
        return self.mask if self.ignore_mask is None else self.mask & ~self.ignore_mask

"""The annotations that label readers return, and their conversion to dataset rows."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetInfo, Features, Image, List, Value
from datasets.fingerprint import generate_random_fingerprint

from hf_sfod.data.files import File, decode_file_name
from hf_sfod.data.images import MAX_IMAGE_BYTES, Cell, Header
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

IMAGE_FEATURES = Features({"image": Image(decode=False), "file_name": Value("string")})
_CLIP_TOLERANCE = 0.05  # in pixels; a smaller excess is a rounding error, and is not reported
_SIZE_TOLERANCE = 2  # in pixels

type Size = tuple[float, float]
"""Width and height."""


class Box(NamedTuple):
    """An object's class name and its 0-based corners."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    difficult: bool = False
    iscrowd: bool = False

    @classmethod
    def from_points(cls, name: str, coordinates: Sequence[float]) -> Self:
        """Return the bounding box of the points `x1, y1, x2, y2, ...`."""
        xs, ys = coordinates[::2], coordinates[1::2]
        return cls(name, min(xs), min(ys), max(xs), max(ys))

    def scale(self, x_factor: float, y_factor: float) -> Box:
        name, x1, y1, x2, y2, difficult, iscrowd = self
        return Box(name, x1 * x_factor, y1 * y_factor, x2 * x_factor, y2 * y_factor, difficult, iscrowd)

    def rotate(self, degrees: float, origin: tuple[float, float] | None = None) -> Box:
        """Return the bounding box after a clockwise rotation about `origin`, which defaults to the box's center."""
        if not degrees:
            return self
        origin_x, origin_y = origin or ((self.x1 + self.x2) / 2, (self.y1 + self.y2) / 2)
        cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = [(x - origin_x, y - origin_y) for x in (self.x1, self.x2) for y in (self.y1, self.y2)]
        xs = [origin_x + dx * cosine - dy * sine for dx, dy in offsets]
        ys = [origin_y + dx * sine + dy * cosine for dx, dy in offsets]
        return self._replace(x1=min(xs), y1=min(ys), x2=max(xs), y2=max(ys))


@dataclass(slots=True)
class Annotation:
    """One image's boxes.

    Attributes:
        size: The image size that the labels state, if any.
        normalized: Whether the coordinates are fractions of the image size, and not pixels.
        ignored_count: The number of shapes that are not objects with an area, such as points or ignored regions.
        label_file: The file that was parsed, for datasets in the user's directories.
    """

    boxes: list[Box] = field(default_factory=list)
    size: Size | None = None
    normalized: bool = False
    ignored_count: int = 0
    label_file: File | None = None


class Example(NamedTuple):
    image: File
    file_name: str
    annotation: Annotation


class DatasetContents(NamedTuple):
    """A dataset's class names, and the examples of each split."""

    class_names: list[str]
    splits: dict[str, list[Example]]


def build_row_features(class_names: Sequence[str], decode: bool = False) -> Features:
    """Return the features of labeled rows. `objects` is omitted if `class_names` is empty."""
    columns = {
        "image": Image(decode=decode),
        "image_id": Value("int64"),
        "file_name": Value("string"),
        "width": Value("int32"),
        "height": Value("int32"),
    }
    if class_names:
        columns["objects"] = {
            "bbox": List(List(Value("float32"), length=4)),
            "category": List(ClassLabel(names=list(class_names))),
            "difficult": List(Value("bool")),
            "iscrowd": List(Value("bool")),
        }
    return Features(columns)


def build_dataset(rows: list[dict[str, Any]], features: Features) -> Dataset:
    """Return an in-memory dataset. It has no cache files that could become stale or be shared between processes."""
    table = pa.Table.from_pylist(rows, schema=features.arrow_schema)
    return Dataset(table, info=DatasetInfo(features=features), fingerprint=generate_random_fingerprint())


def build_image_cell(image: File) -> Cell:
    """Return a reference to `image`, or its content if it is in an archive or Arrow cannot store its path as UTF-8."""
    if image.member or decode_file_name(image.location) != image.location:
        return {"bytes": image.read(MAX_IMAGE_BYTES), "path": image.name}
    return {"bytes": None, "path": image.location}


def _apply_exif_orientation(box: Box, header: Header) -> Box:
    """Map a box from the stored pixels of an image with EXIF orientation 5-8 to the displayed image."""
    x1, y1, x2, y2 = box.y1, box.x1, box.y2, box.x2
    if header.orientation in (6, 7):
        x1, x2 = header.width - x2, header.width - x1
    if header.orientation in (7, 8):
        y1, y2 = header.height - y2, header.height - y1
    return box._replace(x1=x1, y1=y1, x2=x2, y2=y2)


def _are_boxes_inside(boxes: list[Box], size: Size) -> bool:
    return all(box.x2 <= size[0] + _SIZE_TOLERANCE and box.y2 <= size[1] + _SIZE_TOLERANCE for box in boxes)


def _have_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Whether one size is the other after uniform scaling, up to the rounding of the smaller one."""
    (small_width, small_height), (large_width, large_height) = sorted((first, second))
    scale = max(small_width, small_height) / max(large_width, large_height)
    return abs(large_width * scale - small_width) <= 1 and abs(large_height * scale - small_height) <= 1


class RowBuilder:
    """Converts annotations to pixel boxes inside their images, and counts the adjustments."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._category_by_name = {name: index for index, name in enumerate(class_names)}
        self.change_counts: Counter[str] = Counter()
        self._first_file_names: dict[str, str] = {}

    def build_row(self, image_id: int, file_name: str, header: Header, annotation: Annotation) -> dict[str, Any]:
        """Return every column except `image`."""
        width, height = header.width, header.height
        if annotation.ignored_count:
            self._count_change("points, lines or ignored regions dropped", file_name, annotation.ignored_count)
        objects: dict[str, list] = {"bbox": [], "category": [], "difficult": [], "iscrowd": []}
        for box in self._convert_to_pixels(annotation, header, file_name):
            _, left, top, right, bottom, _, _ = box
            if right < left or bottom < top:
                self._count_change("boxes with a negative width or height whose corners were swapped", file_name)
                (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
            x1, y1, x2, y2 = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
            if x2 <= x1 or y2 <= y1:
                self._count_change("boxes dropped for having no area inside the image", file_name)
                continue
            if max(x1 - left, y1 - top, right - x2, bottom - y2) > _CLIP_TOLERANCE:
                self._count_change("boxes clipped to the image", file_name)
            objects["bbox"].append([x1, y1, x2 - x1, y2 - y1])
            objects["category"].append(self._category_by_name[box.name])
            objects["difficult"].append(box.difficult)
            objects["iscrowd"].append(box.iscrowd)
        return {"image_id": image_id, "file_name": file_name, "width": width, "height": height, "objects": objects}

    def log_changes(self, subject: str) -> list[str]:
        """Log one warning per kind of adjustment, and return the messages."""
        messages = [
            f"{subject}: {change}: {count:,} (first: {self._first_file_names[change]})."
            for change, count in self.change_counts.items()
        ]
        for message in messages:
            logger.warning(message)
        return messages

    def _convert_to_pixels(self, annotation: Annotation, header: Header, file_name: str) -> list[Box]:
        """Return the boxes in the pixel coordinates of the displayed image."""
        boxes, stated_size, image_size = annotation.boxes, annotation.size, (header.width, header.height)
        if annotation.normalized:
            return [box.scale(*image_size) for box in boxes]
        if not boxes or stated_size is None or stated_size == image_size or min(stated_size) <= 0:
            return boxes

        transposed_size = (header.height, header.width)
        has_image_ratio = _have_same_aspect_ratio(stated_size, image_size)
        has_stored_ratio = header.orientation >= 5 and _have_same_aspect_ratio(stated_size, transposed_size)
        if has_stored_ratio and not has_image_ratio:
            self._count_change("images labeled before their EXIF rotation, whose boxes were rotated", file_name)
            x_factor, y_factor = header.height / stated_size[0], header.width / stated_size[1]
            return [_apply_exif_orientation(box.scale(x_factor, y_factor), header) for box in boxes]

        # Otherwise the stated size is wrong, or the image was changed after labeling.
        is_size_close = all(abs(stated - actual) <= _SIZE_TOLERANCE for stated, actual in zip(stated_size, image_size))
        is_size_swapped = stated_size == transposed_size and _are_boxes_inside(boxes, image_size)
        is_size_too_small = not _are_boxes_inside(boxes, stated_size) and _are_boxes_inside(boxes, image_size)
        if not (is_size_close or is_size_swapped or is_size_too_small):
            if has_image_ratio:
                self._count_change("images resized after labeling, whose boxes were rescaled", file_name)
                return [box.scale(header.width / stated_size[0], header.height / stated_size[1]) for box in boxes]
            if annotation.label_file:
                raise InputError(
                    f"{annotation.label_file.location}: the labels are for a size of {stated_size[0]:g}×"
                    f"{stated_size[1]:g}, but {file_name} is {header.width}×{header.height}, so it may have been "
                    "resized, cropped or rotated. Restore the image, or update the size and the boxes."
                )
        self._count_change("images whose size differs from the size in their labels", file_name)
        return boxes

    def _count_change(self, change: str, file_name: str, count: int = 1) -> None:
        self.change_counts[change] += count
        self._first_file_names.setdefault(change, file_name)

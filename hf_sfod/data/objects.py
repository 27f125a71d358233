"""The `objects` column of Hub datasets: its field names, and its conversion to annotations."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from hf_sfod.data.box_formats import ImageBoxes, convert_to_xyxy, infer_box_format
from hf_sfod.data.files import parse_flag, parse_number
from hf_sfod.data.images import Cell, read_image_size
from hf_sfod.data.options import BoxFormat
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError, NoLabelsError

SAMPLE_ROW_COUNT = 200  # rows for box format inference; small, because a stream must download them

_BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class", "classes", "name")
_DIFFICULT_KEYS = ("difficult", "is_difficult")
_CROWD_KEYS = ("iscrowd", "is_crowd", "crowd")


def _find_key(keys: Collection[str], candidates: Iterable[str]) -> str | None:
    return next((key for key in candidates if key in keys), None)


def get_object_values(objects: Any, key: str | None) -> list:
    """Return one field of a row's `objects`, which is a dict of lists, a list of dicts or None."""
    if isinstance(objects, list):
        values = [entry.get(key) for entry in objects]
        return values if any(key in entry for entry in objects) else []
    return (objects or {}).get(key) or []


class ObjectFields(NamedTuple):
    """The keys under which a dataset's `objects` store boxes, classes and flags."""

    box_key: str
    class_key: str
    difficult_key: str | None
    crowd_key: str | None

    @classmethod
    def from_keys(cls, keys: Collection[str], source: str) -> Self:
        box_key, class_key = _find_key(keys, _BOX_KEYS), _find_key(keys, _CLASS_KEYS)
        if box_key is None or class_key is None:
            raise NoLabelsError(
                f"{source}: this split has no labels. Give a dataset whose `objects` column has `bbox` and `category`."
            )
        return cls(box_key, class_key, _find_key(keys, _DIFFICULT_KEYS), _find_key(keys, _CROWD_KEYS))

    @property
    def follows_tfds(self) -> bool:
        """Whether these are the keys of TensorFlow Datasets' COCO and VOC."""
        has_tfds_flag = self.difficult_key == "is_difficult" or self.crowd_key == "is_crowd"
        return (self.box_key, self.class_key) == ("bbox", "label") and has_tfds_flag

    def collect_class_names(self, objects_column: Iterable[Any]) -> dict[Any, str]:
        """Return a name for each distinct class value, in sorted order, for a dataset without a `ClassLabel`."""
        values = {value for objects in objects_column for value in get_object_values(objects, self.class_key)}
        return {value: str(value) for value in sorted(values - {None})}

    def parse_boxes(self, objects: Any, location: str) -> list[list[float]]:
        boxes = get_object_values(objects, self.box_key)
        if any(not isinstance(box, list) or len(box) != 4 for box in boxes):
            raise InputError(f"{location}: a box in {self.box_key} is not a list of four numbers. Correct the row.")
        return [[parse_number(value, location, "a box coordinate") for value in box] for box in boxes]

    def infer_box_format(self, rows: Iterable[tuple[Any, Cell, str]], source: str) -> BoxFormat:
        """Infer the format from the first rows that have boxes. Each row is its `objects`, image and location."""
        sample = []
        for objects, cell, location in rows:
            if boxes := self.parse_boxes(objects, location):
                height, width = read_image_size(cell, location)
                sample.append(ImageBoxes(boxes, get_object_values(objects, "area"), width, height))
            if len(sample) == SAMPLE_ROW_COUNT:
                break
        return infer_box_format(sample, source, self.follows_tfds)

    def parse_annotation(
        self, row: Mapping[str, Any], class_names: Mapping[Any, str], box_format: BoxFormat, location: str
    ) -> Annotation:
        """Convert a row with `objects`, and optionally `width` and `height`. `class_names` is keyed by class value."""
        objects = row.get("objects")
        raw_boxes = self.parse_boxes(objects, location)
        class_values = get_object_values(objects, self.class_key)
        if len(class_values) != len(raw_boxes) or not class_names.keys() >= set(class_values):
            raise InputError(f"{location}: a box has a missing or undefined {self.class_key}. Correct the row.")
        difficult_flags = _parse_flags(objects, self.difficult_key, len(raw_boxes), location)
        crowd_flags = _parse_flags(objects, self.crowd_key, len(raw_boxes), location)
        boxes = [
            Box(class_names[class_value], *convert_to_xyxy(raw_box, box_format), difficult, iscrowd)
            for raw_box, class_value, difficult, iscrowd in zip(raw_boxes, class_values, difficult_flags, crowd_flags)
        ]
        size = (row["width"], row["height"]) if row.get("width") and row.get("height") else None
        return Annotation(boxes, size=size, normalized=box_format.startswith("normalized"))


def _parse_flags(objects: Any, key: str | None, box_count: int, location: str) -> list[bool]:
    values = get_object_values(objects, key) or [False] * box_count
    if len(values) != box_count:
        raise InputError(f"{location}: {key} has {len(values)} values for {box_count} boxes. Correct the row.")
    return [parse_flag(value, location, str(key)) for value in values]

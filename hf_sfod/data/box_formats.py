"""The box formats of Hub datasets, and their inference from the box values."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, get_args

from hf_sfod.data.options import BoxFormat
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

_BOUNDS_TOLERANCE = 0.02  # as a fraction of the image's width or height
_MIN_VALID_FRACTION = 0.95  # real annotations contain a few invalid boxes


class ImageBoxes(NamedTuple):
    """One image's boxes as the dataset stores them, their areas if it has any, and the image's size."""

    boxes: list[list[float]]
    areas: list[float]
    width: int
    height: int


def convert_to_xyxy(box: Sequence[float], box_format: BoxFormat) -> tuple[float, float, float, float]:
    """Return x1, y1, x2, y2 in the unit of `box`: pixels or fractions."""
    match box_format.removeprefix("normalized_"):
        case "xyxy":
            x1, y1, x2, y2 = box
        case "yxyx":
            y1, x1, y2, x2 = box
        case "cxcywh":
            center_x, center_y, width, height = box
            x1, y1, x2, y2 = center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
        case _:
            x1, y1, width, height = box
            x2, y2 = x1 + width, y1 + height
    return x1, y1, x2, y2


def _has_valid_boxes(sample: list[ImageBoxes], box_format: BoxFormat) -> bool:
    """Whether nearly all boxes, read as `box_format`, have a positive area and lie inside their images."""
    valid_flags = []
    for image in sample:
        width, height = (1, 1) if box_format.startswith("normalized") else (image.width, image.height)
        for box in image.boxes:
            x1, y1, x2, y2 = convert_to_xyxy(box, box_format)
            bounds_violation = max(-x1 / width, -y1 / height, x2 / width - 1, y2 / height - 1)
            valid_flags.append(bounds_violation <= _BOUNDS_TOLERANCE and x1 < x2 and y1 < y2)
    return sum(valid_flags) >= _MIN_VALID_FRACTION * len(valid_flags)


def _matches_areas(sample: list[ImageBoxes], box_format: BoxFormat) -> bool:
    """Whether nearly all boxes, read as `box_format`, have the area that the dataset states."""
    match_flags = []
    for image in sample:
        for box, area in zip(image.boxes, image.areas):
            x1, y1, x2, y2 = convert_to_xyxy(box, box_format)
            match_flags.append(math.isclose((x2 - x1) * (y2 - y1), area or 0, rel_tol=0.05))
    return bool(match_flags) and sum(match_flags) >= _MIN_VALID_FRACTION * len(match_flags)


def _get_axis_orders(is_normalized: bool, follows_tfds: bool) -> tuple[BoxFormat, BoxFormat]:
    """Return the corner format with the conventional axis order, and the one with the transposed order."""
    if not is_normalized:
        return "xyxy", "yxyx"
    return ("normalized_yxyx", "normalized_xyxy") if follows_tfds else ("normalized_xyxy", "normalized_yxyx")


def infer_box_format(sample: list[ImageBoxes], source_name: str, follows_tfds: bool = False) -> BoxFormat:
    """Return and log the only format that is consistent with `sample`, or raise `InputError`.

    Two ambiguities are resolved by convention, with a warning: the axis order of xyxy and yxyx, and pixel xywh versus
    cxcywh in a dataset with an `area` field.

    Args:
        follows_tfds: whether the columns have the names of TensorFlow Datasets, whose boxes are normalized yxyx.
    """
    is_normalized = all(max(box) <= 1 + _BOUNDS_TOLERANCE for image in sample for box in image.boxes)
    formats = [name for name in get_args(BoxFormat) if name.startswith("normalized") == is_normalized]
    valid_formats = [name for name in formats if _has_valid_boxes(sample, name)]

    default_order, transposed_order = _get_axis_orders(is_normalized, follows_tfds)
    candidates = valid_formats
    alternative_formats: dict[str, str] = {}  # for each format that a convention selects, the one that it excludes
    if default_order in candidates and transposed_order in candidates:
        alternative_formats[default_order] = transposed_order
        candidates = [name for name in candidates if name != transposed_order]
    if len(candidates) > 1:
        candidates = [name for name in candidates if _matches_areas(sample, name)]
    if "xywh" in candidates and "cxcywh" in candidates:
        # Both formats give the same areas. `area` is a COCO field, and COCO boxes are xywh.
        alternative_formats["xywh"] = "cxcywh"
    candidates = [name for name in candidates if name not in alternative_formats.values()]
    if len(candidates) != 1:
        cause = f"could be {' or '.join(valid_formats)}" if valid_formats else f"are invalid as {', '.join(formats)}"
        raise InputError(
            f"{source_name}: boxes such as {sample[0].boxes[0]} {cause}. Specify the format with --box_format."
        )

    (box_format,) = candidates
    if alternative_format := alternative_formats.get(box_format):
        logger.warning(
            f"{source_name}: reading boxes as {box_format}. The values are also valid as {alternative_format}; "
            f"if that is their format, pass --box_format {alternative_format}."
        )
    else:
        logger.info(f"{source_name}: reading boxes as {box_format}, inferred from their values.")
    return box_format

"""Read LabelMe JSON files, one per image, as LabelMe and X-AnyLabeling write them."""

import math
from typing import Any

from hf_sfod.data.files import File, parse_class_name, parse_flag, parse_number
from hf_sfod.data.formats.context import LabelContext, Labels, unify_class_names
from hf_sfod.data.formats.per_image import pair_label_files, read_paired_files
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

_AREA_SHAPES = ("rectangle", "polygon", "circle", "mask", "rotation", "oriented_rectangle", "quadrilateral")
_ZERO_AREA_SHAPES = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


def _is_labelme_document(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(shapes := document.get("shapes"), list):
        return False
    return "imagePath" in document or any(isinstance(shape, dict) and "points" in shape for shape in shapes)


def _parse_coordinates(shape: dict, shape_type: str, location: str) -> list[float]:
    """Return `x1, y1, x2, y2, ...` for points whose bounding box is that of `shape`."""
    points = shape.get("points")
    is_point_list = isinstance(points, list) and all(isinstance(point, list) and len(point) == 2 for point in points)
    if not points or not is_point_list or len(points) < 2:
        raise InputError(
            f"{location}: `points` is not a list of two or more [x, y] pairs. Correct or remove the shape."
        )
    coordinates = [parse_number(value, location, "a coordinate") for point in points for value in point]
    if shape_type != "circle":
        return coordinates
    x, y = coordinates[:2]
    radius = math.dist((x, y), coordinates[2:4])
    return [x - radius, y - radius, x + radius, y + radius]


def _parse_document(document: Any, file: File) -> Annotation:
    if not _is_labelme_document(document):
        raise InputError(f"{file.location}: `shapes` is missing. Save the file with LabelMe again, or remove it.")
    width, height = (parse_number(document.get(key) or 0, file.location, key) for key in ("imageWidth", "imageHeight"))
    annotation = Annotation(size=(width, height))
    boxes: dict[object, Box] = {}
    for index, shape in enumerate(document["shapes"]):
        location = f"{file.location}, shapes[{index}]"
        if not isinstance(shape, dict):
            raise InputError(f"{location}: this is not an object with `label` and `points`. Remove it.")
        name = parse_class_name(shape.get("label"), location, "`label`")
        shape_type = str(shape.get("shape_type") or "polygon").strip().lower()
        if shape_type in _ZERO_AREA_SHAPES or name in _RESERVED_LABELS:
            annotation.ignored_count += 1
            continue
        if shape_type not in _AREA_SHAPES:
            raise InputError(f"{location}: unknown shape_type {shape_type[:40]!r}. Use: {', '.join(_AREA_SHAPES)}.")
        coordinates = _parse_coordinates(shape, shape_type, location)
        # Polygons with the same label and `group_id` are the visible parts of one object.
        is_object_part = shape_type == "polygon" and shape.get("group_id") is not None
        object_key = (name, str(shape["group_id"])) if is_object_part else index
        if previous := boxes.get(object_key):
            coordinates += [previous.x1, previous.y1, previous.x2, previous.y2]
        difficult = parse_flag(shape.get("difficult"), location, "`difficult`")
        boxes[object_key] = Box.from_points(name, coordinates)._replace(difficult=difficult)
    annotation.boxes = list(boxes.values())
    return annotation


def read_labelme(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's LabelMe files, or None if it has none."""
    documents = context.json_documents
    labelme_files = {file for file, document in documents.items() if _is_labelme_document(document)}
    if not labelme_files:
        return None
    # An invalid file next to LabelMe files is an error: skipping it would make its image a background image.
    label_directories = {file.directory for file in labelme_files}
    files = [
        file
        for file, document in documents.items()
        if file in labelme_files or (isinstance(document, InputError) and file.directory in label_directories)
    ]
    pairs = pair_label_files(context, files, labelme_files.__contains__)
    labels = read_paired_files(
        context, pairs, lambda file: _parse_document(context.get_json_document(file), file), read_all_splits=True
    )
    return unify_class_names(labels)

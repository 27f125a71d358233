"""Read COCO JSON files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hf_sfod.data.files import File, parse_class_name, parse_flag, parse_number
from hf_sfod.data.formats.context import UNEDITED_PREDICTIONS, LabelContext, Labels
from hf_sfod.data.formats.multi_image import (
    ImageEntry,
    ParsedFile,
    are_prediction_scores,
    detect_normalized_boxes,
    read_multi_image_files,
)
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

# For each section, keys that distinguish its entries from those of other JSON formats.
_SECTION_KEYS = {
    "images": {"file_name", "coco_url"},
    "annotations": {"image_id", "category_id"},
    "categories": {"supercategory", "id"},
}
_COCO_FILE_NAME = re.compile(r"annotations?\b|instances|coco|^(train|val|valid)$", re.IGNORECASE)
_COCO_KEY = re.compile(r'"(file_name|supercategory|licenses)"\s*:')
_SECTION_START = re.compile(r'"(images|annotations|categories|licenses)"\s*:\s*\[')


def _is_coco_file(file: File, document: Any) -> bool:
    if isinstance(document, InputError):
        prefix = file.read_prefix()
        has_coco_keys = _SECTION_START.search(prefix) and _COCO_KEY.search(prefix)
        return bool(has_coco_keys or _COCO_FILE_NAME.search(file.stem))
    if not isinstance(document, dict) or len(_SECTION_KEYS.keys() & document.keys()) < 2:
        return False
    for section, keys in _SECTION_KEYS.items():
        entries = document.get(section)
        if isinstance(entries, list) and entries and isinstance(entries[0], dict) and keys & entries[0].keys():
            return True
    return False


def _is_unedited_prediction(context: LabelContext, file: File, document: Any) -> bool:
    """Detect predictions that were only reformatted, or that have no manifest and a score on every annotation."""
    annotations = document.get("annotations") if isinstance(document, dict) else None
    if not isinstance(annotations, list):
        return False
    if not are_prediction_scores([entry.get("score") if isinstance(entry, dict) else None for entry in annotations]):
        return False
    provenance = context.tree.provenance
    return not provenance.is_listed_prediction(file) or provenance.is_prediction_content(json.dumps(document).encode())


def _normalize_id(value: Any) -> Any:
    """Map `7`, `7.0` and `"7"` to equal keys."""
    if isinstance(value, int | float):
        return value
    text = str(value).strip()
    return int(text) if text.isdecimal() and len(text) < 100 else text


def _iterate_section(document: dict, section: str, file: File, *required_keys: str) -> Iterator[tuple[str, dict]]:
    """Yield `(location, entry)` for each entry of `section`."""
    entries = document.get(section) or []
    if not isinstance(entries, list):
        raise InputError(f"{file.location}: `{section}` is not a list. Export the labels as COCO again.")
    for index, entry in enumerate(entries):
        location = f"{file.location}, {section}[{index}]"
        for key in required_keys:
            if not isinstance(entry, dict) or entry.get(key) in (None, ""):
                raise InputError(f"{location}: `{key}` is missing. Add it, or remove the entry.")
        yield location, entry


def _insert_unique(values_by_id: dict, entry: dict, value: Any, location: str) -> None:
    if values_by_id.setdefault(_normalize_id(entry["id"]), value) is not value:
        raise InputError(f"{location}: duplicate id {entry['id']}. Give each entry a unique id.")


def _parse_categories(document: dict, file: File) -> dict[Any, str]:
    """Return the class names by category id, sorted by id."""
    categories: dict[Any, dict] = {}
    for location, entry in _iterate_section(document, "categories", file, "id", "name"):
        _insert_unique(categories, entry, entry, location)
    # Roboflow adds the project as an unused category, which is the supercategory of the others.
    supercategories = {str(entry.get("supercategory")) for entry in categories.values()}
    placeholder_ids = {
        category_id
        for category_id, entry in categories.items()
        if entry.get("supercategory") == "none" and str(entry["name"]) in supercategories
    }
    if placeholder_ids:
        annotations = _iterate_section(document, "annotations", file)
        placeholder_ids -= {_normalize_id(entry.get("category_id")) for _, entry in annotations if type(entry) is dict}
    category_ids = sorted(categories.keys() - placeholder_ids, key=lambda key: (isinstance(key, str), key))
    return {key: parse_class_name(categories[key]["name"], file.location, "`name`") for key in category_ids}


def _get_polygon_coordinates(segmentation: Any) -> list[Any]:
    """Return the concatenated coordinates of all polygons, or an empty list for an RLE mask or an invalid value."""
    if not isinstance(segmentation, list) or not all(isinstance(polygon, list) for polygon in segmentation):
        return []
    return [coordinate for polygon in segmentation for coordinate in polygon]


def _parse_box(entry: dict, class_name: str, location: str) -> Box:
    bbox = entry.get("bbox")
    attributes = entry.get("attributes")  # CVAT stores `rotation` and `difficult` here.
    attributes = attributes if isinstance(attributes, dict) else {}
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = [parse_number(value, location, "a bbox value") for value in bbox]
        box = Box(class_name, x, y, x + width, y + height)
        if rotation := attributes.get("rotation"):
            box = box.rotate(parse_number(rotation, location, "`rotation`"))
    else:
        values = [] if bbox else _get_polygon_coordinates(entry.get("segmentation"))
        if len(values) < 4:
            raise InputError(
                f"{location}: `bbox` is not a list of x, y, width and height. Correct it, or remove the entry."
            )
        box = Box.from_points(class_name, [parse_number(value, location, "a polygon coordinate") for value in values])
    difficult, iscrowd = entry.get("difficult") or attributes.get("difficult"), entry.get("iscrowd")
    if not difficult and not iscrowd:
        return box
    return box._replace(
        difficult=parse_flag(difficult, location, "difficult"), iscrowd=parse_flag(iscrowd, location, "iscrowd")
    )


def _iterate_entries(document: dict, file: File, class_names: dict[Any, str]) -> Iterator[ImageEntry]:
    image_entries: dict[Any, ImageEntry] = {}
    for location, entry in _iterate_section(document, "images", file, "id", "file_name"):
        width, height = (parse_number(entry.get(key) or 0, location, key) for key in ("width", "height"))
        image_entry = ImageEntry(str(entry["file_name"]), location, Annotation(size=(width, height)))
        _insert_unique(image_entries, entry, image_entry, location)

    for location, entry in _iterate_section(document, "annotations", file, "image_id"):
        if entry.get("bbox") == [] and not entry.get("segmentation"):  # A placeholder for a background image.
            continue
        image_id, category_id = _normalize_id(entry["image_id"]), _normalize_id(entry.get("category_id"))
        if image_id not in image_entries or category_id not in class_names:
            key, section = ("category_id", "categories") if image_id in image_entries else ("image_id", "images")
            raise InputError(
                f"{location}: {key} {entry.get(key)} is not in `{section}`. Add it there, or remove the entry."
            )
        image_entries[image_id].annotation.boxes.append(_parse_box(entry, class_names[category_id], location))
    detect_normalized_boxes(file, [entry.annotation for entry in image_entries.values()])
    yield from image_entries.values()


def read_coco(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's COCO files, or None if it has none."""
    files = []
    for file, document in context.json_documents.items():
        if not _is_coco_file(file, document):
            continue
        if _is_unedited_prediction(context, file, document):
            context.skip_file(file, UNEDITED_PREDICTIONS)
        else:
            files.append(file)

    def parse_file(file: File) -> ParsedFile:
        document = context.get_json_document(file)
        class_names = _parse_categories(document, file)
        return ParsedFile(list(class_names.values()), _iterate_entries(document, file, class_names))

    return read_multi_image_files(context, files, parse_file)

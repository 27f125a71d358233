"""Read Pascal VOC XML files."""

import re
from xml.etree.ElementTree import Element

from hf_sfod.data.files import (
    File,
    get_element_location,
    parse_class_name,
    parse_flag,
    parse_number,
    read_lines,
    read_xml,
)
from hf_sfod.data.formats.context import LabelContext, Labels, unify_class_names
from hf_sfod.data.formats.per_image import detect_format, pair_label_files, read_paired_files
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

LABEL_MAP_FILE = "labelmap.txt"
LABEL_MAP_HEADER = "# label:color_rgb:parts:actions"
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_LABEL_MAP_ENTRY = re.compile(r"(.+):[\d.,; \t]*:[^:]*:[^:]*")
_ROOT_TAG = re.compile(r"<(\w+:)?annotation[\s>/]", re.IGNORECASE)


def _get_text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _convert_range(first_pixel: float, last_pixel: float) -> tuple[float, float]:
    """Convert 1-based inclusive pixel indices, in either order, to 0-based coordinates."""
    if first_pixel - 1 > last_pixel:
        first_pixel, last_pixel = last_pixel, first_pixel
    return first_pixel - 1, last_pixel


def _parse_object(element: Element, file: File) -> Box:
    location = get_element_location(file, element)
    name = parse_class_name(_get_text(element, "name"), location, "this object's <name>")
    corners = element.find("bndbox")  # A direct child only: the <part> elements of a person also have boxes.
    if corners is None:
        raise InputError(f"{location}: this object has no <bndbox>. Add it, or remove the object.")
    xmin, ymin, xmax, ymax = (
        parse_number(_get_text(corners, tag), location, f"this object's <{tag}>") for tag in CORNER_TAGS
    )
    (x1, x2), (y1, y2) = _convert_range(xmin, xmax), _convert_range(ymin, ymax)
    box = Box(name, x1, y1, x2, y2, parse_flag(_get_text(element, "difficult"), location, "<difficult>"))
    for attribute in element.iterfind("attributes/attribute"):  # CVAT's extension
        if _get_text(attribute, "name") == "rotation":
            box = box.rotate(parse_number(_get_text(attribute, "value"), location, "the attribute `rotation`"))
    return box


def read_voc_file(file: File) -> Annotation:
    root = read_xml(file)
    if root.tag != "annotation":
        raise InputError(
            f"{get_element_location(file, root)}: <{root.tag}> is not VOC's <annotation>. "
            "Export the labels as Pascal VOC."
        )
    annotation = Annotation([_parse_object(element, file) for element in root.iter("object")])
    if (size := root.find("size")) is not None:
        location = get_element_location(file, size)
        width, height = (parse_number(_get_text(size, tag) or 0, location, f"<{tag}>") for tag in ("width", "height"))
        annotation.size = (width, height)
    return annotation


def _is_voc_file(file: File) -> bool:
    return bool(_ROOT_TAG.search(file.read_prefix()))


def _read_label_maps(context: LabelContext, labels: Labels) -> list[str]:
    """Return the classes in CVAT's label maps, whose lines are `name:color:parts:actions`."""
    provenance = context.tree.provenance
    label_files = [annotation.label_file for annotation in labels.annotations.values() if annotation.label_file]
    has_predictions = any(map(provenance.is_prediction, label_files))
    names: dict[str, None] = {}
    for file in context.tree.get_files(".txt"):
        if file.basename.lower() == LABEL_MAP_FILE and (has_predictions or provenance.get_role(file) != "prediction"):
            for location, line in read_lines(file):
                if match := _LABEL_MAP_ENTRY.fullmatch(line):
                    names[parse_class_name(match[1], location, "the name")] = None
    if not any(box.name == "background" for annotation in labels.annotations.values() for box in annotation.boxes):
        names.pop("background", None)
    return list(names)


def read_voc(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's VOC files, or None if it has none."""
    pairs = pair_label_files(context, context.tree.get_files(".xml"), _is_voc_file)
    if not detect_format(context, pairs, _is_voc_file):
        if file := next(iter(pairs.files.values()), None):
            try:
                read_voc_file(file)
            except InputError as error:
                context.skipped_errors[file] = error
        return None
    labels = read_paired_files(context, pairs, read_voc_file, read_all_splits=True)
    labels.class_names = _read_label_maps(context, labels)
    return unify_class_names(labels)

"""Read CVAT's XML formats: "CVAT for images 1.1" and, with extracted frames, "CVAT for video 1.1"."""

import math
import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

from hf_sfod.data.file_tree import is_inside
from hf_sfod.data.files import (
    MAX_TEXT_BYTES,
    File,
    get_element_location,
    parse_class_name,
    parse_flag,
    parse_number,
    read_xml,
)
from hf_sfod.data.formats.context import LabelContext, Labels, unify_class_names
from hf_sfod.data.formats.multi_image import ImageEntry, ParsedFile, read_multi_image_files
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

_ROOT_TAG = re.compile(r"<annotations[\s>]", re.IGNORECASE)
_FIRST_SECTION_TAG = re.compile(r"<(version|meta|image|track)[\s>]", re.IGNORECASE)
_FRAME_STEM = re.compile(r"frame_(\d+)", re.IGNORECASE)
_AREA_SHAPES = ("box", "polygon", "ellipse", "mask")
_OTHER_SHAPES = ("points", "polyline", "skeleton", "cuboid")


def _parse_shape(shape: Element, name: str, location: str) -> Box:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(shape.get(key), location, f"`{key}`") for key in keys]

    rotation = parse_number(shape.get("rotation") or 0, location, "`rotation`")
    if shape.tag == "box":
        return Box.from_points(name, parse_attributes("xtl", "ytl", "xbr", "ybr")).rotate(rotation)
    if shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return Box(name, left, top, left + width, top + height)
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = parse_attributes("cx", "cy", "rx", "ry")
        cosine, sine = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
        half_width = math.hypot(x_radius * cosine, y_radius * sine)
        half_height = math.hypot(x_radius * sine, y_radius * cosine)
        return Box(name, x - half_width, y - half_height, x + half_width, y + half_height)
    values = re.split("[,;]", shape.get("points", "").strip("; "))
    if len(values) < 4 or len(values) % 2:
        raise InputError(f"{location}: `points` is not a list such as 1,2;3,4;5,6. Correct or remove the polygon.")
    return Box.from_points(name, [parse_number(value, location, "a polygon coordinate") for value in values])


def _add_shape(annotation: Annotation, shape: Element, label: str | None, file: File) -> None:
    if shape.tag in _OTHER_SHAPES:
        annotation.ignored_count += 1
    if shape.tag not in _AREA_SHAPES:
        return
    location = get_element_location(file, shape)
    box = _parse_shape(shape, parse_class_name(label, location, "`label`"), location)
    attributes = {attribute.get("name", "").lower(): attribute.text for attribute in shape.iterfind("attribute")}
    difficult = parse_flag(attributes.get("difficult"), location, "difficult")
    iscrowd = parse_flag(attributes.get("iscrowd") or attributes.get("is_crowd"), location, "iscrowd")
    annotation.boxes.append(box._replace(difficult=difficult, iscrowd=iscrowd))


def _iterate_image_entries(root: Element, file: File) -> Iterator[ImageEntry]:
    for image in root.iterfind("image"):
        location = get_element_location(file, image)
        if not (path := image.get("name")):
            raise InputError(f"{location}: this <image> has no `name`. Add it, or remove the element.")
        width, height = (parse_number(image.get(key) or 0, location, f"`{key}`") for key in ("width", "height"))
        annotation = Annotation(size=(width, height))
        for shape in image:
            _add_shape(annotation, shape, shape.get("label"), file)
        subset = image.get("subset")  # A project export stores each subset's images in a directory.
        yield ImageEntry(f"{subset}/{path}" if subset else path, location, annotation)


def _iterate_frame_entries(root: Element, file: File, images: list[File]) -> Iterator[ImageEntry]:
    entries = {}
    for image in images:
        if is_inside(image.name, file.directory) and (match := _FRAME_STEM.fullmatch(image.stem)):
            if int(match[1]) in entries:
                raise InputError(f"{file.location}: several images are {image.stem}. Export as CVAT for images 1.1.")
            entries[int(match[1])] = ImageEntry(image.name, file.location, Annotation())
    if not entries:
        raise InputError(
            f"{file.location}: it has video tracks, but no image is named like frame_000000.png. "
            "Export the task with its images."
        )
    for track in root.iterfind("track"):
        for shape in track:
            location = get_element_location(file, shape)
            entry = entries.get(int(parse_number(shape.get("frame"), location, "`frame`")))
            if entry and not parse_flag(shape.get("outside"), location, "`outside`"):
                _add_shape(entry.annotation, shape, track.get("label"), file)
    yield from entries.values()


def _parse_file(file: File, images: list[File]) -> ParsedFile:
    root = read_xml(file, MAX_TEXT_BYTES)
    class_names = [
        parse_class_name(label.findtext("name"), get_element_location(file, label), "this label's <name>")
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type") not in ("tag", *_OTHER_SHAPES)
    ]
    has_tracks = root.find("track") is not None
    entries = _iterate_frame_entries(root, file, images) if has_tracks else _iterate_image_entries(root, file)
    return ParsedFile(class_names, entries)


def _is_cvat_file(file: File) -> bool:
    prefix = file.read_prefix()
    return bool(_ROOT_TAG.search(prefix) and _FIRST_SECTION_TAG.search(prefix))


def read_cvat(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's CVAT XML files, or None if it has none."""
    files = [file for file in context.tree.get_files(".xml") if file.stem.lower() not in context.image_stem_counts]
    labels = read_multi_image_files(
        context, list(filter(_is_cvat_file, files)), partial(_parse_file, images=context.images)
    )
    return labels and unify_class_names(labels)

"""Write boxes as COCO, VOC or YOLO labels, in the layouts that annotation tools import."""

import json
import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml

from hf_sfod.data.formats.voc import CORNER_TAGS, LABEL_MAP_FILE, LABEL_MAP_HEADER
from hf_sfod.data.provenance import PREDICTIONS_FILE
from hf_sfod.errors import InputError
from hf_sfod.utils.manifest import is_contained_path
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory

logger = logging.getLogger(__name__)

OutputFormat = Literal["coco", "voc", "yolo"]
SerializedFiles = Iterator[tuple[str, str]]
"""The relative path and the text of each file."""

_VOC_LABEL_DIRECTORY = "Annotations"
_VOC_IMAGE_LIST = "ImageSets/Main/default.txt"
_YOLO_LABEL_DIRECTORY = "labels/train"
_YOLO_IMAGE_LIST = "train.txt"


class LabeledImage(NamedTuple):
    """An image's boxes: `(box_count, 4)` in pixel x1, y1, x2, y2. `labels` are indices into the class names."""

    file_name: str
    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None = None


def _iterate_objects(image: LabeledImage) -> Iterator[tuple[list[float], int, float | None]]:
    """Yield each object's box, label and score as Python values."""
    labels = np.asarray(image.labels, dtype=int).tolist()
    scores = [None] * len(labels) if image.scores is None else np.asarray(image.scores).tolist()
    return zip(np.asarray(image.boxes).reshape(-1, 4).tolist(), labels, scores, strict=True)


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _get_label_stems(images: Sequence[LabeledImage]) -> list[str]:
    """Return each image's path without its suffix, or with it where `a.jpg` and `a.png` would collide."""
    image_stems = [posixpath.splitext(image.file_name)[0] for image in images]
    counts = Counter(name.casefold() for image, stem in zip(images, image_stems) for name in {stem, image.file_name})
    label_stems = [
        stem if counts[stem.casefold()] == 1 else image.file_name for image, stem in zip(images, image_stems)
    ]
    if collisions := [label_stem for label_stem, stem in zip(label_stems, image_stems) if label_stem != stem]:
        logger.warning("Images with the same stem keep their suffix in the label file name, such as %s.", collisions[0])
    return label_stems


def _serialize_coco(images: Sequence[LabeledImage], class_names: Sequence[str]) -> SerializedFiles:
    image_entries: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, start=1):
        size = {"width": int(image.width), "height": int(image.height)}
        image_entries.append({"id": image_id, "file_name": image.file_name, **size})
        for (x1, y1, x2, y2), label, score in _iterate_objects(image):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": label + 1,
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": round((x2 - x1) * (y2 - y1), 3),
                "iscrowd": 0,
            }
            annotations.append(annotation if score is None else {**annotation, "score": score})
    categories = [{"id": index, "name": name} for index, name in enumerate(class_names, start=1)]
    document = {"info": {}, "images": image_entries, "categories": categories, "annotations": annotations}
    yield PREDICTIONS_FILE, json.dumps(document)


def _build_element(tag: str, *children: ElementTree.Element, **text_fields: object) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    for field_tag, text in text_fields.items():
        ElementTree.SubElement(element, field_tag).text = str(text)
    element.extend(children)
    return element


def _serialize_voc(images: Sequence[LabeledImage], class_names: Sequence[str]) -> SerializedFiles:
    stems = _get_label_stems(images)
    for image, stem in zip(images, stems):
        size = _build_element("size", width=image.width, height=image.height, depth=3)
        root = _build_element("annotation", size, filename=image.file_name)
        for (x1, y1, x2, y2), label, _ in _iterate_objects(image):
            corners = (x1 + 1, y1 + 1, x2, y2)  # VOC's pixel indices are 1-based and inclusive
            corner_fields = {tag: f"{round(value, 3):.10g}" for tag, value in zip(CORNER_TAGS, corners)}
            box = _build_element("bndbox", **corner_fields)
            root.append(_build_element("object", box, name=class_names[label], difficult=0))
        ElementTree.indent(root)
        yield f"{_VOC_LABEL_DIRECTORY}/{stem}.xml", ElementTree.tostring(root, encoding="unicode") + "\n"
    yield _VOC_IMAGE_LIST, _join_lines(stems)
    yield LABEL_MAP_FILE, _join_lines([LABEL_MAP_HEADER, *(f"{name}:::" for name in class_names)])


def _serialize_yolo(images: Sequence[LabeledImage], class_names: Sequence[str]) -> SerializedFiles:
    for image, stem in zip(images, _get_label_stems(images)):
        rows = []
        for (x1, y1, x2, y2), label, _ in _iterate_objects(image):
            box = np.array([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]) / ((image.width, image.height) * 2)
            rows.append(" ".join([str(label), *(f"{value:.7f}" for value in box)]))
        yield f"{_YOLO_LABEL_DIRECTORY}/{stem}.txt", _join_lines(rows)
    # Ultralytics resolves a path against the list's directory only if it starts with "./".
    yield _YOLO_IMAGE_LIST, _join_lines(f"./images/train/{image.file_name}" for image in images)
    # There is no `val` key: CVAT imports every subset, and would read each box twice.
    config = {"train": _YOLO_IMAGE_LIST, "names": dict(enumerate(class_names))}
    yield "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    yield "classes.txt", _join_lines(class_names)


class _FormatSpec(NamedTuple):
    serialize: Callable[[Sequence[LabeledImage], Sequence[str]], SerializedFiles]
    fixed_files: tuple[str, ...]  # the files whose names do not depend on the images
    label_directory: str | None = None  # has one file per image
    label_pattern: str = "*"


_FORMAT_SPECS = {
    "coco": _FormatSpec(_serialize_coco, (PREDICTIONS_FILE,)),
    "voc": _FormatSpec(_serialize_voc, (_VOC_IMAGE_LIST, LABEL_MAP_FILE), _VOC_LABEL_DIRECTORY, "*.xml"),
    "yolo": _FormatSpec(
        _serialize_yolo, (_YOLO_IMAGE_LIST, "data.yaml", "classes.txt"), _YOLO_LABEL_DIRECTORY, "*.txt"
    ),
}


def _get_format_spec(format: str) -> _FormatSpec:
    if format not in _FORMAT_SPECS:
        raise InputError(f"There is no output format {format!r}. Choose from: {', '.join(_FORMAT_SPECS)}.")
    return _FORMAT_SPECS[format]


def check_names(file_names: Sequence[str], class_names: Sequence[str], format: OutputFormat) -> None:
    """Raise `InputError` for an image or class name that cannot be written in `format`."""
    for name, count in Counter(file_names).items():
        if not is_contained_path(name):
            raise InputError(f"{name}: this file name leads out of the output directory. Give a relative path.")
        if count > 1:
            raise InputError(f"{name}: two images have this name. Rename one.")
    if format == "coco":  # JSON escapes control characters
        return
    for name in (*class_names, *file_names):
        if min(name, default="") < " ":
            raise InputError(f"{name!r}: {format.upper()} files cannot store this name. Rename it, or write COCO.")


def serialize_labels(
    format: OutputFormat, images: Sequence[LabeledImage], class_names: Sequence[str]
) -> SerializedFiles:
    """Validate the names, and return the relative path and the text of each label file."""
    check_names([image.file_name for image in images], class_names, format)
    return _get_format_spec(format).serialize(images, class_names)


def check_label_output(output: OutputDirectory, format: OutputFormat) -> list[str]:
    """Return the existing label files of `format`, or raise `InputError` if one of them may not be replaced.

    Every file in the label directory is checked, so that new labels are never mixed with the user's annotations.
    """
    spec = _get_format_spec(format)
    names = list(spec.fixed_files)
    if spec.label_directory is not None:
        output.check_writable(spec.label_directory)
        top_directory = spec.label_directory.partition("/")[0]
        names = output.find_files(top_directory, spec.label_pattern) + names
    output.check_unmodified(names)
    output.check_replaceable(names)
    return names


@contextmanager
def stage_labels(
    output: OutputDirectory, format: OutputFormat, images: Sequence[LabeledImage], class_names: Sequence[str], role: str
) -> Iterator[None]:
    """Write label files to a staging directory. If the block succeeds, they replace the earlier ones of `format`."""
    stale_names = set(check_label_output(output, format))
    with output.stage_files(role) as staging_directory:
        for name, text in serialize_labels(format, images, class_names):
            path = staging_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            stale_names.discard(name)
        yield
    output.remove_files(stale_names)


def write_labels(
    format: OutputFormat,
    images: Iterable[LabeledImage],
    class_names: Sequence[str],
    output_dir: str | Path,
    *,
    overwrite: bool = False,
) -> Path:
    """Write ground-truth labels, and return `predictions.json` for COCO or the label directory for VOC and YOLO.

    `output_dir` is a dataset once the images are in it (COCO), in its `JPEGImages` (VOC) or in its `images/train`
    (YOLO). Only COCO stores the scores.

    Args:
        overwrite: replace the label files that hf_sfod wrote there, unless they have been edited.
    """
    spec = _get_format_spec(format)
    class_names = [str(name) for name in class_names]
    with (
        open_output_directory(output_dir, overwrite) as output,
        stage_labels(output, format, list(images), class_names, "labels"),
    ):
        return output.path / (spec.label_directory or PREDICTIONS_FILE)

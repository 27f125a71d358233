"""Read Label Studio's JSON and JSON-MIN exports, whose coordinates are percentages of the image size."""

import posixpath
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from hf_sfod.data.files import File, parse_class_name, parse_number
from hf_sfod.data.formats.context import LabelContext, Labels, unify_class_names
from hf_sfod.data.formats.multi_image import ImageEntry, ParsedFile, read_multi_image_files
from hf_sfod.data.images import IMAGE_SUFFIXES
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "labels")
_ZERO_AREA_KEYS = ("keypointlabels",)
_UNSUPPORTED_KEYS = ("brushlabels", "ellipselabels")


def _is_dict_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _get_tasks(document: Any) -> list[dict]:
    """Return the tasks of a project export or of a single-task file. Empty for any other JSON."""
    tasks = [document] if isinstance(document, dict) else document
    if not tasks or not _is_dict_list(tasks):
        return []
    first_task = tasks[0]
    is_full_export = isinstance(first_task.get("data"), dict) and {"annotations", "completions"} & first_task.keys()
    return tasks if is_full_export or any({"annotation_id", "annotator"} <= task.keys() for task in tasks) else []


def _get_image_path(task: dict, location: str) -> str:
    fields = task["data"] if isinstance(task.get("data"), dict) else task
    for value in (fields.get("image"), *fields.values()):
        if isinstance(value, str):
            # Local storage has the form `/data/local-files/?d=PATH`, and a cloud URL may end with a signature.
            url, _, query = value.partition("?")
            path = unquote(query.removeprefix("d=")) if query.startswith("d=") else url
            if posixpath.splitext(path.strip())[1].lower() in IMAGE_SUFFIXES:
                return path
    raise InputError(f"{location}: `data` has no image path. Add it, or remove the task.")


def _get_regions(task: dict, location: str) -> list[dict] | None:
    """Return the regions as flat dicts, as in JSON-MIN, or None if the task has no submitted annotation."""
    if not isinstance(task.get("data"), dict):
        regions = [region for value in task.values() if _is_dict_list(value) for region in value]
        return regions if regions or task.get("annotation_id") else None
    annotations = task.get("annotations") or task.get("completions") or []
    if not _is_dict_list(annotations) or not all(_is_dict_list(item.get("result", [])) for item in annotations):
        raise InputError(f"{location}: `annotations` has no list of results. Export the project as JSON again.")
    annotations = [item for item in annotations if not item.get("was_cancelled") and not item.get("skipped")]
    if not annotations:
        return None
    annotation = max(
        reversed(annotations), key=lambda item: (bool(item.get("ground_truth")), str(item.get("updated_at") or ""))
    )
    # The tags <Rectangle> and <Labels> write separate results with the same id.
    regions_by_id: dict[object, dict] = {}
    for index, result in enumerate(annotation.get("result", [])):
        if isinstance(value := result.get("value"), dict):
            has_labels = bool({"rectanglelabels", "polygonlabels"} & value.keys())
            region_id = str(result["id"]) if result.get("id") else index
            if has_labels and "rectanglelabels" in regions_by_id.get(region_id, ()):
                region_id = index
            regions_by_id.setdefault(region_id, {}).update(result | value)
    return list(regions_by_id.values())


def _parse_region(region: dict, location: str) -> Box:
    """Return the region's bounding box, normalized to 0-1."""
    names = next((region[key] for key in _LABEL_KEYS if region.get(key)), None)
    if isinstance(names, list) and len(names) > 1:
        raise InputError(f"{location}: this region has {len(names)} labels. Keep one.")
    name = parse_class_name(names[0] if isinstance(names, list) else names, location, "the label")
    if points := region.get("points"):
        if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
            raise InputError(f"{location}: `points` is not a list of [x, y] pairs. Correct or remove the region.")
        coordinates = [parse_number(value, location, "a coordinate") / 100 for point in points for value in point]
        return Box.from_points(name, coordinates)

    x, y, width, height = (parse_number(region.get(key), location, key) / 100 for key in ("x", "y", "width", "height"))
    box = Box(name, x, y, x + width, y + height)
    if not (rotation := parse_number(region.get("rotation") or 0, location, "rotation")):
        return box
    # The rotation is about the top-left corner, in pixel coordinates.
    image_width, image_height = (
        parse_number(region.get(key) or None, location, key) for key in ("original_width", "original_height")
    )
    box = box.scale(image_width, image_height).rotate(rotation, origin=(x * image_width, y * image_height))
    return box.scale(1 / image_width, 1 / image_height)


def _iterate_entries(tasks: list[dict], file: File) -> Iterator[ImageEntry]:
    entries: dict[object, ImageEntry] = {}
    for task_index, task in enumerate(tasks):
        location = f"{file.location}, task [{task_index}]"
        if (regions := _get_regions(task, location)) is None:
            continue
        annotation = Annotation(normalized=True)
        for region_index, region in enumerate(regions):
            region_location = f"{location}, region [{region_index}]"
            if key := next((key for key in _UNSUPPORTED_KEYS if key in region), None):
                raise InputError(f"{region_location}: `{key}` is not supported. Label it as a rectangle or polygon.")
            if any(key in region for key in _ZERO_AREA_KEYS):
                annotation.ignored_count += 1
            elif region.keys() & {"x", "points", "rectanglelabels", "polygonlabels"}:
                annotation.boxes.append(_parse_region(region, region_location))
        # JSON-MIN repeats a task for each of its annotations, and the last one is the latest.
        path = _get_image_path(task, location)
        entries[str(task.get("id", task_index)), path] = ImageEntry(path, location, annotation)
    yield from entries.values()


def read_label_studio(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's Label Studio exports, or None if it has none."""
    files = [
        file
        for file, document in context.json_documents.items()
        if ('"rectanglelabels"' in file.read_prefix() if isinstance(document, InputError) else _get_tasks(document))
    ]

    def parse_file(file: File) -> ParsedFile:
        return ParsedFile.from_entries(_iterate_entries(_get_tasks(context.get_json_document(file)), file))

    labels = read_multi_image_files(context, files, parse_file)
    return labels and unify_class_names(labels, are_declared=False)

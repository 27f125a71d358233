"""Logic for the formats in which one file labels many images: COCO, CVAT, Label Studio and CSV."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from hf_sfod.data.files import File
from hf_sfod.data.formats.context import LabelContext, Labels
from hf_sfod.data.rows import Annotation
from hf_sfod.data.splits import find_split_word, get_directory_split
from hf_sfod.errors import InputError

_MAX_NORMALIZED_COORDINATE = 1.02


class ImageEntry(NamedTuple):
    """An image's path as written in a label file, the location of that entry for error messages, and its labels."""

    path: str
    location: str
    annotation: Annotation


class ParsedFile(NamedTuple):
    """A label file's class names and entries. `entries` may be lazy: those of other splits are not iterated."""

    class_names: list[str]
    entries: Iterable[ImageEntry]

    @classmethod
    def from_entries(cls, entries: Iterable[ImageEntry]) -> Self:
        """Collect the class names from the boxes, for a format that does not declare them."""
        entries = list(entries)
        return cls(sorted({box.name for entry in entries for box in entry.annotation.boxes}), entries)


def get_label_file_split(file: File) -> str | None:
    return get_directory_split(file.directory) or find_split_word(file.stem)


def are_prediction_scores(scores: list[object]) -> bool:
    """Whether every object has a score. Some annotation tools write a constant 0 or 1, which is not a model's score."""
    return bool(scores) and None not in scores and any(score not in (0, 1) for score in scores)


def detect_normalized_boxes(file: File, annotations: list[Annotation]) -> None:
    """Set `normalized` on all `annotations` if every box of the file has coordinates in the range 0-1."""
    boxes = [box for annotation in annotations for box in annotation.boxes]
    if not boxes or any(max(box.x1, box.y1, box.x2 - box.x1, box.y2 - box.y1) > 1.01 for box in boxes):
        return
    if all(box.x2 - box.x1 in (0, 1) and box.y2 - box.y1 in (0, 1) for box in boxes):
        return
    if any(max(box.x2, box.y2) > _MAX_NORMALIZED_COORDINATE for box in boxes):
        raise InputError(
            f"{file.location}: the boxes are normalized to 0-1 but extend past the image, so x and y may be centers. "
            "Write the boxes in pixels."
        )
    for annotation in annotations:
        annotation.normalized = True


def _resolve_entries(context: LabelContext, file: File, entries: Iterable[ImageEntry]) -> dict[str, Annotation]:
    """Return the annotations by image name. A file that matches no image belongs to another dataset or split."""
    split_index, dataset_index = context.get_image_index(get_label_file_split(file)), context.get_image_index()
    annotations: dict[str, Annotation] = {}
    first_error = None
    for path, location, annotation in entries:
        image = split_index.find_image(path, file.directory, location)
        image = image or dataset_index.find_image(path, file.directory, location)
        if image is None:
            error_message = f"{location}: there is no image {path}. Add the image, or remove the entry."
            first_error = first_error or InputError(error_message)
        elif annotations.setdefault(image.name, annotation) is not annotation:
            raise InputError(f"{location}: {image.name} is listed twice. Merge the two entries.")
        annotation.label_file = file
    if first_error and annotations:
        raise first_error
    if first_error:
        context.skip_file(file, "label files that match no image", first_error)
    return annotations


def _merge_annotations(labels: Labels, file: File, annotations: dict[str, Annotation]) -> None:
    """Add one file's annotations. A repeated image, as in `trainval.json` and `train.json`, needs equal labels."""
    split = get_label_file_split(file)
    for image_name, annotation in annotations.items():
        previous = labels.annotations.setdefault(image_name, annotation)
        has_other_split = split is not None and labels.image_splits.setdefault(image_name, split) != split
        if previous is not annotation and (has_other_split or sorted(previous.boxes) != sorted(annotation.boxes)):
            previous_name = previous.label_file.name if previous.label_file else "another file"
            raise InputError(f"{file.location}: {image_name} is also labeled in {previous_name}. Remove one file.")


def _read_files(context: LabelContext, files: list[File], parse_file: Callable[[File], ParsedFile]) -> Labels:
    other_splits = {
        split
        for split, images in context.splits.items()
        if not any(image.name in context.required_images for image in images)
    }
    labels = Labels(lists_background_images=True)
    class_names: dict[str, None] = {}
    for file in files:
        is_required = get_label_file_split(file) not in other_splits
        try:
            parsed_file = parse_file(file)
        except InputError:
            if is_required:
                raise
            context.skip_file(file, "invalid label files of other splits")
            continue
        class_names |= dict.fromkeys(parsed_file.class_names)
        if is_required:
            _merge_annotations(labels, file, _resolve_entries(context, file, parsed_file.entries))
    labels.class_names = list(class_names)
    return labels


def read_multi_image_files(
    context: LabelContext, files: list[File], parse_file: Callable[[File], ParsedFile]
) -> Labels | None:
    """Merge the labels in `files`. Corrected predictions are read only if no other file labels a required image."""
    prediction_files = set(filter(context.tree.provenance.is_prediction, files))
    labels = _read_files(context, [file for file in files if file not in prediction_files], parse_file)
    if prediction_files and context.required_images.isdisjoint(labels.annotations):
        labels = _read_files(context, sorted(prediction_files), parse_file)
    else:
        for file in sorted(prediction_files):
            context.skip_file(file, "predictions for a split that has labels")
    return labels if labels.annotations else None

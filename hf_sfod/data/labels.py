"""Detect the label format of a dataset directory, and decide which of its images are labeled."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hf_sfod.data.file_tree import SkippedFiles
from hf_sfod.data.files import File
from hf_sfod.data.formats.coco import read_coco
from hf_sfod.data.formats.context import LabelContext, Labels
from hf_sfod.data.formats.csv import read_csv
from hf_sfod.data.formats.cvat import read_cvat
from hf_sfod.data.formats.imagefolder import read_imagefolder
from hf_sfod.data.formats.label_studio import read_label_studio
from hf_sfod.data.formats.labelme import read_labelme
from hf_sfod.data.formats.visdrone import read_visdrone
from hf_sfod.data.formats.voc import read_voc
from hf_sfod.data.formats.yolo import read_yolo
from hf_sfod.data.options import InputLabelFormat
from hf_sfod.data.provenance import Provenance
from hf_sfod.data.rows import Annotation, Box, Size
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)


class LabelReader(NamedTuple):
    name: str  # for messages
    read: Callable[[LabelContext], Labels | None]


# In order of precedence among formats whose boxes agree.
LABEL_FORMATS: dict[InputLabelFormat, LabelReader] = {
    "imagefolder": LabelReader("imagefolder", read_imagefolder),
    "voc": LabelReader("VOC", read_voc),
    "coco": LabelReader("COCO", read_coco),
    "yolo": LabelReader("YOLO", read_yolo),
    "cvat": LabelReader("CVAT", read_cvat),
    "labelme": LabelReader("LabelMe", read_labelme),
    "label_studio": LabelReader("Label Studio", read_label_studio),
    "visdrone": LabelReader("VisDrone", read_visdrone),
    "csv": LabelReader("CSV", read_csv),
}
_BOX_TOLERANCE = 2.5  # in pixels; converters differ in rounding and in 0-based or 1-based corners
_MIN_UNLABELED_DIRECTORY_SIZE = 4
_BACKGROUND_WORDS = ("background", "negative", "empty")


class _Candidate(NamedTuple):
    """One format's labels. `annotations` has those of the required images that contain objects."""

    label_format: InputLabelFormat
    labels: Labels
    annotations: dict[str, Annotation]

    def get_files(self) -> list[File]:
        return sorted({annotation.label_file for annotation in self.annotations.values() if annotation.label_file})

    def is_prediction(self, provenance: Provenance) -> bool:
        return all(map(provenance.is_prediction, self.get_files()))


def _get_pixel_boxes(annotation: Annotation, size: Size) -> list[Box]:
    """Return the boxes, clipped to `size`."""
    boxes = [box.scale(*size) for box in annotation.boxes] if annotation.normalized else annotation.boxes
    return [
        box._replace(x1=max(box.x1, 0), y1=max(box.y1, 0), x2=min(box.x2, size[0]), y2=min(box.y2, size[1]))
        for box in boxes
    ]


def _have_same_objects(first: Annotation, second: Annotation) -> bool:
    """Compare class names and, if the image size is known, coordinates. Converters may omit flagged objects."""
    size = next((item.size for item in (first, second) if item.size and min(item.size) > 0), None)
    # Without a size, normalized coordinates and pixels cannot be compared.
    can_compare_boxes = size is not None or first.normalized == second.normalized
    size = size or ((1000, 1000) if first.normalized else (float("inf"), float("inf")))
    first_boxes, second_boxes = _get_pixel_boxes(first, size), _get_pixel_boxes(second, size)
    if len(first_boxes) != len(second_boxes):
        first_boxes = [box for box in first_boxes if not box.difficult and not box.iscrowd]
        second_boxes = [box for box in second_boxes if not box.difficult and not box.iscrowd]
    if sorted(box.name.casefold() for box in first_boxes) != sorted(box.name.casefold() for box in second_boxes):
        return False
    if not can_compare_boxes:
        return True
    # Each coordinate is sorted separately, so that the comparison does not depend on the order of the boxes.
    first_corners, second_corners = (
        np.sort([[box.x1, box.y1, box.x2, box.y2] for box in boxes], axis=0) for boxes in (first_boxes, second_boxes)
    )
    return bool(np.all(np.abs(first_corners - second_corners) <= _BOX_TOLERANCE))


def _check_agreement(selected: _Candidate, other: _Candidate, location: str) -> None:
    """Raise `InputError` unless `other` is a conversion of `selected` or covers less than half as many images."""
    is_minor_subset = 2 * len(other.annotations) < len(selected.annotations)
    for image_name, annotation in other.annotations.items():
        selected_annotation = selected.annotations.get(image_name)
        if selected_annotation and (is_minor_subset or _have_same_objects(selected_annotation, annotation)):
            continue
        raise InputError(
            f"{annotation.label_file.location if annotation.label_file else location}: these "
            f"{LABEL_FORMATS[other.label_format].name} labels for {image_name} disagree with the dataset's "
            f"{LABEL_FORMATS[selected.label_format].name} labels. "
            f"Pass --label_format {selected.label_format} or --label_format {other.label_format}."
        )


def _select_candidate(candidates: list[_Candidate], context: LabelContext) -> _Candidate:
    """Return the candidate with the most labeled images among those of the highest precedence."""
    user_candidates = [candidate for candidate in candidates if not candidate.is_prediction(context.tree.provenance)]
    eligible_candidates = user_candidates or candidates
    # Labels in the conventional directories take precedence over a set that is stored elsewhere.
    conventional_candidates = [item for item in eligible_candidates if not item.labels.is_paired_by_stem]
    max_image_count = max(len(candidate.annotations) for candidate in eligible_candidates)
    if any(2 * len(candidate.annotations) >= max_image_count for candidate in conventional_candidates):
        eligible_candidates = conventional_candidates

    selected = max(eligible_candidates, key=lambda candidate: len(candidate.annotations))
    for candidate in eligible_candidates:
        if candidate is not selected:
            _check_agreement(selected, candidate, context.tree.location)
    for candidate in candidates:
        if candidate is not selected:
            for file in candidate.get_files():
                context.skip_file(file, "label files in another format")
    return selected


def read_labels(context: LabelContext, label_format: InputLabelFormat | None) -> tuple[str | None, Labels]:
    """Return the format's display name and the labels, or `(None, Labels())`. `label_format=None` detects it."""
    candidates, errors = [], []
    for candidate_format in [label_format] if label_format else LABEL_FORMATS:
        try:
            labels = LABEL_FORMATS[candidate_format].read(context)
        except InputError as error:
            errors.append(error)
            continue
        if labels and labels.annotations:
            annotations = {
                name: annotation
                for name, annotation in labels.annotations.items()
                if annotation.boxes and name in context.required_images
            }
            candidates.append(_Candidate(candidate_format, labels, annotations))

    selected = _select_candidate(candidates, context) if candidates else None
    labeled_count = len(context.required_images & selected.labels.annotations.keys()) if selected else 0
    # Invalid files may be the ground truth, so only a conventional, mostly complete set of user labels replaces them.
    is_reliable = (
        selected is not None
        and 2 * labeled_count > len(context.required_images)
        and not selected.labels.is_paired_by_stem
        and not selected.is_prediction(context.tree.provenance)
    )
    if errors and not is_reliable:
        raise errors[0]
    for ignored_error in errors:
        logger.warning(f"Labels in another format are ignored: {ignored_error}")
    return (LABEL_FORMATS[selected.label_format].name, selected.labels) if selected else (None, Labels())


def _find_unlabeled_directories(images: list[File], labels: Labels) -> set[str]:
    """Return the directories without any label file, such as a camera that has not been annotated."""
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.directory].append(image)
    return {
        directory
        for directory, directory_images in images_by_directory.items()
        if len(directory_images) >= _MIN_UNLABELED_DIRECTORY_SIZE
        and not any(word in directory.lower() for word in _BACKGROUND_WORDS)
        and not any(image.name in labels.annotations for image in directory_images)
    }


def find_unlabeled_images(
    images: list[File], labels: Labels, provenance: Provenance, keep_unlisted_images: bool
) -> SkippedFiles:
    """Return the images of one split that have no ground truth, as opposed to no objects, by the reason."""
    label_files = [labels.annotations[image.name].label_file for image in images if image.name in labels.annotations]
    if not label_files:
        return {}
    missing_images = [image for image in images if image.name not in labels.annotations]
    # Predictions that were added to a labeled dataset do not change how its background images are read.
    user_file_count = sum(not provenance.is_prediction(file) for file in label_files)
    unedited_names = labels.unedited_images if 2 * user_file_count < len(images) else set()
    unedited_images = [image for image in missing_images if image.name in unedited_names]
    missing_images = [image for image in missing_images if image.name not in unedited_names]

    if keep_unlisted_images:
        missing_images = []
    elif not labels.lists_background_images and 2 * len(missing_images) <= len(images):
        unlabeled_directories = _find_unlabeled_directories(images, labels)
        missing_images = [image for image in missing_images if image.directory in unlabeled_directories]
    skipped_files = {
        "images with only unedited predictions": unedited_images,
        "unlabeled images, which --keep_unlisted_images reads as background": missing_images,
    }
    return {reason: files for reason, files in skipped_files.items() if files}

"""Load a directory of images, with or without label files."""

import gc
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset

from hf_sfod.data.derived_images import select_dataset_images
from hf_sfod.data.file_tree import (
    LABEL_DIRECTORIES,
    FileTree,
    SkippedFiles,
    get_file_names,
    is_layout_directory,
    scan_directory,
)
from hf_sfod.data.files import File, list_files
from hf_sfod.data.formats.context import UNEDITED_PREDICTIONS, LabelContext, Labels
from hf_sfod.data.formats.multi_image import get_label_file_split
from hf_sfod.data.formats.voc import LABEL_MAP_FILE
from hf_sfod.data.images import inspect_image
from hf_sfod.data.labels import LABEL_FORMATS, find_unlabeled_images, read_labels
from hf_sfod.data.layout import Layout, detect_layout, group_by_directory_split
from hf_sfod.data.options import DirectoryOptions
from hf_sfod.data.rows import (
    IMAGE_FEATURES,
    Annotation,
    DatasetContents,
    Example,
    RowBuilder,
    build_dataset,
    build_image_cell,
    build_row_features,
)
from hf_sfod.data.splits import ALL_SPLIT, Purpose, is_split_naming_scheme
from hf_sfod.errors import InputError, NoLabelsError

logger = logging.getLogger(__name__)

# A directory that contains one of these is a dataset's root.
_ROOT_ENTRIES = {*LABEL_DIRECTORIES, LABEL_MAP_FILE, "data.yaml", "dataset.yaml", "classes.txt", "annotations.xml"}
_MAX_ROOT_DISTANCE = 3


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Labels are millions of small objects without cycles, which the collector would traverse repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _get_label_file_splits(tree: FileTree, layout: Layout) -> set[str]:
    """Return the splits in the names of files such as `instances_val.json`, without opening them."""
    image_stems = {image.stem for image in layout.images}
    files = [file for file in tree.get_files(".json", ".xml", ".csv") if file.stem not in image_stems]
    if not is_split_naming_scheme([f"{file.directory}/{file.stem}" for file in files]):
        return set()
    return {split for file in files if (split := get_label_file_split(file))}


def load_directory_images(tree: FileTree, split: str | None, purpose: Purpose) -> Dataset:
    """Return `image` and `file_name` for one split. No label file is opened."""
    layout = detect_layout(tree, split)
    if len(layout.splits) == 1 and split != ALL_SPLIT and _get_label_file_splits(tree, layout):
        logger.warning(
            f"{tree.location}: only the label files define this dataset's splits, and labels are not read here, "
            "so all its images are used. `hf-sfod prepare` separates them."
        )
    split, images = layout.select_images(split, purpose)
    layout.log_summary(split, len(images))
    rows = [
        {"image": build_image_cell(image), "file_name": file_name}
        for image, file_name in zip(images, get_file_names(images))
    ]
    return build_dataset(rows, IMAGE_FEATURES)


def _find_dataset_root(path: Path) -> FileTree | None:
    """Return the enclosing dataset, if `path` is one of its images or a directory such as `images/val`."""
    root = None
    for child, parent in zip((path, *path.parents), path.parents[:_MAX_ROOT_DISTANCE]):
        if not (child.is_file() or is_layout_directory(child.name)):
            break
        if any(entry.name.lower() in _ROOT_ENTRIES or entry.suffix == ".names" for entry in parent.iterdir()):
            root = parent
    if root is None and path.is_file():
        return FileTree(str(path.parent), list_files(path.parent, recursive=False))
    return scan_directory(root) if root else None


class _LabelResult(NamedTuple):
    label_format: str | None
    labels: Labels
    context: LabelContext


def _read_root_labels(root: FileTree, images: list[File], options: DirectoryOptions) -> _LabelResult:
    """Read the labels of `images` from the enclosing dataset `root`, keyed by the names that `images` have."""
    names_by_location = {image.location: image.name for image in images}
    required_images = [image for image in root.images if image.location in names_by_location]
    local_names = {image.name: names_by_location[image.location] for image in required_images}
    root_images = sorted({*select_dataset_images(root)[0], *required_images})
    context = LabelContext(
        root, root_images, group_by_directory_split(root_images)[0], set(local_names), options.box_format
    )
    label_format, labels = read_labels(context, options.label_format)
    labels = replace(
        labels,
        annotations={local_names[name]: item for name, item in labels.annotations.items() if name in local_names},
        image_splits={local_names[name]: split for name, split in labels.image_splits.items() if name in local_names},
        unedited_images={local_names[name] for name in local_names.keys() & labels.unedited_images},
    )
    return _LabelResult(label_format, labels, context)


def _read_image_labels(tree: FileTree, layout: Layout, images: list[File], options: DirectoryOptions) -> _LabelResult:
    """Read the labels of `images` from `tree`, or from the dataset that encloses it."""
    context = LabelContext(tree, layout.images, layout.splits, {image.name for image in images}, options.box_format)
    root = None if images[0].member else _find_dataset_root(Path(tree.location))
    if root is None:
        return _LabelResult(*read_labels(context, options.label_format), context)
    # A split's COCO file is self-contained, whereas other formats may need the class names of the enclosing dataset.
    if options.label_format in (None, "coco"):
        label_format, labels = read_labels(context, "coco")
        if not all(tree.provenance.is_prediction(item.label_file) for item in labels.annotations.values()):
            return _LabelResult(label_format, labels, context)
    return _read_root_labels(root, images, options)


def _apply_label_file_splits(layout: Layout, labels: Labels) -> Layout:
    """Move each image to the split of the file that lists it, such as `instances_val.json`."""
    if layout.is_declared or not labels.image_splits:
        return layout
    if len(layout.splits) == 1:
        label_files = {labels.annotations[name].label_file for name in labels.image_splits}
        if not is_split_naming_scheme([f"{file.directory}/{file.stem}" for file in label_files if file]):
            return layout
        layout = replace(layout, splits={"train": layout.images}, optional_splits={})
    directory_splits = {image.name: split for split, images in layout.splits.items() for image in images}
    image_splits = directory_splits | labels.image_splits
    if layout.split_source and image_splits == directory_splits:
        return layout
    splits = defaultdict(list)
    for image in layout.images:
        if split := image_splits.get(image.name):
            splits[split].append(image)
    return replace(layout, splits=dict(splits), split_source="label files")


def _detect_labeled_layout(tree: FileTree, split: str | None) -> Layout:
    """Like `detect_layout`, but a `val/` subdirectory is always held out, so that no model is trained on it."""
    layout = detect_layout(tree, split)
    if 0 < len(layout.optional_splits.get("validation", ())) < len(layout.images):
        return replace(layout, splits=layout.optional_splits, optional_splits={}, split_source="directory names")
    return layout


def _build_examples(images: list[File], labels: Labels, unlabeled_images: SkippedFiles) -> list[Example]:
    excluded_images = {image for files in unlabeled_images.values() for image in files}
    return [
        Example(image, file_name, labels.annotations.get(image.name) or Annotation())
        for image, file_name in zip(images, get_file_names(images))
        if image not in excluded_images
    ]


def _order_as_imagefolder(examples: list[Example], labels: Labels) -> list[Example]:
    """Use the row order and the file names of `load_dataset`, on which stored fingerprints depend."""
    row_indices = {name: index for index, name in enumerate(labels.annotations)}
    examples = sorted(examples, key=lambda example: row_indices.get(example.image.name, len(row_indices)))
    if len({example.image.basename for example in examples}) < len(examples):
        return examples
    return [example._replace(file_name=example.image.basename) for example in examples]


def _log_summary(
    layout: Layout, result: _LabelResult, unlabeled_images: SkippedFiles, split: str | None, used_count: int
) -> None:
    skipped_label_files = {reason: sorted(set(files)) for reason, files in result.context.skipped_files.items()}
    skipped_files = layout.skipped_files | unlabeled_images | skipped_label_files
    replace(layout, skipped_files=skipped_files, label_format=result.label_format).log_summary(split, used_count)


def _build_no_labels_error(location: str, split: str, context: LabelContext) -> InputError:
    if files := context.skipped_files.get(UNEDITED_PREDICTIONS):
        return NoLabelsError(
            f"{location}: the {split} split has no labels except unedited predictions ({min(files).name}), which are "
            "not ground truth. Correct them in an annotation tool and export the result, or pass a labeled dataset."
        )
    if context.skipped_errors:
        error = context.skipped_errors[min(context.skipped_errors)]
        return NoLabelsError(f"{location}: the {split} split has no labels that can be read. {error}")
    if file := next((file for file in context.tree.get_files(".xml", ".csv") if not file.get_size()), None):
        return NoLabelsError(f"{location}: the {split} split has no labels, and {file.name} is empty. Export it again.")
    format_names = ", ".join(reader.name for reader in LABEL_FORMATS.values())
    return NoLabelsError(f"{location}: the {split} split has no labels. Add boxes in one of: {format_names}.")


@_disable_garbage_collection()
def read_directory(tree: FileTree, options: DirectoryOptions) -> DatasetContents:
    """Return every split of a directory, with its labels if it has any."""
    layout = _detect_labeled_layout(tree, None)
    assigned_images = sorted({image for images in layout.splits.values() for image in images})
    result = _read_image_labels(tree, layout, assigned_images, options)
    layout = _apply_label_file_splits(layout, result.labels)
    splits = {}
    all_unlabeled_images: SkippedFiles = defaultdict(list)
    for split, images in layout.splits.items():
        unlabeled_images = find_unlabeled_images(
            images, result.labels, result.context.tree.provenance, options.keep_unlisted_images
        )
        splits[split] = _build_examples(images, result.labels, unlabeled_images)
        for reason, files in unlabeled_images.items():
            all_unlabeled_images[reason] += files
    used_images = {example.image for examples in splits.values() for example in examples}
    _log_summary(layout, result, all_unlabeled_images, None, len(used_images))
    return DatasetContents(result.labels.class_names, splits)


@_disable_garbage_collection()
def load_directory_rows(tree: FileTree, split: str | None, purpose: Purpose, options: DirectoryOptions) -> Dataset:
    """Return the labeled rows of one split, or raise `NoLabelsError`."""
    layout = _detect_labeled_layout(tree, split)
    is_fixed_selection = split == ALL_SPLIT or layout.is_declared or (split is not None and layout.optional_splits)
    may_add_splits = len(layout.splits) == 1 or _get_label_file_splits(tree, layout) - layout.splits.keys()
    images = layout.images if may_add_splits and not is_fixed_selection else layout.select_images(split, purpose)[1]
    result = _read_image_labels(tree, layout, images, options)
    if not is_fixed_selection:
        layout = _apply_label_file_splits(layout, result.labels)
    split, images = layout.select_images(split, purpose)

    provenance = result.context.tree.provenance
    unlabeled_images = find_unlabeled_images(images, result.labels, provenance, options.keep_unlisted_images)
    examples = _build_examples(images, result.labels, unlabeled_images)
    if not any(example.annotation.boxes for example in examples):
        raise _build_no_labels_error(tree.location, split, result.context)
    _log_summary(layout, result, unlabeled_images, split, len(examples))
    if result.label_format == "imagefolder":
        examples = _order_as_imagefolder(examples, result.labels)

    builder, rows = RowBuilder(result.labels.class_names), []
    for image_id, (image, file_name, annotation) in enumerate(examples):
        cell = build_image_cell(image)
        rows.append({"image": cell, **builder.build_row(image_id, file_name, inspect_image(cell), annotation)})
    builder.log_changes(tree.location)
    return build_dataset(rows, build_row_features(result.labels.class_names))

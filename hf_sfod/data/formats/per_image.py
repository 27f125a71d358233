"""Logic for the formats that have one label file per image: VOC, YOLO, LabelMe and VisDrone."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from hf_sfod.data.file_tree import IMAGE_DIRECTORIES, LABEL_DIRECTORIES
from hf_sfod.data.files import MAX_TEXT_BYTES, File, normalize_name
from hf_sfod.data.formats.context import UNEDITED_PREDICTIONS, LabelContext, Labels
from hf_sfod.data.rows import Annotation
from hf_sfod.data.splits import parse_split_name
from hf_sfod.errors import InputError

_METADATA_STEM = re.compile("classes|labels|labelmap|readme|licen[cs]e|notes", re.IGNORECASE)
_STRUCTURAL_DIRECTORIES = IMAGE_DIRECTORIES | LABEL_DIRECTORIES
_SAMPLE_SIZE = 50


class LabelPairs(NamedTuple):
    """Label files by image name. `orphan_files` are in the same directories, but have no image."""

    files: dict[str, File]
    unedited_files: dict[str, File]
    orphan_files: list[File]
    is_paired_by_stem: bool


def _get_pairing_key(directory: str, stem: str) -> tuple[str, ...]:
    parts = (part for part in normalize_name(directory).split("/") if part and part not in _STRUCTURAL_DIRECTORIES)
    return (*parts, stem)


def _select_label_file(candidates: list[File], has_format: Callable[[File], bool]) -> File:
    """Select among files with one pairing key, such as `labels/a.txt` and `images/a.txt`."""
    if len(candidates) == 1:
        return candidates[0]
    first_file, *other_files = [file for file in candidates if has_format(file)] or candidates[-1:]
    for file in other_files:
        if file.read(MAX_TEXT_BYTES).split() != first_file.read(MAX_TEXT_BYTES).split():
            raise InputError(f"{file.location}: {first_file.name} has other labels for the same image. Remove one.")
    return first_file


def _pair_by_path(images: list[File], files: list[File], has_format: Callable[[File], bool]) -> dict[File, File]:
    """Pair each image with the file at the same path, disregarding directories such as `images` and `labels`."""
    files_by_key = defaultdict(list)
    for file in files:
        files_by_key[_get_pairing_key(file.directory, file.stem)].append(file)
    pairs = {}
    for image in images:
        for stem in (image.basename, image.stem):
            if candidates := files_by_key.get(_get_pairing_key(image.directory, stem)):
                pairs[image] = _select_label_file(candidates, has_format)
                break
    return pairs


def _group_by_stem(files: list[File]) -> dict[str, list[File]]:
    groups = defaultdict(list)
    for file in files:
        groups[normalize_name(file.stem)].append(file)
    return groups


def _pair_by_stem(images: list[File], files: list[File], path_pairs: dict[File, File]) -> dict[File, File]:
    """Pair the remaining images and files whose stem is unique in the dataset."""
    images_by_stem = _group_by_stem(images)
    paired_directories = {file.directory for file in path_pairs.values()}
    # A directory that has files for images with labels is a second set of labels, and does not extend the first.
    paired_stems = _group_by_stem(list(path_pairs))
    other_sets = {file.directory for file in files if normalize_name(file.stem) in paired_stems} - paired_directories
    pairs = {}
    for stem, stem_files in _group_by_stem(files).items():
        stem_images = images_by_stem.get(stem, [])
        is_unique = len(stem_files) == len(stem_images) == 1
        if is_unique and stem not in paired_stems and stem_files[0].directory not in other_sets:
            pairs[stem_images[0]] = stem_files[0]
    return pairs


def pair_label_files(context: LabelContext, files: list[File], has_format: Callable[[File], bool]) -> LabelPairs:
    """Assign `files` to images. `has_format` is called only if an image has several candidates."""
    provenance = context.tree.provenance
    user_files, corrected_files, unedited_files = [], [], []
    for file in files:
        if provenance.is_unedited_prediction(file, allow_rename=True):
            unedited_files.append(file)
        elif provenance.is_prediction(file):
            corrected_files.append(file)
        else:
            user_files.append(file)

    pairs: dict[File, File] = {}
    path_pair_count = 0
    for group in filter(None, (user_files, corrected_files, unedited_files)):  # in order of precedence
        label_directories = {file.directory for file in pairs.values()}
        path_pairs = _pair_by_path(context.images, group, has_format)
        stem_pairs = _pair_by_stem(context.images, group, path_pairs)
        if pairs:
            stem_pairs = {image: file for image, file in stem_pairs.items() if file.directory in label_directories}
        else:
            path_pair_count = len(path_pairs)
        pairs = path_pairs | stem_pairs | pairs

    images_by_file: dict[File, File] = {}
    for image, file in sorted(pairs.items()):
        if images_by_file.setdefault(file, image) != image and has_format(file):
            raise InputError(
                f"{file.location}: these labels could belong to {images_by_file[file].name} or {image.name}. "
                "Rename one of the images."
            )
    label_directories = {file.directory for file in images_by_file}
    orphan_files = [
        file
        for file in user_files
        if file not in images_by_file and file.directory in label_directories
        if not parse_split_name(file.stem) and not _METADATA_STEM.match(file.stem)
    ]
    unedited_set = set(unedited_files)
    return LabelPairs(
        files={image.name: file for file, image in images_by_file.items() if file not in unedited_set},
        unedited_files={image.name: file for file, image in images_by_file.items() if file in unedited_set},
        orphan_files=orphan_files,
        is_paired_by_stem=path_pair_count == 0,
    )


def detect_format(context: LabelContext, pairs: LabelPairs, has_format: Callable[[File], bool]) -> bool:
    """Whether an evenly spaced sample of the non-empty files contains one in the format. Records predictions."""
    for file in pairs.unedited_files.values():
        context.skip_file(file, UNEDITED_PREDICTIONS)
    files = [file for file in pairs.files.values() if file.get_size()]
    return any(map(has_format, files[:: len(files) // _SAMPLE_SIZE + 1]))


def read_paired_files(
    context: LabelContext, pairs: LabelPairs, parse_file: Callable[[File], Annotation], *, read_all_splits: bool
) -> Labels:
    """Parse the label files of the required images.

    Args:
        read_all_splits: Also parse the other images' files, for formats that have no list of class names.
    """
    labels = Labels(unedited_images=set(pairs.unedited_files), is_paired_by_stem=pairs.is_paired_by_stem)
    for image_name, file in pairs.files.items():
        is_required = image_name in context.required_images
        if not is_required and not read_all_splits:
            continue
        try:
            labels.annotations[image_name] = parse_file(file)
        except InputError:
            if is_required:
                raise
            context.skip_file(file, "invalid label files of other splits")
        else:
            labels.annotations[image_name].label_file = file
    for file in pairs.orphan_files:
        context.skip_file(file, "label files without an image")
    return labels

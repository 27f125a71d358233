"""Detect the layout of a dataset directory: its images, its splits and the files that are skipped.

Nothing here reads a label file, so the images used for adaptation cannot depend on labels.
"""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from hf_sfod.data.declared_splits import DeclaredSplits, read_declared_splits
from hf_sfod.data.derived_images import select_dataset_images
from hf_sfod.data.file_tree import FileTree, SkippedFiles, Splits, is_inside
from hf_sfod.data.files import File
from hf_sfod.data.splits import ALL_SPLIT, Purpose, get_directory_splits, select_split
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

_FOG_LEVEL = re.compile(r"_foggy_beta_([\d.]+)\.\w+$")


@dataclass(frozen=True)
class Layout:
    """How a dataset directory is read.

    Attributes:
        images: All dataset images, sorted by name.
        splits: The images of each split. An image may be in several splits or in none.
        split_source: What defines the splits, such as "data.yaml". None if the dataset is undivided.
        is_declared: Whether a file declares the splits.
        optional_splits: The splits of an undivided dataset that are selected only by name, such as a `test/`
            subdirectory next to other images.
        unresolved_splits: The declared splits whose path matches no image.
        label_format: The format's display name, once labels have been read.
    """

    location: str
    images: list[File]
    splits: Splits
    skipped_files: SkippedFiles
    split_source: str | None = None
    is_declared: bool = False
    optional_splits: Splits = field(default_factory=dict)
    unresolved_splits: frozenset[str] = frozenset()
    label_format: str | None = None

    def select_images(self, split: str | None, purpose: Purpose) -> tuple[str, list[File]]:
        """Return the name and the images of `split`, or of the default split for `purpose`."""
        if split == ALL_SPLIT:
            return split, self.images
        has_only_train_split = list(self.splits) == ["train"] and len(self.splits["train"]) < len(self.images)
        unresolved_splits = self.unresolved_splits - {"train"}
        if split is None and purpose == "score" and has_only_train_split and unresolved_splits:
            raise InputError(
                f"{self.location}: the {max(unresolved_splits)} path in {self.split_source} matches no image. "
                "Correct it, or select the split `train` or `all`."
            )
        splits = self.splits if split is None else self.splits | self.optional_splits
        split = select_split(splits, split, purpose, self.location)
        return split, splits[split]

    def format_summary(self, split: str | None, used_count: int) -> str:
        """Return one line that describes the use of `used_count` images from `split`, or from all splits if None."""
        total_count = len(self.images)
        summary = f"{used_count:,} of {total_count:,} images" if used_count < total_count else f"{used_count:,} images"
        if split and used_count < total_count and (self.split_source or self.optional_splits):
            summary += f" (split {split})"
        if self.label_format:
            summary += f", {self.label_format} labels"
        sentences = [f"{self.location}: using {summary}"]
        if self.split_source:
            sizes = ", ".join(f"{name} {len(images):,}" for name, images in self.splits.items())
            sentences.append(f"Splits from {self.split_source}: {sizes}")
        sentences += format_skipped_files(self.skipped_files)
        return ". ".join(sentences) + "."

    def log_summary(self, split: str | None, used_count: int) -> None:
        logger.log(logging.WARNING if self.skipped_files else logging.INFO, self.format_summary(split, used_count))


def format_skipped_files(skipped_files: SkippedFiles) -> list[str]:
    return [f"Skipped {reason}: {len(files):,} (first: {files[0].name})" for reason, files in skipped_files.items()]


def group_by_directory_split(images: list[File]) -> tuple[Splits, list[File]]:
    """Return the images in directories with split names, by split, and the remaining images."""
    directory_splits = get_directory_splits({image.directory for image in images})
    splits, remaining_images = defaultdict(list), []
    for image in images:
        if split := directory_splits[image.directory]:
            splits[split].append(image)
        else:
            remaining_images.append(image)
    return dict(splits), remaining_images


def _apply_declaration(layout: Layout, declaration: DeclaredSplits, directory_splits: Splits) -> Layout:
    """Use the declared splits, and directory names for the splits and subdirectories that they do not cover."""
    declared_images = {image for images in declaration.splits.values() for image in images}
    splits = dict(declaration.splits)
    for split, images in directory_splits.items():
        images = [image for image in images if image not in declared_images]
        if split in declaration.splits:
            images = [
                image for image in images if not any(is_inside(image.name, path) for path in declaration.directories)
            ]
        if images:
            splits[split] = sorted(splits.get(split, []) + images)
    return replace(
        layout,
        splits=splits,
        split_source=declaration.source,
        is_declared=True,
        unresolved_splits=declaration.unresolved_splits,
    )


def _apply_directory_names(layout: Layout, splits: Splits, remaining_images: list[File], split: str | None) -> Layout:
    """Use split names only if they describe the layout: `train` may be a vehicle class, and `test` an experiment."""
    if not splits:
        return layout
    if remaining_images and ("train" not in splits or len(splits) == 1):
        return replace(layout, optional_splits={"train": remaining_images} | splits | layout.optional_splits)
    if split is None and "validation" not in splits and 2 * len(remaining_images) >= len(layout.images):
        raise InputError(
            f"{layout.location}: there are train and test directories, but {len(remaining_images):,} of "
            f"{len(layout.images):,} images are in neither (first: {remaining_images[0].name}). "
            "Select the split `all`, `train` or `test`."
        )
    return replace(layout, splits=splits, split_source="directory names")


def _check_fog_levels(tree: FileTree, images: list[File]) -> None:
    fog_levels = {match[1] for image in images if (match := _FOG_LEVEL.search(image.name))}
    if len(fog_levels) > 1:
        raise InputError(
            f"{tree.location}: the dataset mixes fog levels. Run `hf-sfod prepare` on it to separate them."
        )


def detect_layout(tree: FileTree, split: str | None = None) -> Layout:
    """Return the layout of `tree`, or raise `InputError` if it is ambiguous. `split` is the requested split."""
    images, skipped_files = select_dataset_images(tree)
    if not images:
        sentences = ["the dataset contains no images", *format_skipped_files(skipped_files)]
        raise InputError(f"{tree.location}: {'. '.join(sentences)}. Pass a directory with JPEG or PNG files.")
    layout = Layout(tree.location, images, {tree.default_split: images}, skipped_files)
    if split == ALL_SPLIT:
        return layout
    _check_fog_levels(tree, images)

    directory_splits, remaining_images = group_by_directory_split(images)
    for declaration in read_declared_splits(tree, images):
        if len(declaration.splits) == 1 or any(len(subset) < len(images) for subset in declaration.splits.values()):
            layout = _apply_declaration(layout, declaration, directory_splits)
            break
        # `train: images` with `val: images` does not divide the dataset, but both names remain valid.
        if not directory_splits:
            layout = replace(layout, optional_splits=declaration.splits)
    else:
        layout = _apply_directory_names(layout, directory_splits, remaining_images, split)

    assigned_images = {image for subset in layout.splits.values() for image in subset}
    if len(assigned_images) < len(images):
        unassigned_images = [image for image in images if image not in assigned_images]
        layout = replace(layout, skipped_files=skipped_files | {"images that are in no split": unassigned_images})
    return layout

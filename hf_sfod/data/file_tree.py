"""The files of a dataset directory or archive, and the directory names that datasets conventionally use."""

import os
import posixpath
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hf_sfod.data.files import File, decode_file_name, list_files
from hf_sfod.data.images import IMAGE_SUFFIXES
from hf_sfod.data.provenance import Provenance
from hf_sfod.data.splits import parse_split_name
from hf_sfod.errors import InputError

IMAGE_DIRECTORIES = {"images", "jpegimages", "imgs", "img", "default"}
LABEL_DIRECTORIES = {"labels", "annotations"}

type Splits = dict[str, list[File]]
type SkippedFiles = dict[str, list[File]]
"""Files by the reason for skipping them, which is a plural noun phrase such as "visualizations from predict"."""


@dataclass
class FileTree:
    """A dataset's files, sorted by name. `default_split` is the split name if no splits are declared."""

    location: str
    files: list[File]
    default_split: str = "train"

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[File]]:
        files_by_suffix = defaultdict(list)
        for file in self.files:
            files_by_suffix[file.suffix].append(file)
        return dict(files_by_suffix)

    def get_files(self, *suffixes: str) -> list[File]:
        """Return the files that have one of the lowercase `suffixes`, sorted by name."""
        return sorted(file for suffix in suffixes for file in self._files_by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> list[File]:
        """Every image file, including masks and visualizations."""
        return self.get_files(*IMAGE_SUFFIXES)

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.files)


def scan_directory(path: Path) -> FileTree:
    """List a directory recursively, or a single image."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would replace a symbolic link's name and parent)
    if not path.is_dir():
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(
                f"{path}: neither a directory nor an image. Pass the dataset's directory; "
                "`hf-sfod prepare` reads archives."
            )
        return FileTree(str(path), [File(decode_file_name(path.name), str(path))])
    dataset_name = path.parent.name if path.name.lower() in IMAGE_DIRECTORIES else path.name
    return FileTree(str(path), list_files(path), parse_split_name(dataset_name) or "train")


def is_layout_directory(name: str) -> bool:
    """Whether `name` is a structural directory name, such as `val` or `images`, and not a scene or camera name."""
    return bool(parse_split_name(name)) or name.lower() in IMAGE_DIRECTORIES


def is_inside(name: str, directory: str) -> bool:
    """Whether the relative path `name` is below `directory`. The root directory is ""."""
    return not directory or name.startswith(f"{directory}/")


def get_file_names(images: list[File]) -> list[str]:
    """Return the `file_name` of each image: its path without a common structural prefix such as `train/images`."""
    if not images:
        return []
    prefix_parts = posixpath.commonpath({image.directory for image in images}).split("/")
    while prefix_parts and not is_layout_directory(prefix_parts[-1]):
        prefix_parts.pop()
    prefix_length = sum(len(part) + 1 for part in prefix_parts)
    return [image.name[prefix_length:] for image in images]

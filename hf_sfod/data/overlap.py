"""Count duplicate images across two datasets by pixel content, independently of paths, splits and storage formats."""

import hashlib
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from hf_sfod.data.images import open_image
from hf_sfod.errors import InputError

MAX_STREAMED_ROWS = 1000


def _iterate_rows(dataset: Dataset | IterableDataset) -> Iterator[dict[str, Any]]:
    dataset = dataset.select_columns(["image", "file_name"])
    return iter(dataset.take(MAX_STREAMED_ROWS) if isinstance(dataset, IterableDataset) else dataset)


def _get_candidate_keys(row: dict[str, Any]) -> set[str | int]:
    """Return the file's stem and byte count. Renaming preserves the byte count, and editing metadata the stem."""
    keys: set[str | int] = {posixpath.splitext(posixpath.basename(row["file_name"]))[0]}
    content, path = row["image"]["bytes"], row["image"]["path"]
    if content is not None:
        keys.add(len(content))
    elif path and Path(path).is_file():
        keys.add(Path(path).stat().st_size)
    return keys


def _compute_pixel_digest(row: dict[str, Any]) -> bytes | None:
    """Return a digest of the decoded image, or None if it cannot be decoded."""
    try:
        image = open_image(row["image"], row["file_name"])
    except InputError:
        return None
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def count_shared_images(dataset: Dataset | IterableDataset, other_dataset: Dataset | IterableDataset) -> int:
    """Count the images of `dataset` whose pixels equal those of an image in `other_dataset`.

    Only images with a matching stem or byte count are decoded. For an `IterableDataset`, only the first
    `MAX_STREAMED_ROWS` rows are compared.
    """
    dataset_keys = {key for row in _iterate_rows(dataset) for key in _get_candidate_keys(row)}
    shared_keys: set[str | int] = set()
    other_digests = set()
    for row in _iterate_rows(other_dataset):
        if matching_keys := _get_candidate_keys(row) & dataset_keys:
            shared_keys |= matching_keys
            other_digests.add(_compute_pixel_digest(row))
    other_digests.discard(None)
    candidate_rows = (row for row in _iterate_rows(dataset) if _get_candidate_keys(row) & shared_keys)
    return sum(_compute_pixel_digest(row) in other_digests for row in candidate_rows)

"""Load one split from a directory, a Hub id or a dataset in memory."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from datasets import (
    Dataset,
    DatasetDict,
    IterableDataset,
    IterableDatasetDict,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)
from datasets.exceptions import DatasetsError

from hf_sfod.data.directories import load_directory_images, load_directory_rows
from hf_sfod.data.file_tree import FileTree, scan_directory
from hf_sfod.data.files import MAX_TEXT_BYTES
from hf_sfod.data.images import iterate_arrow_batches
from hf_sfod.data.options import DataOptions
from hf_sfod.data.origin import record_origin
from hf_sfod.data.splits import ALL_SPLIT, Purpose, select_split
from hf_sfod.data.tables import Table, load_table_images, load_table_rows
from hf_sfod.errors import InputError
from hf_sfod.utils.text import HUB_ID_PATTERN

logger = logging.getLogger(__name__)

Row = dict[str, Any]
type Source = str | Path | Dataset | DatasetDict | IterableDataset | IterableDatasetDict

_STREAM_SAMPLE_SIZE = 16  # in rows


def _requires_load_dataset(tree: FileTree, needs_labels: bool) -> bool:
    """Whether the directory has tables instead of image files, or a dataset card that defines how to read it."""
    if not tree.images:
        return bool(tree.get_files(".parquet", ".arrow"))
    card = next((file for file in tree.get_files(".md") if file.name == "README.md"), None)
    tables = tree.get_files(".parquet", ".jsonl")
    if card is None or not tables:
        return False
    card_lines = {line.strip() for line in card.read(MAX_TEXT_BYTES).splitlines()}
    if needs_labels and any(file.stem == "metadata" for file in tables):
        return not card_lines.isdisjoint((b"configs:", b"dataset_info:"))
    return b"configs:" in card_lines and any(file.suffix == ".parquet" for file in tables)


def _warn_about_ignored_config(source_name: str, options: DataOptions) -> None:
    if options.dataset_config_name:
        logger.warning(
            f"{source_name} has no configs, so dataset_config_name={options.dataset_config_name} is ignored."
        )


def _load_tables(path: str, options: DataOptions) -> Table | Mapping[str, Table]:
    if any(Path(path, name).is_file() for name in ("dataset_dict.json", "state.json")):
        _warn_about_ignored_config(path, options)
        return load_from_disk(path)
    if Path(path).is_dir() and not options.streaming:
        builder = load_dataset_builder(path, options.dataset_config_name)
        if builder.name == "parquet":
            # `load_dataset` keys its cache on the directory's basename and card, so it can return stale rows.
            # `from_parquet` includes the files' modification times in the key.
            data_files = {str(split): list(paths) for split, paths in builder.config.data_files.items()}
            return DatasetDict.from_parquet(data_files, features=builder.info.features)
    return load_dataset(
        path, options.dataset_config_name, revision=options.dataset_revision, streaming=options.streaming
    )


def _get_error_hint(cause: str, is_local: bool) -> str:
    """Return the fix for an error of `load_dataset` whose message is `cause`."""
    if "scripts are no longer supported" in cause:
        return (
            "Loading scripts are never run. Pass --dataset_revision refs/convert/parquet if the Hub has converted "
            "this dataset, or download its images and labels and pass their directory."
        )
    if cause.startswith("Revision"):
        return "Check --dataset_revision."
    if "BuilderConfig" in cause or "Config name is missing" in cause:
        return "Select a config with --dataset_config_name."
    if is_local:
        return "Check the files, or run `hf-sfod prepare` again."
    return "No directory has this name either. Check the spelling, and for a private dataset run `hf auth login`."


def _open_source(source: Source, options: DataOptions, needs_labels: bool) -> FileTree | Table | Mapping[str, Table]:
    if not isinstance(source, str | Path):
        _warn_about_ignored_config(get_source_name(source), options)
        return source
    path = Path(source).expanduser()
    is_local = bool(source) and path.exists()
    if is_local:
        tree = scan_directory(path)
        if not _requires_load_dataset(tree, needs_labels):
            if options.dataset_config_name:
                raise InputError(f"{source}: a directory of images has no configs. Omit --dataset_config_name.")
            return tree
    elif not isinstance(source, str) or not HUB_ID_PATTERN.fullmatch(source):
        raise InputError(f"{source}: there is no such directory. Check the path; a Hub id has the form owner/name.")
    try:
        return _load_tables(tree.location if is_local else str(source), options)
    except (DatasetsError, OSError, ValueError, RuntimeError) as error:
        hint = _get_error_hint(str(error), is_local)
        cause = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        raise InputError(f"{source}: cannot load this dataset ({cause}). {hint}") from error


def describe_source(source: object) -> str | None:
    """Return the path or Hub id of a model or a dataset, or None for an object in memory."""
    return str(source) if isinstance(source, str | Path) else None


def get_source_name(source: Source) -> str:
    """Return the name of a dataset for messages."""
    return describe_source(source) or "the dataset"


def _select_table(tables: Table | Mapping[str, Table], split: str | None, purpose: Purpose, source_name: str) -> Table:
    if not isinstance(tables, Mapping):
        if tables.split is not None:
            select_split([str(tables.split)], split, purpose, source_name)
        elif split not in (None, ALL_SPLIT):
            logger.warning(f"{source_name} has no splits, so split={split} is ignored and all rows are used.")
        return tables
    split = select_split(list(tables), split, purpose, source_name)
    if len(tables) > 1 and isinstance(tables[split], Dataset):
        total_count = sum(map(len, tables.values()))
        logger.info(f"{source_name}: using {len(tables[split]):,} of {total_count:,} images (split {split}).")
    return tables[split]


def load_images(
    source: Source, split: str | None = None, options: DataOptions | None = None, *, purpose: Purpose = "train"
) -> Dataset | IterableDataset:
    """Return the columns `image` (undecoded) and `file_name` of one split. No label is read.

    Args:
        source: A Hub id, a prepared dataset, a directory of images with or without labels, an image, or a dataset
            in memory.
        split: Defaults to the only split. If there are several, the default is `train` for `purpose="train"`, and
            `validation` or else `test` for `purpose="score"`.
    """
    options, source_name = options or DataOptions(), get_source_name(source)
    data = _open_source(source, options, needs_labels=False)
    if isinstance(data, FileTree):
        dataset = load_directory_images(data, split, purpose)
    else:
        dataset = load_table_images(_select_table(data, split, purpose, source_name), options, source_name)
    return record_origin(dataset, source, split, options)


def load_labelled(
    source: Source, split: str | None = None, options: DataOptions | None = None, *, purpose: Purpose = "score"
) -> Dataset | IterableDataset:
    """Like `load_images`, with `image_id`, `width`, `height` and `objects` (`bbox` is 0-based pixel x, y, w, h)."""
    options, source_name = options or DataOptions(), get_source_name(source)
    data = _open_source(source, options, needs_labels=True)
    if isinstance(data, FileTree):
        dataset = load_directory_rows(data, split, purpose, options)
    else:
        all_tables = list(data.values()) if isinstance(data, Mapping) else [data]
        dataset = load_table_rows(_select_table(data, split, purpose, source_name), all_tables, options, source_name)
    return record_origin(dataset, source, split, options)


def class_names(dataset: Dataset | IterableDataset) -> list[str]:
    """Return the class names of a dataset from `load_labelled`."""
    return list(dataset.features["objects"]["category"].feature.names)


def _get_file_size(path: str | None) -> int | None:
    """Return None for a URL or a missing file, which the code that opens the image reports."""
    return Path(path).stat().st_size if path and Path(path).is_file() else None


def _materialize_rows(dataset: Dataset | IterableDataset) -> Dataset:
    """Return the first rows of a stream, or any other dataset unchanged."""
    if isinstance(dataset, IterableDataset):
        return Dataset.from_list(list(dataset.take(_STREAM_SAMPLE_SIZE)), features=dataset.features)
    return dataset


def get_image_byte_counts(dataset: Dataset | IterableDataset) -> list[int | None]:
    """Return each image's size in bytes, or None for a URL or a missing file. Streams are truncated."""
    byte_counts = []
    for batch in iterate_arrow_batches(_materialize_rows(dataset), ["image"]):
        columns = batch.flatten()
        embedded_sizes = pc.binary_length(columns["image.bytes"]).to_pylist()
        for size, path in zip(embedded_sizes, columns["image.path"].to_pylist()):
            byte_counts.append(_get_file_size(path) if size is None else size)
    return byte_counts


def compute_fingerprint(dataset: Dataset | IterableDataset, *, sizes: bool = True) -> str:
    """Return a digest of the file names, any labels and, if `sizes` is true, the images' byte counts.

    For an `IterableDataset`, only the first `_STREAM_SAMPLE_SIZE` rows are hashed.
    """
    columns = [name for name in ("file_name", "objects") if name in dataset.features]
    digest = hashlib.sha256(repr(class_names(dataset) if "objects" in columns else None).encode())
    for batch in iterate_arrow_batches(_materialize_rows(dataset), columns):
        digest.update(repr(batch.to_pydict()).encode())
    digest.update(repr(get_image_byte_counts(dataset) if sizes else None).encode())
    return digest.hexdigest()[:16]

"""Writing splits as Parquet shards with embedded images."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm.auto import tqdm

from hf_sfod.data.files import MIB, File
from hf_sfod.data.images import MAX_IMAGE_BYTES, inspect_image
from hf_sfod.data.metadata import strip_metadata
from hf_sfod.data.rows import Example, RowBuilder, build_row_features
from hf_sfod.errors import InputError

SHARD_BYTES = 500 * MIB
# Streaming and the Hub's viewer fetch one complete row group at a time.
_MAX_GROUP_ROWS, _MAX_GROUP_BYTES = 100, 64 * MIB


@dataclass
class SplitSummary:
    """One split of one config. `write_split` fills in the fields after `title`."""

    config: str
    name: str
    title: str  # for messages and the card
    image_count: int = 0
    box_counts: Counter[int] = field(default_factory=Counter)  # by class index
    file_names_by_digest: dict[bytes, str] = field(default_factory=dict)  # by the SHA-256 of the image file
    digest: str = ""  # of all rows
    notes: list[str] = field(default_factory=list)


def _read_image_file(file: File) -> bytes:
    try:
        return file.read(MAX_IMAGE_BYTES)
    except OSError as error:
        raise InputError(f"{file.location}: cannot read this image ({error.strerror}). Replace or remove it.") from None


def _generate_rows(examples: list[Example], class_names: list[str], summary: SplitSummary) -> Iterator[dict[str, Any]]:
    """Yield the rows of a split, and update `summary`."""
    builder = RowBuilder(class_names)
    split_hash = hashlib.sha256(repr((summary.title, class_names)).encode())
    for example in tqdm(examples, desc=summary.title, disable=None, leave=False):
        original_content = _read_image_file(example.image)
        header = inspect_image({"bytes": original_content}, example.image.location)
        row = builder.build_row(summary.image_count, example.file_name, header, example.annotation)
        content = strip_metadata(original_content, example.image.location)
        image_digest = hashlib.sha256(content).digest()
        split_hash.update(image_digest + repr(row).encode())
        summary.image_count += 1
        summary.box_counts.update(row["objects"]["category"])
        summary.file_names_by_digest.setdefault(image_digest, row["file_name"])
        yield {"image": {"bytes": content, "path": row["file_name"]}, **row}
    summary.digest = split_hash.hexdigest()
    builder.log_changes(summary.title)
    summary.notes = [f"{summary.title}: {change}: {count:,}." for change, count in builder.change_counts.items()]


def _group_rows(rows: Iterable[dict[str, Any]]) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Yield each row group with the index of its shard."""
    group: list[dict[str, Any]] = []
    start_offset = end_offset = 0
    for row in rows:
        if len(group) == _MAX_GROUP_ROWS or end_offset - start_offset >= _MAX_GROUP_BYTES:
            yield start_offset // SHARD_BYTES, group
            group, start_offset = [], end_offset
        group.append(row)
        end_offset += len(row["image"]["bytes"])
    yield start_offset // SHARD_BYTES, group


def write_split(examples: list[Example], class_names: list[str], directory: Path, summary: SplitSummary) -> None:
    """Write `directory/CONFIG/SPLIT-00000.parquet` and further shards, with one row group in memory at a time."""
    schema = build_row_features(class_names, decode=True).arrow_schema
    (directory / summary.config).mkdir(parents=True, exist_ok=True)
    row_groups = _group_rows(_generate_rows(examples, class_names, summary))
    for shard_index, shard_groups in groupby(row_groups, key=itemgetter(0)):
        path = directory / summary.config / f"{summary.name}-{shard_index:05d}.parquet"
        with pq.ParquetWriter(path, schema, use_dictionary=False, write_page_index=True) as writer:
            for _, rows in shard_groups:
                writer.write_table(pa.Table.from_pylist(rows, schema=schema))

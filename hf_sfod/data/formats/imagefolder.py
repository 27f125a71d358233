"""Read `metadata.jsonl` and `metadata.parquet`, the label files of the `datasets` library's imagefolder layout."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_sfod.data.files import MAX_JSON_BYTES, File, read_lines
from hf_sfod.data.formats.context import LabelContext, Labels
from hf_sfod.data.formats.multi_image import ImageEntry, ParsedFile, get_label_file_split, read_multi_image_files
from hf_sfod.data.images import Cell
from hf_sfod.data.objects import ObjectFields, get_object_values
from hf_sfod.data.options import BoxFormat
from hf_sfod.data.rows import build_image_cell
from hf_sfod.errors import InputError

type _Rows = list[tuple[str, str, dict[str, Any]]]
"""The location, the image path and the record of each row."""


def _iterate_records(file: File) -> Iterator[tuple[str, Any]]:
    """Yield `(location, record)` for each row of a metadata file."""
    if file.suffix == ".parquet":
        try:
            records = pq.read_table(pa.BufferReader(file.read(MAX_JSON_BYTES))).to_pylist()
        except pa.ArrowException as error:
            raise InputError(f"{file.location}: not valid Parquet ({error}). Export it again.") from None
        yield from ((f"{file.location}, row {number}", record) for number, record in enumerate(records, start=1))
        return
    for location, line in read_lines(file):
        try:
            yield location, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{location}: not valid JSON ({error}). Correct the line.") from None


def _has_objects_column(file: File) -> bool:
    try:
        return any(isinstance(record, dict) and "objects" in record for _, record in _iterate_records(file))
    except InputError:
        return '"objects"' in file.read_prefix()


def _read_rows(file: File) -> _Rows:
    rows = []
    for location, record in _iterate_records(file):
        keys = [key for key in record if key.endswith("file_name")] if isinstance(record, dict) else []
        if not keys:
            raise InputError(f"{location}: `file_name` is missing. Add it, or remove the row.")
        if not all(isinstance(item, dict) for item in _get_object_dicts(record)):
            raise InputError(f"{location}: `objects` is neither a dict of lists nor a list of dicts. Correct the row.")
        rows.append((location, str(record.get("file_name") or record[keys[0]]), record))
    return rows


def _get_object_dicts(record: dict[str, Any]) -> list:
    objects = record.get("objects") or []
    return objects if isinstance(objects, list) else [objects]


def _iterate_sample(context: LabelContext, rows_by_file: dict[File, _Rows]) -> Iterator[tuple[Any, Cell, str]]:
    for file, rows in rows_by_file.items():
        index = context.get_image_index(get_label_file_split(file))
        for location, path, record in rows:
            if image := index.find_image(path, file.directory, location):
                yield record.get("objects"), build_image_cell(image), location


def _infer_box_format(
    context: LabelContext, rows_by_file: dict[File, _Rows], fields: ObjectFields, source: str
) -> BoxFormat:
    sample = (row for row in _iterate_sample(context, rows_by_file) if get_object_values(row[0], fields.box_key))
    if (first_row := next(sample, None)) is None:
        raise InputError(f"{source}: no row has both `{fields.box_key}` and an existing image. Check `file_name`.")
    try:
        return fields.infer_box_format(chain([first_row], sample), source)
    except TypeError:
        raise InputError(f"{source}: `{fields.box_key}` and `area` need one entry per object. Correct them.") from None


def read_imagefolder(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's metadata files, or None if none has an `objects` column."""
    files = [file for file in context.tree.get_files(".jsonl", ".parquet") if file.stem.lower() == "metadata"]
    rows_by_file = {file: _read_rows(file) for file in files if _has_objects_column(file)}
    records = [record for rows in rows_by_file.values() for _, _, record in rows]
    if not (keys := {key for record in records for item in _get_object_dicts(record) for key in item}):
        return None
    source = min(rows_by_file).location
    fields = ObjectFields.from_keys(keys, source)
    try:
        class_names = fields.collect_class_names(record.get("objects") for record in records)
    except TypeError:
        raise InputError(f"{source}: `{fields.class_key}` must hold either names or integers. Correct it.") from None
    if not class_names:
        return None
    box_format = context.box_format or _infer_box_format(context, rows_by_file, fields, source)

    def parse_file(file: File) -> ParsedFile:
        entries = (
            ImageEntry(path, location, fields.parse_annotation(record, class_names, box_format, location))
            for location, path, record in rows_by_file[file]
        )
        return ParsedFile(list(class_names.values()), entries)

    return read_multi_image_files(context, list(rows_by_file), parse_file)

"""Conversion of `datasets` tables to hf_sfod's schema: Hub datasets, prepared directories and in-memory datasets."""

import hashlib
import posixpath
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from datasets import ClassLabel, Dataset, Features, Image, IterableDataset, concatenate_datasets

from hf_sfod.data.images import Cell, inspect_image, iterate_arrow_batches
from hf_sfod.data.objects import SAMPLE_ROW_COUNT, ObjectFields, get_object_values
from hf_sfod.data.options import DataOptions
from hf_sfod.data.rows import IMAGE_FEATURES, RowBuilder, build_dataset, build_row_features
from hf_sfod.errors import InputError, NoLabelsError

type Table = Dataset | IterableDataset


def _select_columns(table: Table, options: DataOptions, source: str, *optional_columns: str) -> Table:
    """Select the image column, undecoded and renamed to `image`, and those of `optional_columns` that exist."""
    table = table.with_format(None)
    if table.features is None:
        table = table.cast(Dataset.from_list(list(table.take(SAMPLE_ROW_COUNT))).features)
    image_columns = [name for name, feature in table.features.items() if isinstance(feature, Image)]
    image_column = options.image_column or (image_columns[0] if len(image_columns) == 1 else "image")
    if image_column not in table.features:
        raise InputError(
            f"{source}: there is no column {image_column} among {', '.join(table.features)}. "
            "Specify the image column with --image_column."
        )
    table = table.select_columns([image_column, *(name for name in optional_columns if name in table.features)])
    if image_column != "image":
        table = table.rename_column(image_column, "image")
    return table.cast_column("image", Image(decode=False))


def _to_relative_path(path: str) -> str:
    """Return a relative path unchanged, and the basename of an absolute path, a URL or a path with `..`."""
    posix_path = PurePosixPath(path.replace("\\", "/"))
    is_absolute = posix_path.is_absolute() or PureWindowsPath(path).drive or "://" in path
    return posix_path.name if is_absolute or ".." in posix_path.parts else posix_path.as_posix()


def _build_file_names(table: Dataset) -> list[str]:
    """Return a unique name for each row. If any is missing or repeated, every name is prefixed with its row index."""
    paths: list[str | None] = []
    for batch in iterate_arrow_batches(table, [name for name in ("image", "file_name") if name in table.features]):
        column = batch["file_name"] if "file_name" in table.features else batch.flatten()["image.path"]
        paths += column.to_pylist()
    names = [_to_relative_path(str(path)) if path else "" for path in paths]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{index:06d}_{posixpath.basename(name)}".rstrip("_") for index, name in enumerate(names)]


def _build_streamed_file_name(row: dict[str, Any]) -> str:
    """Return a name that depends only on `row`: a stream has no stable row index and no check for duplicates."""
    cell: Cell = row["image"] or {}
    name = row.get("file_name")
    if name and _to_relative_path(name) == name:
        return name
    path = _to_relative_path(name or cell.get("path") or "")
    digest = hashlib.sha256(cell.get("bytes") or str(cell.get("path")).encode()).hexdigest()[:12]
    return f"{digest}_{posixpath.basename(path)}".rstrip("_")


def _join_image_column(table: Dataset, rows: list[dict[str, Any]], features: Features) -> Dataset:
    """Combine the `image` column of `table`, without copying it, with the other `features` from `rows`."""
    other_columns = build_dataset(rows, Features({key: features[key] for key in features if key != "image"}))
    return concatenate_datasets([table.select_columns("image"), other_columns], axis=1)


def load_table_images(table: Table, options: DataOptions, source: str) -> Table:
    """Return the columns `image` and `file_name`. `source` names the dataset in messages."""
    table = _select_columns(table, options, source, "file_name")
    if isinstance(table, IterableDataset):
        return table.map(lambda row: {"file_name": _build_streamed_file_name(row)}, features=IMAGE_FEATURES)
    if not len(table):
        raise InputError(f"{source}: this split has no images. Choose another split.")
    return _join_image_column(table, [{"file_name": name} for name in _build_file_names(table)], IMAGE_FEATURES)


def _get_element_feature(feature: Any) -> Any:
    """Return the element type of a `List` feature, and any other feature unchanged."""
    return getattr(feature, "feature", feature)


def _collect_class_names(class_feature: Any, fields: ObjectFields, splits: list[Table], source: str) -> dict[Any, str]:
    """Return the class names by stored value. Without a `ClassLabel`, the values are collected from all splits."""
    if isinstance(class_feature, ClassLabel):
        return dict(enumerate(class_feature.names))
    if any(isinstance(split, IterableDataset) for split in splits):
        raise InputError(f"{source}: a stream needs {fields.class_key} to be a ClassLabel. Omit --streaming.")
    labeled_splits = [split.with_format(None) for split in splits if "objects" in split.features]
    return fields.collect_class_names(objects for split in labeled_splits for objects in split["objects"])


def load_table_rows(table: Table, splits: list[Table], options: DataOptions, source: str) -> Table:
    """Return `table`, which is one of `splits`, with the columns of `build_row_features`."""
    table = _select_columns(table, options, source, "image_id", "file_name", "width", "height", "objects")
    objects_feature = _get_element_feature(table.features.get("objects"))
    fields = ObjectFields.from_keys(objects_feature if isinstance(objects_feature, dict) else (), source)
    if not any(get_object_values(row["objects"], fields.box_key) for row in table.select_columns("objects")):
        raise NoLabelsError(f"{source}: this split has no labels. Choose another split.")
    class_names = _collect_class_names(_get_element_feature(objects_feature[fields.class_key]), fields, splits, source)
    features = build_row_features(list(class_names.values()))
    if table.features == features and options.box_format is None:  # the schema that `prepare` writes
        return table

    sample_rows = ((row["objects"], row["image"], f"{source}, {_build_streamed_file_name(row)}") for row in table)
    box_format = options.box_format or fields.infer_box_format(sample_rows, source)
    builder = RowBuilder(list(class_names.values()))

    def convert_row(row: dict[str, Any], index: int, file_name: str | None = None) -> dict[str, Any]:
        file_name = file_name or _build_streamed_file_name(row)
        location = f"{source}, {file_name}"
        annotation = fields.parse_annotation(row, class_names, box_format, location)
        return builder.build_row(index, file_name, inspect_image(row["image"], location), annotation)

    if isinstance(table, IterableDataset):
        return table.map(convert_row, with_indices=True, features=features)
    file_names = _build_file_names(table)
    rows = [convert_row(row, index, file_names[index]) for index, row in enumerate(table)]
    builder.log_changes(source)
    return _join_image_column(table, rows, features)

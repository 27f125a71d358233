"""Read CSV files with one box per row and corner columns, as Roboflow, TensorFlow and keras-retinanet use."""

import csv
import io
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from hf_sfod.data.files import File, parse_class_name, parse_flag, parse_number, read_text
from hf_sfod.data.formats.context import UNEDITED_PREDICTIONS, LabelContext, Labels, unify_class_names
from hf_sfod.data.formats.multi_image import (
    ImageEntry,
    ParsedFile,
    are_prediction_scores,
    detect_normalized_boxes,
    read_multi_image_files,
)
from hf_sfod.data.images import IMAGE_SUFFIXES
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

# The accepted headers of each column, in order of precedence, without case or punctuation.
_COLUMN_ALIASES = {
    "filename": ("filename", "imagepath", "filepath", "path", "imagename", "image", "img", "file", "frame", "imageid"),
    "class": ("classname", "labelname", "class", "label", "categoryname", "category", "name", "classid", "categoryid"),
    "xmin": ("xmin", "x1", "left", "xtl"),
    "ymin": ("ymin", "y1", "top", "ytl"),
    "xmax": ("xmax", "x2", "right", "xbr"),
    "ymax": ("ymax", "y2", "bottom", "ybr"),
    "width": ("imagewidth", "imgwidth", "width"),
    "height": ("imageheight", "imgheight", "height"),
    "difficult": ("difficult", "isdifficult"),
    "iscrowd": ("iscrowd", "isgroupof"),
    "score": ("score", "confidence", "conf"),
}
_CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
_HEADERLESS_COLUMNS = ("filename", *_CORNER_COLUMNS, "class")
_MAX_PREAMBLE_ROWS = 20
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+")  # `1,234` is ambiguous.


class _Header(NamedTuple):
    """`row_count` is the number of rows before the first box."""

    delimiter: str
    column_indices: dict[str, int]
    row_count: int


def _create_reader(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _match_columns(row: list[str]) -> dict[str, int]:
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in row]
    column_indices = {}
    for column, aliases in _COLUMN_ALIASES.items():
        if alias := next((alias for alias in aliases if alias in names), None):
            column_indices[column] = names.index(alias)
    return column_indices


def _is_headerless_row(row: list[str]) -> bool:
    has_image = len(row) == len(_HEADERLESS_COLUMNS) and posixpath.splitext(row[0])[1].lower() in IMAGE_SUFFIXES
    has_corners = all(re.fullmatch(r"\d+(\.\d*)?", cell) for cell in row[1:5])
    return has_image and has_corners and float(row[1]) < float(row[3]) and float(row[2]) < float(row[4])


def _detect_header(file: File) -> _Header | None:
    """Return the header of a file with corner columns, or None for any other CSV file."""
    prefix = file.read_prefix()
    for delimiter in ",;\t":
        with suppress(csv.Error):
            rows = list(islice(_create_reader(prefix, delimiter), _MAX_PREAMBLE_ROWS))
            for row_index, row in enumerate(rows):
                column_indices = _match_columns(row)
                if "filename" in column_indices and len(column_indices.keys() & set(_CORNER_COLUMNS)) >= 3:
                    return _Header(delimiter, column_indices, row_index + 1)
            box_rows = [row for row in rows if any(row[1:])]
            if box_rows and _is_headerless_row(box_rows[0]):
                return _Header(delimiter, {column: index for index, column in enumerate(_HEADERLESS_COLUMNS)}, 0)
    return None


def _iterate_rows(file: File, header: _Header) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield `(location, cells by column name)` for each non-empty row."""
    if missing_columns := [column for column in _HEADERLESS_COLUMNS if column not in header.column_indices]:
        raise InputError(f"{file.location}: there is no `{missing_columns[0]}` column. Add it to the header.")
    rows = _create_reader(read_text(file), header.delimiter)
    try:
        for row_number, row in islice(enumerate(rows, start=1), header.row_count, None):
            cells = {
                column: row[index].strip() if index < len(row) else ""
                for column, index in header.column_indices.items()
            }
            if any(cells.values()):
                yield f"{file.location}, row {row_number}", cells
    except csv.Error as error:
        raise InputError(f"{file.location}: not valid CSV ({error}). Export it again.") from None


def _parse_cell(cells: dict[str, str], column: str, location: str) -> float:
    text = cells[column]
    return parse_number(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text, location, f"`{column}`")


def _parse_row(cells: dict[str, str], location: str, annotation: Annotation) -> None:
    """Add the row's box to `annotation`. A row without corners declares a background image."""
    if not any(cells[column] for column in _CORNER_COLUMNS):
        return
    x1, y1, x2, y2 = (_parse_cell(cells, column, location) for column in _CORNER_COLUMNS)
    flags = [parse_flag(cells.get(column), location, f"`{column}`") for column in ("difficult", "iscrowd")]
    annotation.boxes.append(Box(parse_class_name(cells["class"], location, "`class`"), x1, y1, x2, y2, *flags))
    if cells.get("width") and cells.get("height"):
        width, height = (_parse_cell(cells, column, location) for column in ("width", "height"))
        is_box_size = abs(width - abs(x2 - x1)) <= 1 and abs(height - abs(y2 - y1)) <= 1
        if not is_box_size:
            annotation.size = (width, height)


def _parse_file(context: LabelContext, file: File, header: _Header) -> ParsedFile:
    entries: dict[str, ImageEntry] = {}
    scores: list[object] = []
    for location, cells in _iterate_rows(file, header):
        if not (path := cells["filename"]):
            raise InputError(f"{location}: `filename` is missing. Add it, or remove the row.")
        if path not in entries:
            entries[path] = ImageEntry(path, location, Annotation())
        _parse_row(cells, location, entries[path].annotation)
        if cells["xmin"]:
            scores.append(_parse_cell(cells, "score", location) if cells.get("score") else None)
    if are_prediction_scores(scores):
        context.skip_file(file, UNEDITED_PREDICTIONS)
        return ParsedFile([], [])
    detect_normalized_boxes(file, [entry.annotation for entry in entries.values()])
    return ParsedFile.from_entries(entries.values())


def read_csv(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's CSV files, or None if it has none."""
    headers = {file: header for file in context.tree.get_files(".csv", ".tsv") if (header := _detect_header(file))}
    labels = read_multi_image_files(context, list(headers), lambda file: _parse_file(context, file, headers[file]))
    if labels is None:
        return None
    labels.lists_background_images = False
    return unify_class_names(labels, are_declared=False)

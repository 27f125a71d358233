"""Read VisDrone-DET text files, whose rows are `left,top,width,height,score,category,truncation,occlusion`."""

import re

from hf_sfod.data.files import File, parse_number, read_lines
from hf_sfod.data.formats.context import LabelContext, Labels
from hf_sfod.data.formats.per_image import detect_format, pair_label_files, read_paired_files
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

# Categories 1-10. The benchmark does not score category 0 (ignored region) or 11 (other).
CLASS_NAMES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
_COLUMNS = ("left", "top", "width", "height", "score", "category", "truncation", "occlusion")
_REQUIRED_COLUMN_COUNT = 6
_DELIMITER = re.compile(r"[,;\t]")


def _split_row(line: str) -> list[str]:
    fields = [field.strip(' "') for field in _DELIMITER.split(line)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_visdrone_row(line: str) -> bool:
    try:
        values = [float(field) for field in _split_row(line)]
    except ValueError:
        return False
    if not _REQUIRED_COLUMN_COUNT <= len(values) <= len(_COLUMNS):
        return False
    return max(values[2:4]) > 2 and values[4] <= 1 and values[5].is_integer()


def is_visdrone_file(file: File) -> bool:
    return any(map(_is_visdrone_row, file.read_prefix().splitlines()))


def _parse_file(file: File) -> Annotation:
    annotation = Annotation()
    for location, line in read_lines(file):
        fields = _split_row(line)
        if not fields:
            continue
        if not _REQUIRED_COLUMN_COUNT <= len(fields) <= len(_COLUMNS):
            raise InputError(f"{location}: {line[:40]!r} is not a VisDrone row. Write: {','.join(_COLUMNS)}.")
        left, top, width, height, score, category = (
            parse_number(field, location, column) for field, column in zip(fields[:_REQUIRED_COLUMN_COUNT], _COLUMNS)
        )
        if score not in (0, 1):
            raise InputError(f"{location}: score is {score:g}, as in a detector's results. Ground truth has 0 or 1.")
        if category not in range(len(CLASS_NAMES) + 2):
            raise InputError(f"{location}: category is {category:g}, but VisDrone has 0-11. Correct the line.")
        if score and 1 <= category <= len(CLASS_NAMES):
            annotation.boxes.append(Box(CLASS_NAMES[int(category) - 1], left, top, left + width, top + height))
        else:
            annotation.ignored_count += 1
    return annotation


def read_visdrone(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's VisDrone files, or None if it has none."""
    pairs = pair_label_files(context, context.tree.get_files(".txt"), is_visdrone_file)
    if not detect_format(context, pairs, is_visdrone_file):
        return None
    labels = read_paired_files(context, pairs, _parse_file, read_all_splits=False)
    labels.class_names = list(CLASS_NAMES)
    return labels

"""Read YOLO text files, as Ultralytics, Darknet and annotation tools write them."""

import logging
import re
from collections import Counter

from hf_sfod.data.files import File, parse_number, read_lines
from hf_sfod.data.formats.class_lists import ClassList, read_class_lists, select_class_list
from hf_sfod.data.formats.context import LabelContext, Labels
from hf_sfod.data.formats.per_image import detect_format, pair_label_files, read_paired_files
from hf_sfod.data.formats.visdrone import is_visdrone_file
from hf_sfod.data.rows import Annotation, Box
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

_MAX_NORMALIZED_VALUE = 2  # Unclipped normalized coordinates can exceed 1. Larger values are pixel coordinates.
_BOUNDS_TOLERANCE = 0.01
_KEYPOINT_VISIBILITIES = {0, 1, 2}
_UNTRACKED_ID = -1
_ROTATION_HINT = "Write a rotated box as its four corners."
_NUMERIC_ROW = re.compile(r"^[ \t]*\d[\d.]*([ \t,;]+[-+]?\.?\d[\d.eE+-]*){3}", re.MULTILINE)


def _is_yolo_file(file: File) -> bool:
    return bool(_NUMERIC_ROW.search(file.read_prefix())) and not is_visdrone_file(file)


def _has_tracking_columns(values: list[float]) -> bool:
    """Whether `values` can be a box followed by a confidence and a track id, in either order."""
    return len(values) == 6 and any(value.is_integer() for value in values[4:])


def _has_keypoint_columns(values: list[float]) -> bool:
    """Whether `values` can be a box followed by `x y visibility` triples."""
    return len(values) > 4 and len(values[4:]) % 3 == 0 and _KEYPOINT_VISIBILITIES.issuperset(values[6::3])


def _is_valid_polygon(values: list[float]) -> bool:
    return len(values) % 2 == 0 and all(0 <= value <= 1 for value in values[4:])


def _exceeds_image_bounds(values: list[float]) -> bool:
    x, y, width, height = values[:4]
    return min(x - width / 2, y - height / 2, 1 - x - width / 2, 1 - y - height / 2) < -_BOUNDS_TOLERANCE


def _check_sixth_column(value: float, occurrence_count: int, location: str) -> None:
    """Raise unless `value`, which occurs `occurrence_count` times for one class in its file, is a confidence or id."""
    is_confidence = 0 <= value <= 1
    is_track_id = value == _UNTRACKED_ID or (value >= 0 and value.is_integer() and occurrence_count == 1)
    if not is_confidence and not is_track_id:
        raise InputError(
            f"{location}: the sixth value {value:g} is neither a confidence nor a unique track id. {_ROTATION_HINT}"
        )


class _RowParser:
    """Parses rows as boxes or polygons.

    A box with tracking or keypoint columns can also be a valid polygon. Such a row is ambiguous: it is parsed as a box
    until `resolve_ambiguous_rows` decides from all rows.
    """

    def __init__(self, class_lists: dict[File, ClassList]) -> None:
        self.sixth_column_location: str | None = None  # of the first row whose sixth value may be a nonzero angle
        self._class_lists = class_lists
        self._has_polygons = False
        self._has_extra_columns = False  # in a row that is not a valid polygon
        self._ambiguous_rows: list[tuple[Annotation, int, list[float]]] = []
        self._sixth_column_counts: Counter[tuple[float, float]] = Counter()  # by class and value, in the current file

    def parse_file(self, file: File) -> Annotation:
        annotation = Annotation(normalized=True)
        self._sixth_column_counts.clear()
        for location, line in read_lines(file):
            if fields := line.partition("#")[0].split():
                annotation.boxes.append(self._parse_row(fields, location, self._class_lists[file], annotation))
        return annotation

    def resolve_ambiguous_rows(self) -> None:
        """Convert the ambiguous rows to polygons if the dataset has polygons, or if most are invalid as boxes."""
        invalid_count = sum(_exceeds_image_bounds(values) for _, _, values in self._ambiguous_rows)
        has_invalid_majority = invalid_count > len(self._ambiguous_rows) / 2
        if self._has_polygons or (has_invalid_majority and not self._has_extra_columns):
            for annotation, index, values in self._ambiguous_rows:
                annotation.boxes[index] = Box.from_points(annotation.boxes[index].name, values)

    def _parse_row(self, fields: list[str], location: str, class_list: ClassList, annotation: Annotation) -> Box:
        class_index, *values = (parse_number(field, location, "a value") for field in fields)
        if class_index not in class_list.names:
            raise InputError(
                f"{location}: class {class_index:g}, but {class_list.file.basename} lists {len(class_list.names)} "
                f"classes ({min(class_list.names)}-{max(class_list.names)}). Correct the line, or add the class."
            )
        if class_list.has_keypoints:
            values = values[:4]
        elif len(values) == 5:
            *values, sixth_value = values
            self._sixth_column_counts[class_index, sixth_value] += 1
            _check_sixth_column(sixth_value, self._sixth_column_counts[class_index, sixth_value], location)
            if sixth_value and not self.sixth_column_location:
                self.sixth_column_location = location
        elif _has_tracking_columns(values) or _has_keypoint_columns(values):
            if _is_valid_polygon(values):
                self._ambiguous_rows.append((annotation, len(annotation.boxes), values))
            else:
                self._has_extra_columns = True
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise InputError(f"{location}: neither a box nor a polygon. Write: class x_center y_center width height.")
        if max(values) > _MAX_NORMALIZED_VALUE:
            raise InputError(
                f"{location}: the coordinate {max(values):g} is not normalized. Divide by the image's width and height."
            )

        class_name = class_list.names[int(class_index)]
        if len(values) > 4:
            self._has_polygons = True
            return Box.from_points(class_name, values)
        x, y, width, height = values
        return Box(class_name, x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def read_yolo(context: LabelContext) -> Labels | None:
    """Return the labels in the dataset's YOLO files, or None if it has none."""
    pairs = pair_label_files(context, context.tree.get_files(".txt"), _is_yolo_file)
    if not detect_format(context, pairs, _is_yolo_file):
        file = next((file for file in pairs.files.values() if file.read_prefix().strip()), None)
        if file and not is_visdrone_file(file):
            context.skipped_errors[file] = InputError(
                f"{file.location}: these are not YOLO rows. Write: class x_center y_center width height."
            )
        return None
    if not (class_lists := read_class_lists(context)):
        raise InputError(
            f"{context.tree.location}: there are YOLO labels such as {min(pairs.files.values()).name}, but no class "
            "names. Add a classes.txt with one name on each line, or a data.yaml with `names`."
        )
    lists_by_directory: dict[str, ClassList] = {}
    for file in pairs.files.values():
        if file.directory not in lists_by_directory:
            lists_by_directory[file.directory] = select_class_list(context, class_lists, file)

    parser = _RowParser({file: lists_by_directory[file.directory] for file in pairs.files.values()})
    labels = read_paired_files(context, pairs, parser.parse_file, read_all_splits=False)
    parser.resolve_ambiguous_rows()
    if parser.sixth_column_location:
        logger.warning(
            f"{parser.sixth_column_location}: the sixth value of each row is ignored as a confidence or a track id, "
            f"and is never read as an angle. {_ROTATION_HINT}"
        )
    class_names = (name for class_list in lists_by_directory.values() for name in class_list.names.values())
    labels.class_names = list(dict.fromkeys(class_names))
    return labels

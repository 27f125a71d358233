"""The detections and ground-truth boxes of a dataset as flat arrays: one row per box, sorted by image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_sfod.errors import InputError

PerImage = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class DetectionTable:
    """`boxes` is `(detection_count, 4)` in x1, y1, x2, y2. The other fields are `(detection_count,)`."""

    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray

    def select_rows(self, mask: np.ndarray) -> DetectionTable:
        return DetectionTable(self.image_indices[mask], self.boxes[mask], self.labels[mask], self.scores[mask])


@dataclass(frozen=True)
class GroundTruthTable:
    """`boxes` is `(box_count, 4)` in x1, y1, x2, y2. The other fields are `(box_count,)`."""

    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    areas: np.ndarray
    crowd_mask: np.ndarray
    evaluated_mask: np.ndarray  # neither difficult nor crowd: the boxes in the denominator of recall


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _concatenate_columns(
    rows: PerImage, argument_name: str, class_count: int, required_keys: list[str], optional_keys: list[str]
) -> dict[str, Any]:
    """Concatenate each column over the images. An optional column is NaN for the images that lack it."""
    chunks: dict[str, list[np.ndarray]] = {key: [] for key in ("boxes", *required_keys, *optional_keys)}
    for image_index, row in enumerate(rows):
        location = f"{argument_name}[{image_index}]"
        if missing_keys := [key for key in ("boxes", *required_keys) if row.get(key) is None]:
            raise InputError(f"{location} has no {missing_keys[0]!r}. Give a list, empty if there are no boxes.")
        boxes = np.asarray(row["boxes"], dtype=np.float64)
        if boxes.size and boxes.shape[1:] != (4,):
            raise InputError(f"{location}: 'boxes' has shape {boxes.shape}. Give one row x1, y1, x2, y2 per box.")
        chunks["boxes"].append(boxes.reshape(-1, 4))
        for key in (*required_keys, *optional_keys):
            values = np.full(len(boxes), np.nan) if row.get(key) is None else np.asarray(row[key], dtype=np.float64)
            if values.shape != (len(boxes),):
                raise InputError(
                    f"{location}: {len(boxes)} boxes, but {key!r} has shape {values.shape}. Give one value per box."
                )
            chunks[key].append(values)

    columns = {key: np.concatenate(arrays) for key, arrays in chunks.items()}
    columns["image_indices"] = np.repeat(np.arange(len(rows)), [len(boxes) for boxes in chunks["boxes"]])
    invalid_indices = np.flatnonzero(~np.isin(columns["labels"], np.arange(class_count)))
    if invalid_indices.size:
        image_index, label = columns["image_indices"][invalid_indices[0]], columns["labels"][invalid_indices[0]]
        raise InputError(
            f"{argument_name}[{image_index}]: label {label:g}, but class_names lists {class_count} classes. "
            "Labels must be 0-based indices into class_names."
        )
    columns["labels"] = columns["labels"].astype(np.int64)
    return columns


def build_box_tables(
    predictions: PerImage, references: PerImage, class_names: Sequence[str]
) -> tuple[DetectionTable, GroundTruthTable]:
    """Validate and flatten the arguments of `score_detections`."""
    if len(predictions) != len(references) or len(references) == 0:
        raise InputError(
            f"There are {len(predictions)} predictions and {len(references)} references. Give one of each per image."
        )
    class_count = len(class_names)
    if len(set(class_names)) < class_count:
        raise InputError(f"class_names has duplicates: {list(class_names)}. Give each class a unique name.")
    detection_columns = _concatenate_columns(predictions, "predictions", class_count, ["labels", "scores"], [])
    gt_columns = _concatenate_columns(
        references, "references", class_count, ["labels"], ["difficult", "iscrowd", "area"]
    )
    crowd_mask = gt_columns["iscrowd"] > 0
    evaluated_mask = ~crowd_mask & ~(gt_columns["difficult"] > 0)
    if not evaluated_mask.any():
        raise InputError("The references have no box to score that is not difficult or crowd. Use a labeled split.")
    areas = np.where(np.isnan(gt_columns["area"]), compute_box_areas(gt_columns["boxes"]), gt_columns["area"])
    ground_truth = GroundTruthTable(
        gt_columns["image_indices"], gt_columns["boxes"], gt_columns["labels"], areas, crowd_mask, evaluated_mask
    )
    return DetectionTable(**detection_columns), ground_truth

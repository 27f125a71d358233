"""Convert a dataset's annotations to a model's label space."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hf_sfod.box_ops import is_larger_than, rescale_boxes
from hf_sfod.data import DataOptions, class_names, match_classes
from hf_sfod.data.loading import get_source_name
from hf_sfod.errors import InputError
from hf_sfod.models import Targets

logger = logging.getLogger(__name__)


def map_classes(model_names: Sequence[str], dataset: Any, options: DataOptions, source: Any) -> dict[int, int]:
    """Return the model's label for each dataset label. Classes that the model lacks are logged and omitted."""
    dataset_names = class_names(dataset)
    try:
        mapping = match_classes(model_names, dataset_names, options.class_map)
    except InputError as error:
        raise InputError(f"{get_source_name(source)}: {error}") from error
    if unmapped_names := [name for index, name in enumerate(dataset_names) if index not in mapping]:
        logger.warning(
            "The model has no class for %s: these boxes are ignored. --class_map can map them.",
            ", ".join(unmapped_names),
        )
    return mapping


def find_source_labels(source_names: Sequence[str], new_names: Sequence[str]) -> dict[int, int]:
    """Return the index in `source_names` of each of `new_names` that it contains, matched as `evaluate` does."""
    try:
        return match_classes(source_names, new_names)
    except InputError:  # no class in common
        return {}


def to_reference(objects: Mapping[str, Any], mapping: Mapping[int, int]) -> dict[str, np.ndarray]:
    """Convert a row's `objects` to `boxes` `(box_count, 4)` in x1, y1, x2, y2, `labels`, `difficult` and `iscrowd`.

    Args:
        mapping: the result of `map_classes`. Objects of other classes are dropped.
    """
    boxes = np.array(objects["bbox"], dtype=np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    labels = np.array([mapping.get(category, -1) for category in objects["category"]], dtype=np.int64)
    flags = {name: np.array(objects[name], dtype=bool) for name in ("difficult", "iscrowd")}
    mapped_mask = labels >= 0
    return {name: values[mapped_mask] for name, values in {"boxes": boxes, "labels": labels, **flags}.items()}


def to_targets(
    reference: Mapping[str, np.ndarray], ignored_mask: np.ndarray, original_size: Sequence[int], image: torch.Tensor
) -> Targets:
    """Convert a result of `to_reference` to targets in the coordinates of `image`, and on its device.

    Args:
        ignored_mask: `(box_count,)`, the boxes that are neither objects nor background. Empty boxes are dropped.
        original_size: the height and width of the image that `reference` annotates.
        image: `(3, height, width)`, the resized image.
    """
    boxes, labels, ignored = (
        torch.from_numpy(array).to(image.device) for array in (reference["boxes"], reference["labels"], ignored_mask)
    )
    boxes = rescale_boxes(boxes.float(), original_size, image.shape[1:])
    return Targets(boxes, labels, ignore_mask=ignored)[is_larger_than(boxes, 0)]

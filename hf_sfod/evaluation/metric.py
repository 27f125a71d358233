"""`score_detections` as an `evaluate.Metric`."""

from collections.abc import Mapping, Sequence
from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value

from hf_sfod.evaluation.boxes import PerImage
from hf_sfod.evaluation.scores import score_detections

BOX_FEATURES = {"boxes": List(List(Value("float64"))), "labels": List(Value("int64"))}
FEATURES = Features(
    predictions={**BOX_FEATURES, "scores": List(Value("float64"))},
    references={**BOX_FEATURES, **{key: List(Value("float64")) for key in ("difficult", "iscrowd", "area")}},
)


def _serialize_row(row: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Return `row` with exactly the keys of `FEATURES[column]`, as lists: `evaluate` stores rows in Arrow."""
    return {key: np.asarray(row.get(key)).tolist() for key in FEATURES[column]}


class DetectionAP(evaluate.Metric):
    """Average precision of object detections. `compute` takes the arguments of `score_detections`."""

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Pascal VOC or COCO average precision, and false-negative rates, of object detections.",
            citation="",
            inputs_description=score_detections.__doc__ or "",
            features=FEATURES,
        )

    def add(self, *, prediction: Mapping[str, Any], reference: Mapping[str, Any]) -> None:
        """Add one image."""
        self.add_batch(predictions=[prediction], references=[reference])

    def add_batch(self, *, predictions: PerImage, references: PerImage) -> None:
        """Add several images."""
        super().add_batch(
            predictions=[_serialize_row(row, "predictions") for row in predictions],
            references=[_serialize_row(row, "references") for row in references],
        )

    def _compute(
        self, predictions: PerImage, references: PerImage, class_names: Sequence[str], **options: Any
    ) -> dict[str, Any]:
        return score_detections(list(predictions), list(references), class_names, **options)

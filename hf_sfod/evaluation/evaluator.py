"""Evaluate a detector on labeled images."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_sfod.data import DataOptions, LabeledImage, check_images, load_labelled
from hf_sfod.data.loading import Source, get_source_name
from hf_sfod.errors import InputError
from hf_sfod.evaluation.inference import detect_rows, load_detector
from hf_sfod.evaluation.references import map_classes, to_reference
from hf_sfod.evaluation.scores import Metric, check_metric, score_detections
from hf_sfod.models import Detector
from hf_sfod.models.loading import ModelSource
from hf_sfod.options import make_options
from hf_sfod.utils.distributed import ProcessContext, get_inference_context


class Evaluator:
    """A labeled split, validated and mapped to a model's classes once, for any number of evaluations."""

    def __init__(self, source: Source, split: str | None, options: DataOptions, class_names: Sequence[str]) -> None:
        dataset = load_labelled(source, split, options)
        check_images(dataset)
        class_mapping = map_classes(class_names, dataset, options, source)
        self.class_names = list(class_names)
        self.rows = dataset.select_columns(["image", "file_name"])
        self.references = [to_reference(row["objects"], class_mapping) for row in dataset.select_columns(["objects"])]
        if all((reference["difficult"] | reference["iscrowd"]).all() for reference in self.references):
            raise InputError(
                f"{get_source_name(source)}: this split has no box of any class of the model, "
                "so there is nothing to score. Choose another split, or map the classes with --class_map."
            )

    def score_detections(self, images: Sequence[LabeledImage], metric: Metric) -> dict[str, Any]:
        """Return the metrics of `images`, the output of `detect_rows` for `self.rows`."""
        predictions = [{"boxes": image.boxes, "scores": image.scores, "labels": image.labels} for image in images]
        return score_detections(predictions, self.references, self.class_names, metric)

    def score(self, model: Detector, context: ProcessContext, metric: Metric) -> dict[str, Any]:
        """Run `model` on the split and return its metrics. Every process of `context` calls this."""
        return self.score_detections(detect_rows(model, self.rows, context, "scoring"), metric)


def evaluate(
    model: ModelSource,
    dataset: Source,
    *,
    split: str | None = None,
    metric: Metric = "voc07",
    device: str | torch.device | None = None,
    model_revision: str | None = None,
    class_names: Sequence[str] | None = None,
    image_size: int | None = None,
    **data_options: Any,
) -> dict[str, Any]:
    """Return a detector's mAP (`map_50`), AP per class (`per_class`) and false-negative rates, as fractions.

    Args:
        model: a directory, a Hub id or a model instance, which is left unchanged.
        split: by default `validation`, else `test`, else the only split.
        device: such as "cpu" or "cuda:1". By default a GPU if there is one.
        model_revision: the branch, tag or commit of a Hub model.
        class_names: keep only these classes of the model, with unchanged scores.
        image_size: the length of the shorter image side in pixels. By default the model's.
        data_options: the fields of `DataOptions`.
    """
    check_metric(metric)
    options = make_options(DataOptions, data_options)
    context = get_inference_context(device)
    detector = load_detector(
        model, context.device, revision=model_revision, class_names=class_names, image_size=image_size
    )
    return Evaluator(dataset, split, options, detector.config.class_names).score(detector, context, metric)

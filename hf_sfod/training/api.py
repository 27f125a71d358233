"""`train` and `adapt`."""

import copy
from pathlib import Path
from typing import Any

from hf_sfod.data import DataOptions, class_names
from hf_sfod.data.classes import rename_classes
from hf_sfod.data.loading import Source
from hf_sfod.errors import InputError
from hf_sfod.evaluation.inference import select_named_classes
from hf_sfod.evaluation.references import find_source_labels, map_classes
from hf_sfod.methods import Method, Supervised, get_method_class
from hf_sfod.models import Detector, TransformersDetector, build_model
from hf_sfod.models.faster_rcnn.architectures import copy_with_classes
from hf_sfod.models.loading import ModelSource, require_detector
from hf_sfod.options import split_options
from hf_sfod.training.inputs import load_trainable_model, resolve_dataset
from hf_sfod.training.options import TrainingOptions
from hf_sfod.training.run import Run, RunResult

DEFAULT_ARCHITECTURE = "resnet50-c4"
DEFAULT_METHOD = "auto"


def _parse_options(
    options: dict[str, Any], method: type[Method] | Method
) -> tuple[TrainingOptions, DataOptions, Method]:
    """Distribute keyword options. A method object is copied, with all its attributes, before they are set on it."""
    method_class = method if isinstance(method, type) else type(method)
    training_values, data_values, method_values = split_options(options, TrainingOptions, DataOptions, method_class)
    if isinstance(method, type):
        method = method(**method_values)
    else:
        method = copy.copy(method)
        if method_values:
            method.update_options(method_values)
    return TrainingOptions(**training_values), DataOptions(**data_values), method


def _replace_classes(detector: Any, names: list[str]) -> Detector:
    """Return `detector`, or a copy, with the classes `names`. Those that it already has retain their weights."""
    source_labels = find_source_labels(detector.config.class_names, names)
    if isinstance(detector, TransformersDetector):
        detector.replace_classes(names, source_labels)
        return detector
    return copy_with_classes(detector, names, source_labels)


def train(
    dataset: Source,
    output_dir: str | Path,
    *,
    architecture: str | None = None,
    model: ModelSource | None = None,
    pretrained: bool = True,
    replace_classes: bool = False,
    **options: Any,
) -> RunResult:
    """Train a new detector on labeled images, or fine-tune `model`.

    Args:
        dataset: a path, a Hub id or a loaded dataset.
        architecture: the architecture of a new detector; by default `resnet50-c4`.
        model: a path, a Hub id or a model object, which is not modified.
        pretrained: initialize a new detector's backbone with ImageNet weights.
        replace_classes: replace the classes of `model` with the dataset's. Otherwise objects of other classes are
            treated as background.
        options: the fields of `TrainingOptions`, `DataOptions` and `Supervised`.
    """
    if architecture and model is not None:
        raise InputError("give --architecture for a new detector, or --model_name_or_path to fine-tune one, not both.")
    training_options, data_options, method = _parse_options(options, Supervised)
    if training_options.class_names is not None and (model is None or replace_classes):
        raise InputError(
            "--class_names selects among the classes of --model_name_or_path, but this run takes its classes from "
            "the dataset. Omit --class_names."
        )
    dataset_input = resolve_dataset(dataset, training_options.split, data_options)
    run = Run(model, dataset_input, output_dir, training_options, is_supervised=True)
    with run.lock_output_directory():
        rows = dataset_input.load_labeled_rows()
        names = rename_classes(class_names(rows), dataset_input.options.class_map)
        detector: Detector
        if model is None:
            settings = {} if pretrained else {"frozen_stride": 0}  # randomly initialized layers must be trained
            detector = build_model(architecture or DEFAULT_ARCHITECTURE, names, pretrained=pretrained, **settings)
        else:
            detector = load_trainable_model(model, training_options)
            if replace_classes or detector.config.converted_from == "msra":
                detector = _replace_classes(detector, names)
            select_named_classes(detector, training_options.class_names)
        class_mapping = map_classes(detector.config.class_names, rows, dataset_input.options, dataset)
        return run.fit(detector, method, rows, class_mapping)


def adapt(
    model: ModelSource,
    dataset: Source,
    output_dir: str | Path,
    *,
    method: str | Method = DEFAULT_METHOD,
    **options: Any,
) -> RunResult:
    """Adapt a detector to unlabeled images. The dataset's labels, if it has any, are never read.

    Args:
        model: a path, a Hub id or a model object, which is not modified.
        dataset: a path, a Hub id or a loaded dataset.
        method: a registered name, or an instance of any `Method` subclass.
        options: the fields of `TrainingOptions`, `DataOptions` and the method.
    """
    training_options, data_options, method = _parse_options(
        options, get_method_class(method) if isinstance(method, str) else method
    )
    dataset_input = resolve_dataset(dataset, training_options.split, data_options)
    run = Run(model, dataset_input, output_dir, training_options, is_supervised=False)
    with run.lock_output_directory():
        detector = require_detector(load_trainable_model(model, training_options))
        select_named_classes(detector, training_options.class_names)
        return run.fit(detector, method, dataset_input.load_images())

"""The model and the datasets of a run, each with the path or Hub id that `run.json` records for it."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from hf_sfod.data import DataOptions, load_images, load_labelled
from hf_sfod.data.loading import Source
from hf_sfod.data.origin import get_dataset_origin, resolve_source
from hf_sfod.errors import InputError
from hf_sfod.evaluation.evaluator import Evaluator
from hf_sfod.models import Detector, load_model
from hf_sfod.models.loading import ModelSource
from hf_sfod.training.identity import compute_weights_digest
from hf_sfod.training.options import TrainingOptions, build_eval_data_options
from hf_sfod.utils.text import is_hub_id

# Config keys that describe how a model was loaded or saved, and not its behavior.
_METADATA_CONFIG_KEYS = ("_name_or_path", "architectures", "auto_map", "dtype", "transformers_version")


@dataclass
class DatasetInput:
    """A dataset argument of `train` or `adapt`."""

    source: Source
    origin: str | None  # an absolute path or a Hub id; None for a dataset that exists only in memory
    split: str | None
    options: DataOptions
    is_loaded: bool  # `source` is the result of loading `origin` with `split` and `options`

    def load_images(self) -> Dataset | IterableDataset:
        if self.is_loaded:
            assert isinstance(self.source, Dataset | IterableDataset)
            return self.source.select_columns(["image", "file_name"])
        return load_images(self.source, self.split, self.options)

    def load_labeled_rows(self) -> Dataset | IterableDataset:
        return load_labelled(self.source, *self._get_loading_arguments(), purpose="train")

    def build_evaluator(self, class_names: list[str]) -> Evaluator:
        return Evaluator(self.source, *self._get_loading_arguments(), class_names)

    def _get_loading_arguments(self) -> tuple[str | None, DataOptions]:
        if self.is_loaded:  # options such as `box_format` must not be applied twice
            return None, DataOptions(class_map=self.options.class_map)
        return self.split, self.options


def resolve_dataset(source: Source, split: str | None, options: DataOptions) -> DatasetInput:
    """Resolve the origin of `source`. A loaded dataset keeps the split and the options that it was loaded with."""
    origin = get_dataset_origin(source)
    if origin is None:
        return DatasetInput(source, resolve_source(source), split, options, is_loaded=False)
    options = replace(origin.options, class_map=options.class_map or origin.options.class_map)
    return DatasetInput(source, origin.source, origin.split, options, is_loaded=True)


def resolve_eval_dataset(options: TrainingOptions, train_dataset: DatasetInput) -> DatasetInput | None:
    if options.eval_dataset_name is None:
        return None
    eval_origin = resolve_source(options.eval_dataset_name)
    data_options = build_eval_data_options(
        replace(options, eval_dataset_name=eval_origin), train_dataset.options, train_dataset.origin
    )
    return resolve_dataset(options.eval_dataset_name, options.eval_split, data_options)


def load_trainable_model(source: ModelSource, options: TrainingOptions) -> Detector:
    """Return a float32 model that the run may modify. A model object is copied."""
    if isinstance(source, str | Path):
        return load_model(source, revision=options.model_revision)
    model = copy.deepcopy(load_model(source)).float()
    model.reset_frozen_layers()
    return model


def _get_model_signature(model: Detector) -> tuple[str, dict[str, Any]]:
    config = {key: value for key, value in model.config.to_dict().items() if key not in _METADATA_CONFIG_KEYS}
    return compute_weights_digest(model), config


def resolve_model_origin(source: ModelSource | None, revision: str | None) -> str | None:
    """Return the absolute path or the Hub id of `source`.

    A model object has an origin only if its `name_or_path` still loads the same weights and config.
    """
    if source is None or isinstance(source, str | Path):
        return resolve_source(source)
    name = source.name_or_path
    if not name or not (Path(name).is_dir() or is_hub_id(name, "model")):
        return None
    try:
        stored_model = load_model(name, revision=revision)
    except InputError:
        return None
    is_unmodified = _get_model_signature(stored_model) == _get_model_signature(load_model(source))
    return resolve_source(name) if is_unmodified else None

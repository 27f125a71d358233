"""The dataset of a report: its split, its labels if any, and a seeded sample of its rows."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from hf_sfod.data import DataOptions, load_images, load_labelled, open_image
from hf_sfod.data.loading import Row, Source, describe_source, get_source_name
from hf_sfod.data.overlap import count_shared_images
from hf_sfod.data.splits import Purpose
from hf_sfod.errors import InputError, NoLabelsError
from hf_sfod.evaluation.evaluator import Evaluator
from hf_sfod.options import split_options
from hf_sfod.run_record import RunRecord
from hf_sfod.utils.text import get_public_name, is_hub_id

logger = logging.getLogger(__name__)

SEED = 0
SHUFFLE_BUFFER_SIZE = 256


@dataclass
class ReportDataset:
    title: str
    rows: Dataset | IterableDataset
    image_count: int | None  # None for a stream without labels
    sampled_indices: list[int]  # ascending indices into `rows`
    evaluator: Evaluator | None = None  # None without labels
    recorded_overlap_count: int | None = None  # the run's `eval_overlap_count`, if this is its evaluation split

    def select_rows(self, indices: Sequence[int]) -> Iterable[Row]:
        """Return the rows at ascending `indices`. A stream is read again on each call, to bound memory."""
        if isinstance(self.rows, Dataset):
            return self.rows.select(indices, keep_in_memory=True)
        index_set = set(indices)
        leading_rows = islice(self.rows, max(indices) + 1)
        return (row for index, row in enumerate(leading_rows) if index in index_set)


def sample_indices(row_count: int, max_count: int) -> list[int]:
    """Return a seeded sample of at most `max_count` indices below `row_count`, in ascending order."""
    permutation = np.random.default_rng(SEED).permutation(row_count)
    return sorted(permutation[:max_count].tolist())


def _format_title(source: Source, split: str | None) -> str:
    name = get_public_name(describe_source(source) or "a dataset in memory")
    return f"{name}, {split}" if split else name


def _is_readable(row: Row) -> bool:
    try:
        open_image(row["image"], row["file_name"])
    except InputError as error:
        logger.warning("The report skips %s", error)
        return False
    return True


def _load_unlabeled(
    source: Source, split: str | None, options: DataOptions, purpose: Purpose, max_images: int
) -> ReportDataset:
    rows = load_images(source, split, options, purpose=purpose)
    if isinstance(rows, IterableDataset):
        rows = rows.shuffle(seed=SEED, buffer_size=SHUFFLE_BUFFER_SIZE)
        image_count, indices = None, list(range(max_images))
    else:
        image_count, indices = len(rows), sample_indices(len(rows), max_images)
    dataset = ReportDataset(_format_title(source, split), rows, image_count, indices)
    # Training skips images that it cannot decode, so its report must too.
    dataset.sampled_indices = [index for index, row in zip(indices, dataset.select_rows(indices)) if _is_readable(row)]
    if not dataset.sampled_indices:
        raise InputError(f"{get_source_name(source)}: no sampled image can be read. Check the files.")
    return dataset


def _load_labeled(
    source: Source, split: str | None, options: DataOptions, class_names: list[str], max_images: int
) -> ReportDataset:
    evaluator = Evaluator(source, split, options, class_names)
    image_count = len(evaluator.references)
    indices = sample_indices(image_count, max_images)
    return ReportDataset(_format_title(source, split), evaluator.rows, image_count, indices, evaluator)


def _get_eval_data_options(record: RunRecord) -> DataOptions:
    """Return the options with which the run loaded `record.eval_dataset`."""
    options = DataOptions(**record.data_options)
    if record.eval_dataset != record.dataset:
        options = replace(options, dataset_config_name=None, dataset_revision=None)
    config_name = record.options.get("eval_dataset_config_name")
    return replace(options, dataset_config_name=config_name) if config_name else options


def _get_data_options(record: RunRecord, source: Source) -> DataOptions:
    """Return the run's options for a dataset with the name of one of its datasets, else only its `class_map`."""
    name = Path(describe_source(source) or "").name
    if record.eval_dataset and Path(record.eval_dataset).name == name:
        return _get_eval_data_options(record)
    if record.dataset and Path(record.dataset).name == name:
        return DataOptions(**record.data_options)
    return DataOptions(class_map=record.data_options.get("class_map"))


def _load_recorded_dataset(
    record: RunRecord, split: str | None, overrides: dict[str, Any], max_images: int
) -> ReportDataset:
    """Load the run's evaluation dataset if it had one, else its training images without their labels."""
    source = record.eval_dataset or record.dataset
    if source is None:
        raise InputError("the run's dataset was in memory, so it cannot be loaded again. Pass --dataset_name.")
    if Path(source).is_absolute() and not Path(source).exists():
        raise InputError(f"{source}: the run's dataset no longer exists. Pass its directory as --dataset_name.")
    options = replace(_get_data_options(record, source), **overrides)
    if not record.eval_dataset:
        return _load_unlabeled(source, split or record.split, options, "train", max_images)
    dataset = _load_labeled(source, split or record.eval_split, options, record.class_names, max_images)
    if split is None and not overrides:
        dataset.recorded_overlap_count = record.eval_overlap_count
    return dataset


def load_report_dataset(
    record: RunRecord, source: Source | None, split: str | None, data_options: dict[str, Any], max_images: int
) -> ReportDataset:
    """Load the split to report on, with its labels if it has any. Invalid labels raise `InputError`."""
    (overrides,) = split_options(data_options, DataOptions)
    if source is None:
        return _load_recorded_dataset(record, split, overrides, max_images)
    options = replace(_get_data_options(record, source), **overrides)
    try:
        return _load_labeled(source, split, options, record.class_names, max_images)
    except NoLabelsError:
        logger.info("These images have no labels, so the report has no AP.")
        return _load_unlabeled(source, split, options, "score", max_images)
    except InputError:
        if "class_map" in overrides or not options.class_map:
            raise
    # If the run's `class_map` was not the cause, this raises the same error again.
    dataset = _load_labeled(source, split, replace(options, class_map=None), record.class_names, max_images)
    logger.warning("The run's --class_map does not apply to this dataset, so classes are matched by name only.")
    return dataset


def count_training_images(record: RunRecord, dataset: ReportDataset) -> int | None:
    """Count the images of `dataset` that the run trained on, or return None if that is unknown.

    If the training dataset is unavailable, the count in `run.json` is used. A Hub dataset that is not in the cache is
    not downloaded for this check.
    """
    if record.dataset is None or not (Path(record.dataset).exists() or is_hub_id(record.dataset, "dataset")):
        return dataset.recorded_overlap_count
    # Annotation files may define the splits, so supervised runs need the labeled loader to get the same rows.
    load_split = load_labelled if record.kind == "train" else load_images
    logger.info("Comparing the labeled images with the run's training images.")
    try:
        training_rows = load_split(record.dataset, record.split, DataOptions(**record.data_options), purpose="train")
        return count_shared_images(dataset.rows, training_rows)
    except InputError as error:
        logger.warning("The run's training images cannot be loaded: %s", error)
        return dataset.recorded_overlap_count

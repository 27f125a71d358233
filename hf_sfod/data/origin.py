"""The path or Hub id that a loaded dataset came from, so that a run can record it."""

from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from datasets import Dataset, IterableDataset

from hf_sfod.data.options import DataOptions


@dataclass(frozen=True)
class DatasetOrigin:
    """The arguments that load a dataset again."""

    source: str  # an absolute path or a Hub id
    split: str | None
    options: DataOptions


# Keyed by object identity, so the result of `select`, `filter` or `map` has no origin.
_ORIGINS: WeakKeyDictionary[Dataset | IterableDataset, DatasetOrigin] = WeakKeyDictionary()


def resolve_source(source: object) -> str | None:
    """Return an existing path as an absolute path, a Hub id unchanged, and None for an object in memory."""
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    return str(path.resolve() if path.exists() else source)


def record_origin[Rows: Dataset | IterableDataset](
    dataset: Rows, source: object, split: str | None, options: DataOptions
) -> Rows:
    """Record that `dataset` was loaded from `source`, unless that is an object in memory. Returns `dataset`."""
    if (resolved_source := resolve_source(source)) is not None:
        if split is None and dataset.split is not None:
            split = str(dataset.split)
        _ORIGINS[dataset] = DatasetOrigin(resolved_source, split, replace(options))
    return dataset


def get_dataset_origin(dataset: object) -> DatasetOrigin | None:
    """Return the origin of a dataset exactly as `load_images` or `load_labelled` returned it, and otherwise None."""
    return _ORIGINS.get(dataset) if isinstance(dataset, Dataset | IterableDataset) else None

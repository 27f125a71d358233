"""The options and inputs that must be unchanged when a run is resumed."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

import torch
from datasets import Dataset, IterableDataset
from torch import nn

from hf_sfod.data import compute_fingerprint, get_image_byte_counts, open_image
from hf_sfod.errors import InputError
from hf_sfod.run_record import RunRecord


@dataclass
class RunIdentity:
    """A field is None if it was not stored: `run.json` and older checkpoints have only some of them."""

    options: dict[str, Any]  # JSON values
    model_digest: str | None = None  # of the initial weights
    data_digest: str | None = None  # of the file names and any labels
    image_file_names: list[str] | None = None
    image_byte_counts: list[int | None] | None = None

    @classmethod
    def from_inputs(cls, options: dict[str, Any], model: nn.Module, dataset: Dataset | IterableDataset) -> Self:
        return cls(
            json.loads(json.dumps(options, default=str)),
            compute_weights_digest(model),
            compute_fingerprint(dataset, sizes=False),
            list(dataset["file_name"]) if isinstance(dataset, Dataset) else None,
            get_image_byte_counts(dataset),
        )

    @classmethod
    def from_record(cls, record: RunRecord) -> Self:
        options = {**record.options, **record.method_options, "method": record.method, "image_size": record.image_size}
        batch_size_factors = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes")
        options["global_batch_size"] = math.prod(record.options.get(name, 1) for name in batch_size_factors)
        return cls(options, record.model_digest, record.data_digest)


def compute_weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def list_non_default_fields(instance: Any) -> list[str]:
    """Return the names of the fields of a dataclass instance that differ from their defaults."""
    names = []
    for field in fields(instance):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if getattr(instance, field.name) != default:
            names.append(field.name)
    return names


def _describe_file_names(names: list[str], change: str) -> Iterator[str]:
    if len(names) == 1:
        yield f"{names[0]} was {change}"
    elif names:
        yield f"{names[0]} and {len(names) - 1} more were {change}"


def _describe_data_difference(saved: RunIdentity, current: RunIdentity) -> str:
    if saved.image_byte_counts is None or current.image_file_names is None:
        return "the dataset's images or labels have changed"
    saved_count, current_count = len(saved.image_byte_counts), len(current.image_file_names)
    count_change = f"the dataset had {saved_count} images and now has {current_count}"
    if saved.image_file_names is None:
        return count_change if saved_count != current_count else "the dataset's file names or labels have changed"
    saved_names, current_names = set(saved.image_file_names), set(current.image_file_names)
    changes = [
        *_describe_file_names(sorted(current_names - saved_names), "added"),
        *_describe_file_names(sorted(saved_names - current_names), "removed"),
    ]
    if changes:
        return f"{count_change} ({', '.join(changes)})"
    return count_change if saved_count != current_count else "the dataset's labels or image order have changed"


def describe_differences(saved: RunIdentity, current: RunIdentity, non_default_names: Collection[str]) -> list[str]:
    """Return one phrase per difference.

    Args:
        non_default_names: the options that the user changed. An option that is absent from `saved` was added in a
            later version, and is a difference only if it is among these.
    """
    differences = []
    for name, value in current.options.items():
        if name in saved.options and saved.options[name] != value:
            differences.append(f"{name} was {saved.options[name]}, is {value}")
        elif name not in saved.options and name in non_default_names:
            differences.append(f"{name} did not exist, is {value}")
    if saved.model_digest not in (None, current.model_digest):
        differences.append("the initial model has different weights")
    if saved.data_digest not in (None, current.data_digest):
        differences.append(_describe_data_difference(saved, current))
    return differences


def describe_modified_images(saved: RunIdentity, current: RunIdentity, dataset: Dataset | IterableDataset) -> list[str]:
    """Name the first image whose file size changed. An unreadable image is ignored, because training skips it."""
    byte_count_pairs = zip(saved.image_byte_counts or [], current.image_byte_counts or [])
    for row_index, (saved_byte_count, byte_count) in enumerate(byte_count_pairs):
        if saved_byte_count == byte_count:
            continue
        row = next(iter(dataset.skip(row_index)))
        try:
            open_image(row["image"])
        except InputError:
            continue
        return [f"the image {row['file_name']} has changed"]
    return []

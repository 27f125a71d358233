"""Matching a dataset's classes to a model's by name."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence

from hf_sfod.errors import InputError

type ClassMap = Sequence[str] | Mapping[str, str]

# Equivalent class names in VOC, COCO, Cityscapes, KITTI and both releases of BDD100k. The first is canonical.
_SYNONYMS = (
    ("person", "pedestrian"),
    ("bicycle", "bike"),
    ("motorcycle", "motorbike", "motor"),
    ("aeroplane", "airplane"),
    ("sofa", "couch"),
    ("tvmonitor", "tv"),
)
_CANONICAL_NAMES = {name: names[0] for names in _SYNONYMS for name in names}
_MAX_NAMES_IN_MESSAGE = 25


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_/-]", "", name.casefold())


def get_canonical_name(name: str) -> str:
    """Return the same string for all spellings and synonyms of a class."""
    normalized_name = _normalize_name(name)
    return _CANONICAL_NAMES.get(normalized_name, normalized_name)


def _find_indices(name: str, names: Sequence[str], *extra_normalizers: Callable[[str], str]) -> list[int]:
    """Return the indices of the `names` that equal `name` under the strictest normalization with any match."""
    for normalize in (str, str.casefold, _normalize_name, *extra_normalizers):
        normalized_name = normalize(name)
        if indices := [index for index, candidate in enumerate(names) if normalize(candidate) == normalized_name]:
            return indices
    return []


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES_IN_MESSAGE]) + (", …" if len(names) > _MAX_NAMES_IN_MESSAGE else "")


def _parse_class_map(class_map: ClassMap | None) -> list[tuple[str, str]]:
    """Return pairs of a dataset class name and a model class name."""
    if isinstance(class_map, Mapping):
        return [(str(dataset_name), str(model_name)) for dataset_name, model_name in class_map.items()]
    pairs = []
    for entry in class_map or ():
        dataset_name, separator, model_name = entry.partition("=")
        if not separator:
            raise InputError(f"--class_map: {entry} is not a pair. Write dataset_name=model_name.")
        pairs.append((dataset_name, model_name))
    return pairs


def _require_indices(name: str, names: Sequence[str], owner: str) -> list[int]:
    if indices := _find_indices(name.strip(), names):
        return indices
    raise InputError(f"--class_map: the {owner} has no class {name}. Choose from: {_format_names(names)}.")


def _match_by_name(model_names: Sequence[str], dataset_names: Sequence[str]) -> dict[int, int]:
    matches = {}
    for dataset_index, name in enumerate(dataset_names):
        if model_indices := _find_indices(name, model_names):
            matches[dataset_index] = model_indices[0]
    # A dataset with both `bike` and `bicycle` distinguishes them, so exact matches take precedence over synonyms.
    directly_matched_indices = set(matches.values())
    for dataset_index, name in enumerate(dataset_names):
        model_indices = _find_indices(name, model_names, get_canonical_name)
        if model_indices and model_indices[0] not in directly_matched_indices:
            matches[dataset_index] = model_indices[0]
    return matches


def match_classes(
    model_names: Sequence[str], dataset_names: Sequence[str], class_map: ClassMap | None = None
) -> dict[int, int]:
    """Map the index of each dataset class that the model has to the model's index.

    `class_map` (`dataset_name=model_name`) takes precedence, then names that are equal apart from case and
    separators, then the benchmarks' synonyms.
    """
    explicit_matches: dict[int, int] = {}
    for dataset_name, model_name in _parse_class_map(class_map):
        model_index = _require_indices(model_name, model_names, "model")[0]
        for dataset_index in _require_indices(dataset_name, dataset_names, "dataset"):
            if explicit_matches.setdefault(dataset_index, model_index) != model_index:
                raise InputError(f"--class_map: {dataset_name} is mapped to two classes. Remove one pair.")

    matches = _match_by_name(model_names, dataset_names) | explicit_matches
    if not matches:
        raise InputError(
            f"None of the dataset's classes ({_format_names(dataset_names)}) is one of the model's "
            f"({_format_names(model_names)}). Map them with --class_map dataset_name=model_name."
        )
    return dict(sorted(matches.items()))


def find_class_labels(model_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the model's index of each of `names`, which are matched as a dataset's classes are."""
    labels: list[int] = []
    for name in names:
        indices = _find_indices(str(name).strip(), model_names, get_canonical_name)
        if not indices:
            close_names = difflib.get_close_matches(str(name), model_names)
            raise InputError(
                f"--class_names: the model has no class {name}. Choose from: "
                f"{_format_names(list(dict.fromkeys([*close_names, *model_names])))}."
            )
        if indices[0] in labels:
            raise InputError(f"--class_names: the class {model_names[indices[0]]} is named twice. Remove one.")
        labels.append(indices[0])
    if not labels:
        raise InputError("--class_names is empty. Give at least one class, or omit it.")
    return labels


def rename_classes(names: Sequence[str], class_map: ClassMap | None) -> list[str]:
    """Return the classes of a new model: the dataset's `names`, renamed and merged by `class_map`."""
    new_names = list(names)
    for dataset_name, model_name in _parse_class_map(class_map):
        for index in _require_indices(dataset_name, names, "dataset"):
            new_names[index] = model_name.strip()
    return list(dict.fromkeys(new_names))

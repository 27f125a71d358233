"""Parse split names, and select a split."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

from hf_sfod.errors import InputError

Purpose = Literal["train", "score"]

ALL_SPLIT = "all"

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_GENERIC_WORDS = {"obj", "data", "image", "images", "img", "imgs", "set", "list", "autosplit", "dev"}


def _tokenize_name(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _GENERIC_WORDS]


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return the split that `name` denotes: "validation" for `valid`, `val2017` and `obj_Val_data`."""
    words = _tokenize_name(name)
    return _SPLIT_BY_WORD.get(words[0]) if len(words) == 1 else None


def find_split_word(name: str) -> str | None:
    """Return the split whose word occurs in a name such as `instances_val2017`, if there is exactly one."""
    splits = {_SPLIT_BY_WORD[word] for word in _tokenize_name(name) if word in _SPLIT_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def get_directory_split(directory: str) -> str | None:
    """Return the split of the outermost path component that is a split name."""
    return next(filter(None, map(parse_split_name, directory.split("/"))), None)


def is_split_naming_scheme(paths: Collection[str]) -> bool:
    """Whether paths such as `night_train` and `night_val` name splits, unlike `train_station` and `test_track`."""
    splits = set(map(find_split_word, paths))
    if len(splits - {None}) < 2:
        return False
    if "validation" in splits:
        return True
    word_lists = [_tokenize_name(part) for path in paths for part in path.split("/") if find_split_word(part)]
    qualifiers = {tuple(word for word in words if word not in _SPLIT_BY_WORD) for words in word_lists}
    has_split_suffixes = all(words[-1] in _SPLIT_BY_WORD for words in word_lists)
    return len(qualifiers) == 1 or (has_split_suffixes and None not in splits)


def get_directory_splits(directories: Collection[str]) -> dict[str, str | None]:
    """Return the split that each directory's path denotes, or None."""
    exact_splits = {directory: get_directory_split(directory) for directory in directories}
    if any(exact_splits.values()):
        return exact_splits
    qualified_splits = {directory: find_split_word(directory) for directory in directories}
    has_train_split = "train" in qualified_splits.values()
    return qualified_splits if has_train_split and is_split_naming_scheme(directories) else exact_splits


def _normalize_split(split: str) -> str:
    return _SPLIT_BY_WORD.get(split.lower(), split.lower())


def select_split(available: Collection[str], split: str | None, purpose: Purpose, source: str) -> str:
    """Return the element of `available` that matches `split` or, if that is None, the default for `purpose`."""
    if split is None and len(available) == 1:
        return next(iter(available))
    if split in available:
        return str(split)
    default_splits = ["train"] if purpose == "train" else ["validation", "test"]
    requested_splits = [split] if split else default_splits
    for requested_split in requested_splits:
        for candidate in available:
            if _normalize_split(candidate) == _normalize_split(requested_split):
                return candidate
    raise InputError(
        f"{source}: there is no {' or '.join(requested_splits)} split. Choose from: {', '.join(available)}."
    )

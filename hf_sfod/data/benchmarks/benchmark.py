"""The description of a benchmark, and the downloaded files that its reader receives."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hf_sfod.data.classes import get_canonical_name
from hf_sfod.data.files import File
from hf_sfod.data.options import PrepareOptions
from hf_sfod.data.rows import Example
from hf_sfod.errors import InputError

DEFAULT_CONFIG = "default"

Configs = dict[str, dict[str, list[Example]]]
"""Examples by config name and split name. The first config is the default."""


@dataclass
class Download:
    """The files of all input archives and directories. Readers append `notes`, which go into the dataset card."""

    files: list[File]
    options: PrepareOptions
    notes: list[str] = field(default_factory=list)

    @cached_property
    def _posix_paths(self) -> list[str]:
        return [file.location.replace("\\", "/") for file in self.files]

    def find_files(self, pattern: str) -> Iterator[tuple[File, re.Match[str]]]:
        """Yield the files whose absolute path ends with the regular expression `pattern`, ignoring case."""
        regex = re.compile(f"/{pattern}$", re.IGNORECASE)
        return ((file, match) for file, path in zip(self.files, self._posix_paths) if (match := regex.search(path)))

    def has_file(self, pattern: str) -> bool:
        return any(self.find_files(pattern))


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    homepage: str
    citation: str
    license: str
    class_names: tuple[str, ...]
    official_sizes: Mapping[str, int]  # image counts by split
    protocol: tuple[str, ...]  # statements for the dataset card
    matches_download: Callable[[Download], bool]
    read_configs: Callable[[Benchmark, Download], Configs]
    forbids_redistribution: bool = False

    def build_missing_error(self, description: str, archive_name: str) -> InputError:
        return InputError(f"{self.title}: {description} not found. Also give {archive_name}, from {self.homepage}")

    def filter_classes(
        self, examples: Sequence[Example], download: Download, class_aliases: Mapping[str, str] | None = None
    ) -> None:
        """Rename each box's class to the benchmark's spelling, and drop the boxes of other classes, in place."""
        by_canonical_name = {get_canonical_name(name): name for name in self.class_names} | dict(class_aliases or {})
        box_counts = Counter(box.name for example in examples for box in example.annotation.boxes)
        new_names = {name: by_canonical_name.get(get_canonical_name(name)) for name in box_counts}
        for example in examples:
            boxes = example.annotation.boxes
            example.annotation.boxes = [box._replace(name=name) for box in boxes if (name := new_names[box.name])]
        if dropped_counts := [f"{name} {count:,}" for name, count in box_counts.most_common() if not new_names[name]]:
            download.notes.append(f"Dropped boxes of classes outside the benchmark: {', '.join(dropped_counts)}.")

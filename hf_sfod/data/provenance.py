"""Identify the files in a dataset that `predict` wrote, from the manifests in that dataset."""

import hashlib
import posixpath
from collections import defaultdict

from hf_sfod.data.files import MAX_JSON_BYTES, MAX_TEXT_BYTES, VISUALIZATION_MARKER_FILE, File
from hf_sfod.errors import InputError
from hf_sfod.utils.manifest import MANIFEST_FILE, ManifestEntry, parse_manifest

PREDICTIONS_FILE = "predictions.json"


class Provenance:
    """The manifest entries of a dataset. A file matches an entry by its path or, after a move, by its content."""

    def __init__(self, files: list[File]) -> None:
        self._entries: dict[str, ManifestEntry] = {}
        self._marked_directories: list[str] = []
        for file in files:
            if file.basename == MANIFEST_FILE:
                for name, entry in parse_manifest(file.read(MAX_TEXT_BYTES), file.location).items():
                    self._entries[posixpath.join(file.directory, name)] = entry
            elif file.basename == VISUALIZATION_MARKER_FILE and file.directory:
                self._marked_directories.append(f"{file.directory}/")

        self._digests: dict[str, set[str]] = defaultdict(set)  # by role
        self._visualization_sizes: set[int] = set()
        self._moved_prediction_basenames: set[str] = set()
        file_names = {file.name for file in files} if self._entries else set()
        for name, entry in self._entries.items():
            self._digests[entry.role].add(entry.sha256)
            if entry.role == "visualization":
                self._visualization_sizes.add(entry.size)
            elif entry.role == "prediction" and name not in file_names:
                self._moved_prediction_basenames.add(posixpath.basename(name))

    def get_role(self, file: File) -> str | None:
        """Return the role that a manifest records for the path of `file`."""
        entry = self._entries.get(file.name)
        return entry.role if entry else None

    def is_visualization(self, image: File) -> bool:
        if self.get_role(image) == "visualization" or image.name.startswith(tuple(self._marked_directories)):
            return True
        if not self._visualization_sizes or image.get_size() not in self._visualization_sizes:
            return False
        return hashlib.sha256(image.read(MAX_JSON_BYTES)).hexdigest() in self._digests["visualization"]

    def is_listed_prediction(self, file: File) -> bool:
        """Whether a manifest lists `file` as a prediction: by its path, or by its basename after a move."""
        return self.get_role(file) == "prediction" or file.basename in self._moved_prediction_basenames

    def is_prediction(self, file: File | None) -> bool:
        """Whether `file` originates from `predict`, edited or not."""
        return file is not None and (file.basename == PREDICTIONS_FILE or self.is_listed_prediction(file))

    def is_prediction_content(self, content: bytes) -> bool:
        # Git and editors convert line endings, which is not a correction.
        variants = {content, content.replace(b"\r\n", b"\n")}
        return any(hashlib.sha256(variant).hexdigest() in self._digests["prediction"] for variant in variants)

    def is_unedited_prediction(self, file: File, *, allow_rename: bool = False) -> bool:
        """Whether `file` has the content that `predict` wrote.

        Args:
            allow_rename: Match by content alone. This suits files with boxes, but not split lists or empty files,
                which can equal the user's files by coincidence.
        """
        is_prediction = self.is_listed_prediction(file)
        if not self._digests["prediction"] or not (is_prediction or allow_rename):
            return False
        try:
            content = file.read(MAX_JSON_BYTES)
        except InputError:
            return False  # The format's reader reports an unreadable file.
        return (is_prediction or bool(content.strip())) and self.is_prediction_content(content)

"""The manifest of an output directory: which files hf_sfod wrote there, and with what content."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath
from typing import Self

from hf_sfod.errors import InputError
from hf_sfod.utils.files import compute_sha256, write_bytes_atomically

# Not a dotfile, so that `cp OUT/* DESTINATION` copies it with the files that it describes.
MANIFEST_FILE = "hf_sfod_manifest.json"
MANIFEST_VERSION = 1


@dataclass(frozen=True)
class ManifestEntry:
    role: str  # such as "model", "run", "prediction" or "visualization"
    size: int  # in bytes
    sha256: str

    @classmethod
    def from_file(cls, path: Path, role: str) -> Self:
        return cls(role, path.stat().st_size, compute_sha256(path))

    def matches_file(self, path: Path) -> bool:
        """Whether the file at `path` still has the recorded content."""
        return path.is_file() and path.stat().st_size == self.size and compute_sha256(path) == self.sha256


def is_contained_path(name: str) -> bool:
    """Whether `name` is a relative path that stays within its base directory."""
    path = PureWindowsPath(name)  # splits at both kinds of slash
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def parse_manifest(content: bytes, location: object) -> dict[str, ManifestEntry]:
    """Return a manifest's entries by relative POSIX path. `location` names the file in error messages."""
    try:
        manifest = json.loads(content)
        is_newer = manifest["format_version"] > MANIFEST_VERSION
        entries = {} if is_newer else {name: ManifestEntry(**entry) for name, entry in manifest["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{location}: invalid manifest ({error!r}). Restore or delete the file.") from error
    if is_newer:
        raise InputError(f"{location}: format_version {manifest['format_version']} needs a newer hf_sfod. Upgrade it.")
    return {name: entry for name, entry in entries.items() if is_contained_path(name)}


def serialize_manifest(entries: dict[str, ManifestEntry]) -> bytes:
    files = {name: asdict(entries[name]) for name in sorted(entries)}
    return json.dumps({"format_version": MANIFEST_VERSION, "files": files}, indent=1).encode()


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Return the entries of the manifest in `directory`, or an empty dict if it has none."""
    path = directory / MANIFEST_FILE
    return parse_manifest(path.read_bytes(), path) if path.is_file() else {}


def write_manifest(directory: Path, entries: dict[str, ManifestEntry]) -> None:
    write_bytes_atomically(directory / MANIFEST_FILE, serialize_manifest(entries))

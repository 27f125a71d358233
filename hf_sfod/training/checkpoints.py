"""Checkpoints: a model directory, the training state, and `checkpoint.json` with the SHA-256 of each file."""

import io
import json
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch

from hf_sfod.errors import InputError
from hf_sfod.models import Detector
from hf_sfod.models.loading import MODEL_FILES, has_saved_model, write_model_files
from hf_sfod.training.identity import RunIdentity
from hf_sfod.training.migration import migrate_metadata, migrate_training_state
from hf_sfod.utils.files import compute_sha256, fsync_file
from hf_sfod.utils.output_directory import STAGING_PREFIX

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
METADATA_FILE = "checkpoint.json"
STATE_FILE = "training_state.pt"
# The second number is appended if `checkpoint-STEP` exists and is not an hf_sfod checkpoint.
_NAME_PATTERN = re.compile(r"checkpoint-([0-9]+)(?:-[0-9]+)?")
_METADATA_KEYS = {"format_version", "step", "identity", "files"}
_RESUME_ADVICE = "Resume from an earlier checkpoint, or with --resume_from_checkpoint latest."


class CorruptCheckpointError(InputError):
    """A file of a checkpoint is missing, truncated or modified."""


@dataclass
class Checkpoint:
    """A checkpoint directory and the content of its `checkpoint.json`."""

    path: Path
    format_version: int
    run_id: str
    identity: RunIdentity
    file_digests: dict[str, str]

    def verify_files(self) -> None:
        for name, digest in self.file_digests.items():
            path = self.path / name
            if not path.is_file():
                raise CorruptCheckpointError(f"{path}: the file is missing. {_RESUME_ADVICE}")
            if compute_sha256(path) != digest:
                raise CorruptCheckpointError(f"{path}: SHA-256 does not match {METADATA_FILE}. {_RESUME_ADVICE}")

    def load_training_state(self) -> dict[str, Any]:
        state = torch.load(self.path / STATE_FILE, map_location="cpu", weights_only=True)
        return migrate_training_state(state) if self.format_version == 1 else state


def _read_metadata(directory: Path) -> dict[str, Any] | None:
    """Return the content of `checkpoint.json`, or None if it is missing, invalid or another program's."""
    try:
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
    except OSError, ValueError, RecursionError:
        return None
    return metadata if isinstance(metadata, dict) and metadata.keys() >= _METADATA_KEYS else None


def read_checkpoint(directory: Path) -> Checkpoint:
    """Read `checkpoint.json` in the current or an older format version. The other files are not verified."""
    if not directory.is_dir():
        raise InputError(f"{directory}: there is no such directory. Give a checkpoint directory, or latest.")
    error = CorruptCheckpointError(f"{directory / METADATA_FILE}: the file is missing or invalid. {_RESUME_ADVICE}")
    metadata = _read_metadata(directory)
    if metadata is None:
        raise error
    try:
        format_version = metadata["format_version"]
        if format_version > FORMAT_VERSION:
            raise InputError(f"{directory}: format_version {format_version} needs a newer hf_sfod. Upgrade it.")
        if format_version == 1:
            metadata = migrate_metadata(metadata)
        identity = RunIdentity(**metadata["identity"])
        return Checkpoint(directory, format_version, metadata["run_id"], identity, metadata["files"])
    except (KeyError, TypeError, AttributeError) as cause:
        raise error from cause


def _is_checkpoint(directory: Path) -> bool:
    if not _NAME_PATTERN.fullmatch(directory.name) or directory.is_symlink():
        return False
    if _read_metadata(directory) is not None:
        return True
    # With a truncated `checkpoint.json`, the other files identify the directory as a corrupt checkpoint.
    return (directory / METADATA_FILE).is_file() and (directory / STATE_FILE).is_file() and has_saved_model(directory)


def get_checkpoint_step(directory: Path) -> int:
    return int(directory.name.split("-")[1])


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Return the checkpoints that hf_sfod wrote in `output_dir`, in ascending order of steps."""
    return sorted(filter(_is_checkpoint, output_dir.glob("checkpoint-*")), key=get_checkpoint_step)


def find_latest_checkpoint(output_dir: Path) -> Checkpoint | None:
    """Return the newest checkpoint that passes verification, or None if there are no checkpoints."""
    directories = list_checkpoints(output_dir)
    for directory in reversed(directories):
        try:
            checkpoint = read_checkpoint(directory)
            checkpoint.verify_files()
        except CorruptCheckpointError:
            logger.warning("%s is corrupt, so it is skipped.", directory)
        else:
            return checkpoint
    if directories:
        raise InputError(f"{output_dir}: every checkpoint is corrupt. Start a new run in another --output_dir.")
    return None


def remove_checkpoint(directory: Path) -> None:
    """Delete the files that hf_sfod wrote, and the directory unless it contains other files."""
    metadata = _read_metadata(directory)
    names = metadata["files"] if metadata else (*MODEL_FILES, STATE_FILE)
    for path in list(directory.iterdir()):
        if path.name in names:
            path.unlink()
    (directory / METADATA_FILE).unlink()  # last, so that an interrupted removal is completed by the next one
    with suppress(OSError):
        directory.rmdir()


def prune_checkpoints(output_dir: Path, step: int, max_count: int) -> None:
    """Keep the newest `max_count` checkpoints up to `step`. Later ones, from before a resume, are not counted."""
    directories = [directory for directory in list_checkpoints(output_dir) if get_checkpoint_step(directory) <= step]
    for directory in directories[:-max_count]:
        remove_checkpoint(directory)


def _find_unused_path(output_dir: Path, step: int) -> Path:
    suffixes = chain([""], (f"-{number}" for number in count(1)))
    paths = (output_dir / f"checkpoint-{step}{suffix}" for suffix in suffixes)
    return next(path for path in paths if not path.exists(follow_symlinks=False))


def save_checkpoint(
    output_dir: Path,
    step: int,
    model: Detector,
    training_state: dict[str, Any],
    run_id: str,
    identity: RunIdentity,
) -> Path:
    """Write `checkpoint-STEP` atomically, and return its path. The caller holds the lock of `output_dir`."""
    staging_directory = output_dir / f"{STAGING_PREFIX}checkpoint"
    try:
        staging_directory.mkdir()
        write_model_files(model, staging_directory)
        # Serialized in memory, because torch.save reports a failed write without its errno.
        buffer = io.BytesIO()
        torch.save(training_state, buffer)
        (staging_directory / STATE_FILE).write_bytes(buffer.getvalue())
        metadata = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "run_id": run_id,
            "files": {path.name: compute_sha256(path) for path in sorted(staging_directory.iterdir())},
            "identity": asdict(identity),
        }
        (staging_directory / METADATA_FILE).write_text(json.dumps(metadata, indent=2), encoding="utf-8")
        for path in staging_directory.iterdir():
            fsync_file(path)
        for directory in list_checkpoints(output_dir):
            if get_checkpoint_step(directory) == step:
                remove_checkpoint(directory)
        return staging_directory.rename(_find_unused_path(output_dir, step))
    except OSError as error:
        shutil.rmtree(staging_directory, ignore_errors=True)
        raise InputError(
            f"{output_dir / f'checkpoint-{step}'}: could not be written ({error.strerror or error}). "
            "Earlier checkpoints are intact. Free disk space, then run again with --resume_from_checkpoint latest."
        ) from error

"""Atomic writes and file digests."""

import hashlib
import os
import secrets
from pathlib import Path


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`. A reader sees the old or the new content, never a partial file."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        temporary_path.write_bytes(content)
        fsync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)

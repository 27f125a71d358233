"""Reading zip and tar archives without extraction. No member name is ever used as an output path."""

import gzip
import posixpath
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from hf_sfod.data.files import MIB, ArchiveMember, File, is_hidden
from hf_sfod.errors import InputError

MAX_COMPRESSION_RATIO = 200  # about 40 for Sim10k's XML files, and about 1 for images


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz"))


@contextmanager
def _translate_archive_errors(location: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{location}: corrupt or incomplete archive ({cause}). Download it again.") from None


def _check_compression_ratio(path: Path, uncompressed_size: int) -> None:
    if uncompressed_size > MAX_COMPRESSION_RATIO * path.stat().st_size + 256 * MIB:
        raise InputError(
            f"{path}: it expands more than {MAX_COMPRESSION_RATIO} times. Extract it, and give the directory."
        )


def _open_seekable_tar(path: Path, temporary_directory: Path, stack: ExitStack) -> IO[bytes]:
    """Open a tar file. gzip has no random access, so it is first decompressed into an anonymous temporary file."""
    if path.suffix.lower() == ".tar":
        return stack.enter_context(path.open("rb"))
    tar_file = stack.enter_context(tempfile.TemporaryFile(dir=temporary_directory))  # noqa: SIM115
    with gzip.open(path) as gzip_file:
        while chunk := gzip_file.read(MIB):
            tar_file.write(chunk)
            _check_compression_ratio(path, tar_file.tell())
    tar_file.seek(0)
    return tar_file


def _read_member(open_member: Callable[[], Any], location: str) -> bytes:
    with _translate_archive_errors(location), open_member() as stream:
        return stream.read()


def list_archive(path: Path, temporary_directory: Path, stack: ExitStack) -> list[File]:
    """Return the regular, non-hidden files of an archive, which are readable until `stack` closes."""
    members: list[tuple[str, int, Callable[[], Any]]]
    with _translate_archive_errors(path):
        if path.suffix.lower() == ".zip":
            zip_file = stack.enter_context(zipfile.ZipFile(path))
            entries = [entry for entry in zip_file.infolist() if not entry.is_dir()]
            members = [(entry.filename, entry.file_size, partial(zip_file.open, entry)) for entry in entries]
        else:
            tar = tarfile.TarFile(fileobj=_open_seekable_tar(path, temporary_directory, stack))
            members = [(entry.name, entry.size, partial(tar.extractfile, entry)) for entry in tar if entry.isfile()]
    _check_compression_ratio(path, sum(size for _, size, _ in members))

    files = {}
    for raw_name, size, open_member in members:
        name = posixpath.normpath(raw_name.replace("\\", "/"))
        if PureWindowsPath(name).anchor or name.startswith("../"):
            raise InputError(f"{path}: the member {raw_name!r} points outside the archive. Do not use this archive.")
        if not any(map(is_hidden, name.split("/"))):
            location = f"{path}/{name}"
            files[name] = File(name, location, ArchiveMember(size, partial(_read_member, open_member, location)))
    return sorted(files.values())

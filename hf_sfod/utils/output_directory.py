"""Output directories: one writer at a time, and no file replaced or deleted unless the manifest lists it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hf_sfod.errors import InputError
from hf_sfod.utils.files import fsync_file
from hf_sfod.utils.manifest import MANIFEST_FILE, ManifestEntry, read_manifest, write_manifest

LOCK_FILE = ".hf_sfod.lock"
STAGING_PREFIX = ".hf_sfod-staging-"
# These files make a directory loadable, so they are moved in after the files that they refer to.
_COMMIT_LAST = ("README.md", "config.json", "run.json")


class OutputDirectory:
    """A locked output directory; see `open_output_directory`. File names are relative POSIX paths."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite

    def list_files(self, *roles: str) -> list[str]:
        """Return the existing files that the manifest lists under any of `roles`."""
        entries = read_manifest(self.path)
        return [name for name, entry in entries.items() if entry.role in roles and (self.path / name).is_file()]

    def find_files(self, subdirectory: str, pattern: str = "*") -> list[str]:
        """Return the files under `subdirectory` that match `pattern`, listed or not. Dotfiles are skipped."""
        paths = (self.path / subdirectory).rglob(pattern, case_sensitive=False)
        file_paths = (path for path in paths if not path.is_dir() and not path.name.startswith("."))
        return sorted(path.relative_to(self.path).as_posix() for path in file_paths)

    def _is_internal_directory(self, subdirectory: str | Path) -> bool:
        """Whether `subdirectory` is within this directory after resolving `..` and symbolic links."""
        return (self.path / subdirectory).resolve().is_relative_to(self.path.resolve())

    def check_writable(self, subdirectory: str | Path) -> None:
        """Raise `InputError` unless files can be created in `subdirectory`, which need not exist yet."""
        path = self.path / subdirectory
        if not self._is_internal_directory(subdirectory):
            raise InputError(f"{path}: this path or link leads out of {self.path}. Choose another --output_dir.")
        ancestor = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists(follow_symlinks=False))
        if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
            raise InputError(f"{ancestor}: this is not a writable directory. Choose another --output_dir.")

    def check_unmodified(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of `names` is listed and its content differs from the manifest's digest."""
        entries = read_manifest(self.path)
        for name in names:
            if name in entries and (self.path / name).exists() and not entries[name].matches_file(self.path / name):
                raise InputError(
                    f"{self.path}: {name} was edited after hf_sfod wrote it, so it is never replaced. "
                    "Move the file, or choose another --output_dir."
                )

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of `names` exists, unless the manifest lists it and `overwrite` is set."""
        names = list(names)
        for subdirectory in sorted({Path(name).parent for name in names}):
            self.check_writable(subdirectory)
        existing_names = [name for name in names if (self.path / name).exists(follow_symlinks=False)]
        entries = read_manifest(self.path)
        for name in existing_names:
            if name not in entries or (self.path / name).is_dir(follow_symlinks=False):
                raise InputError(
                    f"{self.path}: {name} already exists and is not listed in {MANIFEST_FILE}, so it is never "
                    "replaced. Move the file, or choose another --output_dir."
                )
        if existing_names and not self.overwrite:
            raise InputError(
                f"{self.path}: {existing_names[0]} already exists. "
                "Choose another --output_dir, or pass --overwrite_output_dir."
            )

    def register_files(self, names: Iterable[str], role: str) -> None:
        """Add existing files to the manifest: files written in place, or by a version that wrote no manifest."""
        paths = {name: self.path / name for name in names}
        entries = {name: ManifestEntry.from_file(path, role) for name, path in paths.items() if path.is_file()}
        if entries:
            write_manifest(self.path, read_manifest(self.path) | entries)

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete those of `names` that the manifest lists, and the subdirectories that this leaves empty."""
        entries = read_manifest(self.path)
        listed_names = [name for name in names if name in entries]
        for name in listed_names:
            entries.pop(name, None)
            if self._is_internal_directory(Path(name).parent) and (self.path / name).is_file():
                (self.path / name).unlink()
                _remove_empty_directories(self.path / parent for parent in Path(name).parents[:-1])
        if listed_names:
            write_manifest(self.path, entries)

    @contextmanager
    def stage_files(self, role: str, *, remove_stale: bool = False) -> Iterator[Path]:
        """Yield a temporary directory whose files are moved into this one if the block succeeds.

        Args:
            role: recorded in the manifest for each file.
            remove_stale: also delete the earlier files of `role` that the block did not write again.
        """
        try:
            with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=self.path) as staging_name:
                yield Path(staging_name)
                self._commit_files(Path(staging_name), role, remove_stale)
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot write the {role} files ({error.strerror or error}). "
                "Check the free space and the permissions, then run the command again."
            ) from error

    def _commit_files(self, staging_directory: Path, role: str, remove_stale: bool) -> None:
        paths = [path for path in staging_directory.rglob("*") if path.is_file()]
        staged_paths = {path.relative_to(staging_directory).as_posix(): path for path in paths}
        staged_paths.pop(MANIFEST_FILE, None)
        stale_names = [name for name in self.list_files(role) if name not in staged_paths] if remove_stale else []
        self.check_replaceable([*staged_paths, *stale_names])

        # The manifest is written first, so that an interrupted commit can be repeated with `overwrite`.
        entries = {name: ManifestEntry.from_file(path, role) for name, path in staged_paths.items()}
        previous_entries = read_manifest(self.path)
        write_manifest(self.path, previous_entries | entries)
        created_names: list[str] = []
        try:
            for name in sorted(staged_paths, key=lambda name: (name in _COMMIT_LAST, name)):
                destination = self.path / name
                destination.parent.mkdir(parents=True, exist_ok=True)
                if destination.exists():  # a power failure must not lose both versions
                    fsync_file(staged_paths[name])
                else:
                    created_names.append(name)
                staged_paths[name].replace(destination)
        except BaseException:
            # Roll back: new files would block a retry, and files that were not replaced would appear edited.
            self.remove_files(created_names)
            replaced_names = {name for name, path in staged_paths.items() if not path.exists()} - set(created_names)
            write_manifest(self.path, previous_entries | {name: entries[name] for name in replaced_names})
            raise
        self.remove_files(stale_names)


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    """Remove `directories` in order, up to the first that is not empty."""
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


@contextmanager
def open_output_directory(path: str | Path, overwrite: bool = False) -> Iterator[OutputDirectory]:
    """Create and lock an output directory, or raise `InputError` if it is unwritable or another process holds it.

    The lock is reentrant within a thread, and the operating system releases it when the process dies. A directory
    that was created here and is still empty at the end is removed again.

    Args:
        overwrite: whether the files that the manifest lists may be replaced.
    """
    path = Path(path).expanduser()
    if path.is_file():
        raise InputError(f"{path}: this is a file. Give a directory as --output_dir.")
    created_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):  # a lock file left by a killed process could still be opened
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        lock = FileLock(path.resolve() / LOCK_FILE, timeout=0, is_singleton=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{path}: another process is writing to this directory. Wait for it, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path}: cannot write to this directory ({error.strerror or error}). Choose another --output_dir."
        ) from error
    is_outermost = lock.lock_counter == 1
    try:
        if is_outermost:
            for staging_directory in path.glob(f"{STAGING_PREFIX}*"):  # left by a killed process
                shutil.rmtree(staging_directory, ignore_errors=True)
        yield OutputDirectory(path, overwrite)
    finally:
        if is_outermost:
            with suppress(OSError):
                (path / LOCK_FILE).unlink()
        lock.release()
        _remove_empty_directories(created_directories)

"""A reader for pickles and `torch.save` files that never imports or calls a global that the file names."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

LEGACY_TORCH_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
# `torch.save` does not compress, but an archive that was recompressed may be slightly smaller than its content.
MAX_COMPRESSION_RATIO = 4


class _Placeholder(dict):
    """Replaces each class, function and instance that is not in `_ALLOWED_GLOBALS`, and ignores its arguments.

    It retains dict items, so that tensors in a dict subclass remain readable.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any, **kwargs: Any) -> _Placeholder:
        return _Placeholder()

    def __setstate__(self, state: Any) -> None: ...

    def extend(self, items: Any) -> None: ...

    def add(self, item: Any) -> None: ...


def _rebuild_array(buffer: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any, *_: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype).reshape(shape, order=order)


def _rebuild_tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Any:
    return Tensor.as_strided(storage, shape, strides, offset) if isinstance(storage, Tensor) else _Placeholder()


_ALLOWED_GLOBALS: dict[str, Any] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # pickle protocol 2 stores bytes as text
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.numeric._frombuffer": _rebuild_array,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    **{
        f"torch.{type_name}Storage": getattr(torch, type_name.lower())
        for type_name in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Bool")
    },
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only `_ALLOWED_GLOBALS`, and allocates uninitialized `storages` for the caller to fill."""

    def __init__(self, file: Any, max_storage_bytes: int = 0) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 stored an array's bytes in a `str`
        self.remaining_bytes = max_storage_bytes
        self.storages: dict[str, Tensor] = {}
        self.skipped_globals: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if qualified_name in _ALLOWED_GLOBALS:
            return _ALLOWED_GLOBALS[qualified_name]
        self.skipped_globals.append(qualified_name)
        return _Placeholder

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] != "storage" or not isinstance(persistent_id[1], torch.dtype):
            return _Placeholder  # a storage of an unsupported dtype or, in the legacy format, an nn.Module class
        _, dtype, key, _, element_count, *view_metadata = persistent_id
        if any(view_metadata):
            raise pickle.UnpicklingError("storage views, from before torch 0.4, are not supported")
        if key not in self.storages:
            storage_bytes = element_count * dtype.itemsize
            if storage_bytes > self.remaining_bytes:
                raise EOFError("the storages are larger than the file")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
            self.remaining_bytes -= storage_bytes
        return self.storages[key]


def _fill_storage(storage: Tensor, read_into: Callable[[Any], int]) -> None:
    buffer = storage.view(torch.uint8).numpy()
    if read_into(buffer) < len(buffer):
        raise EOFError("a storage is truncated")


def _load_legacy_torch_file(file: BinaryIO, file_size: int) -> tuple[Any, list[str]]:
    """Read the format of torch before 1.6, from after its magic number.

    Four pickles follow: the format version, the system information, the content and the order of the storage keys.
    Each storage then has an 8-byte element count and its data.
    """
    _RestrictedUnpickler(file).load()
    _RestrictedUnpickler(file).load()
    unpickler = _RestrictedUnpickler(file, file_size)
    content = unpickler.load()
    for key in _RestrictedUnpickler(file).load():
        file.read(8)
        _fill_storage(unpickler.storages.pop(key), file.readinto)  # type: ignore[attr-defined]
    if unpickler.storages:
        raise EOFError("a storage is missing")
    return content, unpickler.skipped_globals


def _load_torch_archive(file: BinaryIO, file_size: int) -> tuple[Any, list[str]]:
    """Read the ZIP format of torch 1.6 and later: `<root>/data.pkl`, and `<root>/data/<key>` for each storage."""
    with zipfile.ZipFile(file) as archive:
        content_size = sum(entry.file_size for entry in archive.infolist())
        if content_size > MAX_COMPRESSION_RATIO * file_size:
            raise zipfile.BadZipFile(f"the compression ratio is above {MAX_COMPRESSION_RATIO}")
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as pickle_file:
            unpickler = _RestrictedUnpickler(pickle_file, content_size)
            content = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{root}/data/{key}") as storage_file:
                _fill_storage(storage, storage_file.readinto)  # type: ignore[attr-defined]
    return content, unpickler.skipped_globals


def load_pickled_data(path: Path) -> tuple[Any, list[str]]:
    """Return the content of a pickle or a `torch.save` file, and the names of the globals that were skipped.

    Tensors, arrays and built-in containers are rebuilt. Any other object becomes an inert placeholder.
    """
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if file.peek().startswith(b"PK"):
            return _load_torch_archive(file, file_size)
        unpickler = _RestrictedUnpickler(file)
        content = unpickler.load()
        if isinstance(content, int) and content == LEGACY_TORCH_MAGIC_NUMBER:
            return _load_legacy_torch_file(file, file_size)
        return content, unpickler.skipped_globals

"""Decoding and validation of images. Pixels, sizes and boxes all refer to the image after its EXIF orientation."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import Dataset, DownloadConfig, IterableDataset
from datasets.utils.file_utils import xopen
from PIL import Image, ImageFile, TiffImagePlugin
from torch import Tensor

from hf_sfod.errors import InputError
from hf_sfod.utils.image import IMAGE_FORMATS, read_orientation, to_upright_rgb

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 2**30
# HEIC has no decoder. Its suffixes are listed so that such files raise an error instead of being skipped.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .mpo .png .bmp .webp .tif .tiff .gif .ppm .pgm .jp2 .avif .heic .heif".split()  # noqa: SIM905
)

Cell = dict[str, Any]
"""An undecoded value of a `datasets.Image` column: `{"bytes": ..., "path": ...}`."""


class Header(NamedTuple):
    """An image's upright size, and the EXIF orientation (1-8) of its stored pixels."""

    width: int
    height: int
    orientation: int


class ResizedImage(NamedTuple):
    pixels: Tensor  # (3, height, width)
    original_size: tuple[int, int]  # upright height and width, before resizing


def _open_stream(cell: Cell) -> IO[bytes]:
    if cell.get("bytes") is not None:
        return io.BytesIO(cell["bytes"])
    if "://" in cell["path"]:
        return xopen(cell["path"], "rb", download_config=DownloadConfig())
    return open(cell["path"], "rb")  # noqa: PTH123 (constructing a Path costs as much as opening the file)


@contextmanager
def open_image_file(cell: Cell | None, name: str) -> Iterator[tuple[ImageFile.ImageFile, IO[bytes]]]:
    """Yield the undecoded image and its stream. Any exception in the block is raised as an `InputError`."""
    if cell is None:
        raise InputError(f"{name}: this row has no image. Remove the row.")
    name = cell["path"] if cell.get("bytes") is None else name or cell.get("path") or "an image"
    try:
        with _open_stream(cell) as stream:
            if not stream.read(1):
                raise OSError("the file is empty")
            image = Image.open(stream, formats=IMAGE_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, stream
    except Image.DecompressionBombError:
        raise InputError(f"{name}: more than {MAX_PIXELS:,} pixels. Downscale or tile the image.") from None
    except Image.UnidentifiedImageError:
        raise InputError(
            f"{name}: corrupt, not an image, or in an unsupported format such as HEIC, float64 TIFF or float RGB TIFF. "
            "Convert it to PNG or JPEG, or remove it."
        ) from None
    except Exception as error:  # decoders raise many exception types on corrupt files
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name}: cannot read this image ({cause}). Replace or remove it.") from None


def open_image(cell: Cell, name: str = "") -> Image.Image:
    """Decode a row's `image` to upright 8-bit RGB. `name` identifies it in errors if `cell` contains bytes."""
    with open_image_file(cell, name) as (image, _):
        return to_upright_rgb(image)


def load_resized_image(row: Mapping[str, Any], to_tensor: Callable[[Image.Image], Tensor]) -> ResizedImage:
    """Decode a dataset row's image and convert it to a model input.

    Args:
        row: has `image` and `file_name`.
        to_tensor: resizes an RGB image, such as `FasterRcnnImageProcessor.to_tensor`.
    """
    image = open_image(row["image"], row["file_name"])
    return ResizedImage(to_tensor(image), (image.height, image.width))


def read_id_mask(cell: Cell, name: str) -> np.ndarray:
    """Return the `(height, width)` integer values of a segmentation mask, without intensity scaling."""
    with open_image_file(cell, name) as (image, _):
        if len(image.getbands()) > 1:
            raise OSError(f"expected one channel of ids, but the mode is {image.mode}")
        return np.asarray(image)


def _read_header(image: Image.Image) -> Header:
    orientation = read_orientation(image)
    is_transposed = orientation >= 5
    width, height = image.size[::-1] if is_transposed else image.size
    return Header(width, height, orientation)


def read_image_size(cell: Cell, name: str = "") -> tuple[int, int]:
    """Return the upright height and width from the image's header, without decoding or validating its pixels."""
    with open_image_file(cell, name) as (image, _):
        header = _read_header(image)
    return header.height, header.width


def _has_valid_trailer(image: Image.Image, stream: IO[bytes]) -> bool:
    """Whether the file ends as its format specifies. False for formats without such a check."""
    stream.seek(0)
    first_bytes = stream.read(8)
    file_size = stream.seek(0, io.SEEK_END)
    stream.seek(max(file_size - 8, 0))
    last_bytes = stream.read()
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        offsets = image.tag_v2.get(TiffImagePlugin.STRIPOFFSETS, ())
        byte_counts = image.tag_v2.get(TiffImagePlugin.STRIPBYTECOUNTS, ())
        data_end = max((offset + byte_count for offset, byte_count in zip(offsets, byte_counts)), default=0)
        return 0 < data_end <= file_size
    match image.format:
        case "JPEG" | "MPO" | "JPEG2000":
            return last_bytes.endswith(b"\xff\xd9")
        case "PNG":
            return last_bytes.startswith(b"IEND")
        case "WEBP":
            return int.from_bytes(first_bytes[4:8], "little") + 8 == file_size
        case "BMP":
            return int.from_bytes(first_bytes[2:6], "little") == file_size
    return False


def inspect_image(cell: Cell, name: str = "") -> Header:
    """Read an image's header and check for truncation. The pixels are decoded only if the trailer is invalid."""
    with open_image_file(cell, name) as (image, stream):
        header = _read_header(image)
        if not _has_valid_trailer(image, stream):
            image.load()
    return header


def iterate_arrow_batches(dataset: Dataset, columns: list[str]) -> Iterator[pa.Table]:
    """Iterate over `columns` in small batches, which stay memory-mapped until they are read."""
    return dataset.select_columns(columns).with_format("arrow").iter(batch_size=64)


def check_images(dataset: Dataset | IterableDataset) -> None:
    """Raise `InputError` for the first corrupt, truncated, empty or oversized image. Streams are not checked."""
    if isinstance(dataset, IterableDataset):
        return
    for batch in iterate_arrow_batches(dataset, ["image", "file_name"]):
        for cell, name in zip(batch["image"].to_pylist(), batch["file_name"].to_pylist()):
            inspect_image(cell, name)

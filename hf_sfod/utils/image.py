"""Conversion of images of any bit depth and EXIF orientation to upright 8-bit RGB."""

import io
import re
import sys
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from hf_sfod.utils.intensity import scale_to_uint8

# An explicit list, because Pillow would pass a PostScript file to an interpreter, whatever its suffix.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|R|G|B|A|LA);16[BLN]")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def to_float_image(image: torch.Tensor) -> torch.Tensor:
    """Return a uint8 image as floats from 0 to 1, and a float image unchanged."""
    return image / 255 if image.dtype == torch.uint8 else image


def _get_raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _decode_with_raw_modes(content: bytes, raw_modes: list[str]) -> np.ndarray:
    """Decode an image file with one raw mode per tile in place of those that its header implies."""
    image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
    image.tile = [
        tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *(tile.args or ())[1:]))
        for tile, raw_mode in zip(image.tile, raw_modes, strict=True)
    ]
    return np.asarray(image)


def _read_from_start(stream: IO[bytes]) -> bytes:
    stream.seek(0)
    return stream.read()


def _decode_16_bit_color(image: Image.Image) -> np.ndarray | None:
    """Return the uint16 samples of a 16-bit color file that is not loaded yet, or None for any other image.

    Pillow has no such mode and keeps only the high byte of each sample. A second pass with the opposite byte order
    gives the low byte. `image` stays unloaded, so the result is the same on every call.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None or image.tell() > 0:
        return None
    first_tile: Any = image.tile[0]
    if first_tile.codec_name == "ppm" and first_tile.args == ("RGB", 65535):
        sample_count = image.height * image.width * 3
        samples = np.frombuffer(_read_from_start(image.fp), ">u2", sample_count, first_tile.offset)
        return samples.reshape(image.height, image.width, 3)
    if image.format not in ("PNG", "TIFF"):
        return None
    raw_modes = [_get_raw_mode(tile) for tile in image.tile]
    if not all(map(_COLOR_16_BIT_RAW_MODE.fullmatch, raw_modes)):
        return None

    content = _read_from_start(image.fp)
    if raw_modes == ["LA;16B"]:  # the four bytes of a pixel are gray and alpha, big-endian
        return _decode_with_raw_modes(content, ["RGBA"]).view(">u2")[..., 0]
    swapped_modes = [raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]] for raw_mode in raw_modes]
    high_bytes = _decode_with_raw_modes(content, raw_modes)[..., :3]
    low_bytes = _decode_with_raw_modes(content, swapped_modes)[..., :3]
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def array_to_rgb(pixels: np.ndarray) -> Image.Image:
    """Convert an array of any numeric dtype to 8-bit RGB, without its alpha channel.

    Args:
        pixels: `(height, width)`, or `(height, width, channels)` with 1 to 4 channels.
    """
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
    return Image.fromarray(scale_to_uint8(pixels)).convert("RGB")


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB. Deeper images are scaled by `scale_to_uint8`; Pillow would clip or truncate them."""
    if image.mode.startswith("I") or image.mode == "F":
        return array_to_rgb(np.asarray(image))
    samples = _decode_16_bit_color(image)
    return image.convert("RGB") if samples is None else array_to_rgb(samples)


def _read_trailing_png_metadata(stream: IO[bytes], pixel_offset: int) -> dict[Any, Any]:
    """Parse the metadata chunks that follow the first IDAT chunk, seeking past the pixel data."""
    png = PngImagePlugin.PngStream(stream)
    stream.seek(pixel_offset - 8)  # the chunk's length and type
    chunk_type = b"IDAT"
    while chunk_type != b"IEND":
        chunk_type, offset, length = png.read()
        if chunk_type in _PNG_METADATA_CHUNKS:
            png.call(chunk_type, offset, length)
        stream.seek(offset + length + 4)  # past the CRC
    return png.im_info


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation (1-8) that remains to be applied to `image`, without decoding its pixels."""
    if image.format == "TIFF":  # Pillow's decoder applies it
        return 1
    # Invalid metadata raises many exception types. Viewers display such an image as it is stored.
    with suppress(Exception):
        if isinstance(image, PngImagePlugin.PngImageFile) and image.tile and image.fp and "exif" not in image.info:
            image.info.update(_read_trailing_png_metadata(image.fp, image.tile[0].offset))
    with suppress(Exception):
        # The base method, because the PNG override decodes the pixels.
        orientation = Image.Image.getexif(image)[ExifTags.Base.Orientation]
        if orientation in _TRANSPOSE_BY_ORIENTATION:
            return int(orientation)
    return 1


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Return a new 8-bit RGB image with the EXIF orientation applied, and without metadata."""
    orientation = read_orientation(image)
    rgb_image = to_rgb(image)
    rgb_image.info.clear()  # otherwise the next reader would apply the orientation again
    return rgb_image if orientation == 1 else rgb_image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])

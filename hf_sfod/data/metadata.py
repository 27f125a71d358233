"""Lossless removal of image metadata, such as GPS coordinates, author, comments and thumbnails.

Only an allowlist of each format's segments is copied: pixel data, color information and the EXIF orientation.
"""

import io
import re
import struct
import zlib

from PIL import ExifTags, Image, TiffImagePlugin

from hf_sfod.data.images import open_image_file
from hf_sfod.utils.image import read_orientation

_EXIF_PREFIX = b"Exif\0\0"

_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # not byte stuffing, a restart marker or padding
_JPEG_APP0, _JPEG_APP1, _JPEG_APP15, _JPEG_COMMENT, _JPEG_SCAN, _JPEG_END = 0xE0, 0xE1, 0xEF, 0xFE, 0xDA, 0xD9
_JPEG_COLOR_SEGMENTS = {0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}

_PNG_CHUNKS = frozenset(b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP cICP sBIT acTL fcTL fdAT".split())

_WEBP_CHUNKS = frozenset((b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"ANIM", b"ANMF"))
_WEBP_EXIF_FLAG, _WEBP_XMP_FLAG = 0x08, 0x04

_TIFF_TAGS = (
    *(256, 257, 258, 259, 262, 266, 274, 277, 278, 284),  # size, samples, compression and orientation
    *(292, 293, 317, 322, 323, 347),  # codec parameters and tile size
    *(320, 332, 338, 339, 529, 530, 531, 532, 34675),  # palette, sample format and color space
)
_TIFF_OLD_JPEG_COMPRESSION = 6
_TIFF_LONG = 4


def _encode_orientation(orientation: int) -> bytes:
    """Return EXIF data, without its prefix, that has only the orientation tag."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes().removeprefix(_EXIF_PREFIX)


def _build_jpeg_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def _strip_jpeg(content: bytes, orientation: int) -> bytes:
    """Copy the first image's coding segments. Data after it, such as further MPO frames or a video, is dropped."""
    jfif_segment = b""
    segments = []
    match = _JPEG_MARKER.search(content, 2)
    while match and (marker := match[0][1]) != _JPEG_END:
        payload_start = match.end() + 2
        payload_end = match.end() + int.from_bytes(content[match.end() : payload_start])
        payload = content[payload_start:payload_end]
        next_match = _JPEG_MARKER.search(content, payload_end)
        if marker == _JPEG_SCAN:  # entropy-coded data follows, up to the next marker
            segments.append(content[match.start() : next_match.start() if next_match else None])
        elif marker == _JPEG_APP0 and payload.startswith(b"JFIF\0"):
            jfif_segment = _build_jpeg_segment(marker, payload[:12] + b"\0\0")  # a thumbnail of size 0
        else:
            is_metadata = _JPEG_APP0 <= marker <= _JPEG_APP15 or marker == _JPEG_COMMENT
            is_color = marker in _JPEG_COLOR_SEGMENTS and payload.startswith(_JPEG_COLOR_SEGMENTS[marker])
            if is_color or not is_metadata:
                segments.append(_build_jpeg_segment(marker, payload))
        match = next_match
    if orientation != 1:
        segments.insert(0, _build_jpeg_segment(_JPEG_APP1, _EXIF_PREFIX + _encode_orientation(orientation)))
    return b"".join([b"\xff\xd8", jfif_segment, *segments, b"\xff\xd9"])


def _strip_png(content: bytes, orientation: int) -> bytes:
    chunks = []
    offset, chunk_type = 8, b""
    while chunk_type != b"IEND" and offset + 8 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        end = offset + length + 12  # with the length, the type and the CRC
        if chunk_type in _PNG_CHUNKS:
            chunks.append(content[offset:end])
        offset = end
    if orientation != 1:
        exif = _encode_orientation(orientation)
        chunks.insert(1, struct.pack(">I4s", len(exif), b"eXIf") + exif + zlib.crc32(b"eXIf" + exif).to_bytes(4))
    return content[:8] + b"".join(chunks)


def _build_riff_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    return struct.pack("<4sI", chunk_type, len(payload)) + payload + b"\0" * (len(payload) % 2)


def _strip_webp(content: bytes, orientation: int) -> bytes:
    chunks = []
    offset = 12
    end = min(len(content), int.from_bytes(content[4:8], "little") + 8)
    while offset + 8 <= end:
        chunk_type, length = struct.unpack_from("<4sI", content, offset)
        payload = bytearray(content[offset + 8 : offset + 8 + length])
        if chunk_type == b"VP8X":
            payload[0] &= ~(_WEBP_EXIF_FLAG | _WEBP_XMP_FLAG)
            payload[0] |= _WEBP_EXIF_FLAG if orientation != 1 else 0
        if chunk_type in _WEBP_CHUNKS:
            chunks.append(_build_riff_chunk(chunk_type, bytes(payload)))
        offset += 8 + length + length % 2
    if orientation != 1:
        chunks.append(_build_riff_chunk(b"EXIF", _encode_orientation(orientation)))
    return _build_riff_chunk(b"RIFF", b"WEBP" + b"".join(chunks))


def _strip_tiff(content: bytes, image: TiffImagePlugin.TiffImageFile) -> bytes:
    """Rebuild the first page from its compressed strips or tiles and the tags that are needed to decode them."""
    tags = image.tag_v2
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=tags.prefix)
    for tag in _TIFF_TAGS:
        if tag in tags:
            directory[tag] = tags[tag]
    if orientation := image.getexif().get(ExifTags.Base.Orientation):  # Pillow also reads it from the XMP packet
        directory[ExifTags.Base.Orientation] = orientation

    is_tiled = TiffImagePlugin.TILEOFFSETS in tags
    offset_tag = TiffImagePlugin.TILEOFFSETS if is_tiled else TiffImagePlugin.STRIPOFFSETS
    byte_count_tag = TiffImagePlugin.TILEBYTECOUNTS if is_tiled else TiffImagePlugin.STRIPBYTECOUNTS
    # Blocks may overlap or repeat, so each distinct one is copied once and the total is checked.
    extents = list(zip(tags[offset_tag], tags[byte_count_tag], strict=True))
    new_offsets, data = {}, bytearray()
    for offset, byte_count in dict.fromkeys(extents):
        new_offsets[offset, byte_count] = len(data)
        data += content[offset : offset + byte_count]
        if len(data) > len(content):
            raise OSError("its strips or tiles overlap")
    directory.tagtype[offset_tag] = directory.tagtype[byte_count_tag] = _TIFF_LONG
    directory[byte_count_tag] = tags[byte_count_tag]
    directory[offset_tag] = tuple(new_offsets[extent] for extent in extents)
    if is_tiled:  # Pillow adds the length of the directory to strip offsets, but not to tile offsets
        data_offset = 8 + len(directory.tobytes(8))
        directory[offset_tag] = tuple(data_offset + new_offsets[extent] for extent in extents)
    output = io.BytesIO()
    directory.save(output)
    return output.getvalue() + data


def _strip_ppm(content: bytes, header_length: int) -> bytes:
    return re.sub(rb"#[^\r\n]*[\r\n]", b"", content[:header_length]) + content[header_length:]


def _encode_png(image: Image.Image, orientation: int) -> bytes:
    """Store the decoded pixels as PNG, for containers whose metadata is not removed directly."""
    output = io.BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "PA") else image).save(output, "PNG")
    return _strip_png(output.getvalue(), orientation)


def strip_metadata(content: bytes, name: str) -> bytes:
    """Return an image file that decodes to the same pixels as `content`, without metadata other than the orientation.

    Args:
        name: identifies the image in error messages.
    """
    with open_image_file({"bytes": content}, name) as (image, _):
        orientation = read_orientation(image)
        match image.format:
            case "JPEG" | "MPO":
                return _strip_jpeg(content, orientation)
            case "PNG":
                return _strip_png(content, orientation)
            case "WEBP":
                return _strip_webp(content, orientation)
            case "PPM":
                return _strip_ppm(content, image.tile[0].offset)
            case "BMP":
                return content
            case "AVIF" if not image.info.keys() & {"exif", "xmp"}:
                return content
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            compression = image.tag_v2.get(TiffImagePlugin.COMPRESSION)
            if compression != _TIFF_OLD_JPEG_COMPRESSION:
                return _strip_tiff(content, image)
        return _encode_png(image, orientation)

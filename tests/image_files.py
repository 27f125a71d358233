"""Encoders for image files that Pillow cannot write."""

import struct
import zlib

from PIL import Image

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_TRAILER_LENGTH = 12


def build_png_chunk(chunk_type, payload):
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def append_png_chunk(content, chunk_type, payload):
    """Insert a chunk between the pixel data and IEND."""
    return content[:-PNG_TRAILER_LENGTH] + build_png_chunk(chunk_type, payload) + content[-PNG_TRAILER_LENGTH:]


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def encode_16_bit_png(samples):
    """Encode `(height, width, channels)` samples: gray and alpha, RGB or RGBA."""
    height, width, channel_count = samples.shape
    color_type = {2: 4, 3: 2, 4: 6}[channel_count]
    header = struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0)
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(scanlines)), (b"IEND", b"")]
    return PNG_SIGNATURE + b"".join(build_png_chunk(*chunk) for chunk in chunks)


def encode_16_bit_tiff(samples, byte_order="<", compressed=False, tiled=False, trailing_bytes=b""):
    """Encode `(height, width, 3)` samples as one strip or one tile. A tile's edges must be multiples of 16."""
    height, width, _ = samples.shape
    data = samples.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if compressed else data
    data += b"\0" * (len(data) % 2)
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 277: 3}
    tags |= {322: width, 323: height, 324: 8, 325: len(data)} if tiled else {273: 8, 278: height, 279: len(data)}
    entries = [struct.pack(f"{byte_order}HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags)]
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{byte_order}H", len(entries)) + b"".join(entries) + bytes(4) + trailing_bytes


def encode_16_bit_ppm(samples):
    height, width, _ = samples.shape
    return f"P6\n{width} {height}\n65535\n".encode() + samples.astype(">u2").tobytes()

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from datasets import Image as ImageFeature
from image_files import append_png_chunk, build_exif
from PIL import Image, ImageOps
from synthetic_datasets import build_voc_xml, encode_image, generate_image_file

from hf_sfod import FasterRcnnImageProcessor
from hf_sfod.data import check_images, load_images, load_labelled, open_image
from hf_sfod.data.images import inspect_image, load_resized_image, read_image_size
from hf_sfod.errors import InputError

NOISE = np.random.default_rng(0).integers(0, 255, (40, 60, 3), dtype=np.uint8)


def encode_with_orientation(pixels, orientation, format="PNG"):
    return encode_image(pixels, format, exif=build_exif(orientation))


@pytest.mark.parametrize(
    ("mode", "color", "format", "expected"),
    [
        ("L", 77, "PNG", (77, 77, 77)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("I;16B", 100 * 257, "TIFF", (100, 100, 100)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("P", (10, 20, 30), "PNG", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 128), "PNG", (10, 20, 30)),
        ("CMYK", (255, 0, 255, 0), "JPEG", (0, 255, 0)),
    ],
)
def test_open_image_converts_every_mode_to_rgb(mode, color, format, expected):
    stream = io.BytesIO()
    Image.new(mode, (8, 8), color).save(stream, format)
    image = open_image({"bytes": stream.getvalue(), "path": None})
    assert (image.mode, image.getpixel((3, 3))) == ("RGB", expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_open_image_applies_orientation_like_datasets(orientation, format, write_dataset):
    files = {
        f"a.{format}": encode_with_orientation(NOISE, orientation, format),
        "a.xml": build_voc_xml([("car", 1, 1, 5, 5)], 0, 0),
    }
    (row,) = load_labelled(write_dataset([], files))
    image = open_image(row["image"])
    np.testing.assert_array_equal(image, ImageFeature().decode_example({"bytes": files[f"a.{format}"], "path": None}))
    assert (row["width"], row["height"]) == image.size == ImageOps.exif_transpose(image).size
    assert read_image_size(row["image"]) == (image.height, image.width)


@pytest.mark.parametrize("chunk_type", [b"eXIf", b"tEXt"])
def test_inspect_image_reads_png_orientation_after_pixel_data_without_decoding(chunk_type, monkeypatch):
    exif = build_exif(6).tobytes()
    payloads = {b"eXIf": exif[6:], b"tEXt": f"Raw profile type exif\0\nexif\n{len(exif)}\n{exif.hex()}".encode()}
    cell = {"bytes": append_png_chunk(encode_image(NOISE), chunk_type, payloads[chunk_type])}
    np.testing.assert_array_equal(open_image(cell), np.rot90(NOISE, -1))
    monkeypatch.delattr(Image.Image, "load")
    assert inspect_image(cell) == (40, 60, 6)


def test_load_resized_image_returns_upright_original_size():
    row = {"image": {"bytes": encode_with_orientation(NOISE, 6)}, "file_name": "a.png"}
    pixels, original_size = load_resized_image(row, FasterRcnnImageProcessor(20).to_tensor)
    assert (pixels.shape, original_size) == ((3, 30, 20), (60, 40))


def test_open_image_leaves_warning_filters_unchanged_while_decoding(monkeypatch):
    expected_filters, filters_while_decoding = list(warnings.filters), []
    cell, original_open = {"bytes": encode_image(NOISE)}, Image.open

    def record_filters(*args, **kwargs):
        filters_while_decoding.append(list(warnings.filters))
        return original_open(*args, **kwargs)

    monkeypatch.setattr(Image, "open", record_filters)
    open_image(cell)
    assert filters_while_decoding == [expected_filters]


@pytest.mark.parametrize("orientation", range(5, 9))
def test_load_labelled_rotates_boxes_annotated_on_stored_pixels(orientation, write_dataset):
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[5:15, 10:30] = 255
    files = {
        "a.png": encode_with_orientation(pixels, orientation),
        "a.xml": build_voc_xml([("car", 11, 6, 30, 15)], 60, 40),
    }
    (row,) = load_labelled(write_dataset([], files))
    ((x, y, width, height),) = row["objects"]["bbox"]
    assert open_image(row["image"]).getbbox() == (x, y, x + width, y + height)


def build_png_with_header_size(width, height):
    content = bytearray(generate_image_file("a.png"))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


INVALID_IMAGES = {
    "empty.jpg": (b"", "the file is empty"),
    "text.jpg": (b"<html>not found</html>", "not an image"),
    "script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "not an image"),
    "large.png": (build_png_with_header_size(13_000, 12_000), "more than 150,000,000 pixels"),
    "huge.png": (build_png_with_header_size(90_000, 90_000), "more than 150,000,000 pixels"),
    **{
        f"truncated.{format}": (encode_image(NOISE, format)[:-300], "")
        for format in ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
    },
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", INVALID_IMAGES)
def test_check_images_and_open_image_name_invalid_file(name, write_dataset):
    content, cause = INVALID_IMAGES[name]
    dataset = load_images(write_dataset(["a.jpg"], {name: content}))
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        check_images(dataset)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        open_image({"bytes": content, "path": None}, name)
    assert check_images(dataset.to_iterable_dataset()) is None


def test_check_images_decodes_only_files_with_invalid_trailer(write_dataset, monkeypatch):
    files = {f"a.{format}": encode_image(NOISE, format) for format in ("JPEG", "PNG", "BMP", "TIFF", "WEBP")}
    dataset = load_images(write_dataset([], files | {"motion_photo.jpg": encode_image(NOISE, "JPEG") + b"video"}))
    decoded_formats, original_load = [], Image.Image.load
    monkeypatch.setattr(Image.Image, "load", lambda image: decoded_formats.append(image.format) or original_load(image))
    check_images(dataset)
    assert set(decoded_formats) == {"JPEG"}
    decoded_formats.clear()
    check_images(dataset.select(range(5)))
    assert not decoded_formats

import io

import numpy as np
import pytest
from image_files import append_png_chunk, build_exif, encode_16_bit_png, encode_16_bit_tiff
from PIL import ExifTags, Image, ImageCms
from synthetic_datasets import encode_image, write_files

from hf_sfod.data import load_images, open_image, prepare
from hf_sfod.data.metadata import strip_metadata

SECRET = b"Jane Doe"
XMP = b"<x:xmpmeta><dc:creator>" + SECRET + b"</dc:creator></x:xmpmeta>"
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
DEEP_PIXELS = PIXELS.astype(np.uint16) * 16


def build_private_exif(orientation=6):
    exif = build_exif(orientation)
    exif[ExifTags.Base.Artist] = SECRET.decode()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSMapDatum: SECRET.decode()}
    return exif.tobytes()


EXIF = build_private_exif()
TIFF_OPTIONS = {"exif": build_exif(6), "artist": SECRET.decode()}
IMAGE_FILES = {
    "baseline.jpg": encode_image(PIXELS, "JPEG", exif=EXIF, xmp=XMP, comment=SECRET, restart_marker_blocks=1) + SECRET,
    "progressive.jpg": encode_image(PIXELS, "JPEG", exif=build_private_exif(1), progressive=True),
    "rgb.jpg": encode_image(PIXELS, "JPEG", exif=EXIF, keep_rgb=True),
    "stereo.mpo": encode_image(PIXELS, "MPO", exif=EXIF, save_all=True, append_images=[Image.fromarray(PIXELS)]),
    "exif.png": encode_image(PIXELS, "PNG", exif=EXIF),
    "trailing_exif.png": append_png_chunk(encode_image(PIXELS), b"eXIf", EXIF[6:]) + SECRET,
    "16_bit.png": append_png_chunk(encode_16_bit_png(DEEP_PIXELS), b"tEXt", b"Author\0" + SECRET),
    "rotated.webp": encode_image(PIXELS, "WEBP", exif=EXIF, xmp=XMP),
    "lossless.webp": encode_image(PIXELS, "WEBP", exif=build_private_exif(1), lossless=True),
    "raw.tif": encode_image(PIXELS, "TIFF", exif=EXIF),
    "lzw.tif": encode_image(PIXELS, "TIFF", compression="tiff_lzw", strip_size=1000, **TIFF_OPTIONS),
    "jpeg.tif": encode_image(PIXELS, "TIFF", compression="jpeg", **TIFF_OPTIONS),
    "float.tif": encode_image(PIXELS[..., 0].astype(np.float32) + 270.5, "TIFF", **TIFF_OPTIONS),
    "tiled.tif": encode_16_bit_tiff(DEEP_PIXELS, ">", compressed=True, tiled=True, trailing_bytes=SECRET),
    "exif.avif": encode_image(PIXELS, "AVIF", exif=EXIF, xmp=XMP),
    "comment.gif": encode_image(PIXELS, "GIF", comment=SECRET),
    "comment.jp2": encode_image(DEEP_PIXELS[..., 0], "JPEG2000", comment=SECRET),
    "comment.ppm": encode_image(PIXELS, "PPM").replace(b"P6\n", b"P6\n# " + SECRET + b"\n", 1),
}


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_strip_metadata_preserves_pixels_and_orientation_only(name):
    original_content = IMAGE_FILES[name]
    content = strip_metadata(original_content, name)
    assert SECRET in original_content
    assert SECRET not in content
    np.testing.assert_array_equal(open_image({"bytes": content}), open_image({"bytes": original_content}))
    np.testing.assert_array_equal(Image.open(io.BytesIO(content)), Image.open(io.BytesIO(original_content)))
    assert ExifTags.IFD.GPSInfo not in Image.open(io.BytesIO(content)).getexif()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "PPM"])
def test_strip_metadata_returns_same_bytes_for_file_with_only_color_profile(image_format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = encode_image(PIXELS, image_format, icc_profile=profile)
    assert strip_metadata(content, "image") == content


def test_prepare_stores_images_without_metadata(tmp_path):
    rows = load_images(prepare(write_files(IMAGE_FILES, tmp_path / "images"), tmp_path / "prepared"))
    assert len(rows) == len(IMAGE_FILES)
    for row in rows:
        assert SECRET not in row["image"]["bytes"]
        np.testing.assert_array_equal(open_image(row["image"]), open_image({"bytes": IMAGE_FILES[row["file_name"]]}))

import numpy as np
import pytest
from image_files import encode_16_bit_png, encode_16_bit_ppm, encode_16_bit_tiff
from synthetic_datasets import encode_image

from hf_sfod.data import open_image
from hf_sfod.utils.intensity import scale_to_uint8

GRAY_RANGES = {"full": (0, 255), "dark": (0, 12), "low contrast": (150, 190)}


def generate_gray_levels(low=0, high=255, shape=(64, 96)):
    return np.random.default_rng(0).integers(low, high + 1, shape)


def decode_gray(pixels):
    return np.asarray(open_image({"bytes": encode_image(pixels, "TIFF")}))[..., 0].astype(int)


@pytest.mark.parametrize("gray_range", GRAY_RANGES)
@pytest.mark.parametrize("factor", [1, 4, 1023 / 255, 16, 4095 / 255, 64, 16383 / 255, 256, 257])
def test_open_image_recovers_8_bit_data_from_16_bit_file(factor, gray_range):
    expected = generate_gray_levels(*GRAY_RANGES[gray_range])
    pixels = (expected * factor).round().astype(np.uint16)
    pixels[0, :5], expected[0, :5] = 65535, 255  # hot pixels
    np.testing.assert_array_equal(decode_gray(pixels), expected)


@pytest.mark.parametrize("gray_range", GRAY_RANGES)
@pytest.mark.parametrize("white_level", [1, 255])
def test_open_image_recovers_8_bit_data_from_float_file(white_level, gray_range):
    expected = generate_gray_levels(*GRAY_RANGES[gray_range])
    pixels = (expected / 255 * white_level).astype(np.float32)
    pixels[0, :4], expected[0, :4] = [1.01 * white_level, np.inf, np.nan, -np.inf], [255, 255, 0, 0]
    np.testing.assert_array_equal(decode_gray(pixels), expected)


@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_open_image_maps_sensor_data_from_its_standard_range(bit_depth):
    white_level = 2**bit_depth - 1
    pixels = generate_gray_levels(white_level // 5, white_level * 9 // 10)
    assert np.abs(decode_gray(pixels.astype(np.uint16)) - pixels / white_level * 255).max() <= 0.51


@pytest.mark.parametrize(
    ("offset", "gain", "dtype", "fill_value"),
    [
        (273.15, 0.15, np.float32, np.nan),  # kelvin
        (-10, 0.2, np.float32, -9999),  # degrees Celsius
        (-1, 2 / 255, np.float32, np.nan),
        (27315, 15, np.uint16, 0),  # centikelvin
        (0, 40, np.uint16, 0),  # a gain that matches no bit depth
        (7000, 4, np.uint16, 0),  # 14-bit thermal counts
        (100_000, 1000, np.int32, -1_000_000),
    ],
)
def test_open_image_stretches_values_outside_standard_ranges(offset, gain, dtype, fill_value):
    expected = generate_gray_levels()
    pixels = (offset + gain * expected).astype(dtype)
    pixels[:, :8], expected[:, :8] = fill_value, 0  # a border without data
    assert np.abs(decode_gray(pixels) - expected).max() <= 1


def test_scale_to_uint8_ignores_hot_pixels_of_different_values():
    expected = generate_gray_levels()
    pixels = 7000 + 3 * expected
    pixels[0, :10], expected[0, :10] = np.arange(10) * 4000 + 20_000, 255
    assert np.abs(scale_to_uint8(pixels) - expected).max() <= 1


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (np.nan, 0), (1, 255), (64, 64), (301, 75), (1e6, 255)])
def test_scale_to_uint8_handles_constant_images(value, expected):
    assert (scale_to_uint8(np.full((4, 4), value, np.float32)) == expected).all()


COLOR_ENCODERS = {
    "png": encode_16_bit_png,
    "png with alpha": lambda samples: encode_16_bit_png(np.dstack([samples, np.full(samples.shape[:2], 65535)])),
    "little-endian tiff": encode_16_bit_tiff,
    "big-endian tiff": lambda samples: encode_16_bit_tiff(samples, ">"),
    "compressed tiff": lambda samples: encode_16_bit_tiff(samples, ">", compressed=True),
    "ppm": encode_16_bit_ppm,
}


@pytest.mark.parametrize("factor", [16, 257])
@pytest.mark.parametrize("encoder", COLOR_ENCODERS)
def test_open_image_reads_both_bytes_of_16_bit_color(encoder, factor):
    expected = generate_gray_levels(shape=(32, 48, 3))
    np.testing.assert_array_equal(open_image({"bytes": COLOR_ENCODERS[encoder](expected * factor)}), expected)


def test_open_image_reads_16_bit_gray_with_alpha():
    expected = generate_gray_levels()
    content = encode_16_bit_png(np.dstack([expected * 16, np.full_like(expected, 65535)]))
    np.testing.assert_array_equal(np.asarray(open_image({"bytes": content}))[..., 1], expected)

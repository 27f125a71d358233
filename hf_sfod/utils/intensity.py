"""Intensity scaling: the rule that maps 10- to 32-bit and float images to 8 bits. See docs/images.md."""

import math

import numpy as np

# The name of the rule in preprocessor_config.json. A change to the rule needs a new name.
INTENSITY_SCALING = "auto_range_v1"

_MAX_SAMPLE_PIXELS = 512 * 512
_OUTLIER_FRACTION = 0.001  # at each end of the histogram
_MIN_OUTLIER_COUNT = 16
_MIN_LEVELS_FOR_FILL_VALUE = 16

# Factors by which 8-bit data is stored at a higher depth, in descending order, each with its rounding tolerance.
_QUANTIZATION_STEPS = (
    (257, 0.01),
    (256, 0.01),
    (16383 / 255, 0.999),
    (64, 0.01),
    (4095 / 255, 0.999),
    (16, 0.01),
    (1023 / 255, 0.999),
    (4, 0.01),
    (1, 0.01),
    (1 / 255, 1e-5),
)
_MIN_QUANTIZED_FRACTION = 0.9
_MIN_LEVELS_FOR_STEP = 8

_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
# As fractions of the white level.
_RANGE_TOLERANCE = 0.05
_MIN_UNIT_RANGE_SPAN = 0.1
_MIN_INTEGER_RANGE_SPAN, _MIN_INTEGER_RANGE_PEAK = 0.5, 0.8


def _sample_finite_values(pixels: np.ndarray) -> np.ndarray:
    """Return the sorted finite values on a regular grid of about `_MAX_SAMPLE_PIXELS` pixels."""
    stride = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _MAX_SAMPLE_PIXELS))
    values = pixels[::stride, ::stride].astype(np.float64).ravel()
    return np.sort(values[np.isfinite(values)])


def _remove_fill_values(values: np.ndarray) -> np.ndarray:
    """Remove the minimum and the maximum if they lie far from all other values, as no-data and saturation codes do."""
    levels = np.unique(values)
    if len(levels) < _MIN_LEVELS_FOR_FILL_VALUE:
        return values
    inner_low, inner_high = levels[1], levels[-2]
    inner_span = inner_high - inner_low
    return values[(values >= inner_low - inner_span) & (values <= inner_high + inner_span)]


def _remove_outliers(values: np.ndarray) -> np.ndarray:
    """Trim both ends of the sorted `values`, unless the remainder would be constant."""
    outlier_count = max(int(len(values) * _OUTLIER_FRACTION), min(_MIN_OUTLIER_COUNT, len(values) // 100))
    inliers = values[outlier_count : len(values) - outlier_count]
    return inliers if inliers[0] < inliers[-1] else values


def _find_quantization_step(levels: np.ndarray) -> float | None:
    """Return the factor by which 8-bit data was multiplied to give the sorted distinct `levels`, if there is one."""
    # A few small values can be multiples of 4 or 16 by coincidence.
    is_step_ambiguous = levels[-1] <= 255 and len(levels) < _MIN_LEVELS_FOR_STEP
    for step, tolerance in _QUANTIZATION_STEPS:
        if is_step_ambiguous and (step > 1 or (step == 1 and levels[-1] <= 1)):
            continue
        gray_levels = np.round(levels / step)
        quantized_mask = np.abs(levels - gray_levels * step) <= tolerance
        quantized_fraction = len(np.unique(gray_levels[quantized_mask])) / len(levels)
        if gray_levels[0] >= 0 and gray_levels[-1] <= 255 and quantized_fraction >= _MIN_QUANTIZED_FRACTION:
            return step
    return None


def _spans_standard_range(low: float, high: float, white_level: int) -> bool:
    """Whether values from `low` to `high` are evidence that 0 is black and `white_level` is white."""
    if low < -_RANGE_TOLERANCE * white_level:
        return False
    if white_level == 1:
        return high - low >= _MIN_UNIT_RANGE_SPAN
    return high - low >= _MIN_INTEGER_RANGE_SPAN * white_level and high >= _MIN_INTEGER_RANGE_PEAK * white_level


def compute_intensity_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the values that map to black and to white.

    Args:
        pixels: `(height, width)` or `(height, width, channels)`. All channels share one range.
    """
    values = _sample_finite_values(pixels)
    if not len(values):
        return 0, 1
    levels = np.unique(_remove_outliers(_remove_fill_values(values)))
    if step := _find_quantization_step(levels):
        return 0, 255 * step

    low, high = float(levels[0]), float(levels[-1])
    white_level = next((level for level in _STANDARD_WHITE_LEVELS if high <= level * (1 + _RANGE_TOLERANCE)), None)
    if white_level and (low == high or _spans_standard_range(low, high, white_level)):
        return 0, white_level
    return (low, high) if low < high else (0, high)


def scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Map `pixels` linearly from their `compute_intensity_range` to 0-255. NaN becomes 0; uint8 is unchanged."""
    if pixels.dtype == np.uint8:
        return pixels
    black_level, white_level = compute_intensity_range(pixels)
    scaled = pixels.astype(np.float32)
    np.clip(scaled, black_level, white_level, out=scaled)
    scaled -= black_level
    scaled *= 255 / (white_level - black_level)
    return np.nan_to_num(scaled, copy=False).round().astype(np.uint8)

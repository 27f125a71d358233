"""Weights and images that depend only on NumPy's PCG64, so that Detectron2's environment builds the same ones."""

import math
import zlib

import numpy as np
from PIL import Image

# (width, height). With a shorter side of 96, the first needs no resizing.
IMAGE_SIZES = [(192, 96), (301, 97), (75, 110)]
CLASSIFIER = "roi_heads.box_predictor.cls_score"
# The weight scale of each layer whose name contains the key, relative to unit gain.
LAYER_GAINS = {"anchor_deltas": 0.2, "bbox_pred": 0.5, "objectness_logits": 2.0}


def _draw_uniform(seed_text, shape):
    """Return float32 values from -1 to 1."""
    generator = np.random.Generator(np.random.PCG64(zlib.crc32(seed_text.encode())))
    return 2 * generator.random(shape, dtype=np.float32) - 1


def _generate_tensor(name, shape):
    noise = _draw_uniform(name, shape)
    if name.endswith("norm.weight"):
        # These scales keep the activations near unit variance for pixel values from 0 to 255.
        scale = 0.03 if "stem" in name else 0.3 if "conv3" in name else 1.0
        return scale * (1 + 0.2 * noise)
    if name.endswith("running_var"):
        return 1 + 0.2 * noise
    if len(shape) == 1:
        return 0.02 * noise
    gain = next((gain for key, gain in LAYER_GAINS.items() if key in name), 1.2)
    return gain * math.sqrt(3 / math.prod(shape[1:])) * noise


def generate_weights(shapes, calibration=None):
    """Return a Detectron2 state dict of arrays.

    Args:
        calibration: `scales` for the rows of the classifier's weight, and its `bias`.
    """
    weights = {name: _generate_tensor(name, shape) for name, shape in shapes.items()}
    if calibration:
        weights[f"{CLASSIFIER}.weight"] *= np.array(calibration["scales"], np.float32)[:, None]
        weights[f"{CLASSIFIER}.bias"] = np.array(calibration["bias"], np.float32)
    return weights


def perturb_weights(weights):
    """Return a student's weights. LPLD's distillation loss is 0 if the student equals the teacher."""
    return {
        name: array * (1 + 0.15 * _draw_uniform(f"student.{name}", array.shape)) if array.ndim > 1 else array
        for name, array in weights.items()
    }


def generate_images():
    """Return noisy images of random rectangles, one for each of `IMAGE_SIZES`."""
    images = []
    for index, (width, height) in enumerate(IMAGE_SIZES):
        pixels = np.full((height, width, 3), 90.0)
        for x, y, relative_width, relative_height, *color in (_draw_uniform(f"boxes.{index}", (30, 7)) + 1) / 2:
            left, top = int(x * width), int(y * height)
            right, bottom = left + int(8 + 50 * relative_width), top + int(8 + 50 * relative_height)
            pixels[top:bottom, left:right] = 20 + 210 * np.array(color, np.float64)
        pixels += 12 * _draw_uniform(f"noise.{index}", pixels.shape)
        images.append(Image.fromarray(pixels.astype(np.uint8)))
    return images

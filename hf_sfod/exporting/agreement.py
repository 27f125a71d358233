"""Verification that an export reproduces the model's detections."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from hf_sfod.data.scenes import draw_scene
from hf_sfod.errors import InputError
from hf_sfod.models import Detections

BOX_TOLERANCE = 0.5  # in pixels
SCORE_TOLERANCE = 0.002
# Below 1, because rounding errors can move a score across a threshold or change the order of two boxes in NMS.
MIN_AGREEMENT = 0.98
# (width, height) as multiples of `image_size`: a landscape image to downscale, and a portrait image to upscale.
RELATIVE_IMAGE_SIZES = [(1.9, 1.3), (0.7, 0.9)]


def check_pictures(image_size: int, fixed_size: Sequence[int] | None = None) -> Iterator[Image.Image]:
    """Yield the synthetic images on which an export is compared with the model.

    Args:
        fixed_size: the height and width of every image. By default, their sizes differ.
    """
    for seed, relative_size in enumerate(RELATIVE_IMAGE_SIZES):
        generator = np.random.default_rng(seed)
        size = [max(round(factor * image_size), 1) for factor in relative_size]
        pixels = np.asarray(
            draw_scene(generator, fog=0)[0].resize(size if fixed_size is None else list(fixed_size[::-1]))
        )
        # Without noise, uniform areas produce tied scores, which each runtime orders differently.
        noisy_pixels = pixels + generator.normal(0, 8, pixels.shape)
        yield Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))


def _count_matches(expected: Detections, actual: Detections) -> int:
    match_mask = (expected.boxes[:, None] - actual.boxes).abs().amax(2) <= BOX_TOLERANCE
    match_mask &= (expected.scores[:, None] - actual.scores).abs() <= SCORE_TOLERANCE
    match_mask &= expected.labels[:, None] == actual.labels
    return int(torch.minimum(match_mask.any(0).sum(), match_mask.any(1).sum()))


def require_agreement(detection_pairs: Sequence[tuple[Detections, Detections]]) -> float:
    """Return the fraction of matching detections, or raise `InputError` if it is below `MIN_AGREEMENT`.

    Args:
        detection_pairs: for each image, the detections of the model and those of its export.
    """
    detection_count = sum(max(len(expected), len(actual)) for expected, actual in detection_pairs)
    match_count = sum(_count_matches(expected, actual) for expected, actual in detection_pairs)
    if not detection_count or match_count < MIN_AGREEMENT * detection_count:
        advice = "If `hf-sfod predict` works and config.json is unedited, please report this."
        if any((expected.scores == 1).sum() > len(expected) / 2 for expected, _ in detection_pairs):
            advice = "Its scores have saturated at 1, so NMS depends on ties. Train it with a lower --learning_rate."
        raise InputError(
            f"the export reproduces only {match_count} of the model's {detection_count} detections on two test "
            f"images, so nothing was written. {advice}"
        )
    return match_count / detection_count

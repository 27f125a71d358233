"""Batched augmentation against torchvision's per-image transforms."""

import math

import pytest
import torch
import torch.nn.functional as F
from model_factories import make_images
from torchvision.transforms.v2 import functional as transforms

from hf_sfod.augmentation import ScaleJitter, add_sensor_noise, flip_boxes, flip_images, photometric
from hf_sfod.structures import ImageBatch
from hf_sfod.utils.random_keys import derive_seeds, draw_uniform
from hf_sfod.utils.static_shapes import static_shapes

SEEDS = derive_seeds(torch.arange(24), 0)


@pytest.fixture
def batch():
    """Float images of two sizes, whose padding is not zero."""
    images = ImageBatch.from_images([image / 255 for image in make_images(*[(30, 44), (37, 25)] * 12)])
    return images.with_pixels(torch.where(images.build_pixel_mask(), images.pixel_values, 0.9))


@pytest.mark.parametrize("static", [False, True])
def test_jitter_colors_equals_torchvision(batch, static):
    with static_shapes(static):
        results = photometric.jitter_colors(batch, SEEDS)
    for expected, result, draws in zip(batch, results, draw_uniform(SEEDS, 9).tolist()):
        operations = [
            (transforms.adjust_brightness, 0.6 + 0.8 * draws[0]),
            (transforms.adjust_contrast, 0.6 + 0.8 * draws[1]),
            (transforms.adjust_saturation, 0.6 + 0.8 * draws[2]),
            (transforms.adjust_hue, -0.1 + 0.2 * draws[3]),
        ]
        for index in sorted(range(4), key=lambda index: draws[4 + index]) if draws[8] < 0.8 else ():
            transform, amount = operations[index]
            expected = transform(expected, amount)
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def test_blur_images_equals_torchvision_with_replicated_borders(batch):
    sigmas = torch.linspace(0.1, 1.99, len(batch))
    results = batch.with_pixels(photometric.blur_images(batch, sigmas, 2.0))
    for image, result, sigma in zip(batch, results, sigmas.tolist()):
        radius = math.ceil(3 * sigma)
        expected = transforms.gaussian_blur(F.pad(image, (radius,) * 4, mode="replicate"), 2 * radius + 1, sigma)
        torch.testing.assert_close(result, expected[:, radius:-radius, radius:-radius], rtol=0, atol=1e-5)


def test_erased_rectangles_have_the_published_probabilities_and_areas():
    image_sizes = torch.tensor([[300, 600]]).expand(4000, -1)
    corners, sizes = photometric.sample_erased_rectangles(image_sizes, derive_seeds(torch.arange(4000), 0))
    area_fractions = sizes.prod(dim=2) / (300 * 600)
    assert (area_fractions > 0).float().mean(dim=0).tolist() == pytest.approx([0.7, 0.5, 0.3], abs=0.025)
    assert 0.019 < area_fractions[area_fractions > 0].min() < area_fractions.max() < 0.202
    assert (corners >= 0).all() and (corners + sizes <= image_sizes[:, None]).all()


def test_erase_rectangles_changes_exactly_the_sampled_pixels(batch):
    corners, sizes = photometric.sample_erased_rectangles(batch.image_sizes, derive_seeds(SEEDS, 0))
    results = photometric.erase_rectangles(batch.with_pixels(batch.pixel_values + 2), SEEDS)
    for result, image_corners, image_sizes in zip(results, corners.long(), sizes.long()):
        expected = torch.zeros(result.shape, dtype=torch.bool)
        for (top, left), (height, width) in zip(image_corners, image_sizes):
            expected[:, top : top + height, left : left + width] = True
        assert torch.equal(result <= 1, expected)
    assert results.pixel_values[results.pixel_values <= 1].mean().item() == pytest.approx(0.5, abs=0.02)


def test_strong_augmentation_depends_only_on_the_seed(batch):
    with static_shapes():
        results = photometric.apply_strong_augmentation(batch, SEEDS)
    for index, result in enumerate(results):
        selection = slice(index, index + 1)
        expected = photometric.apply_strong_augmentation(batch[selection], SEEDS[selection])[0]
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def test_scale_jitter_equals_resize_then_pad(batch):
    jitter = ScaleJitter.sample(batch.image_sizes, 1.8, 1.4, SEEDS)
    results, full_boxes = jitter.transform_images(batch), F.pad(batch.image_sizes.flip(1), (2, 0))[:, None].float()
    boxes = jitter.transform_boxes(full_boxes)[:, 0].round().long().tolist()
    for image, result, (left, top, right, bottom) in zip(batch, results, boxes):
        resized = transforms.resize(image, [bottom - top, right - left])
        expected = F.pad(resized, (left, image.shape[2] - right, top, image.shape[1] - bottom), value=0.45)
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


def test_flip_moves_boxes_with_their_pixels(batch):
    flip_mask = torch.arange(len(batch)) < 3
    for image, result, is_flipped in zip(batch, flip_images(batch, flip_mask), flip_mask):
        assert torch.equal(result, image.flip(2) if is_flipped else image)
    boxes = flip_boxes(torch.tensor([[[1.0, 2, 5, 9]]]).expand(24, 1, 4), batch.image_sizes, flip_mask)
    assert boxes[1:4, 0].tolist() == [[20, 2, 24, 9], [39, 2, 43, 9], [1, 2, 5, 9]]


def test_sensor_noise_is_at_most_a_quarter_of_the_standard_deviation(batch):
    noisy_images = add_sensor_noise(batch, batch, SEEDS)
    ratios = [((noisy - image).std() / image.std()).item() for noisy, image in zip(noisy_images, batch)]
    assert 0 < min(ratios) < 0.08 and 0.18 < max(ratios) < 0.26

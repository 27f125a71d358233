"""Augmentation that leaves the geometry unchanged. Pixels are float RGB from 0 to 1."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_sfod.structures import ImageBatch
from hf_sfod.utils.image import to_float_image
from hf_sfod.utils.random_keys import derive_seeds, draw_keys, draw_normal, draw_uniform
from hf_sfod.utils.static_shapes import skips_masked_rows
from hf_sfod.utils.tensors import disable_autocast, get_constant

JITTER_PROBABILITY, GRAYSCALE_PROBABILITY, BLUR_PROBABILITY = 0.8, 0.2, 0.5
MAX_JITTER, MAX_HUE_SHIFT, MIN_BLUR_SIGMA = 0.4, 0.1, 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
GRAYSCALE_WEIGHTS = (0.2989, 0.587, 0.114)
# The probability, the smallest and largest fraction of the area, and the smallest and largest aspect ratio.
ERASINGS = ((0.7, 0.05, 0.2, 0.3, 3.3), (0.5, 0.02, 0.2, 0.1, 6.0), (0.3, 0.02, 0.2, 0.05, 8.0))
ERASING_ATTEMPTS = 10
MAX_GAMMA, MAX_NOISE_FRACTION = 2.0, 0.25


def _apply_where(
    condition: Tensor, transform: Callable[..., Tensor], images: ImageBatch, *parameters: Tensor
) -> ImageBatch:
    """Apply `transform(images, *parameters)` to the images for which `condition` `(batch_size,)` is true."""
    if not skips_masked_rows(condition):
        transformed = transform(images, *parameters)
        return images.with_pixels(torch.where(condition[:, None, None, None], transformed, images.pixel_values))
    pixels = list(images.pixel_values.split(1))
    selected_indices = condition.nonzero()[:, 0].tolist()
    for index in selected_indices:
        selection = slice(index, index + 1)
        pixels[index] = transform(images[selection], *(parameter[selection] for parameter in parameters))
    if not selected_indices:
        return images
    return images.with_pixels(torch.cat(pixels) if len(pixels) > 1 else pixels[0])


def _compute_image_means(values: Tensor, images: ImageBatch) -> Tensor:
    """Average `values` `(batch_size, channels, height, width)` over each image without its padding."""
    sums = torch.where(images.build_pixel_mask(), values, 0).sum(dim=(1, 2, 3))
    return (sums / (images.image_sizes.prod(dim=1) * values.shape[1]))[:, None, None, None]


def convert_to_grayscale(images: ImageBatch) -> Tensor:
    pixels = images.pixel_values
    weights = get_constant(GRAYSCALE_WEIGHTS, pixels)[:, None, None]
    return (pixels * weights).sum(dim=1, keepdim=True).expand_as(pixels)


def blend_colors(images: ImageBatch, operations: Tensor, factors: Tensor) -> Tensor:
    """Scale each image's distance from black (`BRIGHTNESS`), its mean (`CONTRAST`) or its grayscale (`SATURATION`).

    Args:
        operations, factors: `(batch_size,)`.
    """
    operations, factors = operations[:, None, None, None], factors[:, None, None, None]
    grayscale = convert_to_grayscale(images)[:, :1]
    origin = grayscale * (operations == SATURATION) + _compute_image_means(grayscale, images) * (operations == CONTRAST)
    return torch.lerp(origin, images.pixel_values, factors).clamp(0, 1)


def shift_hue(images: ImageBatch, shifts: Tensor) -> Tensor:
    """Rotate each image's hue by `shifts` `(batch_size,)`, as a fraction of the color circle."""
    pixels = images.pixel_values
    red, green, blue = pixels.split(1, dim=1)
    value = pixels.amax(dim=1, keepdim=True)
    chroma = value - pixels.amin(dim=1, keepdim=True)
    scaled_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = torch.where(value == red, green - blue, scaled_hue)
    hue = scaled_hue / chroma.clamp(min=1e-12) + 6 * shifts[:, None, None, None]  # six units per circle
    phases = hue + get_constant((5.0, 3.0, 1.0), pixels)[:, None, None]
    phases = phases - 6 * (phases / 6).floor()
    return value - chroma * (2 - (phases - 2).abs()).clamp(0, 1)


def jitter_colors(images: ImageBatch, seeds: Tensor) -> ImageBatch:
    """With `JITTER_PROBABILITY`, change the brightness, contrast, saturation and hue, in a random order."""
    random_values = draw_uniform(seeds, 9)
    is_selected = random_values[:, 8] < JITTER_PROBABILITY
    strengths = 2 * random_values[:, :4] - 1
    order_keys = random_values[:, 4:8]
    blend_keys, blend_operations = order_keys[:, :HUE].sort(dim=1)
    factors = 1 + MAX_JITTER * strengths.gather(1, blend_operations)
    precedes_hue = blend_keys < order_keys[:, HUE:]

    # The hue shift is the most expensive operation, so it runs once, and the three blends run on either side of it.
    def apply_blends(images: ImageBatch, blend_mask: Tensor) -> ImageBatch:
        for index in range(HUE):
            condition = is_selected & blend_mask[:, index]
            images = _apply_where(condition, blend_colors, images, blend_operations[:, index], factors[:, index])
        return images

    images = apply_blends(images, precedes_hue)
    images = _apply_where(is_selected, shift_hue, images, MAX_HUE_SHIFT * strengths[:, HUE])
    return apply_blends(images, ~precedes_hue)


def blur_images(images: ImageBatch, sigmas: Tensor, max_sigma: float) -> Tensor:
    """Apply a Gaussian blur with `sigmas` `(batch_size,)`, replicating each image's border."""
    pixels = images.pixel_values
    batch_size, channel_count = pixels.shape[:2]
    radius = math.ceil(3 * max_sigma)
    offsets = torch.arange(-radius, radius + 1, device=pixels.device)
    is_outside = offsets.abs() > (3 * sigmas[:, None]).ceil()
    kernels = (-0.5 * (offsets / sigmas[:, None]) ** 2).masked_fill(is_outside, -torch.inf).softmax(dim=1)
    kernels = kernels[:, None].expand(-1, channel_count, -1).flatten(0, 1)

    for dim, kernel_shape in ((2, (-1, 1, 2 * radius + 1, 1)), (3, (-1, 1, 1, 2 * radius + 1))):
        positions = torch.arange(-radius, pixels.shape[dim] + radius, device=pixels.device).clamp(min=0)
        source_indices = positions.minimum(images.image_sizes[:, dim - 2, None] - 1)
        source_indices = source_indices[:, None, :, None] if dim == 2 else source_indices[:, None, None, :]
        padded_shape = [size + 2 * radius * (axis == dim) for axis, size in enumerate(pixels.shape)]
        padded = pixels.gather(dim, source_indices.expand(padded_shape)).flatten(0, 1)[None]
        blurred = F.conv2d(padded, kernels.reshape(kernel_shape), groups=batch_size * channel_count)
        pixels = blurred.reshape(pixels.shape)
    return pixels


def sample_erased_rectangles(image_sizes: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top-left corners and the sizes of one rectangle per entry of `ERASINGS`.

    Both are `(batch_size, len(ERASINGS), 2)`, with the vertical axis first. A rectangle that is not drawn, or that
    fits in none of `ERASING_ATTEMPTS`, has size 0.
    """
    random_values = draw_uniform(seeds, len(ERASINGS), ERASING_ATTEMPTS, 5)
    probability, min_area, max_area, min_ratio, max_ratio = get_constant(ERASINGS, random_values).T[..., None]
    image_sizes = image_sizes[:, None, None, :].float()
    areas = image_sizes.prod(dim=-1) * torch.lerp(min_area, max_area, random_values[..., 0])
    ratios = torch.lerp(min_ratio.log(), max_ratio.log(), random_values[..., 1]).exp()
    sizes = torch.stack([areas * ratios, areas / ratios], dim=-1).sqrt().round()
    corners = (random_values[..., 2:4] * (image_sizes - sizes + 1)).floor()
    fits = (sizes < image_sizes).all(dim=-1) & (random_values[..., :1, 4] < probability)
    is_first_fit = (fits & (fits.cumsum(dim=-1) == 1))[..., None]
    return (corners * is_first_fit).sum(dim=2), (sizes * is_first_fit).sum(dim=2)


def erase_rectangles(images: ImageBatch, seeds: Tensor) -> ImageBatch:
    """Fill up to three random rectangles per image with uniform noise."""
    pixels = images.pixel_values
    height, width = pixels.shape[2:]
    corners, sizes = sample_erased_rectangles(images.image_sizes, derive_seeds(seeds, 0))
    axis_masks = []
    for axis, length in enumerate((height, width)):
        distances = torch.arange(length, device=pixels.device) - corners[..., axis, None]
        axis_masks.append(((distances >= 0) & (distances < sizes[..., axis, None])).float())
    erase_mask = (axis_masks[0].transpose(1, 2) @ axis_masks[1])[:, None] > 0

    # One key per pixel holds a byte for each channel.
    keys = draw_keys(derive_seeds(seeds, 1), torch.arange(height * width, device=pixels.device))
    noise = (keys.reshape(-1, 1, height, width) >> get_constant((0, 8, 16), keys)[:, None, None]).to(torch.uint8)
    return images.with_pixels(torch.where(erase_mask, to_float_image(noise), pixels))


def apply_strong_augmentation(
    images: ImageBatch, seeds: Tensor, *, max_blur_sigma: float = 2.0, is_bgr: bool = False, erase: bool = True
) -> ImageBatch:
    """Apply the papers' color jitter, grayscale, Gaussian blur and random erasing.

    Args:
        seeds: `(batch_size,)`.
        is_bgr: swap red and blue for the color operations, as the published code does to Detectron2's BGR images.
    """
    pixels = to_float_image(images.pixel_values.flip(1) if is_bgr else images.pixel_values)
    max_blur_sigma = max(max_blur_sigma, MIN_BLUR_SIGMA)
    with disable_autocast(pixels):
        images = jitter_colors(images.with_pixels(pixels), derive_seeds(seeds, 0))
        grayscale_draw, blur_draw, sigma_draw = draw_uniform(derive_seeds(seeds, 1), 3).unbind(1)
        images = _apply_where(grayscale_draw < GRAYSCALE_PROBABILITY, convert_to_grayscale, images)
        images = _apply_where(
            blur_draw < BLUR_PROBABILITY,
            lambda selected, sigmas: blur_images(selected, sigmas, max_blur_sigma),
            images,
            MIN_BLUR_SIGMA + (max_blur_sigma - MIN_BLUR_SIGMA) * sigma_draw,
        )
        if erase:
            images = erase_rectangles(images, derive_seeds(seeds, 2))
    return images.with_pixels(images.pixel_values.flip(1)) if is_bgr else images


def apply_random_gamma(images: ImageBatch, seeds: Tensor) -> ImageBatch:
    """Raise each image to a power from 1 / `MAX_GAMMA` to `MAX_GAMMA`."""
    gammas = MAX_GAMMA ** (2 * draw_uniform(seeds, 1, 1, 1) - 1)
    return images.with_pixels(to_float_image(images.pixel_values).clamp(min=0) ** gammas)


def add_sensor_noise(images: ImageBatch, reference_images: ImageBatch, seeds: Tensor) -> ImageBatch:
    """Add Gaussian noise of up to `MAX_NOISE_FRACTION` of the standard deviation of `reference_images`.

    Noise of a fixed amplitude would exceed the signal of a low-contrast image.
    """
    reference_pixels = reference_images.pixel_values
    deviations = reference_pixels - _compute_image_means(reference_pixels, reference_images)
    standard_deviations = _compute_image_means(deviations.square(), reference_images).sqrt()
    amplitudes = MAX_NOISE_FRACTION * draw_uniform(derive_seeds(seeds, 0), 1, 1, 1) * standard_deviations
    noise = draw_normal(derive_seeds(seeds, 1), *images.pixel_values.shape[1:])
    return images.with_pixels(images.pixel_values + amplitudes * noise)

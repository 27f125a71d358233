"""Geometric augmentations (horizontal flip and scale jitter) for images and their boxes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_sfod.box_ops import to_box_extents
from hf_sfod.structures import ImageBatch
from hf_sfod.utils.image import to_float_image
from hf_sfod.utils.random_keys import draw_uniform
from hf_sfod.utils.tensors import disable_autocast

FILL_VALUE = 0.45


def flip_images(images: ImageBatch, flip_mask: Tensor) -> ImageBatch:
    """Flip horizontally the images for which `flip_mask` `(batch_size,)` is true. The padding stays at the right."""
    pixels = images.pixel_values
    columns = torch.arange(pixels.shape[3], device=pixels.device)
    flipped_columns = (images.image_sizes[:, 1:] - 1 - columns).clamp(min=0)
    source_columns = torch.where(flip_mask[:, None], flipped_columns, columns)
    return images.with_pixels(pixels.gather(3, source_columns[:, None, None, :].expand_as(pixels)))


def flip_boxes(boxes: Tensor, image_sizes: Tensor, flip_mask: Tensor) -> Tensor:
    """Return `boxes` `(batch_size, box_count, 4)` after `flip_images`."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    widths = image_sizes[:, 1:]
    flipped_boxes = torch.stack([widths - x2, y1, widths - x1, y2], dim=-1)
    return torch.where(flip_mask[:, None, None], flipped_boxes, boxes)


@dataclass
class ScaleJitter:
    """Resizes each image and places it on a canvas of its original size: zoomed in and cropped, or out and padded.

    All fields are `(batch_size, 2)` in pixels, with the vertical axis first.
    """

    canvas_sizes: Tensor
    resized_sizes: Tensor
    offsets: Tensor  # of the resized image's top-left corner on the canvas

    @classmethod
    def sample(cls, image_sizes: Tensor, max_zoom: float, max_stretch: float, seeds: Tensor) -> ScaleJitter:
        """Draw a log-uniform zoom and change of aspect ratio, and a uniform offset."""
        random_values = draw_uniform(seeds, 4)
        zooms = float(max_zoom) ** (2 * random_values[:, 0] - 1)
        stretches = float(max_stretch) ** (random_values[:, 1] - 0.5)  # per axis: the square root of the total
        scales = torch.stack([zooms / stretches, zooms * stretches], dim=1)
        resized_sizes = (image_sizes * scales).round().clamp(min=1)
        offsets = (random_values[:, 2:] * (image_sizes - resized_sizes)).round()
        return cls(image_sizes, resized_sizes, offsets)

    def _build_resampling_matrix(self, axis: int, length: int) -> Tensor:
        """Return antialiased bilinear weights `(batch_size, length, length)`, indexed by output and input pixel.

        The rows of output pixels outside the resized image are zero.
        """
        canvas_size, resized_size, offset = (
            values[:, axis, None, None] for values in (self.canvas_sizes, self.resized_sizes, self.offsets)
        )
        centers = torch.arange(length, device=offset.device) + 0.5
        resized_centers = centers[:, None] - offset
        inverse_scale = canvas_size / resized_size
        distances = (centers - resized_centers * inverse_scale).abs()  # in input pixels
        kernel_radius = inverse_scale.clamp(min=1)  # greater than 1 when downscaling, for antialiasing
        weights = (1 - distances / kernel_radius).clamp(min=0)
        weights = weights * (centers < canvas_size)
        is_covered = (resized_centers > 0) & (resized_centers < resized_size)
        return weights * (is_covered / weights.sum(dim=2, keepdim=True).clamp(min=1e-6))

    def transform_images(self, images: ImageBatch) -> ImageBatch:
        pixels = to_float_image(images.pixel_values)
        row_weights = self._build_resampling_matrix(0, pixels.shape[2])[:, None]
        column_weights = self._build_resampling_matrix(1, pixels.shape[3])
        with disable_autocast(pixels):
            # Subtracting FILL_VALUE and adding it back sets output pixels with all-zero weights to FILL_VALUE.
            resampled = (pixels - FILL_VALUE).flatten(1, 2) @ column_weights.transpose(1, 2)
            return images.with_pixels(row_weights @ resampled.reshape(pixels.shape) + FILL_VALUE)

    def transform_boxes(self, boxes: Tensor) -> Tensor:
        """Return `boxes` `(batch_size, box_count, 4)` on the canvas, unclipped."""
        return boxes * to_box_extents(self.resized_sizes / self.canvas_sizes) + to_box_extents(self.offsets)

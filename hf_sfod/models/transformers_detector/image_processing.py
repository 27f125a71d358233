"""A transformers image processor in two steps: resizing before augmentation, and normalization after it."""

import copy
import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers.image_utils import SizeDict, get_image_size_for_max_height_width

from hf_sfod.utils.image import to_float_image
from hf_sfod.utils.tensors import get_constant

# The RT-DETR family adds feature maps of strides 8, 16 and 32, whose sizes must be exact multiples.
HYBRID_ENCODER_STRIDE = 32
# DETR's recipe, which goes with resizing by the shortest edge, trains at 480 to 800 pixels and stores 800.
MIN_TRAINING_FRACTION = 0.6


def compute_size_multiple(config: PreTrainedConfig) -> int:
    """Return the number that must divide the height and the width of the model's input."""
    backbone_config: Any = getattr(config, "backbone_config", None)
    if window_count := getattr(backbone_config, "num_windows", None):
        return backbone_config.patch_size * getattr(backbone_config, "num_windows_side", window_count)
    return HYBRID_ENCODER_STRIDE if hasattr(config, "feat_strides") else 1


def _get_lengths(size: Any) -> dict[str, int]:
    """Return the entries of a processor's `size` or `pad_size` that are set."""
    return {name: length for name, length in dict(size or {}).items() if length}


class TransformersImageProcessor:
    """Wraps a copy of `pretrained_processor`, which is saved with the model.

    Args:
        size_multiple: the result of `compute_size_multiple`.
    """

    def __init__(self, pretrained_processor: Any, size_multiple: int) -> None:
        self.pretrained_processor = copy.deepcopy(pretrained_processor)
        self.size_multiple = size_multiple
        has_shortest_edge = "shortest_edge" in _get_lengths(pretrained_processor.size)
        self.min_training_size = round(self.image_size * (MIN_TRAINING_FRACTION if has_shortest_edge else 1))

    @property
    def image_size(self) -> int:
        """The smallest length in the processor's `size`: the shortest edge, or the shorter of height and width."""
        return min(_get_lengths(self.pretrained_processor.size).values())

    def round_length(self, length: float) -> int:
        """Return the nearest side length that the model accepts."""
        return max(round(length / self.size_multiple), 1) * self.size_multiple

    def set_image_size(self, image_size: int) -> None:
        """Scale every length of `size` and `pad_size` by one factor, and round it to `size_multiple`.

        `longest_edge` limits the memory, so it is never lowered: the shortest edge of a wide image would fall with it.
        """
        processor, scale = self.pretrained_processor, image_size / self.image_size
        processor.do_resize = True
        for attribute in ("size", "pad_size"):
            if lengths := _get_lengths(getattr(processor, attribute, None)):
                scaled_lengths = {name: self.round_length(length * scale) for name, length in lengths.items()}
                if "shortest_edge" in lengths and "longest_edge" in lengths:
                    scaled_lengths["longest_edge"] = max(scaled_lengths["longest_edge"], lengths["longest_edge"])
                setattr(processor, attribute, SizeDict(**scaled_lengths))

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size of `to_tensor`'s result. YOLOS's processor also rounds each side down to its patch size."""
        size = _get_lengths(self.pretrained_processor.size)
        if not self.pretrained_processor.do_resize:
            return height, width
        if "height" in size:
            return size["height"], size["width"]
        if "max_height" in size:
            return get_image_size_for_max_height_width((height, width), size["max_height"], size["max_width"])
        return get_size_with_aspect_ratio((height, width), size["shortest_edge"], size.get("longest_edge"))

    def to_tensor(self, image: Image.Image) -> Tensor:
        """Resize an RGB image as the processor does, to `(3, height, width)` floats from 0 to 1."""
        inputs = self.pretrained_processor(
            images=image, do_rescale=True, rescale_factor=1 / 255, do_normalize=False, do_pad=False, return_tensors="pt"
        )
        return inputs["pixel_values"][0]

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Apply the processor's rescaling and normalization to `(..., 3, height, width)`, uint8 or from 0 to 1."""
        processor = self.pretrained_processor
        pixels = to_float_image(pixels) * (255 * processor.rescale_factor if processor.do_rescale else 255)
        if not processor.do_normalize:
            return pixels
        mean, std = (
            get_constant([values] if isinstance(values, int | float) else values, pixels)[:, None, None]
            for values in (processor.image_mean, processor.image_std)
        )
        return (pixels - mean) / std

    def build_inputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the model's `pixel_values` and `pixel_mask` for unpadded images `(batch_size, 3, height, width)`."""
        pixel_values = self.normalize_pixels(pixels)
        pixel_mask = torch.ones_like(pixel_values[:, 0], dtype=torch.long)
        pad_size = _get_lengths(getattr(self.pretrained_processor, "pad_size", None))
        if not (pad_size and self.pretrained_processor.do_pad):
            return pixel_values, pixel_mask
        # An enlarged view gets a canvas that is larger by the same factor.
        height, width = pixels.shape[2:]
        scale = max(1, height / pad_size["height"], width / pad_size["width"])
        padded_height, padded_width = (
            math.ceil(round(pad_size[side] * scale) / self.size_multiple) * self.size_multiple
            for side in ("height", "width")
        )
        padding = (0, padded_width - width, 0, padded_height - height)
        return F.pad(pixel_values, padding), F.pad(pixel_mask, padding)

    def get_max_detections(self, query_count: int) -> int:
        """Return how many pairs of a query and a class `post_process_object_detection` selects for sigmoid scores."""
        parameters = inspect.signature(self.pretrained_processor.post_process_object_detection).parameters
        return (parameters["top_k"].default if "top_k" in parameters else None) or query_count

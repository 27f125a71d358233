"""The image processor. It converts to RGB, resizes and pads; the model normalizes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert
from transformers import BaseImageProcessor, BatchFeature
from transformers.image_processing_utils import get_size_dict
from transformers.image_utils import get_image_size_for_max_height_width

from hf_sfod.box_ops import is_larger_than, rescale_boxes
from hf_sfod.errors import InputError
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.pipeline import register_pipeline_hooks
from hf_sfod.models.faster_rcnn.remote_code import InstalledCode
from hf_sfod.utils.image import array_to_rgb, to_float_image, to_rgb
from hf_sfod.utils.intensity import INTENSITY_SCALING

logger = logging.getLogger(__name__)

type SizeLike = int | Sequence[int] | Mapping[str, int]

_EDGE_KEYS = {"shortest_edge", "longest_edge"}
_DEFAULT_IMAGE_SIZE, _DEFAULT_MAX_IMAGE_SIZE = 600, 1333
# Options of transformers' processors that would conflict with the preprocessing that the weights expect.
_UNSUPPORTED_OPTIONS = ("do_normalize", "image_mean", "image_std", "rescale_factor", "resample", "do_center_crop")


class FasterRcnnImageProcessor(InstalledCode, BaseImageProcessor):
    """Converts images to `pixel_values` and `pixel_mask`, and model outputs to boxes.

    Args:
        image_size: the length of the shortest edge after resizing.
        max_image_size: the limit on the longest edge, which takes precedence.
        resize: "pillow" (antialiased, sizes rounded) or "torchvision" (not antialiased, sizes truncated).
        size: replaces `image_size` and `max_image_size`. It has `shortest_edge`, `longest_edge` or both; or `height`
            and `width`; or `max_height` and `max_width`. An integer is the shortest edge.
        do_resize: whether to resize.
        do_pad: whether to pad at the right and the bottom, and to return `pixel_mask`.
        pad_size: the `height` and `width` to pad to. By default, the largest in the batch.
        intensity_scaling: the name of the rule that maps 16-bit and float images to 8 bits.
    """

    model_input_names = ("pixel_values", "pixel_mask")

    def __init__(
        self,
        image_size: int = _DEFAULT_IMAGE_SIZE,
        max_image_size: int = _DEFAULT_MAX_IMAGE_SIZE,
        resize: str = "pillow",
        *,
        size: SizeLike | None = None,
        do_resize: bool | None = None,
        do_pad: bool | None = None,
        pad_size: SizeLike | None = None,
        intensity_scaling: str = INTENSITY_SCALING,
        **kwargs: Any,
    ) -> None:
        if intensity_scaling != INTENSITY_SCALING:
            raise InputError(
                f"preprocessor_config.json: intensity_scaling is {intensity_scaling!r}, but this version implements "
                f"only {INTENSITY_SCALING!r}. Upgrade hf_sfod, or remove the key."
            )
        _warn_about_unsupported_options(kwargs)
        super().__init__(**kwargs)
        self.size = _parse_size(size or {"shortest_edge": image_size, "longest_edge": max_image_size})
        self.resize = resize
        self.do_resize = do_resize is not False
        self.do_pad = do_pad is not False
        self.pad_size = None if pad_size is None else _parse_pad_size(pad_size)
        self.intensity_scaling = intensity_scaling

    @classmethod
    def from_config(cls, config: FasterRcnnConfig) -> FasterRcnnImageProcessor:
        return cls(config.image_size, config.max_image_size, config.resize)

    @property
    def image_size(self) -> int:
        """The shortest edge. If `size` has none, the smallest length that it specifies."""
        size = _parse_size(self.size)
        return size.get("shortest_edge", min(size.values()))

    @image_size.setter
    def image_size(self, image_size: int) -> None:
        self.size = {"shortest_edge": image_size, "longest_edge": self.max_image_size}

    @property
    def max_image_size(self) -> int:
        """The longest edge. If `size` has only a shortest edge, the default multiple of that."""
        size = _parse_size(self.size)
        if size.keys() == {"shortest_edge"}:
            return round(size["shortest_edge"] * _DEFAULT_MAX_IMAGE_SIZE / _DEFAULT_IMAGE_SIZE)
        return size.get("longest_edge", max(size.values()))

    @max_image_size.setter
    def max_image_size(self, max_image_size: int) -> None:
        self.size = {"shortest_edge": self.image_size, "longest_edge": max_image_size}

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict() | {"image_size": self.image_size, "max_image_size": self.max_image_size}
        if _parse_size(self.size).keys() == _EDGE_KEYS:  # stored once, so that editing `image_size` takes effect
            del config["size"]
        # With either key, `pipeline` or the first `AutoImageProcessor` call fails. Without them, config.json is used.
        return {key: value for key, value in config.items() if key not in ("auto_map", "image_processor_type")}

    def resized_size(self, height: int, width: int, size: SizeLike | None = None) -> tuple[int, int]:
        """Return the height and width after resizing to `size`, by default `self.size`."""
        size = _parse_size(size or self.size)
        if "height" in size:
            return size["height"], size["width"]
        if "max_height" in size:
            output_size = get_image_size_for_max_height_width((height, width), size["max_height"], size["max_width"])
            return max(output_size[0], 1), max(output_size[1], 1)
        output_height, output_width = self.resized_sides(torch.tensor([height, width]), size).tolist()
        return output_height, output_width

    def resized_sides(self, sides: Tensor, size: Mapping[str, int] | None = None) -> Tensor:
        """Compute `resized_size` for a `(2,)` tensor and an edge-based `size`, with ONNX operators."""
        size = size or _parse_size(self.size)
        edge_limits = [size.get("shortest_edge", torch.inf), size.get("longest_edge", torch.inf)]
        edges = torch.stack([sides.min(), sides.max()]).double()
        scale = (torch.tensor(edge_limits, dtype=torch.float64) / edges).min()
        rounding_offset = 0.5 if self.resize == "pillow" else 0.0
        return (sides.double() * scale + rounding_offset).long().clamp(min=1)

    def to_tensor(self, image: Image.Image) -> Tensor:
        """Resize an RGB image to `(3, height, width)`: uint8, or floats from 0 to 1 if `resize` is "torchvision"."""
        return self._resize_image(image, self.size if self.do_resize else None)

    def _resize_image(self, image: Image.Image, size: SizeLike | None) -> Tensor:
        height, width = (image.height, image.width) if size is None else self.resized_size(*image.size[::-1], size)
        if self.resize == "pillow":
            return _to_channels_first(image.resize((width, height), Image.Resampling.BILINEAR))
        pixels = to_float_image(_to_channels_first(image))
        return F.interpolate(pixels[None], (height, width), mode="bilinear")[0]

    def preprocess(
        self,
        images: Any,
        annotations: Any = None,
        return_tensors: str | None = "pt",
        *,
        size: SizeLike | None = None,
        do_resize: bool | None = None,
        do_pad: bool | None = None,
        pad_size: SizeLike | None = None,
        input_data_format: str | None = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Return `pixel_values` `(batch_size, 3, height, width)` from 0 to 1, `pixel_mask` and optionally `labels`.

        `size`, `do_resize`, `do_pad` and `pad_size` override the attributes for this call.

        Args:
            images: one or several Pillow images, arrays or tensors, of any bit depth.
            annotations: per image, a dataset row's `objects`, or `{"annotations": [...]}` with COCO objects.
            input_data_format: "channels_first" or "channels_last" for arrays and tensors. Inferred by default.
        """
        _warn_about_unsupported_options(kwargs)
        do_resize = self.do_resize if do_resize is None else do_resize
        do_pad = self.do_pad if do_pad is None else do_pad
        size = (size or self.size) if do_resize else None

        if not isinstance(images, list | tuple) and getattr(images, "ndim", 3) < 4:
            images = [images]
        rgb_images = [_to_rgb_image(image, input_data_format) for image in images]
        resized_images = [to_float_image(self._resize_image(image, size)) for image in rgb_images]
        inputs = _pad_images(resized_images, pad_size or self.pad_size) if do_pad else {"pixel_values": resized_images}
        batch = BatchFeature(inputs, tensor_type=return_tensors)
        if annotations is not None:
            annotations = [annotations] if isinstance(annotations, dict) else annotations
            batch["labels"] = [
                _build_labels(objects, image) for objects, image in zip(annotations, rgb_images, strict=True)
            ]
        return batch

    def post_process_object_detection(
        self, outputs: Any, threshold: float = 0.5, target_sizes: Tensor | Sequence[Sequence[int]] | None = None
    ) -> list[dict[str, Tensor]]:
        """Return, per image, the `scores`, `labels` and xyxy `boxes` of the detections that score above `threshold`.

        Args:
            target_sizes: `(batch_size, 2)`, each original image's height and width. Without it, boxes are normalized.
        """
        sizes = [(1, 1)] * len(outputs["scores"]) if target_sizes is None else torch.as_tensor(target_sizes).tolist()
        results = []
        for scores, labels, boxes, size in zip(
            outputs["scores"], outputs["class_labels"], outputs["boxes"], sizes, strict=True
        ):
            keep_mask = scores > max(threshold, 0)  # padding has a score of 0
            scaled_boxes = rescale_boxes(boxes[keep_mask], (1, 1), size)
            results.append({"scores": scores[keep_mask], "labels": labels[keep_mask], "boxes": scaled_boxes})
        return results


def _parse_size(size: SizeLike) -> dict[str, int]:
    size_dict = dict(get_size_dict(size, default_to_square=False))
    if "min_pixels" in size_dict or min(size_dict.values()) < 1:
        raise InputError(f"size={size} is not supported. Give positive lengths, such as shortest_edge=600.")
    return size_dict


def _parse_pad_size(pad_size: SizeLike) -> dict[str, int]:
    size_dict = dict(get_size_dict(pad_size, param_name="pad_size"))
    if "height" not in size_dict:
        raise InputError(f"pad_size={pad_size} is not supported. Give height and width.")
    return size_dict


def _warn_about_unsupported_options(options: Mapping[str, Any]) -> None:
    if names := [name for name in _UNSUPPORTED_OPTIONS if options.get(name) not in (None, False)]:
        logger.warning(f"The image processor ignores {', '.join(names)}: config.json defines these steps.")


def _to_rgb_image(image: Image.Image | np.ndarray | Tensor, input_data_format: str | None) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise InputError(f"images: expected a Pillow image, an array or a tensor, but got {type(image).__name__}.")
    if input_data_format is None:
        is_channels_first = image.shape[0] in (1, 3) or image.shape[-1] > 4
    else:
        is_channels_first = input_data_format == "channels_first"
    return array_to_rgb(image.transpose(1, 2, 0) if image.ndim == 3 and is_channels_first else image)


def _to_channels_first(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


def _pad_images(images: list[Tensor], pad_size: SizeLike | None) -> dict[str, Any]:
    """Stack `(3, height, width)` images into `pixel_values`, with a `pixel_mask` that is 0 on the padding."""
    height = max(image.shape[1] for image in images)
    width = max(image.shape[2] for image in images)
    if pad_size is not None:
        pad_size = _parse_pad_size(pad_size)
        if pad_size["height"] < height or pad_size["width"] < width:
            raise InputError(
                f"pad_size={pad_size} is smaller than the resized images (height {height}, width {width}). "
                "Increase pad_size, or reduce size."
            )
        height, width = pad_size["height"], pad_size["width"]
    pixel_values = torch.zeros(len(images), 3, height, width)
    pixel_mask = torch.zeros(len(images), height, width, dtype=torch.long)
    for index, image in enumerate(images):
        _, image_height, image_width = image.shape
        pixel_values[index, :, :image_height, :image_width] = image
        pixel_mask[index, :image_height, :image_width] = 1
    return {"pixel_values": pixel_values, "pixel_mask": pixel_mask}


def _build_labels(objects: dict[str, Any], image: Image.Image) -> BatchFeature:
    """Return `class_labels` and normalized cxcywh `boxes`, without crowd regions and empty boxes."""
    if "annotations" in objects:
        annotations = objects["annotations"]
        objects = {
            "bbox": [annotation["bbox"] for annotation in annotations],
            "category": [annotation["category_id"] for annotation in annotations],
            "iscrowd": [annotation.get("iscrowd", 0) for annotation in annotations],
        }
    xywh_boxes = torch.as_tensor(objects["bbox"], dtype=torch.float32).reshape(-1, 4)
    boxes = rescale_boxes(box_convert(xywh_boxes, "xywh", "xyxy"), (image.height, image.width), (1, 1)).clamp(0, 1)
    crowd_mask = torch.as_tensor(objects.get("iscrowd", False), dtype=torch.bool)
    valid_mask = is_larger_than(boxes, 0) & ~crowd_mask
    labels = torch.as_tensor(objects["category"], dtype=torch.long)
    return BatchFeature({"class_labels": labels[valid_mask], "boxes": box_convert(boxes[valid_mask], "xyxy", "cxcywh")})


register_pipeline_hooks(FasterRcnnImageProcessor)

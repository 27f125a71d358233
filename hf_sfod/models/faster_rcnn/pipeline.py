"""Makes transformers' object-detection pipeline decode and batch images for our processor as `predict` does.

The pipeline calls `Image.convert("RGB")`, which clips 16-bit and float values, and it concatenates images without
padding. It has no hook for either step, and `custom_pipelines` would require `trust_remote_code`. So two of its methods
are wrapped.
"""

import base64
import functools
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from huggingface_hub import get_session
from PIL import Image
from torch import Tensor
from transformers.pipelines.object_detection import ObjectDetectionPipeline

from hf_sfod.structures import ImageBatch
from hf_sfod.utils.image import IMAGE_FORMATS, to_upright_rgb


def _load_image(source: Any, timeout: float | None) -> Any:
    """Decode a Pillow image, path, URL or base64 string. Other inputs are returned for transformers to reject."""
    if isinstance(source, Image.Image):
        return to_upright_rgb(source)
    if not isinstance(source, str):
        return source
    file: str | io.BytesIO
    if source.startswith(("http://", "https://")):
        file = io.BytesIO(get_session().get(source, timeout=timeout, follow_redirects=True).content)
    elif os.path.isfile(source):  # noqa: PTH113 (a base64 string can exceed the length limit of a path)
        file = source
    else:
        try:
            file = io.BytesIO(base64.b64decode(source.rpartition(",")[2]))
            Image.open(file, formats=IMAGE_FORMATS)
        except ValueError, OSError:
            return source
    with Image.open(file, formats=IMAGE_FORMATS) as image:
        return to_upright_rgb(image)


def _collate_with_padding(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Pad the outputs of `preprocess`, each a batch of one image, into one batch."""
    images = [sample["pixel_values"][0] for sample in samples]
    masks = [sample.get("pixel_mask", torch.ones_like(image[:1]).long()) for sample, image in zip(samples, images)]
    return {
        "pixel_values": ImageBatch.from_images(images).pixel_values,
        "pixel_mask": ImageBatch.from_images(masks).pixel_values[:, 0],
        "target_size": torch.cat([sample["target_size"] for sample in samples]),
    }


def register_pipeline_hooks(processor_class: type) -> None:
    """Change the pipelines whose image processor is a `processor_class`. Other pipelines are unaffected."""
    original_preprocess = ObjectDetectionPipeline.preprocess
    original_get_iterator = ObjectDetectionPipeline.get_iterator

    @functools.wraps(original_preprocess)
    def preprocess(self: ObjectDetectionPipeline, image: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.image_processor, processor_class):
            image = _load_image(image, kwargs.get("timeout"))
        return original_preprocess(self, image, *args, **kwargs)

    @functools.wraps(original_get_iterator)
    def get_iterator(self: ObjectDetectionPipeline, *args: Any, **kwargs: Any) -> Any:
        postprocess_iterator = original_get_iterator(self, *args, **kwargs)
        if isinstance(self.image_processor, processor_class):
            data_loader = postprocess_iterator.loader.loader
            data_loader.collate_fn = _collate_with_padding
        return postprocess_iterator

    ObjectDetectionPipeline.preprocess = preprocess
    ObjectDetectionPipeline.get_iterator = get_iterator

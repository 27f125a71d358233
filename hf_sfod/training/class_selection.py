"""`--class_names` in a run: the images on which a softmax head is fitted to fewer classes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hf_sfod.methods.auto.fusion import render_view, select_views
from hf_sfod.models import Detector
from hf_sfod.training.loader import TrainingLoader

FIT_IMAGE_COUNT = 96


def iterate_fit_images(model: Detector, loader: TrainingLoader, device: torch.device) -> Iterator[list[Tensor]]:
    """Yield training images one at a time, alternating between the views in which `auto` detects.

    A dataset with few images gives all views of each.
    """
    views = select_views(model.config)
    images = [image for batch in loader.sample_pixels(FIT_IMAGE_COUNT, device) for image in batch]
    for view_offset in range(len(views)):
        for index, image in enumerate(images[: max(FIT_IMAGE_COUNT - view_offset * len(images), 0)]):
            yield [render_view(model, image, views[(index + view_offset) % len(views)])]

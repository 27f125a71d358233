"""Batched augmentation on the images' device. Each image's parameters come from its seed alone."""

from hf_sfod.augmentation.geometric import ScaleJitter, flip_boxes, flip_images
from hf_sfod.augmentation.photometric import add_sensor_noise, apply_random_gamma, apply_strong_augmentation

__all__ = [
    "ScaleJitter",
    "add_sensor_noise",
    "apply_random_gamma",
    "apply_strong_augmentation",
    "flip_boxes",
    "flip_images",
]

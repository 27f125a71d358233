"""Load datasets and write label files. This package does not depend on models or training."""

from hf_sfod.data.classes import match_classes
from hf_sfod.data.images import check_images, open_image
from hf_sfod.data.loading import class_names, compute_fingerprint, get_image_byte_counts, load_images, load_labelled
from hf_sfod.data.options import DataOptions, PrepareOptions
from hf_sfod.data.preparing import prepare
from hf_sfod.data.writing import LabeledImage, write_labels

__all__ = [
    "DataOptions",
    "LabeledImage",
    "PrepareOptions",
    "check_images",
    "class_names",
    "compute_fingerprint",
    "get_image_byte_counts",
    "load_images",
    "load_labelled",
    "match_classes",
    "open_image",
    "prepare",
    "write_labels",
]

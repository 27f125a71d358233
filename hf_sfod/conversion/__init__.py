"""Conversion of other libraries' checkpoints. Each weight layout is described once; `exporting` uses its inverse."""

from hf_sfod.conversion.api import convert
from hf_sfod.conversion.torchvision_model import from_torchvision

__all__ = ["convert", "from_torchvision"]

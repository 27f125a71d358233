"""Export to ONNX, or to the library that a model was converted from."""

from hf_sfod.exporting.api import export

__all__ = ["export"]

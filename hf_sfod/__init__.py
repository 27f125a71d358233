"""Source-free domain adaptive object detection. Importing the package registers its model with the Auto classes."""

import importlib
from typing import Any

from hf_sfod.errors import InputError
from hf_sfod.models import (
    FasterRcnnConfig,
    FasterRcnnForObjectDetection,
    FasterRcnnImageProcessor,
    TransformersDetector,
    build_model,
    load_model,
    save_model,
)
from hf_sfod.version import __version__

# Imported on first use, so that loading a model does not import datasets, evaluate or the training code.
_LAZY_IMPORTS = {
    "hf_sfod.cli.recipe": ("RecipeArguments", "parse_recipe_arguments"),
    "hf_sfod.conversion": ("convert", "from_torchvision"),
    "hf_sfod.data": ("load_images", "load_labelled", "prepare"),
    "hf_sfod.demo": ("run_demo",),
    "hf_sfod.evaluation.evaluator": ("evaluate",),
    "hf_sfod.evaluation.metric": ("DetectionAP",),
    "hf_sfod.evaluation.prediction": ("predict",),
    "hf_sfod.evaluation.scores": ("format_scores", "score_detections"),
    "hf_sfod.exporting": ("export",),
    "hf_sfod.hub.upload": ("push_model",),
    "hf_sfod.methods": (
        "AdaBN",
        "Auto",
        "IRG",
        "LPLD",
        "LPU",
        "MeanTeacher",
        "Method",
        "PseudoLabel",
        "Step",
        "register_method",
    ),
    "hf_sfod.options": ("option",),
    "hf_sfod.reporting.api": ("report",),
    "hf_sfod.training.api": ("adapt", "train"),
    "hf_sfod.training.options": ("TrainingOptions",),
}
_MODULE_BY_NAME = {name: module for module, names in _LAZY_IMPORTS.items() for name in names}

__all__ = [
    "FasterRcnnConfig",
    "FasterRcnnForObjectDetection",
    "FasterRcnnImageProcessor",
    "InputError",
    "TransformersDetector",
    "__version__",
    "build_model",
    "load_model",
    "save_model",
]
__all__ += list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'hf_sfod' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__

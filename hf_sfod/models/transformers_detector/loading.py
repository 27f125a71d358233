"""Load a transformers detector and its image processor, without running code from its repository."""

import logging
import math
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, PreTrainedModel
from transformers.utils import cached_file

from hf_sfod.errors import InputError
from hf_sfod.models.transformers_detector.configuration import DEFAULT_PROCESSOR_CLASSES
from hf_sfod.models.transformers_detector.image_processing import compute_size_multiple
from hf_sfod.utils.text import is_hub_id

logger = logging.getLogger(__name__)

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_pretrained_model(name_or_path: str, **hub_kwargs: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Return the model in float32, and the `loading_info` of `from_pretrained`."""
    config = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False, **hub_kwargs)
    # Either entry of config.json can name code on the Hub.
    config._attn_implementation = None
    vars(config).pop("auto_map", None)
    return AutoModelForObjectDetection.from_pretrained(
        name_or_path, config=config, dtype="float32", trust_remote_code=False, output_loading_info=True, **hub_kwargs
    )


def _has_processor_file(name_or_path: str, **hub_kwargs: Any) -> bool:
    if not (Path(name_or_path).is_dir() or is_hub_id(name_or_path, "model")):
        return False
    options = {"_raise_exceptions_for_missing_entries": False, **hub_kwargs}
    return any(cached_file(name_or_path, name, **options) for name in PROCESSOR_FILES)


def load_pretrained_processor(model: PreTrainedModel, **hub_kwargs: Any) -> Any:
    """Return the image processor that was saved with `model`, or else the default one of its type."""
    name_or_path, config = model.name_or_path, model.config
    if name_or_path and _has_processor_file(name_or_path, **hub_kwargs):
        try:
            processor = AutoImageProcessor.from_pretrained(name_or_path, trust_remote_code=False, **hub_kwargs)
        except ValueError as error:
            raise InputError(
                f"{name_or_path}: its image processor is not one of transformers'. "
                f"Save a {DEFAULT_PROCESSOR_CLASSES[config.model_type]} with the model."
            ) from error
        vars(processor).pop("auto_map", None)
        return processor

    options = {}
    backbone_config: Any = getattr(config, "backbone_config", None)
    if hasattr(backbone_config, "num_windows"):  # windowed attention needs a square whose side the windows divide
        multiple = compute_size_multiple(config)
        options["size"] = dict.fromkeys(
            ("height", "width"), math.ceil(backbone_config.image_size / multiple) * multiple
        )
    processor = getattr(transformers, DEFAULT_PROCESSOR_CLASSES[config.model_type])(**options)
    logger.warning(
        "%s has no image processor, so the defaults of %s apply. To use another, save it in the model's directory "
        "or pass hf_sfod.TransformersDetector(model, processor).",
        name_or_path or "The model",
        type(processor).__name__,
    )
    return processor

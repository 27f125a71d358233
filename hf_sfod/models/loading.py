"""Load and save model directories."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel

from hf_sfod.errors import InputError
from hf_sfod.models.detector import Detector
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.image_processing import FasterRcnnImageProcessor
from hf_sfod.models.faster_rcnn.modeling import FasterRcnnForObjectDetection
from hf_sfod.models.transformers_detector.configuration import MODEL_TYPES, check_model_type
from hf_sfod.models.transformers_detector.loading import load_pretrained_model, load_pretrained_processor
from hf_sfod.models.transformers_detector.modeling import TransformersDetector
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory
from hf_sfod.utils.text import HUB_ID_PATTERN

MODEL_FILES = ("config.json", "model.safetensors", "preprocessor_config.json", "modeling_hf_sfod.py")
type ModelSource = str | Path | Detector | PreTrainedModel


def _resolve_source(source: str | Path, revision: str | None) -> str:
    """Return the model directory or Hub id in `source`, or raise `InputError` if it is neither."""
    path = Path(source).expanduser()
    if path.is_file():
        raise InputError(f"{path}: this is a file, not a model directory. `hf-sfod convert` converts a checkpoint.")
    if not path.is_dir():
        if not HUB_ID_PATTERN.fullmatch(str(source)):
            raise InputError(f"{source}: there is no such directory. Check the path; a Hub id has the form owner/name.")
        return str(source)
    if not (path / "config.json").is_file():
        raise InputError(f"{path}: there is no config.json. Give the directory of a saved model.")
    if revision is not None:
        raise InputError(f"{path}: a local directory has no revision {revision!r}. Omit --model_revision.")
    return str(path)


def _load_pretrained(name_or_path: str, revision: str | None) -> Detector:
    hub_kwargs: dict[str, Any] = {} if revision is None else {"revision": revision}
    model_type = PreTrainedConfig.get_config_dict(name_or_path, **hub_kwargs)[0].get("model_type")
    is_faster_rcnn = model_type == FasterRcnnConfig.model_type
    if not is_faster_rcnn:
        check_model_type(model_type, name_or_path)
    with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's generator
        if is_faster_rcnn:
            model, loading_info = FasterRcnnForObjectDetection.from_pretrained(
                name_or_path, dtype="float32", output_loading_info=True, **hub_kwargs
            )
        else:
            model, loading_info = load_pretrained_model(name_or_path, **hub_kwargs)
    if missing_keys := loading_info["missing_keys"]:
        raise InputError(f"{name_or_path}: the weights lack {min(missing_keys)}. Copy or save the model again.")
    if not is_faster_rcnn:
        detector = TransformersDetector(model, load_pretrained_processor(model, **hub_kwargs))
        detector.reset_frozen_layers()
        return detector
    # `pipeline` uses the sizes in preprocessor_config.json, so they take precedence over those in config.json.
    with contextlib.suppress(OSError):
        processor = FasterRcnnImageProcessor.from_pretrained(name_or_path, **hub_kwargs)
        model.config.image_size, model.config.max_image_size = processor.image_size, processor.max_image_size
    return model


def load_model(source: ModelSource, *, revision: str | None = None) -> Detector:
    """Load a model from a directory or a Hub repository, in float32. A model instance is not copied or modified.

    A detector of transformers is returned inside a `TransformersDetector`.

    Args:
        revision: the branch, tag or commit of a Hub repository.
    """
    if isinstance(source, Detector):
        return source
    if isinstance(source, PreTrainedModel):
        return TransformersDetector(source)
    name_or_path = _resolve_source(source, revision)
    try:
        model = _load_pretrained(name_or_path, revision)
    except (OSError, SafetensorError, RuntimeError) as error:
        if Path(name_or_path).is_dir():
            raise InputError(f"{name_or_path}: the model is corrupt ({error}). Copy or save it again.") from error
        revision_clause = "" if revision is None else f" at revision {revision!r}"
        raise InputError(
            f"{name_or_path}: there is no such directory, and no such model could be read from the Hub"
            f"{revision_clause}. Check the name; a private model needs `hf auth login`."
        ) from error
    # The loaded tensors are memory-mapped. Copies release those pages, and do not change if the file is replaced.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone(memory_format=torch.channels_last if tensor.ndim == 4 else None)
    return model


def load_weights(model: Detector, directory: Path) -> None:
    """Copy the weights that `write_model_files` wrote into `model`."""
    if isinstance(model, TransformersDetector):  # saving renames keys and omits tied weights
        model.load_state_dict(load_model(directory).state_dict())
    else:
        model.load_state_dict(load_file(directory / "model.safetensors"))


def require_detector(model: Detector) -> Detector:
    """Return `model`, or raise `InputError` if it is a converted ImageNet backbone with untrained heads."""
    if model.config.converted_from == "msra":
        raise InputError(
            f"{model.name_or_path or 'the model'}: this is an ImageNet backbone, which detects nothing yet. "
            "Train it first, with `hf-sfod train --model_name_or_path`."
        )
    return model


def _read_model_type(directory: Path) -> object:
    try:
        return json.loads((directory / "config.json").read_bytes())["model_type"]
    except OSError, ValueError, KeyError, TypeError:
        return None


def has_saved_model(directory: Path) -> bool:
    """Whether `directory` contains the config of a model that `load_model` accepts."""
    return _read_model_type(directory) in (FasterRcnnConfig.model_type, *MODEL_TYPES)


def register_saved_model(output: OutputDirectory) -> None:
    """Add a Faster R-CNN without a manifest, from format version 1 or from `save_pretrained`, to the manifest.

    Any program may have written a detector of transformers, so that is never registered.
    """
    is_faster_rcnn = _read_model_type(output.path) == FasterRcnnConfig.model_type
    if output.overwrite and is_faster_rcnn and not output.list_files("model"):
        output.register_files(MODEL_FILES, "model")


def write_model_files(model: Detector, directory: Path) -> None:
    """Write the weights, the config and the image processor, without a lock or a manifest."""
    try:
        model.write_files(directory)
    except SafetensorError as error:
        raise OSError(f"the weights could not be written: {error}") from error


def save_model(model: Detector | PreTrainedModel, folder: str | Path) -> None:
    """Write the model and its processor, replacing an hf_sfod model in `folder`. A failed write changes nothing."""
    with open_output_directory(folder, overwrite=True) as output:
        register_saved_model(output)
        with output.stage_files("model", remove_stale=True) as staging_directory:
            write_model_files(load_model(model), staging_directory)

"""Locating the detector in a checkpoint file: at any nesting, under any key prefix, and among several models."""

import logging
import re
from dataclasses import dataclass
from typing import NoReturn

from torch import Tensor

from hf_sfod.conversion.checkpoints import CheckpointFile
from hf_sfod.conversion.layout import summarize_names
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

# A tensor name that identifies each library's layout. The text before it is the model's key prefix.
SIGNATURE_KEYS = {
    "detectron2": "proposal_generator.rpn_head.objectness_logits.weight",
    "torchvision": "rpn.head.cls_logits.weight",
    "msra": "res2_0_branch2a_w",
}
MAX_MODEL_COUNT = 16
# Detectron2 initializes these to zero.
OUTPUT_BIASES = ("proposal_generator.rpn_head.objectness_logits.bias", "roi_heads.box_predictor.cls_score.bias")
AVERAGED_MODEL_PATTERN = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|Ema|EMA|(?i:teacher|averag)")
# Regular expressions over tensor names and pickled class names. The first match names the model.
UNSUPPORTED_MODELS = {
    "a YOLO model": r"^ultralytics\.|^(models|yolov6\.models)\.yolo\.|(^|\.)model\.\d+\.(cv\d|dfl)\.|\.dark\d\.",
    "an MMDetection model": r"(^|\.)(rpn_head\.rpn_cls|roi_head\.bbox_head|neck\.lateral_convs)\.",
    "a RetinaNet, FCOS or SSD model": r"(^|\.)head\.(classification_head|cls_subnet)\.",
    "a DETR-style model": r"(^|\.)(bbox_embed|bbox_predictor|dec_bbox_head)\.",
}
SUPPORTED_MODELS = "a Faster, Mask or Keypoint R-CNN from Detectron2 or torchvision, or MSRA's R-50.pkl"


@dataclass
class StoredModel:
    """One model in a checkpoint file.

    Args:
        key_prefix: the keys of the enclosing dicts, then the prefix of the tensor names: `state_dict.detector.`.
        library: a key of `SIGNATURE_KEYS`.
        tensors: by name, without the prefix.
        sibling_names: the other tensors in the same dict, with the keys of the enclosing dicts.
    """

    key_prefix: str
    library: str
    tensors: dict[str, Tensor]
    sibling_names: list[str]

    def is_untrained(self) -> bool:
        return all(name in self.tensors and not self.tensors[name].any() for name in OUTPUT_BIASES)

    def has_same_architecture(self, other: StoredModel) -> bool:
        """Whether all tensors that both models have are of the same shape, and both have the same backbone layers."""
        differing_names = self.tensors.keys() ^ other.tensors.keys()
        if any(name.startswith("backbone.") and name.endswith(".weight") for name in differing_names):
            return False
        return all(tensor.shape == other.tensors.get(name, tensor).shape for name, tensor in self.tensors.items())


def _find_models(file: CheckpointFile) -> list[StoredModel]:
    locations = [
        (key_path, name.removesuffix(signature_key), library)
        for key_path, state_dict in file.state_dicts.items()
        for name in state_dict
        for library, signature_key in SIGNATURE_KEYS.items()
        if name.endswith(signature_key)
    ]
    if len(locations) > MAX_MODEL_COUNT:
        raise InputError(f"{file.path}: it contains more than {MAX_MODEL_COUNT} models. Save the one to convert.")
    models = []
    for key_path, prefix, library in locations:
        state_dict = file.state_dicts[key_path]
        tensors = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        sibling_names = [key_path + name for name in state_dict if not name.startswith(prefix)]
        models.append(StoredModel(key_path + prefix, library, tensors, sibling_names))
    return models


def _raise_unsupported_file(file: CheckpointFile) -> NoReturn:
    tensor_names = [name for state_dict in file.state_dicts.values() for name in state_dict]
    for description, pattern in UNSUPPORTED_MODELS.items():
        if any(re.search(pattern, name) for name in (*file.skipped_globals, *tensor_names)):
            raise InputError(f"{file.path}: this is {description}, which is not supported. Pass {SUPPORTED_MODELS}.")
    if "rpn.objectness.weight" in tensor_names:
        raise InputError(f"{file.path}: this is already an hf_sfod model. Pass its directory as --model_name_or_path.")
    if file.skipped_globals and not tensor_names:
        raise InputError(
            f"{file.path}: loading it would run {file.skipped_globals[0]}, and only tensors are read. "
            "Save the weights with torch.save(model.state_dict(), path), or call hf_sfod.from_torchvision(model)."
        )
    if not tensor_names:
        raise InputError(f"{file.path}: this is not a checkpoint of named tensors. Pass a saved state_dict().")
    raise InputError(
        f"{file.path}: its tensors ({', '.join(tensor_names[:3])}) match no supported layout. Pass {SUPPORTED_MODELS}."
    )


def _get_default_models(models: list[StoredModel]) -> list[StoredModel]:
    """Return the teacher of a mean-teacher pair, and otherwise all models that are not weight averages."""
    teachers = [model for model in models if "teacher" in model.key_prefix.lower()]
    students = [model for model in models if "student" in model.key_prefix.lower()]
    if len(teachers) == len(students) == 1 and teachers[0].has_same_architecture(students[0]):
        # During the supervised burn-in stage, the teacher still has its initial weights.
        return students if teachers[0].is_untrained() and not students[0].is_untrained() else teachers
    return [model for model in models if not AVERAGED_MODEL_PATTERN.search(model.key_prefix)]


def select_model(file: CheckpointFile, key_prefix: str | None = None) -> StoredModel:
    """Return the model to convert, or raise `InputError` if there is none or the choice is ambiguous.

    Args:
        key_prefix: the model's `key_prefix`, or a part of it that no other model's contains.
    """
    models = _find_models(file)
    if not models:
        _raise_unsupported_file(file)
    if key_prefix is not None:
        candidates = [model for model in models if model.key_prefix.rstrip(".") == key_prefix.rstrip(".")]
        candidates = candidates or [model for model in models if key_prefix in model.key_prefix]
    else:
        candidates = models if len(models) == 1 else _get_default_models(models)
    prefixes = ", ".join(repr(model.key_prefix) for model in models)
    if len(candidates) != 1:
        raise InputError(f"{file.path}: it contains the models {prefixes}. Pass one of these as --key_prefix.")
    if key_prefix is None and len(models) > 1:
        logger.warning(
            "%s contains the models %s. Converting %r; pass --key_prefix to select another.",
            file.path,
            prefixes,
            candidates[0].key_prefix,
        )
    model_prefixes = tuple(model.key_prefix for model in models)
    if dropped_names := [name for name in candidates[0].sibling_names if not name.startswith(model_prefixes)]:
        logger.warning("%s: dropped tensors outside the detector: %s.", file.path, summarize_names(dropped_names))
    return candidates[0]

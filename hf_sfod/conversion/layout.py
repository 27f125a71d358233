"""Translation of weights between hf_sfod's (internal) names and element order and another library's (external)."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from hf_sfod.conversion.checkpoints import Checkpoint
from hf_sfod.errors import InputError
from hf_sfod.models import FasterRcnnConfig, FasterRcnnForObjectDetection

logger = logging.getLogger(__name__)

BATCH_COUNTER = "num_batches_tracked"
FIRST_LINEAR_WEIGHT = "head.layers.0.weight"
# An extra layer in one of these modules is part of the forward pass, so dropping it would change the detections.
DETECTOR_LAYER_PATTERN = re.compile(
    r"(backbone\.(body\.(layer|conv|bn)?\d|(bottom_up\.)?(res\d|stem)|fpn)|rpn\.head\.|proposal_generator\.rpn_head\."
    r"|roi_heads\.(res5|box_head|box_predictor)\.).*\.(weight|bias)"
)


def resolve_class_names(origin: str, class_names: Sequence[str] | None, class_count: int) -> list[str]:
    """Return the validated `class_names`, or placeholder names if it is None."""
    if class_names is None:
        logger.warning(
            "A checkpoint contains no class names, so the %d classes are named class_0, class_1 and so on. "
            "Dataset classes are matched by name: pass --class_names before you evaluate.",
            class_count,
        )
        return [f"class_{index}" for index in range(class_count)]
    class_names = [name.strip() for name in ([class_names] if isinstance(class_names, str) else class_names)]
    if len(class_names) != class_count:
        raise InputError(
            f"{origin}: it has {class_count} classes, but {len(class_names)} class names were given. "
            "Pass --class_names in the model's order, without the background."
        )
    for name, occurrence_count in Counter(class_names).items():
        if occurrence_count > 1 or not name:
            raise InputError(f"{origin}: the class name {name!r} is empty or repeated. Pass unique --class_names.")
    return class_names


def summarize_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class Layout:
    """The names and the element order of a model's tensors in another library."""

    # Matches the tensors that the library is known to save and that detection does not use.
    ignored_pattern: ClassVar[str] = rf"\.{BATCH_COUNTER}$"

    def __init__(self, config: FasterRcnnConfig) -> None:
        self.config = config

    def get_rename_rules(self) -> Iterable[tuple[str, str]]:
        """Return the regex substitutions that, applied in order, turn an internal name into the external one."""
        raise NotImplementedError

    def to_external(self, internal_name: str, tensor: Tensor) -> Tensor:
        """Reorder a tensor for the library. It flattens a region as (channel, y, x), and hf_sfod as (y, x, channel)."""
        if internal_name == FIRST_LINEAR_WEIGHT:
            return tensor.unflatten(1, (self.config.roi_size**2, -1)).transpose(1, 2).flatten(1)
        return tensor

    def to_internal(self, internal_name: str, tensor: Tensor) -> Tensor:
        """Invert `to_external`."""
        if internal_name == FIRST_LINEAR_WEIGHT:
            return tensor.unflatten(1, (-1, self.config.roi_size**2)).transpose(1, 2).flatten(1)
        return tensor

    def map_names(self, model: FasterRcnnForObjectDetection) -> dict[str, str]:
        """Return the external name for each internal name."""
        names = {name: name for name in model.state_dict() if not name.endswith(BATCH_COUNTER)}
        for pattern, replacement in self.get_rename_rules():
            names = {internal: re.sub(pattern, replacement, external) for internal, external in names.items()}
        return names

    def their_tensors(self, model: FasterRcnnForObjectDetection) -> dict[str, Tensor]:
        """Return the state dict that the library loads."""
        state_dict = model.state_dict()
        return {
            external_name: self.to_external(internal_name, state_dict[internal_name]).contiguous()
            for internal_name, external_name in self.map_names(model).items()
        }

    @torch.no_grad()
    def load_model(self, checkpoint: Checkpoint) -> FasterRcnnForObjectDetection:
        """Build the model of `self.config` with the weights of `checkpoint`."""
        with torch.random.fork_rng(devices=[]):  # the global generator is neither used nor advanced
            torch.default_generator.manual_seed(0)
            model = FasterRcnnForObjectDetection(self.config)
        state_dict, names = model.state_dict(), self.map_names(model)
        for internal_name, external_name in names.items():
            tensor = checkpoint[external_name]
            expected_shape = self.to_external(internal_name, state_dict[internal_name]).shape
            if tensor.shape != expected_shape:
                raise InputError(
                    f"{checkpoint.origin}: {external_name} has the shape {tuple(tensor.shape)}, but the settings "
                    f"require {tuple(expected_shape)}. Pass the config that it was trained with as --config."
                )
            if not tensor.isfinite().all():
                raise InputError(
                    f"{checkpoint.origin}: {external_name} contains NaN or infinity. Pass an earlier checkpoint."
                )
            state_dict[internal_name].copy_(self.to_internal(internal_name, tensor))
        self._check_unused_tensors(checkpoint, checkpoint.tensors.keys() - names.values())
        model.config.source_statistics = _has_updated_statistics(checkpoint, names.values())
        if model.config.source_statistics:
            logger.info(
                "num_batches_tracked is above 0, so the BatchNorm statistics are assumed to come from the source "
                "domain. If you fine-tuned with frozen BatchNorm, adapt with --adapt_statistics false."
            )
        return model.eval()

    def _check_unused_tensors(self, checkpoint: Checkpoint, unused_names: Iterable[str]) -> None:
        unexpected_names = sorted(name for name in unused_names if not re.search(self.ignored_pattern, name))
        layer_names = [name for name in unexpected_names if DETECTOR_LAYER_PATTERN.fullmatch(name)]
        if layer_names and not checkpoint.ignore_unexpected_keys:
            raise InputError(
                f"{checkpoint.origin}: the detector has layers that the settings do not describe: "
                f"{summarize_names(layer_names)}. Pass the config that it was trained with as --config, or "
                "--ignore_unexpected_keys if the detections do not depend on them."
            )
        if unexpected_names:
            logger.warning(
                "%s: dropped tensors that are not part of Faster R-CNN: %s.",
                checkpoint.origin,
                summarize_names(unexpected_names),
            )


def _has_updated_statistics(checkpoint: Checkpoint, used_names: Iterable[str]) -> bool:
    """Whether every BatchNorm has tracked batches. A frozen BatchNorm tracks none, and retains ImageNet statistics."""
    layer_names = [name.removesuffix("running_mean") for name in used_names if name.endswith("running_mean")]
    counters = [checkpoint.tensors.get(layer_name + BATCH_COUNTER) for layer_name in layer_names]
    return bool(counters) and all(counter is not None and counter.any() for counter in counters)

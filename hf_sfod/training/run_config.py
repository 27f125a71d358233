"""The settings of a run, resolved from its options, method, model and dataset before it starts."""

import logging
import math
from dataclasses import dataclass, fields, replace
from typing import Any

from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env
from datasets import Dataset, IterableDataset

from hf_sfod.errors import InputError
from hf_sfod.methods import MeanTeacher, Method
from hf_sfod.models import Detector
from hf_sfod.training.device_defaults import select_device_batch_size
from hf_sfod.training.identity import RunIdentity, list_non_default_fields
from hf_sfod.training.options import OptimizationOptions, TrainingOptions
from hf_sfod.training.schedules import compute_global_batch_size, scale_defaults, scale_learning_rate

logger = logging.getLogger(__name__)

DEFAULT_SAVE_STEPS = 500
# The identity has `global_batch_size` and `mixed_precision` instead of these options.
_NON_IDENTITY_OPTIONS = ("per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16")
# The teacher is a deep copy of the student and checkpoints are written by one process, so weights cannot be sharded.
_UNSUPPORTED_PLUGINS = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


@dataclass
class RunConfig:
    options: TrainingOptions  # with all defaults applied
    global_batch_size: int
    image_count: int | None  # per epoch; None for a stream that was not counted
    total_steps: int
    save_steps: int  # 0 disables periodic checkpoints
    identity: RunIdentity


def check_launcher_config() -> None:
    for variable, plugin_name in _UNSUPPORTED_PLUGINS.items():
        if parse_flag_from_env(variable):
            raise InputError(
                f"the Accelerate config enables {plugin_name} ({variable}), but hf_sfod is data parallel only. "
                "Launch with `accelerate launch --multi_gpu`, or create another config with `accelerate config`."
            )


def get_method_options(method: Method) -> dict[str, Any]:
    return {field.name: getattr(method, field.name) for field in fields(method)}


def _count_images(dataset: Dataset | IterableDataset, options: TrainingOptions) -> int | None:
    """Return the image count. Counting a stream reads all of it, so that is skipped if `max_steps` is set."""
    if isinstance(dataset, Dataset):
        return len(dataset)
    return None if options.max_steps else sum(1 for _ in dataset)


def _get_resumed_defaults(saved_options: dict[str, Any], options: TrainingOptions, world_size: int) -> dict[str, Any]:
    """Return the saved values of the defaults that depend on the number of processes, which may have changed."""
    defaults: dict[str, Any] = {
        name: saved_options[name] for name in ("learning_rate", "warmup_steps") if name in saved_options
    }
    micro_batch_count = options.gradient_accumulation_steps * world_size
    batch_size, remainder = divmod(saved_options["global_batch_size"], micro_batch_count)
    if not remainder:
        defaults["per_device_train_batch_size"] = batch_size
    return defaults


def _scale_default_ema_decay(method: Method, batch_size_ratio: float, saved_options: dict[str, Any]) -> None:
    """Keep a per-step EMA's time constant, in images, when the learning rate is scaled (Busbridge et al., 2023)."""
    has_default_decay = "teacher_keep_rate" not in list_non_default_fields(method)
    if isinstance(method, MeanTeacher) and method.teacher_update == "step" and has_default_decay:
        scaled_decay = method.teacher_keep_rate**batch_size_ratio
        method.teacher_keep_rate = saved_options.get("teacher_keep_rate", scaled_decay)


def build_run_config(
    model: Detector,
    method: Method,
    dataset: Dataset | IterableDataset,
    class_mapping: dict[int, int] | None,
    options: TrainingOptions,
    accelerator: Accelerator,
    saved_identity: RunIdentity | None,
) -> RunConfig:
    """Apply the method's defaults to `options`, and derive the step counts.

    Args:
        method: its default EMA decay may be scaled in place.
        saved_identity: the identity of the run that is resumed, if any.
    """
    world_size = accelerator.num_processes
    image_count = _count_images(dataset, options)
    saved_options = saved_identity.options if saved_identity else {}
    has_default_learning_rate = options.learning_rate is None
    # A custom method's schedule may omit any key.
    reference_defaults = Method.schedule(method, model.config, image_count) | method.schedule(model.config, image_count)
    # An explicit learning rate is meant for the method's default batch size, so that size then stays.
    is_untuned = options.per_device_train_batch_size is None and has_default_learning_rate
    if method.tunes_for_device and is_untuned and not saved_options:
        default_options = options.with_defaults(scale_defaults(reference_defaults, options, world_size))
        batch_size = select_device_batch_size(default_options, model.config, image_count, accelerator)
        options = replace(options, per_device_train_batch_size=batch_size)
    defaults = scale_defaults(reference_defaults, options, world_size)
    if saved_options:
        defaults |= _get_resumed_defaults(saved_options, options, world_size)
    options = options.with_defaults(defaults)
    global_batch_size = compute_global_batch_size(options, world_size)
    if has_default_learning_rate:
        batch_size_ratio = global_batch_size / reference_defaults["per_device_train_batch_size"]
        _scale_default_ema_decay(method, batch_size_ratio, saved_options)

    steps_per_epoch = math.ceil(image_count / global_batch_size) if image_count else DEFAULT_SAVE_STEPS
    total_steps = options.max_steps or math.ceil(options.num_train_epochs * steps_per_epoch)
    save_steps = min(steps_per_epoch, DEFAULT_SAVE_STEPS) if options.save_steps is None else options.save_steps

    option_names = [field.name for field in fields(OptimizationOptions) if field.name not in _NON_IDENTITY_OPTIONS]
    identity_options = {
        **{name: getattr(options, name) for name in option_names},
        "global_batch_size": global_batch_size,
        "mixed_precision": accelerator.mixed_precision,
        "image_size": model.config.image_size,
        "method": method.name,
        **get_method_options(method),
        "class_mapping": class_mapping,
    }
    identity = RunIdentity.from_inputs(identity_options, model, dataset)
    return RunConfig(options, global_batch_size, image_count, total_steps if method.trains else 0, save_steps, identity)


def log_run_config(config: RunConfig, requested_options: TrainingOptions, accelerator: Accelerator) -> None:
    """Log the global batch size and the learning rate, and warn if the processes multiply only the batch size."""
    options, world_size = config.options, accelerator.num_processes
    logger.info(
        "Training for %d steps with global batch size %d (per device %d × accumulation %d × processes %d) "
        "and learning rate %g, in %s.",
        config.total_steps,
        config.global_batch_size,
        options.per_device_train_batch_size,
        options.gradient_accumulation_steps,
        world_size,
        options.learning_rate,
        "float32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision,
    )
    if world_size > 1 and requested_options.learning_rate is not None:
        logger.warning(
            "learning_rate %g is set explicitly, so it is not scaled to %d processes. If it was tuned for one process "
            "at batch size %d, the equivalent is --learning_rate %g.",
            options.learning_rate,
            world_size,
            config.global_batch_size // world_size,
            scale_learning_rate(options.learning_rate, world_size, options.optim),
        )

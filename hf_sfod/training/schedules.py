"""The learning rate schedule, and default hyperparameters for a given global batch size."""

import math
from typing import Any

from hf_sfod.training.options import TrainingOptions

# A learning rate that is scaled up needs warmup (Goyal et al., 2017). This is a fraction of the run.
SCALED_WARMUP_FRACTION = 0.05


def compute_learning_rate(options: TrainingOptions, step_index: int, total_steps: int) -> float:
    """Return the learning rate of the step with the 0-based `step_index`."""
    warmup_steps = options.warmup_steps if options.warmup_steps >= 1 else options.warmup_steps * total_steps
    if step_index + 1 < warmup_steps:
        return options.learning_rate * (step_index + 1) / warmup_steps
    if options.lr_scheduler_type == "cosine" and step_index > warmup_steps:
        angle = math.pi * (step_index - warmup_steps) / (total_steps - warmup_steps)
        return options.learning_rate * (1 + math.cos(angle)) / 2
    if options.lr_scheduler_type == "step" and 7 * step_index >= 5 * total_steps:
        return options.learning_rate * 0.1
    return options.learning_rate


def compute_global_batch_size(options: TrainingOptions, world_size: int) -> int:
    """Return the number of images per optimizer step, over all processes."""
    return options.per_device_train_batch_size * options.gradient_accumulation_steps * world_size


def scale_learning_rate(learning_rate: float, batch_size_ratio: float, optimizer_name: str | None) -> float:
    """Scale linearly for SGD (Goyal et al., 2017), and by the square root for AdamW (Malladi et al., 2022)."""
    return learning_rate * (math.sqrt(batch_size_ratio) if optimizer_name == "adamw" else batch_size_ratio)


def scale_defaults(defaults: dict[str, Any], options: TrainingOptions, world_size: int) -> dict[str, Any]:
    """Adjust a method's default hyperparameters to the global batch size of this run.

    The default batch is divided among the processes. If the global batch size still differs from the default, the
    learning rate is scaled, and step counts are scaled so that they cover the same number of images.

    Args:
        defaults: the result of `Method.schedule`, which is tuned for one process.
        options: the user's options, before any default is applied.
    """
    reference_batch_size = defaults["per_device_train_batch_size"]
    defaults = {**defaults, "per_device_train_batch_size": max(reference_batch_size // world_size, 1)}
    unscaled_options = options.with_defaults(defaults)
    batch_size_ratio = compute_global_batch_size(unscaled_options, world_size) / reference_batch_size

    defaults["learning_rate"] = scale_learning_rate(defaults["learning_rate"], batch_size_ratio, unscaled_options.optim)
    for name in ("max_steps", "warmup_steps"):
        if (defaults.get(name) or 0) >= 1:
            defaults[name] = math.ceil(defaults[name] / batch_size_ratio)
    if batch_size_ratio > 1 and options.learning_rate is None and not defaults.get("warmup_steps"):
        defaults["warmup_steps"] = SCALED_WARMUP_FRACTION
    return defaults

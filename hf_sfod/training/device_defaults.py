"""The precision and the batch size that a GPU run selects when the user gives none."""

import os
from typing import Any

import torch

from hf_sfod.training.options import TrainingOptions
from hf_sfod.utils.distributed import get_inference_context

# Beyond these, the scaled learning rate is outside the range in which detectors are commonly trained.
MAX_BATCH_SIZE_PER_DEVICE, MAX_GLOBAL_BATCH_SIZE = 8, 16
MIN_STEP_COUNT = 400
# An upper estimate for ResNet-50 C4, the largest architecture, with half-precision activations.
BYTES_PER_IMAGE, REFERENCE_IMAGE_SIZE = 3 * 2**30, 600
BF16_COMPUTE_CAPABILITY = (8, 0)


def get_requested_precision(options: TrainingOptions) -> str | None:
    """Return the precision that the user selected by an option or in the launcher, or None."""
    if options.bf16 or options.fp16:
        return "bf16" if options.bf16 else "fp16"
    if options.bf16 is False:
        return "no"
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    return None if launcher_precision == "no" else launcher_precision  # "no" is also the launcher's default


def select_default_precision() -> str:
    device = get_inference_context().device
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= BF16_COMPUTE_CAPABILITY
    return "bf16" if has_bf16 else "no"


def select_batch_size(
    memory_bytes: int, is_half_precision: bool, image_size: int, training_image_count: float | None, world_size: int
) -> int:
    """Return the largest power of two that fits the memory and leaves the run `MIN_STEP_COUNT` steps, or 1.

    Args:
        training_image_count: the images of all epochs together, if known.
    """
    bytes_per_image = BYTES_PER_IMAGE * max(image_size / REFERENCE_IMAGE_SIZE, 0.5) ** 2 * (2 - is_half_precision)
    limits = [MAX_BATCH_SIZE_PER_DEVICE, MAX_GLOBAL_BATCH_SIZE / world_size, memory_bytes / bytes_per_image - 1]
    if training_image_count is not None:
        limits.append(training_image_count / MIN_STEP_COUNT / world_size)
    return 2 ** (max(int(min(limits)), 1).bit_length() - 1)


def select_device_batch_size(options: TrainingOptions, config: Any, image_count: int | None, accelerator: Any) -> int:
    """Return the batch size per process: at least the default, and more on a GPU. It is equal on all processes.

    Args:
        options: with the method's defaults applied.
    """
    if accelerator.device.type != "cuda":
        return options.per_device_train_batch_size
    memory_bytes = torch.tensor([torch.cuda.get_device_properties(accelerator.device).total_memory])
    memory_bytes = accelerator.gather(memory_bytes.to(accelerator.device)).min()
    training_image_count = image_count * options.num_train_epochs if image_count and not options.max_steps else None
    batch_size = select_batch_size(
        int(memory_bytes),
        accelerator.mixed_precision != "no",
        config.image_size,
        training_image_count,
        accelerator.num_processes,
    )
    return max(batch_size, options.per_device_train_batch_size)

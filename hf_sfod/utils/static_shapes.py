"""The static-shape mode, in which no operator reads a tensor's values on the host.

Training on an accelerator runs in this mode, so that the host never waits for the device. Outside it, operators may
size their outputs from the data, and on a CPU they skip masked rows.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class _Mode(threading.local):
    def __init__(self) -> None:
        self.is_enabled = False
        self.unconverged_nms: list[Tensor] = []


_mode = _Mode()


@contextmanager
def static_shapes(enabled: bool = True) -> Iterator[list[Tensor]]:
    """Enable the mode in this thread.

    Yields:
        A list that receives, for each fixed-iteration NMS in the block, the count of images that did not converge.
    """
    previous = _mode.is_enabled, _mode.unconverged_nms
    _mode.is_enabled, _mode.unconverged_nms = enabled, []
    try:
        yield _mode.unconverged_nms
    finally:
        _mode.is_enabled, _mode.unconverged_nms = previous


def is_static(tensor: Tensor) -> bool:
    """Whether the values of `tensor` must not be read: in the mode, under compilation and on the `meta` device."""
    return torch.compiler.is_compiling() or tensor.is_meta or _mode.is_enabled


def skips_masked_rows(tensor: Tensor) -> bool:
    """Whether an operator should compact its input by the mask. On an accelerator, dense batches are faster."""
    return tensor.device.type == "cpu" and not is_static(tensor)


def record_unconverged_nms(image_count: Tensor) -> None:
    if _mode.is_enabled:
        _mode.unconverged_nms.append(image_count)

"""Operations on padded tensors, and constants that are cached on their device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from hf_sfod.utils.static_shapes import is_static


def cache_on_device[Function: Callable[..., Tensor]](build_tensor: Function) -> Function:
    """Memoize a function of hashable arguments, so that a step copies no constant from the host.

    Callers must not modify the result in place.
    """

    @lru_cache(maxsize=64)
    def build_once(*arguments: Any) -> Tensor:
        with torch.inference_mode(False):  # an inference tensor could not be saved for a later backward pass
            return build_tensor(*arguments)

    @wraps(build_tensor)
    def get_tensor(*arguments: Any) -> Tensor:
        return build_tensor(*arguments) if torch.compiler.is_compiling() else build_once(*arguments)

    return get_tensor  # type: ignore[return-value]


@cache_on_device
def _build_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def get_constant(values: Sequence[Any], like: Tensor) -> Tensor:
    """Return `values` as a cached tensor with the dtype and the device of `like`."""
    return _build_constant(tuple(values), like.dtype, like.device)


def disable_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which operators on the device of `tensor` keep their inputs' precision."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Index `values` `(batch_size, row_count, ...)` per image with `indices` `(batch_size, index_count)`."""
    trailing_shape = values.shape[2:]
    indices = indices.reshape(*indices.shape, *(1 for _ in trailing_shape))
    return values.gather(1, indices.expand(-1, -1, *trailing_shape))


def find_true_indices(mask: Tensor, capacity: int | None = None) -> Tensor:
    """Return per image the indices at which `mask` is true, in order, followed by indices at which it is false.

    Args:
        mask: `(batch_size, row_count)`.
        capacity: the most indices per image. Outside the static-shape mode the result is also cut to the largest
            count of true values, but to no less than 1.
    """
    if not is_static(mask):
        required_count = max(int(mask.sum(dim=1).max()), 1)
        capacity = min(required_count, capacity or required_count)
    return mask.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :capacity]


def compute_masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum the last dimension where `mask` is true. Masked values may be NaN, if they need no gradient."""
    return torch.where(mask, values, 0).sum(dim=-1)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average the last dimension where `mask` is true. The mean of no value is 0."""
    return compute_masked_sum(values, mask) / mask.sum(dim=-1).clamp(min=1)


def mask_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Give zero probability where `mask` is false. The value is finite, so a fully masked row yields no NaN."""
    return torch.where(mask, logits, -1e9)

"""Counter-based random numbers, computed on the device from one seed per image.

A number depends only on its image's seed and its counter. It does not depend on the device, the other images of the
batch or any global generator.
"""

import math

import torch
from torch import Tensor

KEY_LIMIT = 2**32
_KEY_MASK = KEY_LIMIT - 1
_HASH_MULTIPLIER = 0x45D9F3B  # below 2**31, so that no product overflows int64


def _hash_integers(values: Tensor) -> Tensor:
    """A bijection on the int64 values from 0 to `KEY_LIMIT`."""
    for _ in range(2):
        values = ((values >> 16) ^ values) * _HASH_MULTIPLIER & _KEY_MASK
    return (values >> 16) ^ values


def derive_seeds(seeds: Tensor, stream: int) -> Tensor:
    """Return independent seeds `(batch_size,)` for each value of `stream`."""
    return _hash_integers((_hash_integers(seeds & _KEY_MASK) + (stream + 1) * 0x9E3779B9) & _KEY_MASK)


def draw_keys(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return an int64 key below `KEY_LIMIT` per counter. Within an image, distinct counters give distinct keys.

    Args:
        seeds: `(batch_size,)`, from `derive_seeds`.
        counters: `(count,)` or `(batch_size, count)`, int64 from 0 to 2**31.
    """
    # A multiplier that is odd and differs per seed keeps two images' sequences from being shifts of each other.
    return _hash_integers((counters * (seeds[:, None] | 1) + seeds[:, None]) & _KEY_MASK)


def draw_uniform(seeds: Tensor, *shape: int) -> Tensor:
    """Return float32 `(batch_size, *shape)`, uniform in the open interval from 0 to 1."""
    keys = draw_keys(seeds, torch.arange(math.prod(shape), device=seeds.device))
    return (((keys >> 9).float() + 0.5) / 2**23).reshape(len(seeds), *shape)


def draw_normal(seeds: Tensor, *shape: int) -> Tensor:
    """Return float32 `(batch_size, *shape)` from the standard normal distribution."""
    return math.sqrt(2) * torch.erfinv(2 * draw_uniform(seeds, *shape) - 1)


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Return `count` seeds from torch's global generator, for callers that have no seed per image."""
    return torch.randint(KEY_LIMIT, (count,), device=device)

"""Gradients in one buffer, which one operator zeroes, scales or sums over the processes."""

import math
from collections.abc import Sequence

import torch
from torch import nn

# Fused optimizers vectorize only over aligned tensors.
ALIGNMENT = 32


class GradientBuffer:
    """Makes each parameter's `grad` a view of `values`, whose last two elements are `loss` and `image_count`.

    One all-reduce after the backward passes replaces DDP's hooks. It does not depend on which parameters a
    process used, or on how many forward passes it ran, and it leaves the step free to be captured as a CUDA graph.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT for parameter in parameters]
        self.values = parameters[0].new_zeros(sum(sizes) + 2)
        *segments, self.loss, self.image_count = self.values.split([*sizes, 1, 1])
        self.gradients = [
            segment.as_strided(parameter.shape, parameter.stride()) for segment, parameter in zip(segments, parameters)
        ]

    def reset(self) -> None:
        self.values.zero_()
        for parameter, gradient in zip(self.parameters, self.gradients):
            parameter.grad = gradient

    def release(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def sum_over_processes(self) -> None:
        torch.distributed.all_reduce(self.values)

    def clip_norm(self, max_norm: float | None) -> torch.Tensor:
        """Scale the gradients down to `max_norm`, if given, and return their norm before that."""
        norm = nn.utils.get_total_norm(self.gradients)
        if max_norm:
            self.values[:-2].mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

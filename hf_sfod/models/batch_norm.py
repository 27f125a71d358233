"""Estimating BatchNorm's statistics on new images, and measuring how far they moved."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hf_sfod.models.detector import Detector, Images


@torch.no_grad()
def estimate_statistics(model: Detector, batches: Iterable[Images]) -> None:
    """Replace each BatchNorm's statistics with their mean over `batches`, weighted by batch size."""
    norms = model.get_batch_norms()
    momenta, was_live, was_training = [norm.momentum for norm in norms], model.live_batch_norm, model.training
    model.live_batch_norm = True
    model.train()
    image_count = 0
    for images in batches:
        image_count += len(images)
        for norm in norms:
            norm.momentum = len(images) / image_count
        model.run_batch_norms(images)
    for norm, momentum in zip(norms, momenta):
        norm.momentum = momentum
    model.live_batch_norm = was_live
    model.train(was_training)


def copy_statistics(model: Detector) -> list[Tensor]:
    """Return each BatchNorm's means and standard deviations as `(2, channels)`."""
    norms: list[Any] = model.get_batch_norms()
    return [torch.stack([norm.running_mean, (norm.running_var + norm.eps).sqrt()]) for norm in norms]


def compute_largest_shift(source_statistics: list[Tensor], target_statistics: list[Tensor]) -> float:
    """Return the largest shift of any layer, in standard deviations, as a root mean square over its channels."""
    shifts = []
    for source, target in zip(source_statistics, target_statistics):
        squared_distances = (source - target).square().sum(dim=0)
        mean_variances = (source[1].square() + target[1].square()) / 2
        shifts.append((squared_distances / mean_variances).mean().sqrt().item())
    return max(shifts)

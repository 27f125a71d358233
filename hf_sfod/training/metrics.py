"""A step's metrics: sums that stay on the device until the trainer reads them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from hf_sfod.methods import Losses, Step

MetricGroup = Literal["losses", "counts", "overflow_counts", "pseudo_label_counts"]


@dataclass
class StepMetrics:
    """Sums over the images of one or more steps, on the host."""

    image_count: int = 0
    losses: Counter[str] = field(default_factory=Counter)  # float values, by loss term
    counts: Counter[str] = field(default_factory=Counter)  # what the method adds to `Step.counts`
    overflow_counts: Counter[str] = field(default_factory=Counter)  # images that exceeded a capacity, by its name
    pseudo_label_counts: Counter[str] = field(default_factory=Counter)  # by class name; empty if the method logs none

    def accumulate(self, other: StepMetrics) -> None:
        self.image_count += other.image_count
        self.losses.update(other.losses)
        self.counts.update(other.counts)
        self.overflow_counts.update(other.overflow_counts)
        self.pseudo_label_counts.update(other.pseudo_label_counts)


@dataclass
class DeviceMetrics:
    """The sums of one forward pass, as one tensor."""

    image_count: int
    keys: list[tuple[MetricGroup, str]]
    values: Tensor  # (len(keys),)

    @classmethod
    def from_step(cls, step: Step, losses: Losses, unconverged_nms: Sequence[Tensor]) -> DeviceMetrics:
        loss_sums = torch.stack([loss.detach() for loss in losses.values()]).sum(dim=1)
        keys: list[tuple[MetricGroup, str]] = [("losses", name) for name in losses]
        values = [loss_sums]

        counts = dict(step.counts)
        if unconverged_nms:
            counts["unconverged_nms"] = torch.stack(list(unconverged_nms)).sum()
        groups: dict[MetricGroup, dict[str, Tensor]] = {"counts": counts, "overflow_counts": step.overflow_counts}
        for group, group_counts in groups.items():
            for name, count in group_counts.items():
                keys.append((group, name))
                values.append(
                    count.detach().reshape(1) if isinstance(count, Tensor) else loss_sums.new_full([1], count)
                )

        if step.pseudo_labels:
            class_names = step.student.config.class_names
            label_counts = loss_sums.new_zeros(len(class_names))
            for labels in step.pseudo_labels:
                label_counts.index_add_(0, labels.labels.flatten(), labels.mask.flatten().to(label_counts.dtype))
            keys += [("pseudo_label_counts", name) for name in class_names]
            values.append(label_counts)
        return cls(len(step.images), keys, torch.cat([value.to(loss_sums.device) for value in values]))

    def read(self) -> StepMetrics:
        """Copy the sums to the host, which waits for the device."""
        metrics = StepMetrics(self.image_count)
        for (group, name), value in zip(self.keys, self.values.tolist()):
            getattr(metrics, group)[name] += value
        return metrics


@dataclass
class StepResult:
    metrics: list[DeviceMetrics]  # one per forward pass of this process
    is_skipped: Tensor  # a boolean scalar, equal on all processes

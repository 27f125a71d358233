"""The position and the counters of a run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainerState:
    """The checkpointed progress. With the seed, it determines the data order, learning rate and random state."""

    step: int = 0  # the number of completed steps, including skipped ones
    epoch: int = 0
    epoch_offset: int = 0  # the number of images consumed in the current epoch
    images_since_ema_update: int = 0
    skipped_steps: int = 0
    consecutive_skipped_steps: int = 0
    pseudo_label_count: int = 0
    pseudo_labeled_image_count: int = 0
    capacity_levels: dict[str, int] = field(default_factory=dict)  # see `Step`
    overflowed_capacities: list[str] = field(default_factory=list)  # to be raised at the next synchronization
    has_pending_checks: bool = False  # the health check and the evaluation after `step` have not completed
    is_finished: bool = False
    skip_reason: str | None = None  # why the method does not train, from `Method.start`
    unreadable_images: list[str] = field(default_factory=list)  # one error message per image
    log_history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def pseudo_labels_per_image(self) -> float | None:
        """The mean over the run, or None if the method logs no pseudo-labels."""
        return self.pseudo_label_count / self.pseudo_labeled_image_count if self.pseudo_labeled_image_count else None

"""Training on ground-truth labels, for source models and oracles."""

from dataclasses import dataclass, replace
from typing import Any

from hf_sfod.augmentation import flip_boxes, flip_images
from hf_sfod.methods.base import QUERY_DETECTOR_SCHEDULE, Method
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Losses
from hf_sfod.options import option, require_fractions
from hf_sfod.utils.random_keys import draw_uniform


@dataclass
class Supervised(Method):
    name = "supervised"
    summary = "The detector is trained on labeled images."
    result = "student"
    tunes_for_device = True

    flip_chance: float = option(0.5, "the probability of a horizontal flip")

    def __post_init__(self) -> None:
        require_fractions(self, "flip_chance")

    def schedule(self, config: Any, images: int | None) -> dict[str, Any]:
        if not config.has_roi_head:
            return {
                **QUERY_DETECTOR_SCHEDULE,
                "learning_rate": 5e-5,
                "lr_scheduler_type": "cosine",
                "warmup_steps": 0.05,
                "num_train_epochs": 12,
            }
        if config.architecture.endswith("-lite"):
            return {
                "optim": "adamw",
                "learning_rate": 4e-4,
                "lr_scheduler_type": "cosine",
                "warmup_steps": 0.1,
                "per_device_train_batch_size": 4,
                "num_train_epochs": 8,
            }
        return {
            "learning_rate": 1e-3,
            "lr_scheduler_type": "step",
            "warmup_steps": 0.02,
            "per_device_train_batch_size": 1,
            "num_train_epochs": 12,
        }

    def losses(self, step: Step) -> Losses:
        assert step.ground_truth is not None
        flip_mask = draw_uniform(step.draw_seeds()) < self.flip_chance
        images = flip_images(step.images, flip_mask)
        boxes = flip_boxes(step.ground_truth.boxes, images.image_sizes, flip_mask)
        targets = replace(step.ground_truth, boxes=boxes, seeds=step.draw_seeds())
        return step.student.supervised_losses(step.student.extract_features(images), targets)

"""Mean teacher: the student learns the teacher's confident detections, and the teacher is the student's EMA."""

from dataclasses import dataclass
from typing import Any, Literal

from hf_sfod.methods.base import Method, register_method
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Losses
from hf_sfod.options import option, require_fractions, require_non_negative
from hf_sfod.structures import Detections

# A focal loss gives lower scores than a softmax. Published self-training of such detectors uses 0.3 to 0.55.
SIGMOID_THRESHOLD = 0.4
THRESHOLD_HELP = "detections that score above this are hard pseudo-labels; lower by default for sigmoid scores"
EMA_DECAY_HELP = "the teacher's EMA decay"
EMA_UPDATE_HELP = "update the teacher after each epoch or after each step"


def get_threshold_defaults(config: Any) -> dict[str, Any]:
    return {"confidence_threshold": SIGMOID_THRESHOLD} if config.score_type == "sigmoid" else {}


def filter_by_score(detections: Detections, threshold: float) -> Detections:
    return detections[detections.scores > threshold]


@register_method("mean_teacher")
@dataclass
class MeanTeacher(Method):
    summary = "Mean teacher: a student learns the confident detections of a teacher that is its moving average."
    citation = """@inproceedings{tarvainen2017mean,
  title = {Mean teachers are better role models: Weight-averaged consistency targets improve semi-supervised
           deep learning results},
  author = {Tarvainen, Antti and Valpola, Harri},
  booktitle = {Advances in Neural Information Processing Systems},
  eprint = {1703.01780},
  year = {2017}
}"""

    confidence_threshold: float = option(0.7, THRESHOLD_HELP)
    teacher_keep_rate: float = option(0.75, EMA_DECAY_HELP)
    teacher_update: Literal["epoch", "step"] = option("epoch", EMA_UPDATE_HELP)
    max_teacher_interval: int = option(
        3000, "the maximum image count between per-epoch teacher updates; 0 for no limit"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "confidence_threshold teacher_keep_rate")
        require_non_negative(self, "max_teacher_interval")

    def get_model_defaults(self, config: Any) -> dict[str, Any]:
        return get_threshold_defaults(config)

    def teacher_keep(self, images: int, boundary: bool) -> float | None:
        should_update = self.teacher_update == "step" or boundary or 0 < self.max_teacher_interval <= images
        return self.teacher_keep_rate if should_update else None

    def losses(self, step: Step) -> Losses:
        targets = step.targets(filter_by_score(step.teacher_view().detections, self.confidence_threshold))
        features = step.student.extract_features(step.strong_views())
        proposals = step.student.propose(features, for_training=True)
        return step.student.detection_losses(features, proposals, targets)[0]

"""Fixed pseudo-labels: the teacher is the source model, and is never updated."""

from dataclasses import dataclass
from typing import Any

from hf_sfod.methods.base import Method, register_method
from hf_sfod.methods.mean_teacher import THRESHOLD_HELP, filter_by_score, get_threshold_defaults
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Losses
from hf_sfod.options import option, require_fractions


@register_method("pseudo_label")
@dataclass
class PseudoLabel(Method):
    summary = "Fixed pseudo-labels: the detector is fine-tuned on the source model's confident detections."
    result = "student"

    confidence_threshold: float = option(0.7, THRESHOLD_HELP)

    def __post_init__(self) -> None:
        require_fractions(self, "confidence_threshold")

    def get_model_defaults(self, config: Any) -> dict[str, Any]:
        return get_threshold_defaults(config)

    def losses(self, step: Step) -> Losses:
        targets = step.targets(filter_by_score(step.teacher_view().detections, self.confidence_threshold))
        return step.student.supervised_losses(step.student.extract_features(step.images), targets)

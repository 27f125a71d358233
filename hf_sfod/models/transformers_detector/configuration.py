"""The supported model types, and the view of a transformers config that `Detector.config` provides."""

from dataclasses import dataclass
from typing import Any, Literal

from transformers import PreTrainedConfig

from hf_sfod.errors import InputError
from hf_sfod.models.transformers_detector.image_processing import TransformersImageProcessor

ScoreType = Literal["softmax", "sigmoid"]

# Each supported model type, with the image processor class for a model that was saved without one.
DEFAULT_PROCESSOR_CLASSES = {
    "conditional_detr": "ConditionalDetrImageProcessor",
    "d_fine": "RTDetrImageProcessor",
    "dab-detr": "ConditionalDetrImageProcessor",
    "deformable_detr": "DeformableDetrImageProcessor",
    "deimv2": "RTDetrImageProcessor",
    "detr": "DetrImageProcessor",
    "lw_detr": "DeformableDetrImageProcessor",
    "rf_detr": "RfDetrImageProcessor",
    "rt_detr": "RTDetrImageProcessor",
    "rt_detr_v2": "RTDetrImageProcessor",
    "table-transformer": "DetrImageProcessor",
    "yolos": "YolosImageProcessor",
}
MODEL_TYPES = tuple(DEFAULT_PROCESSOR_CLASSES)


def check_model_type(model_type: object, model_name: str) -> None:
    if model_type not in MODEL_TYPES:
        raise InputError(
            f"{model_name}: its model type is {model_type!r}. Give a model from train, adapt or convert, "
            f"or a transformers detector of type {', '.join(MODEL_TYPES)}."
        )


@dataclass
class TransformersDetectorConfig:
    """The attributes that methods and the trainer read. It is never saved: its values derive from the two members.

    Args:
        score_type: a softmax over the classes and a background, or one sigmoid per class.
        source_statistics: whether the model has BatchNorm layers that were live in its training.
        selected_labels: the rows of the model's class head that the detector reports, or None for all of them.
    """

    model_config: PreTrainedConfig
    processor: TransformersImageProcessor
    score_type: ScoreType
    source_statistics: bool
    selected_labels: list[int] | None = None
    score_threshold: float = 0.05

    has_roi_head = False
    pixel_order = "rgb"
    converted_from = None

    @property
    def architecture(self) -> str:
        return self.model_config.model_type

    @property
    def class_names(self) -> list[str]:
        """Unique names: a repeated one, such as the `N/A` of COCO's unused ids, gets its label as a suffix."""
        id2label: Any = self.model_config.id2label
        labels_by_name: dict[str, int] = {}
        for label in self.selected_labels or range(self.model_config.num_labels):
            name = str(id2label.get(label, f"LABEL_{label}"))
            while name in labels_by_name:
                name = f"{name} ({label})"
            labels_by_name[name] = label
        return list(labels_by_name)

    @property
    def num_labels(self) -> int:
        return len(self.selected_labels) if self.selected_labels else self.model_config.num_labels

    @property
    def image_size(self) -> int:
        return self.processor.image_size

    @property
    def min_training_size(self) -> int:
        """The smallest image size of the model's training, as estimated from the processor when it was loaded."""
        return self.processor.min_training_size

    def set_image_size(self, image_size: int) -> None:
        self.processor.set_image_size(image_size)
        self.disable_anchor_cache()

    def disable_anchor_cache(self) -> None:
        """Make the RT-DETR family compute its anchors per input, instead of using those of one image size."""
        if getattr(self.model_config, "anchor_image_size", None):
            self.model_config.anchor_image_size = None

    def to_dict(self) -> dict[str, Any]:
        """Return the values that determine the detections, apart from the weights."""
        processor_config = self.processor.pretrained_processor.to_dict()
        return self.model_config.to_dict() | {"processor": processor_config, "selected_labels": self.selected_labels}

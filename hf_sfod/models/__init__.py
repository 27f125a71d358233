"""The detectors. Importing this package registers Faster R-CNN with the Auto classes of transformers."""

from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection
from transformers.models.auto import modeling_auto

from hf_sfod.models.detector import Detector, RoiDetector
from hf_sfod.models.faster_rcnn.architectures import ARCHITECTURES, build_model
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.image_processing import FasterRcnnImageProcessor
from hf_sfod.models.faster_rcnn.modeling import FasterRcnnForObjectDetection
from hf_sfod.models.loading import load_model, save_model
from hf_sfod.models.transformers_detector.modeling import TransformersDetector
from hf_sfod.structures import Boxes, Detections, ImageBatch, Regions, Targets

AutoConfig.register(FasterRcnnConfig.model_type, FasterRcnnConfig)
AutoModelForObjectDetection.register(FasterRcnnConfig, FasterRcnnForObjectDetection)
AutoImageProcessor.register(FasterRcnnConfig, image_processor_classes={"torchvision": FasterRcnnImageProcessor})
# `pipeline` reads this table, not the registry, and would log that the model is not supported.
modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES[FasterRcnnConfig.model_type] = (
    FasterRcnnForObjectDetection.__name__
)

__all__ = [
    "ARCHITECTURES",
    "Boxes",
    "Detections",
    "Detector",
    "FasterRcnnConfig",
    "FasterRcnnForObjectDetection",
    "FasterRcnnImageProcessor",
    "ImageBatch",
    "Regions",
    "RoiDetector",
    "Targets",
    "TransformersDetector",
    "build_model",
    "load_model",
    "save_model",
]

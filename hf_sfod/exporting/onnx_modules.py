"""The modules that are traced into an ONNX graph: resizing, then detection.

The exporter handles sizes of inputs far better than sizes that are computed from tensor values. So each computed size
is traced as the shape of an extra input, called a template, which `onnx_editing` then connects to its computation.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hf_sfod.box_ops import clip_boxes, to_box_extents
from hf_sfod.errors import InputError
from hf_sfod.exporting.onnx_options import OnnxOptions
from hf_sfod.exporting.resizing import CONVENTIONS, compute_shortest_edge_sides, resize_images
from hf_sfod.models import Detector, FasterRcnnForObjectDetection, TransformersDetector
from hf_sfod.models.detector import CAP_GROWTH_FACTOR
from hf_sfod.models.faster_rcnn.postprocessing import Caps
from hf_sfod.structures import Detections, ImageBatch
from hf_sfod.utils.image import to_float_image

MAX_RESIZING_ERROR = 2.5 / 255
YOLOS_SIZE_MULTIPLE = 16
# The model types for which tracing transformers' code fixes the batch size, or the size of the resized images.
FIXED_BATCH_MODEL_TYPES = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")
FIXED_SIZE_MODEL_TYPES = ("deformable_detr",)
DETECTION_FIELDS = ("boxes", "scores", "labels", "mask", "is_truncated")
# The exporter would specialize a dynamic dimension whose example is 0 or 1.
EXAMPLE_LENGTH = 2


def create_initial_detections(batch_size: int, row_count: int) -> Detections:
    """Return detections without a valid row, for images that all still need to be processed."""
    shape = (batch_size, row_count)
    labels, mask = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.bool)
    return Detections(torch.zeros(*shape, 4), torch.zeros(shape), labels, mask, torch.ones(batch_size).bool())


class InferenceModule(nn.Module):
    """Everything that the graph computes, except the repetition with higher caps."""

    resize_convention: str
    raises_caps = False

    def __init__(self, model: Detector, options: OnnxOptions) -> None:
        super().__init__()
        self.model: Any = model
        self.options = options
        self.processor: Any = model.get_image_processor()
        self.fixed_resized_size: tuple[int, ...] | None = None
        if options.input_size is not None:
            height, width = options.input_size
            self.fixed_resized_size = tuple(self.processor.to_tensor(Image.new("RGB", (width, height))).shape[1:])

    @abstractmethod
    def compute_resized_sides(self, sides: Tensor) -> Tensor:
        """Return the `(2,)` height and width to which the processor resizes an image of `sides`."""

    @abstractmethod
    def detect(self, images: ImageBatch, score_threshold: Any, cap_scale: int) -> Detections:
        """Detect with caps that are multiplied by `cap_scale`. Boxes are in the pixels of `images`."""

    def create_example_inputs(self) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
        """Return the inputs of `forward`, and the dynamic axes of those that have any."""
        options, side = self.options, self.processor.image_size
        batch_size = options.fixed_batch_size or EXAMPLE_LENGTH
        batch_axes = [] if options.fixed_batch_size else [0]
        height, width = options.input_size or (2 * side + 1, 3 * side + 2)
        inputs = {"images": torch.zeros(batch_size, height, width, 3).byte(), "score_threshold": torch.zeros(())}
        dynamic_axes = {"images": batch_axes if options.input_size else [*batch_axes, 1, 2]}
        if not self.fixed_resized_size:
            # Large enough that no feature map of the example has a side of 1.
            inputs["size_template"] = torch.zeros(max(side, 256), max(side, 256) + 64).bool()
            dynamic_axes["size_template"] = [0, 1]
        if self.raises_caps:
            inputs["cap_scale_template"] = torch.zeros(EXAMPLE_LENGTH).bool()
            dynamic_axes["cap_scale_template"] = [0]
        if self.raises_caps and batch_size > 1:
            previous = create_initial_detections(batch_size, EXAMPLE_LENGTH)
            for name in DETECTION_FIELDS:
                inputs[f"previous_{name}"] = getattr(previous, name)
                dynamic_axes[f"previous_{name}"] = batch_axes if name == "is_truncated" else [*batch_axes, 1]
        return inputs, dynamic_axes

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the `DETECTION_FIELDS` in the pixels of `inputs["images"]` and, if it is dynamic, the resized size."""
        images = inputs["images"]
        batch_size, height, width, _ = images.shape
        resized_size = self.fixed_resized_size or inputs["size_template"].shape
        original_sizes = torch.tensor([height, width]).expand(batch_size, 2)
        resized_sizes = torch.tensor(list(resized_size)).expand(batch_size, 2)
        batch = ImageBatch(resize_images(images, resized_size, self.resize_convention), resized_sizes)

        cap_scale = inputs["cap_scale_template"].shape[0] if self.raises_caps else self.options.cap_scale or 1
        detections = self.detect(batch, inputs["score_threshold"], cap_scale)
        boxes = detections.boxes * (to_box_extents(original_sizes) / to_box_extents(resized_sizes))
        detections = replace(detections, boxes=clip_boxes(boxes, original_sizes))
        if "previous_mask" in inputs:
            previous = Detections(*(inputs[f"previous_{name}"] for name in DETECTION_FIELDS))
            detections = previous.merge(detections, previous.is_truncated)
        outputs = tuple(getattr(detections, name) for name in DETECTION_FIELDS)
        return outputs if self.fixed_resized_size else (*outputs, self.compute_resized_sides(original_sizes[0]))


class FasterRcnnModule(InferenceModule):
    def __init__(self, model: FasterRcnnForObjectDetection, options: OnnxOptions) -> None:
        super().__init__(model, options)
        self.resize_convention = self.processor.resize
        has_adaptive_caps = Caps.from_config(model.config, CAP_GROWTH_FACTOR) != Caps.from_config(model.config)
        self.raises_caps = has_adaptive_caps and options.fixed_cap_scale is None

    def compute_resized_sides(self, sides: Tensor) -> Tensor:
        return self.processor.resized_sides(sides)

    def detect(self, images: ImageBatch, score_threshold: Any, cap_scale: int) -> Detections:
        scales_all_caps = self.options.cap_scale is not None
        caps = Caps.from_config(self.model.config, cap_scale, for_pseudo_labels=scales_all_caps)
        return self.model.predict_with_caps(self.model.extract_features(images), caps, score_threshold)[1]


class TransformersModule(InferenceModule):
    def __init__(self, model: TransformersDetector, options: OnnxOptions) -> None:
        super().__init__(model, options)
        processor, architecture = model.processor, model.config.architecture
        if options.cap_scale is not None:
            raise InputError(f"{architecture} has a fixed number of queries and no caps. Omit --cap_scale.")
        if architecture in FIXED_BATCH_MODEL_TYPES and options.fixed_batch_size is None:
            raise InputError(f"{architecture} cannot be exported with a dynamic batch. Give --batch_size a number.")
        if processor.do_resize and processor.size.height:
            self.fixed_resized_size = (processor.size.height, processor.size.width)
        if architecture in FIXED_SIZE_MODEL_TYPES and not self.fixed_resized_size:
            raise InputError(f"{architecture} cannot be exported for any image size. Give --input_size HEIGHT WIDTH.")
        has_canvas = processor.do_pad and processor.pad_size
        if not self.fixed_resized_size and (has_canvas or not (processor.do_resize and processor.size.shortest_edge)):
            raise InputError(
                f"{architecture}: a graph for any image size needs a processor that resizes to a shortest_edge without "
                "pad_size, or to a height and a width. Give --input_size HEIGHT WIDTH."
            )
        self.resize_convention = self._find_resize_convention()

    def _find_resize_convention(self) -> str:
        """Return the convention that reproduces the processor, which depends on its class, backend and `resample`."""
        side = self.processor.image_size
        pixels = np.random.default_rng(0).integers(0, 256, (side * 3 // 2, side * 2 + 1, 3), np.uint8)
        expected = to_float_image(self.processor.to_tensor(Image.fromarray(pixels)))
        errors = {
            convention: (resize_images(torch.from_numpy(pixels)[None], expected.shape[1:], convention) - expected).abs()
            for convention in CONVENTIONS
        }
        best_convention = min(errors, key=lambda convention: float(errors[convention].mean()))
        if errors[best_convention].max() > MAX_RESIZING_ERROR:
            raise InputError("preprocessor_config.json: the graph resizes only bilinearly. Set resample to 2.")
        return best_convention

    def compute_resized_sides(self, sides: Tensor) -> Tensor:
        size = self.model.processor.size
        resized_sides = compute_shortest_edge_sides(sides, size.shortest_edge, size.longest_edge)
        if type(self.model.processor).__name__.startswith("Yolos"):
            return resized_sides // YOLOS_SIZE_MULTIPLE * YOLOS_SIZE_MULTIPLE
        return resized_sides

    def detect(self, images: ImageBatch, score_threshold: Any, cap_scale: int) -> Detections:
        features = self.model.extract_unpadded_features(images.pixel_values)
        return self.model.predict_batch(features, score_threshold=score_threshold).detections


def build_inference_module(model: Detector, options: OnnxOptions) -> InferenceModule:
    if isinstance(model, TransformersDetector):
        return TransformersModule(model, options).eval()
    assert isinstance(model, FasterRcnnForObjectDetection)
    return FasterRcnnModule(model, options).eval()

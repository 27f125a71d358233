"""Export to one ONNX graph, which takes images and returns boxes in their pixel coordinates."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision.ops import clip_boxes_to_image

from hf_sfod.box_ops import rescale_boxes
from hf_sfod.errors import InputError, import_extra
from hf_sfod.exporting.agreement import check_pictures, require_agreement
from hf_sfod.exporting.onnx_modules import InferenceModule, build_inference_module
from hf_sfod.exporting.onnx_options import OnnxOptions
from hf_sfod.exporting.onnx_tracing import trace_module
from hf_sfod.models import Detector
from hf_sfod.structures import Detections, ImageBatch

FILE = "model.onnx"

logger = logging.getLogger(__name__)


class _StableTopK(TorchFunctionMode):
    """Makes `topk` order equal values by index, as ONNX's TopK does. In torch their order is unspecified."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = func in (torch.topk, torch.Tensor.topk)
        return (_compute_stable_topk if is_topk else func)(*args, **kwargs or {})


def _compute_stable_topk(values: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    sorted_values, indices = values.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((sorted_values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _detect_with_torch(module: InferenceModule, image: Image.Image, score_threshold: float) -> Detections:
    """Return the detections that the graph must reproduce, in the coordinates of `image`."""
    pixels = module.processor.to_tensor(image)
    if cap_scale := module.options.fixed_cap_scale:
        [detections] = module.detect(ImageBatch.from_images([pixels]), score_threshold, cap_scale)
    else:
        [detections] = module.model.detect([pixels], score_threshold=score_threshold)
    image_size = (image.height, image.width)
    boxes = rescale_boxes(detections.boxes, pixels.shape[1:], image_size)
    return replace(detections, boxes=clip_boxes_to_image(boxes, image_size))


def _detect_with_runtime(session: Any, image: Image.Image, score_threshold: float, options: OnnxOptions) -> Detections:
    """Return the graph's detections. In a batch, `image` is the last one, after flipped copies of it."""
    pixels = np.asarray(image)
    inputs = {"score_threshold": np.array(score_threshold, np.float32)}
    if not options.is_batched:
        return Detections(*map(torch.from_numpy, session.run(None, inputs | {"image": pixels})))
    flipped_count = (options.fixed_batch_size or 3) - 1
    images = np.stack([pixels[::-1]] * flipped_count + [pixels])
    *padded_outputs, detection_counts, _ = session.run(None, inputs | {"images": images})
    return Detections(*(torch.from_numpy(output[-1, : detection_counts[-1]]) for output in padded_outputs))


def _iterate_detection_pairs(module: InferenceModule, session: Any) -> Iterator[tuple[Detections, Detections]]:
    config, options = module.model.config, module.options
    for image in check_pictures(config.image_size, options.input_size):
        # With its score threshold, a well-trained detector may detect nothing in a synthetic image.
        with _StableTopK():
            expected = _detect_with_torch(module, image, score_threshold=0.0)
        yield expected, _detect_with_runtime(session, image, 0.0, options)


def write_onnx(model: Detector, directory: Path, options: OnnxOptions) -> float:
    """Write the graph, and return the fraction of the model's detections that ONNX Runtime reproduces."""
    _, onnxruntime, onnxscript = (import_extra(name, "onnx") for name in ("onnx", "onnxruntime", "onnxscript"))
    from hf_sfod.exporting.onnx_editing import complete_graph, fix_score_threshold

    module = build_inference_module(model, options)
    try:
        onnx_model = trace_module(module)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        is_fixed_shape = options.input_size and options.fixed_batch_size
        advice = "Please report this." if is_fixed_shape else "Try --input_size HEIGHT WIDTH with a fixed batch size."
        raise InputError(f"torch could not export {model.config.architecture} to ONNX ({cause}). {advice}") from error
    complete_graph(onnx_model, options)

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    serialized_model = onnxscript.ir.to_proto(onnx_model).SerializeToString()
    session = onnxruntime.InferenceSession(serialized_model, session_options, providers=["CPUExecutionProvider"])
    agreement = require_agreement(list(_iterate_detection_pairs(module, session)))

    fix_score_threshold(onnx_model, model.config.score_threshold)
    onnx_model.metadata_props["class_names"] = json.dumps(model.config.class_names)
    onnxscript.ir.save(onnx_model, directory / FILE)
    if model.config.has_roi_head and not module.raises_caps and options.cap_scale is None:
        logger.warning(
            "The graph has fixed caps of %d proposals and %d detections, so it can miss objects in a dense image. "
            "--cap_scale raises them, and with --batch_size or --input_size the output is_truncated flags such images.",
            model.config.test_proposals,
            model.config.max_detections,
        )
    return agreement

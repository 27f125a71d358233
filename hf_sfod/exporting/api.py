"""Export a model to ONNX, torchvision or Detectron2."""

import copy
import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from hf_sfod.errors import InputError
from hf_sfod.exporting import checkpoints, onnx_graph
from hf_sfod.exporting.legacy_exports import CLASS_NAMES_FILE, register_legacy_export
from hf_sfod.exporting.onnx_options import OnnxOptions
from hf_sfod.models import Detector, load_model
from hf_sfod.models.loading import ModelSource, require_detector
from hf_sfod.utils.output_directory import open_output_directory

logger = logging.getLogger(__name__)


class ExportFormat(NamedTuple):
    # Writes the files into a directory, and returns the fraction of the model's detections that they reproduce.
    write_files: Callable[..., float]
    file_names: list[str]  # the weights first


FORMATS = {
    "onnx": ExportFormat(onnx_graph.write_onnx, [onnx_graph.FILE]),
    "torchvision": ExportFormat(checkpoints.write_torchvision, [checkpoints.TORCHVISION_FILE, checkpoints.CONFIG_FILE]),
    "detectron2": ExportFormat(checkpoints.write_detectron2, [checkpoints.DETECTRON2_FILE, checkpoints.CONFIG_FILE]),
}


def _check_format_supported(detector: Detector, format: str) -> None:
    model_name = detector.name_or_path or "the model"
    if format != "onnx" and not detector.config.has_roi_head:
        raise InputError(
            f"{model_name}: {format} has no {detector.config.architecture} architecture. Use --format onnx."
        )
    available_formats = [name for name in (detector.config.converted_from, "onnx") if name]
    if format not in available_formats:
        raise InputError(
            f"{model_name}: it was not converted from {format}, whose layers and conventions "
            f"differ. Use --format {' or '.join(available_formats)}."
        )
    if format != "onnx" and detector.config.dropped_class_count:
        raise InputError(
            f"{model_name}: after --class_names its classifier has several background rows, "
            f"which {format} cannot represent. Use --format onnx."
        )


def export(
    model: ModelSource,
    output_dir: str | Path,
    format: str = "onnx",
    *,
    overwrite_output_dir: bool = False,
    batch_size: int | str | None = None,
    input_size: Sequence[int] | None = None,
    cap_scale: int | None = None,
) -> Path:
    """Write the model in another format, verify that it reproduces the detections, and return the weights' path.

    Args:
        format: `onnx`, or the library that the model was converted from: `torchvision` or `detectron2`.
        batch_size: for ONNX, adds a batch axis of this length, or of any length if it is "dynamic".
        input_size: for ONNX, the fixed height and width of the input images. `batch_size` then defaults to 1.
        cap_scale: for ONNX, a fixed factor on the config's caps on proposals and detections. By default the graph
            raises them for a dense image as `predict` does, unless `input_size` is given.
    """
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}. Choose from: {', '.join(FORMATS)}.")
    write_files, file_names = FORMATS[format]
    onnx_options = OnnxOptions(batch_size, input_size, cap_scale)
    if format == "onnx":
        write_files = partial(write_files, options=onnx_options)
    elif onnx_options != OnnxOptions():
        raise InputError(f"--batch_size, --input_size and --cap_scale apply only to --format onnx, not to {format}.")
    with open_output_directory(output_dir, overwrite_output_dir) as output:
        register_legacy_export(output)
        output.check_replaceable(file_names)
        detector = require_detector(load_model(model))
        _check_format_supported(detector, format)

        # An export of the same model in another format may have written the same class names already.
        class_names_json = json.dumps(detector.config.class_names).encode()
        class_names_path = output.path / CLASS_NAMES_FILE
        has_class_names = class_names_path.is_file() and class_names_path.read_bytes() == class_names_json
        if not has_class_names:
            output.check_replaceable([CLASS_NAMES_FILE])

        # The writers modify the config, so they get a copy of the caller's model.
        detector = copy.deepcopy(detector).to("cpu", torch.float32).eval()
        with output.stage_files("export") as staging_directory, torch.no_grad():
            reproduced_fraction = write_files(detector, staging_directory)
            if not has_class_names:
                (staging_directory / CLASS_NAMES_FILE).write_bytes(class_names_json)
    logger.info("The export reproduces %.1f%% of the model's detections on two test images.", 100 * reproduced_fraction)
    return output.path / file_names[0]

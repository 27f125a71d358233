"""Run a detector over the rows of a dataset, sharded over processes."""

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

from hf_sfod.box_ops import rescale_boxes
from hf_sfod.data import LabeledImage
from hf_sfod.data.classes import find_class_labels
from hf_sfod.data.images import load_resized_image
from hf_sfod.data.loading import Row
from hf_sfod.errors import InputError
from hf_sfod.models import Detections, Detector
from hf_sfod.models.loading import ModelSource, load_model, require_detector
from hf_sfod.structures import ImageBatch
from hf_sfod.utils.distributed import ProcessContext, gather_items, get_default_worker_count, prefetch

CPU_PIXELS_PER_BATCH = 2**18
GPU_PIXELS_PER_BATCH = 2**23
GPU_BYTES_PER_PIXEL = 6000  # an upper estimate of the peak memory, for ResNet-50 C4 with 1,000 proposals
MAX_BATCH_SIZE = 32
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 32, 8192
# Only images of one padded size share a forward pass, so an accelerator sorts this many batches by size.
GPU_BATCHES_PER_WINDOW = 8

logger = logging.getLogger(__name__)


class _Sample(NamedTuple):
    row_index: int
    file_name: str
    original_size: tuple[int, int]  # height, width
    pixel_values: torch.Tensor  # (3, resized height, resized width)


def check_image_size(image_size: int | None) -> None:
    if image_size is not None and not MIN_IMAGE_SIZE <= image_size <= MAX_IMAGE_SIZE:
        raise InputError(f"--image_size is {image_size!r}, but must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}.")


def select_named_classes(model: Detector, class_names: Sequence[str] | None) -> None:
    """Restrict `model` to `class_names` in place, unless that is None."""
    if class_names is not None:
        names = [class_names] if isinstance(class_names, str) else class_names
        model.select_classes(find_class_labels(model.config.class_names, names))


def load_detector(
    source: ModelSource,
    device: torch.device,
    *,
    revision: str | None = None,
    class_names: Sequence[str] | None = None,
    image_size: int | None = None,
) -> Detector:
    """Return a detector on `device`, with any `class_names` and `image_size`. A model instance is never modified."""
    check_image_size(image_size)
    model = require_detector(load_model(source, revision=revision))
    is_on_device = model.device.type == device.type and device.index in (None, model.device.index or 0)
    if is_on_device and class_names is None and image_size is None:
        return model
    if not isinstance(source, str | Path):
        model = copy.deepcopy(model)
    select_named_classes(model, class_names)
    if image_size is not None:
        model.config.set_image_size(image_size)
    return model.to(device)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore the mode of each submodule afterward."""
    training_flags = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in training_flags.items():
            module.training = training


def _convert_detections(sample: _Sample, detections: Detections) -> LabeledImage:
    """Rescale `detections` to the original image, and copy them to NumPy arrays."""
    height, width = sample.original_size
    boxes = rescale_boxes(detections.boxes, sample.pixel_values.shape[1:], sample.original_size)
    boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))
    arrays = (tensor.numpy().copy() for tensor in (boxes, detections.labels, detections.scores))
    return LabeledImage(sample.file_name, width, height, *arrays)


def _compute_batch_size(image_size: int, device: torch.device) -> int:
    pixels_per_batch = CPU_PIXELS_PER_BATCH if device.type == "cpu" else GPU_PIXELS_PER_BATCH
    if device.type == "cuda":
        pixels_per_batch = min(
            pixels_per_batch, torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL
        )
    return min(max(pixels_per_batch // (2 * image_size**2), 1), MAX_BATCH_SIZE)


def _detect_window(
    model: Detector, samples: Sequence[_Sample], batch_size: int, device: torch.device, score_threshold: float | None
) -> Iterator[tuple[_Sample, Detections]]:
    """Yield each sample with its detections on the host, in batches of one padded size."""
    for group in model.group_by_padded_size([sample.pixel_values for sample in samples]):
        for batch in batched((samples[index] for index in group), batch_size):
            images = ImageBatch.from_images([sample.pixel_values.to(device) for sample in batch])
            yield from zip(batch, model.detect(images, score_threshold=score_threshold).to("cpu"))


def detect_rows(
    model: Detector,
    rows: Iterable[Row],
    context: ProcessContext,
    description: str = "detecting",
    *,
    score_threshold: float | None = None,
    report_truncation: bool = True,
) -> list[LabeledImage]:
    """Return each row's detections, in the pixel coordinates of the original image.

    Every process of `context` calls this and receives all rows. Complete batches are assigned round-robin, so the
    result does not depend on the number of processes.

    Args:
        model: a detector on `context.device`.
        description: the label of the progress bar.
        score_threshold: replaces `model.config.score_threshold`.
        report_truncation: log the images on which a fixed cap on proposals or detections may have cut objects.
    """
    processor = model.get_image_processor()
    device = context.device
    # Rows are assigned by batch, so GPUs of different sizes must agree on it.
    batch_size = min(gather_items(context, [_compute_batch_size(processor.image_size, device)]))
    window_size = batch_size if device.type == "cpu" else batch_size * GPU_BATCHES_PER_WINDOW
    row_count = len(rows) if isinstance(rows, Sized) else None
    progress_bar = tqdm(rows, description, row_count, leave=False, disable=None if context.is_main_process else True)
    local_rows = (
        (row_index, row)
        for row_index, row in enumerate(progress_bar)
        if row_index // window_size % context.num_processes == context.process_index
    )

    def load_sample(indexed_row: tuple[int, Row]) -> _Sample:
        row_index, row = indexed_row
        pixel_values, original_size = load_resized_image(row, processor.to_tensor)
        return _Sample(row_index, row["file_name"], original_size, pixel_values)

    local_results: list[tuple[int, LabeledImage | InputError]] = []
    truncated_names = []
    samples = prefetch(load_sample, local_rows, get_default_worker_count(device), window_size)
    try:
        with use_eval_mode(model):
            for window in batched(samples, window_size):
                for sample, detections in _detect_window(model, window, batch_size, device, score_threshold):
                    local_results.append((sample.row_index, _convert_detections(sample, detections)))
                    if detections.is_truncated:
                        truncated_names.append(sample.file_name)
    except InputError as error:
        local_results.append((-1, error))  # raised after the gather, which the other processes are blocked on

    labeled_images = []
    for _, result in sorted(gather_items(context, local_results), key=lambda indexed_result: indexed_result[0]):
        if isinstance(result, InputError):
            raise result
        labeled_images.append(result)
    truncated_names = gather_items(context, truncated_names)
    if truncated_names and report_truncation and context.is_main_process:
        logger.warning(
            "%d of %d images, such as %s, reach the model's cap on proposals or detections, so objects may be missing. "
            "Raise test_proposals and max_detections in its config.json.",
            len(truncated_names),
            len(labeled_images),
            min(truncated_names),
        )
    return labeled_images


def filter_by_score(image: LabeledImage, threshold: float) -> LabeledImage:
    """Return `image` with only the detections whose score exceeds `threshold`."""
    assert image.scores is not None
    keep_mask = image.scores > threshold
    return image._replace(boxes=image.boxes[keep_mask], labels=image.labels[keep_mask], scores=image.scores[keep_mask])

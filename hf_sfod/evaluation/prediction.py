"""Run a detector and write its detections as label files and visualizations."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from hf_sfod.data import DataOptions, LabeledImage, check_images, load_images, open_image
from hf_sfod.data.loading import Row, Source
from hf_sfod.data.writing import OutputFormat, check_label_output, check_names, stage_labels
from hf_sfod.errors import InputError
from hf_sfod.evaluation.drawing import draw_detections
from hf_sfod.evaluation.inference import detect_rows, filter_by_score, load_detector
from hf_sfod.models.loading import ModelSource
from hf_sfod.options import make_options
from hf_sfod.utils.distributed import get_inference_context, is_global_main_process, run_on_main_process
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory

PREDICTION_ROLE = "prediction"
VISUALIZATION_ROLE = "visualization"
VISUALIZATION_DIRECTORY = "pictures"
# Marks a visualization directory that was written without a manifest.
_LEGACY_MARKER = f"{VISUALIZATION_DIRECTORY}/.drawn_by_hf_sfod"


def _check_visualization_output(output: OutputDirectory) -> None:
    """Raise `InputError` unless the visualization directory is empty, or replaceable by `output`'s rules."""
    if output.overwrite and (output.path / _LEGACY_MARKER).is_file():
        output.register_files(
            [_LEGACY_MARKER, *output.find_files(VISUALIZATION_DIRECTORY, "*.jpg")], VISUALIZATION_ROLE
        )
    output.check_writable(VISUALIZATION_DIRECTORY)
    names = output.find_files(VISUALIZATION_DIRECTORY)
    output.check_unmodified(names)
    output.check_replaceable(names)


def _save_visualizations(
    rows: Iterable[Row], predictions: Sequence[LabeledImage], class_names: Sequence[str], directory: Path
) -> None:
    for row, prediction in zip(rows, predictions):
        path = directory / prediction.file_name
        # The suffix is appended, so that a.jpg and a.png have different paths.
        while path.suffix != ".jpg" or path.exists():
            path = path.with_name(f"{path.name}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = open_image(row["image"], row["file_name"])
        visualization = draw_detections(image, prediction.boxes, prediction.labels, prediction.scores, class_names)
        visualization.save(path, quality=90)


class _PredictionWriter(ExitStack):
    """Holds the lock on the output directory from `open` until the end of the `with` block."""

    def __init__(self, path: str | Path | None, format: OutputFormat, draw: bool, overwrite: bool) -> None:
        super().__init__()
        self.path = path if is_global_main_process() else None
        self.format, self.draw, self.overwrite = format, draw, overwrite
        self.output: OutputDirectory | None = None

    def open(self) -> None:
        """Lock the directory, and raise `InputError` if `write` would be refused."""
        if self.path is None:
            return
        self.output = self.enter_context(open_output_directory(self.path, self.overwrite))
        if self.draw:
            _check_visualization_output(self.output)
        check_label_output(self.output, self.format)

    def write(self, rows: Iterable[Row], predictions: Sequence[LabeledImage], class_names: Sequence[str]) -> None:
        if self.output is None:
            return
        # Nested, so that no file is committed until all have been written.
        with stage_labels(self.output, self.format, predictions, class_names, PREDICTION_ROLE):
            if self.draw:
                with self.output.stage_files(VISUALIZATION_ROLE, remove_stale=True) as staging_directory:
                    _save_visualizations(rows, predictions, class_names, staging_directory / VISUALIZATION_DIRECTORY)


def predict(
    model: ModelSource,
    dataset: Source,
    output_dir: str | Path | None = None,
    *,
    split: str | None = None,
    threshold: float = 0.5,
    format: OutputFormat = "coco",
    draw: bool = False,
    overwrite_output_dir: bool = False,
    device: str | torch.device | None = None,
    model_revision: str | None = None,
    class_names: Sequence[str] | None = None,
    image_size: int | None = None,
    **data_options: Any,
) -> list[LabeledImage]:
    """Return each image's detections with a score above `threshold`, and write them to `output_dir` if it is given.

    Args:
        model: a directory, a Hub id or a model instance, which is left unchanged.
        output_dir: in a multi-process job, only rank 0 writes it.
        split: by default `validation`, else `test`, else the only split.
        threshold: 0 selects the model's `config.score_threshold`.
        draw: also save each image with its boxes, in `output_dir/pictures`.
        overwrite_output_dir: replace earlier predictions in this format, unless they have been edited.
        device: such as "cpu" or "cuda:1". By default a GPU if there is one.
        model_revision: the branch, tag or commit of a Hub model.
        class_names: keep only these classes of the model, with unchanged scores.
        image_size: the length of the shorter image side in pixels. By default the model's.
        data_options: the fields of `DataOptions`.
    """
    if not 0 <= threshold <= 1:
        raise InputError(f"--threshold is {threshold}, but must be from 0 to 1.")
    options = make_options(DataOptions, data_options)
    context = get_inference_context(device)
    with _PredictionWriter(output_dir, format, draw, overwrite_output_dir) as writer:
        run_on_main_process(context, writer.open)
        detector = load_detector(
            model, context.device, revision=model_revision, class_names=class_names, image_size=image_size
        )
        class_names = detector.config.class_names
        rows = load_images(dataset, split, options, purpose="score")
        check_images(rows)
        if output_dir is not None and isinstance(rows, Dataset):
            check_names(list(rows["file_name"]), class_names, format)
        score_threshold = threshold if 0 < threshold < detector.config.score_threshold else None
        detections = detect_rows(detector, rows, context, score_threshold=score_threshold)
        predictions = [filter_by_score(image, threshold) for image in detections]
        run_on_main_process(context, lambda: writer.write(rows, predictions, class_names))
    return predictions

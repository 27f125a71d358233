"""An end-to-end example on synthetic scenes: train on clear images, adapt to fog without labels, and evaluate."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from hf_sfod.data import scenes
from hf_sfod.errors import InputError
from hf_sfod.evaluation.drawing import draw_detections, side_by_side
from hf_sfod.evaluation.evaluator import evaluate
from hf_sfod.evaluation.prediction import predict
from hf_sfod.methods import get_method_class
from hf_sfod.models import build_model
from hf_sfod.training.api import DEFAULT_METHOD, adapt, train
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory

logger = logging.getLogger(__name__)

FOG_DENSITY = 1.6
COMPARISON_FILE = "before_and_after.png"
COMPARISON_IMAGE_COUNT = 3
DATASET_ROLE = "demo_dataset"
DATASET_DIRECTORIES = ("clear", "foggy")
MODEL_DIRECTORIES = ("source", "adapted")
# Marks a demo that was written without a manifest.
_LEGACY_MARKER = ".hf_sfod_demo"


@dataclass
class DemoResult:
    """AP50 values as fractions, and the path of the comparison image."""

    clear: float  # the source model on clear scenes
    before: float  # the source model on foggy scenes
    after: float  # the adapted model on foggy scenes
    picture: Path


def _check_output(output: OutputDirectory) -> None:
    """Raise `InputError` unless every path that the demo writes is absent or belongs to a replaceable earlier demo."""
    dataset_files = [name for directory in DATASET_DIRECTORIES for name in output.find_files(directory)]
    if output.overwrite and (output.path / _LEGACY_MARKER).is_file():
        output.register_files([_LEGACY_MARKER, *dataset_files], DATASET_ROLE)
        output.register_files([COMPARISON_FILE], "visualization")
    output.check_replaceable([*dataset_files, COMPARISON_FILE])
    if not output.list_files(DATASET_ROLE):  # not an earlier demo, so any model here is the user's
        output.check_replaceable(MODEL_DIRECTORIES)


def _write_datasets(directory: Path, image_count: int, seed: int) -> None:
    scenes.write_scenes(directory / "clear/train", image_count, seed=4 * seed)
    scenes.write_scenes(directory / "clear/validation", image_count // 4, seed=4 * seed + 1)
    scenes.write_scenes(directory / "foggy/train", image_count // 2, seed=4 * seed + 2, fog=FOG_DENSITY, labeled=False)
    scenes.write_scenes(directory / "foggy/validation", image_count // 4, seed=4 * seed + 3, fog=FOG_DENSITY)


def _draw_comparison(image_directory: Path, model_directories: list[Path]) -> Image.Image:
    columns = []
    for model_directory in model_directories:
        column = []
        for prediction in predict(model_directory, image_directory)[:COMPARISON_IMAGE_COUNT]:
            with Image.open(image_directory / prediction.file_name) as image:
                column.append(
                    draw_detections(image, prediction.boxes, prediction.labels, prediction.scores, scenes.CLASSES)
                )
        columns.append(column)
    return side_by_side(list(zip(*columns)), ["Source model (synthetic fog)", "Adapted without labels"])


def run_demo(
    output_dir: str | Path = "demo",
    *,
    seed: int = 0,
    method: str = DEFAULT_METHOD,
    images: int = 400,
    overwrite_output_dir: bool = False,
) -> DemoResult:
    """Write two datasets, a source model, an adapted model and a comparison image. Nothing is downloaded.

    Args:
        images: the number of clear training images. The other splits have a half or a quarter as many.
    """
    if images < 8 or seed < 0:
        raise InputError("the demo needs --images of 8 or more, and a --seed of 0 or more.")
    if isinstance(method, str):
        get_method_class(method)  # an unknown name fails before training
    with open_output_directory(output_dir, overwrite_output_dir) as output:
        _check_output(output)
        clear_dataset, foggy_dataset = (output.path / name for name in DATASET_DIRECTORIES)
        source_model, adapted_model = (output.path / name for name in MODEL_DIRECTORIES)
        run_options: dict[str, Any] = {"seed": seed, "save_steps": 0, "overwrite_output_dir": overwrite_output_dir}

        logger.info("1/3 Generating synthetic street scenes, clear and foggy.")
        with output.stage_files(DATASET_ROLE, remove_stale=True) as staging_directory:
            _write_datasets(staging_directory, images, seed)

        logger.info("2/3 Training a source model on the clear scenes.")
        torch.manual_seed(seed)
        model = build_model("resnet18-lite", scenes.CLASSES, pretrained=False, frozen_stride=0)
        train(clear_dataset, source_model, model=model, image_size=scenes.HEIGHT, num_train_epochs=4, **run_options)

        logger.info("3/3 Adapting it to the foggy scenes, which have no labels.")
        adapt(source_model, foggy_dataset, adapted_model, method=method, **run_options)

        comparison = _draw_comparison(foggy_dataset / "validation", [source_model, adapted_model])
        with output.stage_files("visualization") as staging_directory:
            comparison.save(staging_directory / COMPARISON_FILE)
        return DemoResult(
            clear=evaluate(source_model, clear_dataset)["map_50"],
            before=evaluate(source_model, foggy_dataset)["map_50"],
            after=evaluate(adapted_model, foggy_dataset)["map_50"],
            picture=output.path / COMPARISON_FILE,
        )

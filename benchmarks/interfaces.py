"""Time each interface, start-up included, on a few small images and on many large ones of mixed sizes.

    python benchmarks/interfaces.py MODEL

Each cell has the seconds of this checkout and, in parentheses, of the first release.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import REPOSITORY, add_release_argument, build_environment, extract_release

from hf_sfod.data import LabeledImage, write_labels
from hf_sfod.data.scenes import CLASSES, HEIGHT, WIDTH, draw_scene

PIPELINE_SCRIPT = """
import glob, sys, hf_sfod, transformers
transformers.pipeline("object-detection", model=sys.argv[1])(glob.glob(sys.argv[2] + "/*.jpg"))
"""


def write_images(directory: Path, image_count: int, scale_range: tuple[float, float]) -> None:
    directory.mkdir()
    generator, labeled_images = np.random.default_rng(0), []
    for index in range(image_count):
        scene, boxes, labels = draw_scene(generator, fog=1)
        width, height = (round(side * generator.uniform(*scale_range)) for side in (WIDTH, HEIGHT))
        scene.resize((width, height)).save(directory / f"{index}.jpg")
        scaled_boxes = boxes * ([width / WIDTH, height / HEIGHT] * 2)
        labeled_images.append(LabeledImage(f"{index}.jpg", width, height, scaled_boxes, labels))
    write_labels("coco", labeled_images, CLASSES, directory)


def build_commands(source_directory: Path, model: str, dataset: Path) -> dict[str, list[str]]:
    """Return the interpreter's arguments by interface. Outputs go to `out` in the working directory."""
    launcher = str(source_directory / "hf_sfod_launcher.py")
    recipe = ["-m", "accelerate.commands.launch", str(source_directory / "recipes/lpld.py")]
    inputs, output = ["--model_name_or_path", model, "--dataset_name", str(dataset)], ["--output_dir", "out"]
    one_epoch = [*inputs, *output, "--num_train_epochs", "1"]
    return {
        "`prepare`": [launcher, "prepare", str(dataset), *output],
        "`train`, one epoch": [launcher, "train", *one_epoch],
        "`adapt --method lpld`, one epoch": [launcher, "adapt", *one_epoch, "--method", "lpld"],
        "`recipes/lpld.py`, one epoch": [*recipe, *one_epoch],
        "`evaluate`": [launcher, "evaluate", *inputs],
        "`predict`": [launcher, "predict", *inputs, *output],
        "`pipeline`": ["-c", PIPELINE_SCRIPT, model, str(dataset)],
    }


def measure_command(source_directory: Path, arguments: list[str]) -> float:
    environment = build_environment(source_directory)
    with tempfile.TemporaryDirectory() as working_directory:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True, env=environment, cwd=working_directory
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the demo's source model")
    parser.add_argument("--images", type=int, default=100)
    add_release_argument(parser)
    args = parser.parse_args()
    model = str(args.model.resolve())
    print(f"| Seconds | 4 images of 192×96 | {args.images} images of about 1900×960 |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        sources = (REPOSITORY, extract_release(args.release_dir, directory))
        write_images(directory / "small", 4, (1, 1))
        write_images(directory / "large", args.images, (8, 12))
        for name in build_commands(REPOSITORY, model, directory):
            cells = []
            for dataset in (directory / "small", directory / "large"):
                current, release = (
                    measure_command(source, build_commands(source, model, dataset)[name]) for source in sources
                )
                cells.append(f"{current:.1f} ({release:.1f})")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

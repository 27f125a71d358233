"""Measure how the time and memory of `prepare` and of dataset loading grow with the number of images.

The images are hard links to 64×48 JPEGs with seven boxes each, so the result is the work per image, not disk speed.
Run: python benchmarks/data_scale.py
"""

import argparse
import io
import json
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from hf_sfod.data import check_images, compute_fingerprint, load_images, load_labelled, prepare

BOXES_PER_IMAGE = 7  # the mean in COCO
LINKS_PER_FILE = 1000  # Writing and deleting separate files would take longer than the jobs.
CLASS_COUNT = 80


def write_images(directory: Path, image_count: int) -> list[Path]:
    directory.mkdir()
    jpeg = io.BytesIO()
    Image.effect_noise((64, 48), 40).convert("RGB").save(jpeg, "JPEG")
    paths = [directory / f"{index:06d}.jpg" for index in range(image_count)]
    for index, path in enumerate(paths):
        if index % LINKS_PER_FILE:
            path.hardlink_to(paths[index - index % LINKS_PER_FILE])
        else:
            path.write_bytes(jpeg.getvalue())
    return paths


def build_coco_document(paths: list[Path], class_count: int) -> dict[str, Any]:
    images = [{"id": index, "file_name": path.name, "width": 64, "height": 48} for index, path in enumerate(paths)]
    annotations = [
        {
            "id": index,
            "image_id": index // BOXES_PER_IMAGE,
            "category_id": index % class_count,
            "bbox": [index % 40, 8.5, 20, 30],
        }
        for index in range(len(paths) * BOXES_PER_IMAGE)
    ]
    categories = [{"id": index, "name": f"class {index}"} for index in range(class_count)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco_dataset(directory: Path, image_count: int) -> None:
    document = build_coco_document(write_images(directory, image_count), CLASS_COUNT)
    (directory / "annotations.json").write_text(json.dumps(document))


def write_coco_file_per_image(directory: Path, image_count: int) -> None:
    for path in write_images(directory, image_count):
        path.with_suffix(".json").write_text(json.dumps(build_coco_document([path], BOXES_PER_IMAGE)))


def write_labelme_dataset(directory: Path, image_count: int) -> None:
    shapes = [
        {"label": f"class {index}", "shape_type": "rectangle", "points": [[index, 8.5], [index + 20, 38.5]]}
        for index in range(BOXES_PER_IMAGE)
    ]
    for path in write_images(directory, image_count):
        path.with_suffix(".json").write_text(json.dumps({"imagePath": path.name, "shapes": shapes}))


def run_prepare(directory: Path) -> None:
    prepare(directory, directory.with_name(f"{directory.name}_prepared"))


def load_for_adaptation(directory: Path) -> None:
    check_images(dataset := load_images(directory))
    compute_fingerprint(dataset)


def load_for_training(directory: Path) -> None:
    check_images(dataset := load_labelled(directory))
    compute_fingerprint(dataset)


def measure_job(job: Callable[[Path], None], directory: Path) -> tuple[float, float, float]:
    """Return wall seconds, CPU seconds and the process's peak memory in GB, which includes imported libraries."""
    logging.disable()
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    job(directory)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start, peak_bytes / 1e9


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run `function` in a new process, so that peak memory is measured per job."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max_image_count", type=int, default=100_000, help="Skip the jobs with more images.")
    args = parser.parse_args()
    jobs = [
        ("`prepare`, one COCO file", write_coco_dataset, run_prepare, (3_000, 30_000)),
        ("Load for `adapt`", write_coco_dataset, load_for_adaptation, (100_000,)),
        ("Load for `train`, one COCO file", write_coco_dataset, load_for_training, (100_000,)),
        ("Load for `train`, a LabelMe file per image", write_labelme_dataset, load_for_training, (3_000, 30_000)),
        ("Load for `train`, a COCO file per image", write_coco_file_per_image, load_for_training, (3_000, 30_000)),
    ]
    print("| Job | Images | Wall seconds | CPU seconds | Peak GB |\n|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for title, write_dataset, job, image_counts in jobs:
            for image_count in (count for count in image_counts if count <= args.max_image_count):
                directory = Path(temporary_directory, f"{write_dataset.__name__}_{image_count}")
                if not directory.exists():
                    run_in_subprocess(write_dataset, directory, image_count)
                wall_seconds, cpu_seconds, peak_gb = run_in_subprocess(measure_job, job, directory)
                measurements = f"{wall_seconds:.1f} | {cpu_seconds:.2f} | {peak_gb:.2f}"
                print(f"| {title} | {image_count:,} | {measurements} |", flush=True)


if __name__ == "__main__":
    main()

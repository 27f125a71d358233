"""Time the first release, torchvision and this checkout in one run, on this machine's GPU or else its CPU.

    python benchmarks/steps.py

It needs no network and no data. The images are 2048×1024 PNG files, and the weights are seeded and scaled to give hard
and low-confidence pseudo-labels. On a GPU it adds bf16, batches of 8 and compilation.
"""

import argparse
import tempfile
import time
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timing import REPOSITORY, Job, add_release_argument, extract_release, measure_jobs, start_worker

import hf_sfod
from hf_sfod.data import LabeledImage, write_labels
from hf_sfod.data.scenes import CLASSES, WIDTH, draw_scene
from hf_sfod.training.collate import Collator
from hf_sfod.training.loader import TrainingLoader
from hf_sfod.training.sampler import BatchSampler
from hf_sfod.utils.distributed import count_cores_per_process

DISTINCT_IMAGE_COUNT = 8
C4, FPN = "resnet50-c4", "resnet50-fpn"
BF16_BATCH = {"bf16": True, "per_device_train_batch_size": 8}
COMPILED = {"bf16": True, "torch_compile": True}


class Row(NamedTuple):
    implementation: str
    architecture: str
    task: str
    kind: str
    options: dict[str, Any]


def list_rows(is_gpu: bool) -> list[Row]:
    """The first row of each architecture and task is the baseline of its speed-ups."""
    variants: list[dict[str, Any]] = [{}, BF16_BATCH] if is_gpu else [{}]
    rows = [Row("release, driven as published", C4, "LPLD step", "adapt", {"method": "published_lpld"})]
    for task, kind in (("training step", "train"), ("detection", "detect")):
        rows += [Row("torchvision", FPN, task, f"torchvision_{kind}", options) for options in variants]
    for implementation in ("release", "current"):
        for options in variants:
            rows.append(Row(implementation, C4, "LPLD step", "adapt", {"method": "lpld", **options}))
            rows.append(Row(implementation, FPN, "training step", "train", options))
            rows.append(Row(implementation, FPN, "detection", "detect", options))
    if is_gpu:
        rows.append(Row("current", C4, "LPLD step", "adapt", {"method": "lpld", **COMPILED}))
        rows.append(Row("current", C4, "LPLD step", "adapt", {"method": "lpld", **COMPILED, **BF16_BATCH}))
        rows.append(Row("current", FPN, "training step", "train", COMPILED | BF16_BATCH))
    return rows


def write_images(directory: Path, image_count: int) -> None:
    """Write labeled scenes with sensor noise, which makes them as slow to decode as photographs."""
    directory.mkdir()
    generator = np.random.default_rng(0)
    labeled_images: list[LabeledImage] = []
    for index in range(image_count):
        path = directory / f"{index}.png"
        if index >= DISTINCT_IMAGE_COUNT:
            original = labeled_images[index % DISTINCT_IMAGE_COUNT]
            path.hardlink_to(directory / original.file_name)
            labeled_images.append(original._replace(file_name=path.name))
            continue
        scene, boxes, labels = draw_scene(generator, fog=0)
        noise = generator.integers(0, 4, (1024, 2048, 3), dtype=np.uint8)
        Image.fromarray(np.asarray(scene.resize((2048, 1024))) ^ noise).save(path, compress_level=1)
        labeled_images.append(LabeledImage(path.name, 2048, 1024, boxes * 2048 / WIDTH, labels))
    write_labels("coco", labeled_images, CLASSES, directory)


@torch.no_grad()
def write_model(architecture: str, image_size: int, image_directory: Path, directory: Path) -> None:
    """Write random weights for which about one proposal in fourteen is foreground."""
    torch.manual_seed(0)
    model = hf_sfod.build_model(architecture, CLASSES, pretrained=False, stride_in_1x1=architecture == C4).eval()
    model.config.set_image_size(image_size)
    processor = hf_sfod.FasterRcnnImageProcessor.from_config(model.config)
    paths = [image_directory / f"{index}.png" for index in range(DISTINCT_IMAGE_COUNT)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    features = model.to(device).extract_features([processor.to_tensor(Image.open(path)).to(device) for path in paths])
    regions = model.classify(features, model.propose(features))
    embeddings = regions.embeddings[regions.mask]
    weight, bias = model.classifier.weight, model.classifier.bias
    weight *= 2.5 / (embeddings @ weight.T).std(dim=0)[:, None]
    weight[-1] = 0
    bias.copy_(-weight @ embeddings.mean(dim=0))
    bias[-1] = model.classifier(embeddings)[:, :-1].logsumexp(dim=1).quantile(0.93)
    hf_sfod.save_model(model, directory)


def measure_loader(image_directory: Path, image_size: int, worker_count: int) -> float:
    """Return the images per second that the training loader decodes, resizes and collates."""
    dataset = hf_sfod.load_images(image_directory)
    loader = TrainingLoader(dataset, hf_sfod.FasterRcnnImageProcessor(image_size), seed=0)
    collator = Collator(8, lambda height, width: (height, width))
    batches = loader.iterate_batches(BatchSampler(dataset, 0, 8), collator, torch.device("cpu"), worker_count)
    list(islice(batches, worker_count))
    start = time.perf_counter()
    image_count = sum(batch.global_size for batch in islice(batches, 8 * worker_count))
    return image_count / (time.perf_counter() - start)


def format_options(options: dict[str, Any]) -> str:
    precision = "bf16" if options.get("bf16") else "float32"
    return f"batch {options.get('per_device_train_batch_size', 1)}, {precision}" + ", compiled" * (
        "torch_compile" in options
    )


def get_process_key(row: Row) -> tuple[bool, bool]:
    """Consecutive rows with equal keys run in one process."""
    return row.implementation == "current", "torch_compile" in row.options


def fill_compilation_cache(jobs: list[Job], deadline: float) -> None:
    """Run `jobs` concurrently and untimed, because each one compiles for minutes."""
    workers = [start_worker([job]) for job in jobs]
    try:
        for worker in workers:
            worker.communicate(timeout=max(deadline - time.monotonic(), 0))
            if worker.returncode:
                raise SystemExit(f"compilation failed with exit status {worker.returncode}")
    finally:
        for worker in workers:
            worker.kill()


def main() -> None:
    is_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add_release_argument(parser)
    parser.add_argument("--image_size", type=int, default=600)
    parser.add_argument("--minutes", type=float, default=7.5, help="start no further row after this time")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        release_directory = extract_release(args.release_dir, directory)
        write_images(directory / "images", 1024 if is_gpu else DISTINCT_IMAGE_COUNT)
        for architecture in (C4, FPN):
            write_model(architecture, args.image_size, directory / "images", directory / architecture)
        core_count = count_cores_per_process()
        print(f"{torch.cuda.get_device_name() if is_gpu else 'CPU'}, {core_count} cores, torch {torch.__version__}")
        print(f"The loader yields {measure_loader(directory / 'images', args.image_size, core_count):.0f} images/s.\n")

        def build_job(row: Row) -> Job:
            step_count = 2 if not is_gpu else 8 if "per_device_train_batch_size" in row.options else 16
            step_count *= 4 if row.implementation == "current" and is_gpu else 1  # outlasts the prefetched batches
            paths = {"model": directory / row.architecture, "images": directory / "images"}
            options = {"per_device_train_batch_size": 1, **row.options}
            return {
                "kind": row.kind,
                **paths,
                "options": options,
                "warmup_steps": step_count,
                "timed_steps": step_count,
            }

        print("| Model | Task | Implementation | Setting | ms per image | Speed-up | Peak GB |\n" + "|---" * 7 + "|")
        baselines: dict[tuple[str, str], float] = {}
        for (is_current, is_compiled), row_group in groupby(list_rows(is_gpu), key=get_process_key):
            rows = list(row_group)
            jobs = [build_job(row) for row in rows]
            if is_compiled:
                fill_compilation_cache(jobs, deadline)
            for row, result in zip(rows, measure_jobs(jobs, REPOSITORY if is_current else release_directory)):
                seconds = result["seconds_per_image"]
                speedup = baselines.setdefault((row.architecture, row.task), seconds) / seconds
                cells = [row.architecture, row.task, row.implementation, format_options(row.options)]
                cells += [f"{1000 * seconds:.1f}", f"{speedup:.2f}×", f"{result['peak_gb']:.1f}"]
                print(f"| {' | '.join(cells)} |", flush=True)
                if time.monotonic() > deadline:
                    raise SystemExit(f"Stopped after --minutes {args.minutes:g}.")


if __name__ == "__main__":
    main()

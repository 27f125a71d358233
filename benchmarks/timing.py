"""Times jobs in a separate process, with this checkout's hf_sfod, the first release's, or torchvision.

The worker half of this file uses only interfaces that both versions of hf_sfod have.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
RELEASE_COMMIT = "8fdbb79"

Job = dict[str, Any]
"""`kind`, `model`, `images`, `warmup_steps` and `timed_steps`, and `options` as keywords of `adapt` or `train`."""
Result = dict[str, Any]


def add_release_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--release_dir", type=Path, help=f"the files of commit {RELEASE_COMMIT}; by default from git")


def extract_release(release_directory: Path | None, work_directory: Path) -> Path:
    """Return `release_directory` if given, or else extract the release into `work_directory`."""
    if release_directory:
        return release_directory.resolve()
    archive = subprocess.check_output(["git", "-C", str(REPOSITORY), "archive", RELEASE_COMMIT])
    (work_directory / "release").mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", str(work_directory / "release")], input=archive, check=True)
    return work_directory / "release"


def build_environment(source_directory: Path) -> dict[str, str]:
    """Return an environment in which Python imports hf_sfod from `source_directory`."""
    search_path = [str(source_directory), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}


def start_worker(jobs: Sequence[Job], source_directory: Path = REPOSITORY) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, json.dumps(jobs, default=str)]
    return subprocess.Popen(command, env=build_environment(source_directory), stdout=subprocess.PIPE, text=True)


def measure_jobs(jobs: Sequence[Job], source_directory: Path = REPOSITORY) -> Iterator[Result]:
    """Run `jobs` in one new process, and yield `seconds_per_image` and the peak memory of each."""
    with start_worker(jobs, source_directory) as worker:
        assert worker.stdout is not None
        try:
            yield from (json.loads(line) for line in worker.stdout if line.startswith("{"))
        except GeneratorExit:
            worker.kill()
            raise
    if worker.returncode:
        raise SystemExit(f"a timed job failed with exit status {worker.returncode}")


def _time_run(job: Job) -> Result:
    """Time the real training loop: loading, augmentation, both networks, the optimizer and the EMA update."""
    import hf_sfod

    options = {"learning_rate": 1e-7, "save_steps": 0, "disable_tqdm": True, "bf16": False, **job["options"]}
    options |= {"max_steps": job["warmup_steps"] + job["timed_steps"], "logging_steps": job["warmup_steps"]}
    if options.get("method") == "published_lpld":  # the release's detector with the published code's passes
        runpy.run_path(str(Path(hf_sfod.__file__).parents[1] / "benchmarks" / "published_lpld.py"))
    with tempfile.TemporaryDirectory() as output_directory:
        if job["kind"] == "train":
            hf_sfod.train(job["images"], output_directory, model=job["model"], **options)
        else:
            hf_sfod.adapt(job["model"], job["images"], output_directory, **options)
        entries = [json.loads(line) for line in Path(output_directory, "log.jsonl").read_text().splitlines()]
    entries = [entry for entry in entries if entry["step"] > job["warmup_steps"]]
    return {
        "seconds_per_image": sum(entry["seconds"] for entry in entries) / sum(entry["images"] for entry in entries),
        "hard_labels": sum(value for key, value in entries[-1].items() if key.startswith("pseudo_labels/")),
        "mined_labels": entries[-1].get("mined", entries[-1].get("soft_proposals", 0)),
    }


def _time_calls(function: Callable[[], object], job: Job) -> Result:
    """Time `function`, which processes one batch, by its median."""
    import torch

    durations = []
    for _ in range(job["warmup_steps"] + job["timed_steps"]):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    batch_size = job["options"].get("per_device_train_batch_size", 1)
    return {"seconds_per_image": statistics.median(durations[job["warmup_steps"] :]) / batch_size}


def _time_file_detection(job: Job) -> Result:
    """Time detection from an image file to boxes in its pixels."""
    import hf_sfod

    model, path = hf_sfod.load_model(job["model"]), min(Path(job["images"]).glob("*.png"))
    return _time_calls(lambda: hf_sfod.predict(model, path), job)


def _build_torchvision_model(config: Any) -> Any:
    """Build torchvision's ResNet-50 FPN detector with the frozen layers and the box counts of `config`."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    for name, buffer in backbone.named_buffers():
        if name.endswith("bn3.weight"):  # keeps the activations of random weights finite
            buffer.fill_(0.1)
    return FasterRCNN(
        backbone,
        config.num_labels + 1,
        min_size=config.image_size,
        rpn_post_nms_top_n_train=config.train_proposals,
        rpn_post_nms_top_n_test=config.test_proposals,
    )


def _time_model(job: Job) -> Result:
    """Time a model on resized images that are already on the device."""
    import torch
    from PIL import Image

    import hf_sfod

    device, options = torch.device("cuda" if torch.cuda.is_available() else "cpu"), job["options"]
    model = hf_sfod.load_model(job["model"]).to(device)
    image = Image.open(min(Path(job["images"]).glob("*.png")))
    pixels = hf_sfod.FasterRcnnImageProcessor.from_config(model.config).to_tensor(image).to(device) / 255
    images = [pixels] * options.get("per_device_train_batch_size", 1)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=options.get("bf16", False))
    if job["kind"] == "detect":
        return _time_calls(autocast(lambda: model.detect(images)), job)

    peer = _build_torchvision_model(model.config).to(device, memory_format=torch.channels_last)
    if job["kind"] == "torchvision_detect":
        peer.eval()
        return _time_calls(autocast(torch.no_grad()(lambda: peer(images))), job)
    optimizer = torch.optim.SGD([value for value in peer.parameters() if value.requires_grad], 1e-7, momentum=0.9)
    boxes = torch.tensor([[0.1, 0.2, 0.3, 0.5], [0.5, 0.4, 0.9, 0.8]], device=device) * model.config.image_size
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 2], device=device)}] * len(images)

    def run_step() -> None:
        with autocast:
            loss = torch.stack(list(peer(images, targets).values())).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _time_calls(run_step, job)


def run_jobs(jobs: Sequence[Job]) -> None:
    import torch

    # This configures the allocator as the commands do. Both versions import the function into this module.
    from hf_sfod.training.run import start_accelerator

    start_accelerator()
    timers = {"adapt": _time_run, "train": _time_run, "detect_file": _time_file_detection}
    for job in jobs:
        result = timers.get(job["kind"], _time_model)(job)
        # Not ru_maxrss, which a process inherits from its parent.
        result["peak_gb"] = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
        if torch.cuda.is_available():
            result["peak_gb"] = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.reset_peak_memory_stats()
        print(json.dumps({**result, "threads": torch.get_num_threads()}), flush=True)


if __name__ == "__main__":
    run_jobs(json.loads(sys.argv[1]))

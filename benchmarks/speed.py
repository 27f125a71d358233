"""Time Detectron2, the first release and this checkout on the same weights, images and threads: fp32, 600×1200.

    python benchmarks/speed.py --detectron2_python ENV/bin/python

docs/speed.md says how to install Detectron2. Run it on an idle machine.
"""

import argparse
import copy
import json
import subprocess
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timing import REPOSITORY, Result, add_release_argument, extract_release, measure_jobs
from torch.utils.flop_counter import FlopCounterMode

import hf_sfod
from hf_sfod.models.faster_rcnn.layers import linear
from hf_sfod.utils.distributed import configure_allocator

PEER_SCRIPT = Path(__file__).with_name("detectron2_peer.py")


def measure_peak_flops() -> float:
    """Return the FLOP/s of the faster of PyTorch's two kernels for a large matrix product."""
    inputs, weight = torch.randn(4096, 2048), torch.randn(1024, 2048)
    durations = timeit.repeat(lambda: inputs @ weight.T, number=1, repeat=8)
    durations += timeit.repeat(lambda: linear(inputs, weight), number=1, repeat=8)
    return 2 * inputs.numel() * len(weight) / min(durations)


def count_flops(model_directory: Path, image_path: Path, kind: str) -> int:
    """Return the operations in our convolutions and matrix products for one image."""
    student = hf_sfod.load_model(model_directory)
    images: Any = [hf_sfod.FasterRcnnImageProcessor.from_config(student.config).to_tensor(Image.open(image_path))]
    with FlopCounterMode(display=False) as counter:
        if kind == "adapt":
            step = hf_sfod.Step(student, copy.deepcopy(student), None, images, [torch.Generator()])
            torch.stack(list(hf_sfod.LPLD().losses(step).values())).sum().backward()
        else:
            student.detect(images)
    return counter.get_total_flops()


def run_peer(python: str, *arguments: object) -> Result:
    output = subprocess.check_output([python, str(PEER_SCRIPT), *map(str, arguments)], stderr=subprocess.DEVNULL)
    return json.loads(output.splitlines()[-1])


def print_rows(args: argparse.Namespace, architecture: str, work_directory: Path, peak_flops: float) -> None:
    fixture_directory, model_directory = work_directory / architecture, work_directory / f"{architecture}_model"
    if not (model_directory / "config.json").exists():
        run_peer(args.detectron2_python, "fixture", fixture_directory, "--architecture", architecture)
        hf_sfod.convert(fixture_directory / "model_final.pth", model_directory, fixture_directory / "config.yaml")
    release_directory = extract_release(args.release_dir, work_directory)
    tasks = [("detection", "infer", "detect_file", 2 * args.runs), ("LPLD step", "step", "adapt", args.runs)]
    for title, peer_command, kind, run_count in tasks:
        paths = {"model": model_directory, "images": fixture_directory / "images"}
        job = {"kind": kind, **paths, "options": {"method": "lpld"}, "warmup_steps": 2, "timed_steps": run_count}
        peer = run_peer(args.detectron2_python, peer_command, fixture_directory, "--runs", run_count)
        (release,), (current,) = (measure_jobs([job], source) for source in (release_directory, REPOSITORY))
        if peer["threads"] != current["threads"]:
            raise SystemExit(
                f"Detectron2 used {peer['threads']} threads, not {current['threads']}. Set OMP_NUM_THREADS."
            )
        seconds = current["seconds_per_image"]
        flop_count = count_flops(model_directory, fixture_directory / "images" / "0.png", kind)
        cells = [
            f"{architecture.upper()} {title}",
            *(f"{result['seconds_per_image']:.2f} s" for result in (peer, release, current)),
            f"{peer['seconds_per_image'] / seconds:.2f}×",
            f"{peer['peak_rss_gb']:.2f} GB",
            f"{current['peak_gb']:.2f} GB ({current['peak_gb'] / peer['peak_rss_gb']:.0%})",
            f"{flop_count / seconds / peak_flops:.0%}",
            f"{current['hard_labels']:.0f}, {current['mined_labels']:.0f}" if kind == "adapt" else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detectron2_python", required=True)
    add_release_argument(parser)
    parser.add_argument("--architectures", nargs="+", choices=("c4", "fpn"), default=["c4", "fpn"])
    parser.add_argument("--runs", type=int, default=4, help="timed steps; detection gets twice as many")
    parser.add_argument("--work_dir", type=Path, help="stores the fixtures for the next run")
    args = parser.parse_args()
    configure_allocator()
    peak_flops = measure_peak_flops()
    print(f"{torch.get_num_threads()} threads, {peak_flops / 1e9:.0f} GFLOP/s in matrix products\n")
    columns = ["ResNet-50", "Detectron2", "Release", "Current", "Speed-up", "Detectron2's memory", "Current memory"]
    columns += ["Fraction of peak", "Hard, mined labels"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory() as temporary_name:
        for architecture in args.architectures:
            print_rows(args, architecture, args.work_dir or Path(temporary_name), peak_flops)


if __name__ == "__main__":
    main()

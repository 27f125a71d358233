"""Print the process's memory during a long adaptation on images of many sizes, checkpoints included.

python benchmarks/memory.py MODEL
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import hf_sfod
from hf_sfod.data.scenes import HEIGHT, WIDTH, draw_scene
from hf_sfod.methods import LPLD, Losses, Step

RESIDENT_BYTES: list[int] = []


@dataclass
class MemoryRecordingLPLD(LPLD):
    def losses(self, step: Step) -> Losses:
        RESIDENT_BYTES.append(psutil.Process().memory_info().rss)
        return super().losses(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for example the demo's source model")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as image_directory, tempfile.TemporaryDirectory() as output_directory:
        for index in range(200):
            scene = draw_scene(rng, fog=1)[0]
            width = int(rng.integers(HEIGHT, WIDTH))
            scene.crop((0, 0, width, HEIGHT)).save(Path(image_directory, f"{index}.png"))
        options = {"max_steps": args.steps, "per_device_train_batch_size": 1, "learning_rate": 1e-4}
        hf_sfod.adapt(
            args.model, image_directory, output_directory, method=MemoryRecordingLPLD(), disable_tqdm=True, **options
        )
    reported_steps = range(args.steps // 8, args.steps + 1, args.steps // 8)
    print("| Step |", " | ".join(map(str, reported_steps)), "|\n|" + "---|" * (len(reported_steps) + 1))
    print("| MB |", " | ".join(str(RESIDENT_BYTES[step - 1] // 2**20) for step in reported_steps), "|")


if __name__ == "__main__":
    main()

"""Time each metric on generated detections: python benchmarks/metric_speed.py [--images N] [--objects N]."""

import argparse
import time
from typing import Any, get_args

import numpy as np

from hf_sfod.evaluation.scores import Metric, score_detections

Rows = list[dict[str, Any]]


def generate_boxes(image_count: int, detection_count: int, object_count: int, class_count: int) -> tuple[Rows, Rows]:
    """Return predictions and references. Every detection is near an object, the slowest case for matching."""
    rng = np.random.default_rng(0)
    predictions, references = [], []
    for _ in range(image_count):
        corners, sizes = rng.uniform(0, 800, (object_count, 2)), rng.uniform(20, 200, (object_count, 2))
        boxes, labels = np.hstack([corners, corners + sizes]), rng.integers(class_count, size=object_count)
        references.append({"boxes": boxes, "labels": labels, "iscrowd": rng.random(object_count) < 0.02})
        object_indices = rng.integers(object_count, size=detection_count)
        jitter = rng.normal(0, 0.1, (detection_count, 4)) * np.tile(sizes[object_indices], 2)
        predictions.append(
            {
                "boxes": boxes[object_indices] + jitter,
                "labels": labels[object_indices],
                "scores": rng.random(detection_count),
            }
        )
    return predictions, references


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--detections", type=int, default=100, help="per image")
    parser.add_argument("--objects", type=int, default=20, help="per image")
    args = parser.parse_args()

    print(f"{args.images} images, each with {args.detections} detections and {args.objects} objects; one thread")
    print("| Classes | Metric | AP50 | CPU seconds |\n|---|---|---|---|")
    for class_count in (1, 8, 80):
        predictions, references = generate_boxes(args.images, args.detections, args.objects, class_count)
        for metric in get_args(Metric):
            start = time.process_time()
            scores = score_detections(predictions, references, [str(label) for label in range(class_count)], metric)
            print(f"| {class_count} | {metric} | {100 * scores['map_50']:.1f} | {time.process_time() - start:.2f} |")


if __name__ == "__main__":
    main()

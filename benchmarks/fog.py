"""Copy a COCO directory with synthetic fog over its images, as a severe shift for benchmarks/accuracy.py.

python benchmarks/fog.py data/day data/fog --images 400
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image


def add_fog(image: Image.Image, generator: np.random.Generator) -> Image.Image:
    """Apply Koschmieder's law, with distance growing towards the top of the image and a smooth random density."""
    density = Image.fromarray(generator.uniform(0.8, 1.2, (3, 4)).astype(np.float32)).resize(image.size)
    distance = np.linspace(1, 0.45, image.height)[:, None] * np.asarray(density)
    transmission = np.exp(-generator.uniform(1.6, 2.6) * distance)[..., None]
    foggy = np.asarray(image.convert("RGB")) * transmission + generator.uniform(190, 230) * (1 - transmission)
    return Image.fromarray(foggy.round().astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory with train/ and val/")
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", type=int, help="the count of training images to keep")
    args = parser.parse_args()
    generator = np.random.default_rng(0)
    for split, limit in (("train", args.images), ("val", None)):
        (args.output / split).mkdir(parents=True)
        for path in generator.permutation(sorted((args.source / split).glob("*.jpg")))[:limit]:
            add_fog(Image.open(path), generator).save(args.output / split / path.name, quality=95)
    for path in (args.source / "val").glob("*.json"):
        shutil.copy(path, args.output / "val")


if __name__ == "__main__":
    main()

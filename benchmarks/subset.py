"""Copy a COCO directory with fewer training images, for the do-no-harm runs of docs/accuracy.md.

python benchmarks/subset.py data/night data/night_20 --images 20
python benchmarks/subset.py data/night data/night_no_bus --without bus
"""

import argparse
import random
import shutil
from pathlib import Path

from hf_sfod.data import class_names, load_labelled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory with train/ and val/")
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", type=int, help="the count of training images to keep, drawn with seed 0")
    parser.add_argument("--without", help="keep the training images that have no object of this class")
    args = parser.parse_args()
    rows = load_labelled(args.source, "train")
    excluded_label = class_names(rows).index(args.without) if args.without else None
    paths = [row["image"]["path"] for row in rows if excluded_label not in row["objects"]["category"]]
    shutil.copytree(args.source / "val", args.output / "val")
    (args.output / "train").mkdir()
    for path in random.Random(0).sample(paths, args.images) if args.images else paths:
        shutil.copy(path, args.output / "train")


if __name__ == "__main__":
    main()

"""`hf-sfod demo`."""

import logging

from hf_sfod.cli.parser import Parser, parse_integer
from hf_sfod.demo import run_demo
from hf_sfod.methods import METHODS
from hf_sfod.training.api import DEFAULT_METHOD


def main(argv: list[str]) -> None:
    parser = Parser("demo", "Train on synthetic clear scenes, adapt to foggy ones without labels, and compare.")
    parser.add_argument("--output_dir", default="demo", help="the directory for datasets and models (default: demo)")
    parser.add_argument("--seed", type=parse_integer, default=0, help="seeds the scenes and both runs (default: 0)")
    parser.add_argument("--method", choices=sorted(METHODS), default=DEFAULT_METHOD, help="(default: %(default)s)")
    parser.add_argument("--images", type=parse_integer, default=400, help="clear scenes to train on (default: 400)")
    parser.add_flag("--overwrite_output_dir", "replace an earlier demo")
    args = parser.parse(argv)
    data_logger = logging.getLogger("hf_sfod.data")
    previous_level = data_logger.level
    data_logger.setLevel(logging.WARNING)
    try:
        result = run_demo(**vars(args))
    finally:
        data_logger.setLevel(previous_level)
    print("AP50 on synthetic scenes, which does not predict accuracy in real fog:")
    print(f"  source model,  clear  {100 * result.clear:5.1f}")
    print(f"  source model,  foggy  {100 * result.before:5.1f}")
    print(f"  adapted model, foggy  {100 * result.after:5.1f}")
    print(f"Before and after: {result.picture}")

"""The options that `evaluate` and `predict` have in common."""

import argparse
from typing import Any

from hf_sfod.cli.parser import Parser, get_explicit_options
from hf_sfod.data import DataOptions


def build_inference_parser(command: str, description: str) -> Parser:
    parser = Parser(command, description)
    parser.add_argument("--model_name_or_path", required=True, help="a model directory or a Hub id")
    parser.add_argument("--model_revision", help="the branch, tag or commit of a Hub model")
    parser.add_argument("--class_names", nargs="+", help="keep only these classes of the model")
    parser.add_argument("--image_size", type=int, help="the shorter image side in pixels; by default the model's")
    parser.add_argument("--dataset_name", required=True, help="a Hub id, or a directory of images or of an export")
    parser.add_argument("--split", help="by default validation, else test, else the only split")
    parser.add_argument("--device", help="such as cpu or cuda:1; by default a GPU if there is one")
    parser.add_options(DataOptions, "data options")
    return parser


def get_inference_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `evaluate` or `predict` for the options of `build_inference_parser`."""
    return {
        "model": args.model_name_or_path,
        "model_revision": args.model_revision,
        "class_names": args.class_names,
        "image_size": args.image_size,
        "dataset": args.dataset_name,
        "split": args.split,
        "device": args.device,
        **get_explicit_options(DataOptions, args),
    }

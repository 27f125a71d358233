"""`hf-sfod evaluate`."""

import json

from hf_sfod.cli.inference import build_inference_parser, get_inference_options
from hf_sfod.evaluation.evaluator import evaluate
from hf_sfod.evaluation.scores import METRIC_TITLES, format_scores
from hf_sfod.utils.distributed import is_global_main_process


def main(argv: list[str]) -> None:
    parser = build_inference_parser("evaluate", "Compute a detector's mAP on labeled images.")
    parser.add_argument(
        "--metric",
        choices=list(METRIC_TITLES),
        type=str.lower,
        default="voc07",
        help="11-point AP as in the papers (the default), all-point AP, or COCO AP",
    )
    parser.add_flag("--json", "print one JSON object, with metrics as fractions")
    args = parser.parse(argv)
    scores = evaluate(metric=args.metric, **get_inference_options(args))
    if is_global_main_process():
        print(json.dumps(scores) if args.json else format_scores(scores))

"""`hf-sfod predict`."""

from typing import get_args

from hf_sfod.cli.inference import build_inference_parser, get_inference_options
from hf_sfod.data.writing import OutputFormat
from hf_sfod.evaluation.prediction import predict
from hf_sfod.utils.distributed import is_global_main_process


def main(argv: list[str]) -> None:
    parser = build_inference_parser("predict", "Write a detector's boxes as label files and visualizations.")
    parser.add_argument("--output_dir", required=True, help="the directory for the label files")
    parser.add_argument("--threshold", type=float, default=0.5, help="write boxes with a higher score (default: 0.5)")
    parser.add_argument(
        "--format",
        choices=get_args(OutputFormat),
        type=str.lower,
        default="coco",
        help="the format of the label files (default: coco)",
    )
    parser.add_flag("--draw", "also save each image with its boxes, in pictures/")
    parser.add_flag("--overwrite_output_dir", "replace earlier predictions, unless they have been edited")
    args = parser.parse(argv)
    predictions = predict(
        output_dir=args.output_dir,
        threshold=args.threshold,
        format=args.format,
        draw=args.draw,
        overwrite_output_dir=args.overwrite_output_dir,
        **get_inference_options(args),
    )
    if is_global_main_process():
        box_count = sum(len(prediction.boxes) for prediction in predictions)
        print(f"Wrote {box_count} boxes on {len(predictions)} images to {args.output_dir}")

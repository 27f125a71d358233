"""`hf-sfod export`."""

from hf_sfod.cli.parser import Parser, parse_integer
from hf_sfod.exporting.api import FORMATS, export
from hf_sfod.exporting.onnx_options import DYNAMIC


def parse_batch_size(text: str) -> int | str:
    return DYNAMIC if text.lower() == DYNAMIC else parse_integer(text)


def main(argv: list[str]) -> None:
    parser = Parser("export", "Export a model to ONNX, or to the library that it was converted from.")
    parser.add_argument("--model_name_or_path", required=True, help="a model directory or a Hub id")
    parser.add_argument("--format", choices=list(FORMATS), type=str.lower, default="onnx", help="(default: onnx)")
    parser.add_argument("--output_dir", required=True, help="the directory to write")
    parser.add_flag("--overwrite_output_dir", "replace an existing export")
    onnx_group = parser.add_argument_group("ONNX")
    onnx_group.add_argument(
        "--batch_size", type=parse_batch_size, help=f"add a batch axis of this length, or of any length with {DYNAMIC}"
    )
    onnx_group.add_argument(
        "--input_size",
        type=parse_integer,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="fix the size of the input images, so that the inputs and outputs have fixed shapes",
    )
    onnx_group.add_argument(
        "--cap_scale",
        type=parse_integer,
        help="multiply the caps on proposals and detections by this fixed factor (default: raise them for dense images "
        "as predict does, or 1 with --input_size)",
    )
    args = parser.parse(argv)
    path = export(
        args.model_name_or_path,
        args.output_dir,
        args.format,
        overwrite_output_dir=args.overwrite_output_dir,
        batch_size=args.batch_size,
        input_size=args.input_size,
        cap_scale=args.cap_scale,
    )
    print(f"Wrote {path}")

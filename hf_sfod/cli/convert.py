"""`hf-sfod convert`."""

from hf_sfod.cli.parser import Parser, parse_integer
from hf_sfod.conversion import convert


def main(argv: list[str]) -> None:
    parser = Parser("convert", "Convert a Detectron2, torchvision or MSRA checkpoint to a model directory.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a .pth, .ckpt, .safetensors or .pkl file")
    parser.add_argument("--output_dir", required=True, help="the model directory to write")
    parser.add_argument("--config", help="Detectron2's config.yaml, or a YAML file of torchvision's keyword arguments")
    parser.add_argument("--class_names", nargs="+", metavar="NAME", help="in the model's order, without the background")
    parser.add_argument("--image_size", type=parse_integer, help="the shorter side in pixels; overrides the config")
    parser.add_argument(
        "--batch_norm_eps",
        type=float,
        help="for torchvision: 0 if the model was fine-tuned from ResNet-50 COCO_V1 weights, otherwise 1e-5",
    )
    parser.add_argument("--key_prefix", help="the model to convert if the file has several, such as modelStudent")
    parser.add_flag("--ignore_unexpected_keys", "drop extra layers in the backbone, the RPN or the box head")
    parser.add_flag("--overwrite_output_dir", "replace an existing model")
    args = parser.parse(argv)
    config = convert(**vars(args)).config
    print(f"Wrote a {config.architecture} model to {args.output_dir}")

"""`hf-sfod train`."""

from hf_sfod.cli.runs import RunParser, announce
from hf_sfod.methods import Supervised
from hf_sfod.models import ARCHITECTURES
from hf_sfod.options import parse_boolean
from hf_sfod.training.api import DEFAULT_ARCHITECTURE, train


def main(argv: list[str]) -> None:
    parser = RunParser("train", "Train a detector on labeled images: a source model or an oracle.", argv)
    parser.add_argument("--model_name_or_path", help="a model to fine-tune, instead of --architecture")
    parser.add_argument(
        "--architecture",
        type=str.lower,
        help=f"{', '.join(ARCHITECTURES)}, or a timm name with -fpn (default: {DEFAULT_ARCHITECTURE})",
    )
    parser.add_argument(
        "--pretrained", type=parse_boolean, default=True, help="false initializes the backbone randomly"
    )
    parser.add_flag("--replace_classes", "replace the classes of --model_name_or_path with the dataset's")
    args, options = parser.parse_run(Supervised)
    result = train(
        args.dataset_name,
        args.output_dir,
        architecture=args.architecture,
        model=args.model_name_or_path,
        pretrained=args.pretrained,
        replace_classes=args.replace_classes,
        **options,
    )
    announce(result)

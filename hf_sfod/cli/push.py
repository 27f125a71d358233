"""Upload the detector, image processor and card of a model directory to the Hub, in one commit."""

from hf_sfod.cli.parser import Parser, parse_boolean
from hf_sfod.hub.upload import push_model


def main(argv: list[str]) -> None:
    parser = Parser("push", __doc__)
    parser.add_argument("model_directory", metavar="MODEL_DIR", help="a model directory, such as a run's --output_dir")
    parser.add_argument("--hub_model_id", required=True, metavar="ID", help="NAME or OWNER/NAME on the Hub")
    parser.add_argument(
        "--hub_private_repo",
        type=parse_boolean,
        nargs="?",
        const=True,
        default=True,
        metavar="BOOL",
        help="create the repository as private, and refuse a public one (default: True)",
    )
    parser.add_flag(
        "--hub_overwrite",
        "replace files that this run did not upload or that were edited on the Hub; never the source model",
    )
    parser.add_flag("--hub_allow_unhealthy", "upload the model even if its health verdict is unhealthy")
    args = parser.parse(argv)
    push_model(
        args.model_directory,
        args.hub_model_id,
        private=args.hub_private_repo,
        overwrite=args.hub_overwrite,
        allow_unhealthy=args.hub_allow_unhealthy,
    )

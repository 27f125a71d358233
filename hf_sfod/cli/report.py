"""`hf-sfod report`."""

from hf_sfod.cli.parser import Parser, get_explicit_options, parse_integer
from hf_sfod.data import DataOptions
from hf_sfod.reporting.api import MAX_IMAGES, report
from hf_sfod.utils.distributed import is_global_main_process


def main(argv: list[str]) -> None:
    parser = Parser("report", "Write RUN_DIR/report.html, one page that compares a run's model with its source model.")
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the --output_dir of a finished train or adapt")
    parser.add_argument(
        "--dataset_name",
        help="images with or without labels (default: the run's evaluation dataset, else its training images)",
    )
    parser.add_argument(
        "--split", help="default: the run's; with --dataset_name, validation, else test, else the only split"
    )
    parser.add_argument("--source_model", help="the run's source model, if it is no longer at the path in run.json")
    parser.add_argument(
        "--max_images",
        type=parse_integer,
        default=MAX_IMAGES,
        help=f"the sample size for examples, counts and analyses; AP covers the entire split (default: {MAX_IMAGES})",
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_options(DataOptions, "data options, which override those of the run")
    args = parser.parse(argv)
    report_path = report(
        args.run_dir,
        args.dataset_name,
        split=args.split,
        source_model=args.source_model,
        max_images=args.max_images,
        device=args.device,
        **get_explicit_options(DataOptions, args),
    )
    if is_global_main_process():
        print(f"The report is in {report_path}")

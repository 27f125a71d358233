"""`hf-sfod prepare`."""

from collections.abc import Sequence

from hf_sfod.cli.parser import Parser, get_explicit_options
from hf_sfod.data import PrepareOptions, prepare


def main(argv: Sequence[str]) -> None:
    parser = Parser("prepare", "Convert a benchmark or an annotation export to a Parquet dataset.")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="Archives or directories.")
    parser.add_argument("--output_dir", required=True, help="The output directory.")
    parser.add_options(PrepareOptions, "dataset")
    args = parser.parse(argv)
    prepare(args.paths, args.output_dir, **get_explicit_options(PrepareOptions, args))

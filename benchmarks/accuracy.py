"""Print COCO AP50 on a target domain for a source model, each method and the oracle, as mean and standard deviation.

    python benchmarks/accuracy.py --source data/day --target data/night --image_size 160 --output_dir runs/night

Each row is the final model, scored on the target's validation split. A run that has finished in --output_dir is not
repeated, so several copies of this script can run in parallel, with different --methods or --seeds.
"""

import json
import shlex
import statistics
import time
from pathlib import Path
from typing import Any

import hf_sfod
from hf_sfod.cli import console, run_command
from hf_sfod.cli.parser import Parser

METHODS = ["mean_teacher", "lpld", "lpu", "irg", "pseudo_label", "adabn", "auto", "oracle"]


def run_once(command: str, arguments: list[str], directory: Path) -> None:
    """Run a command unless it has finished before, and record its duration."""
    arguments_path = directory / "arguments.json"
    if arguments_path.exists() and json.loads(arguments_path.read_text()) != arguments:
        raise hf_sfod.InputError(f"{directory}: this run had other options or data. Choose another --output_dir.")
    if not (directory / "run.json").exists():
        start = time.perf_counter()
        fixed_arguments = ["--disable_tqdm", "--save_steps", "0", "--overwrite_output_dir"]
        run_command(command, [*arguments, *fixed_arguments, "--output_dir", str(directory)])
        arguments_path.write_text(json.dumps(arguments))
        (directory / "seconds.txt").write_text(f"{time.perf_counter() - start:.0f}")


def evaluate_with_cache(model: Path, target: str, cache_path: Path) -> dict[str, Any]:
    if not cache_path.exists():
        cache_path.write_text(json.dumps(hf_sfod.evaluate(model, target, metric="coco")))
    return json.loads(cache_path.read_text())


def format_table_row(name: str, scores: list[dict[str, Any]], directories: list[Path]) -> str:
    values = [100 * entry["map_50"] for entry in scores]
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    class_means = [statistics.mean(100 * entry["per_class"][key] for entry in scores) for key in scores[0]["per_class"]]
    verdicts = [json.loads((directory / "run.json").read_text())["verdict"] for directory in directories]
    seconds = [float((directory / "seconds.txt").read_text()) for directory in directories]
    cells = [
        name,
        f"{statistics.mean(values):.1f}{deviation}",
        ", ".join(f"{value:.1f}" for value in values),
        *(f"{value:.1f}" for value in class_means),
        f"{statistics.mean(seconds):.0f}" if seconds else "",
        str(sum(not verdict["healthy"] for verdict in verdicts)) if any(verdicts) else "",
    ]
    return f"| {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    parser = Parser("accuracy", __doc__)
    parser.add_argument("--source", required=True, help="labeled source data, or a source model's directory")
    parser.add_argument("--target", required=True, help="target data with train and validation splits")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--architecture", default="resnet18-lite")
    parser.add_argument("--image_size")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="each with any options: 'lpu --pst_weight 0'")
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--options", default="", help="options for every run, as one quoted string")
    args = parser.parse_args(argv)
    common_arguments = shlex.split(args.options)
    args.output_dir.mkdir(parents=True, exist_ok=True)

    source = Path(args.source)
    if not (source / "config.json").exists():
        source = args.output_dir / "source"
        size_arguments = ["--image_size", args.image_size] if args.image_size else []
        run_once(
            "train",
            ["--dataset_name", args.source, "--architecture", args.architecture, *size_arguments, *common_arguments],
            source,
        )
    source_scores = evaluate_with_cache(source, args.target, args.output_dir / "source_scores.json")
    rows = [format_table_row("source", [source_scores], [])]
    for method in args.methods:
        name, *options = shlex.split(method)
        if name == "adabn" and not hf_sfod.FasterRcnnConfig.from_pretrained(source).source_statistics:
            continue
        directories = [
            args.output_dir / "_".join([name, *options]).replace("--", "") / f"seed{seed}" for seed in args.seeds
        ]
        for seed, directory in zip(args.seeds, directories):
            arguments = [
                "--model_name_or_path",
                str(source),
                "--dataset_name",
                args.target,
                "--seed",
                seed,
                *common_arguments,
            ]
            if name == "oracle":
                run_once("train", [*arguments, *options], directory)
            else:
                run_once("adapt", [*arguments, "--method", name, *options], directory)
        rows.append(
            format_table_row(
                method,
                [evaluate_with_cache(entry, args.target, entry / "scores.json") for entry in directories],
                directories,
            )
        )

    columns = ["Model", "COCO AP50", "Each seed", *source_scores["per_class"], "Seconds", "Unhealthy"]
    print(f"| {' | '.join(columns)} |", "|" + "---|" * len(columns), *rows, sep="\n")


if __name__ == "__main__":
    with console():
        main()

"""Option parsing and the final summary for `train`, `adapt` and the recipes."""

import argparse
from pathlib import Path
from typing import Any

from hf_sfod.cli.config_file import find_config, read_config
from hf_sfod.cli.parser import Parser, get_explicit_options
from hf_sfod.data import DataOptions
from hf_sfod.errors import InputError
from hf_sfod.evaluation.scores import format_percent, format_scores
from hf_sfod.methods import Method
from hf_sfod.models.faster_rcnn.architectures import make_config
from hf_sfod.options import BOOLEAN_LITERALS
from hf_sfod.training.api import DEFAULT_ARCHITECTURE
from hf_sfod.training.checkpoints import list_checkpoints
from hf_sfod.training.options import TrainingOptions
from hf_sfod.training.run import RunResult
from hf_sfod.utils.distributed import is_global_main_process

# Each key, when it is on the command line, discards the conflicting option of the config file.
_CONFLICTING_FLAGS = {"--num_train_epochs": "--max_steps", "--model_name_or_path": "--architecture"}
_LITE_ARCHITECTURE = "resnet18-lite"


def peek_option(argv: list[str], flag: str) -> str | None:
    """Return the value of `flag`, for options that determine which other options exist."""
    parser = Parser("", add_help=False)
    parser.add_argument(flag, dest="value")
    return parser.parse_known_args(argv)[0].value


def _describe_schedule(method: Method, architecture: str) -> dict[str, str]:
    """Return the method's default for each training option: one value, or a range if it depends on the image count."""
    config = make_config(architecture, ["object"])
    schedules = [method.schedule(config, 10**exponent) for exponent in range(7)]
    descriptions = {}
    for name in schedules[0]:
        values = {schedule[name] for schedule in schedules if schedule.get(name) is not None}
        if len(values) > 1:
            descriptions[name] = f"{min(values)} to {max(values)} depending on the image count"
        elif values:
            descriptions[name] = str(values.pop())
    return descriptions


def describe_method_defaults(method_class: type[Method]) -> dict[str, str]:
    """Return the `--help` text for the default of each training option that `method_class.schedule` sets."""
    method = method_class()
    descriptions = _describe_schedule(method, DEFAULT_ARCHITECTURE)
    for name, lite_description in _describe_schedule(method, _LITE_ARCHITECTURE).items():
        if lite_description != descriptions.get(name):
            descriptions[name] = f"{descriptions.get(name, 'unset')}; {lite_description} for {_LITE_ARCHITECTURE}"
    return descriptions


class RunParser(Parser):
    """Parses the options of a run. The command line overrides `--config`."""

    def __init__(self, command: str, description: str, argv: list[str]) -> None:
        super().__init__(command, description, usage="%(prog)s --dataset_name DATA --output_dir OUT [options]")
        config_name = peek_option(argv, "--config")
        self.config_path = find_config(config_name) if config_name else None
        self.config_tokens = read_config(self.config_path) if self.config_path else {}
        for flag, conflicting_flag in _CONFLICTING_FLAGS.items():
            if peek_option(argv, flag) is not None:
                self.config_tokens.pop(conflicting_flag, None)
        self.argv = [*(token for tokens in self.config_tokens.values() for token in tokens), *argv]
        self.add_argument("--config", help="a YAML file of options, or a packaged one such as foggy_cityscapes/lpld")
        self.add_argument("--dataset_name", required=True, help="a Hub id, or a directory of images or of an export")
        self.add_argument("--output_dir", required=True, help="the directory for the model and its checkpoints")

    def parse_run(self, method_class: type[Method]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """Return the parsed arguments, and those of them that are keyword options of `train` or `adapt`."""
        default_texts = describe_method_defaults(method_class) if {"-h", "--help"} & set(self.argv) else None
        self.add_options(TrainingOptions, "training options", default_texts)
        self.add_options(DataOptions, "data options")
        self.add_options(method_class, f"options of the method {method_class.name}")
        for flag in self.config_tokens:
            if not self.has_flag(flag):
                raise InputError(f"{self.config_path}: there is no option {flag[2:]}. {self.format_suggestion(flag)}")
        args = self.parse(self.argv)
        # As in transformers, this option is a path or a boolean.
        checkpoint = getattr(args, "resume_from_checkpoint", "")
        if checkpoint.lower() in BOOLEAN_LITERALS and not Path(checkpoint).is_dir():
            args.resume_from_checkpoint = BOOLEAN_LITERALS[checkpoint.lower()]
        options: dict[str, Any] = {}
        for option_class in (method_class, TrainingOptions, DataOptions):
            options |= get_explicit_options(option_class, args)
        return args, options


def announce(result: RunResult) -> None:
    """Print a run's metrics and the location of its model, on the main process."""
    if not is_global_main_process():
        return
    if result.scores:
        print(format_scores(result.scores))
    if result.scores and result.source_scores:
        source_ap, final_ap = (format_percent(scores["map_50"]) for scores in (result.source_scores, result.scores))
        print(f"AP50 {source_ap} before, {final_ap} after.")
    print(f"The model is in {result.output_dir}" + (f", and at {result.url}" if result.url else ""))
    if list_checkpoints(result.output_dir):
        print("Its checkpoint-* directories are only needed to resume, and can be deleted.")

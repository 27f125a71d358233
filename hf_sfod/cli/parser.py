"""An argument parser that derives its options from dataclasses."""

import argparse
import dataclasses
import difflib
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

from hf_sfod.errors import InputError
from hf_sfod.options import parse_boolean
from hf_sfod.version import __version__

# Option names of other detection tools, for which string similarity would give a wrong suggestion.
_EQUIVALENT_FLAGS = {
    "--lr": "--learning_rate",
    "--weights": "--model_name_or_path",
    "--conf": "--threshold",
    "--imgsz": "--image_size",
}
_DEVICE_FLAGS = ("--device", "--devices", "--gpu", "--gpus", "--cpu", "--use_cpu", "--cuda", "--no_cuda")
_DEVICE_HINT = (
    "This command uses a GPU if there is one. Select it with CUDA_VISIBLE_DEVICES=1, the CPU with "
    "ACCELERATE_USE_CPU=true, or several GPUs with `accelerate launch`."
)


def parse_integer(text: str) -> int:
    """Parse an integer, including the float notations `600.0` and `7e4`."""
    if text.isdigit():
        return int(text)
    if not float(text).is_integer():
        raise ValueError(f"{text!r} is not an integer")
    return int(float(text))


def _get_argument_kwargs(annotation: Any) -> dict[str, Any]:
    """Return the keyword arguments of `add_argument` for a field's type. A union is parsed as its first member."""
    if isinstance(annotation, typing.Union):  # type: ignore[arg-type]
        annotation = typing.get_args(annotation)[0]
    origin, type_arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return {"choices": type_arguments, "type": str.lower}
    if origin in (list, tuple, Sequence):
        return {**_get_argument_kwargs(type_arguments[0]), "nargs": "+"}
    if annotation is bool:
        return {"type": parse_boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    return {"type": {int: parse_integer, float: float}.get(annotation, str)}


class Parser(argparse.ArgumentParser):
    """Raises `InputError` for an invalid option, with a suggestion if its name is unknown."""

    def __init__(self, command: str, description: str | None = None, **kwargs: Any) -> None:
        super().__init__(prog=f"hf-sfod {command}", description=description, allow_abbrev=False, **kwargs)
        if self.add_help:
            self.add_argument("--version", action="version", version=f"hf-sfod {__version__}")

    def add_options(self, options: type, title: str, default_texts: Mapping[str, str] | None = None) -> None:
        """Add an argument group with one option per field of the dataclass `options`.

        Args:
            default_texts: by field name, what `--help` shows instead of the field's default.
        """
        group = self.add_argument_group(title)
        annotations = typing.get_type_hints(options)
        for field in dataclasses.fields(options):
            help_text = field.metadata.get("help", "")
            default = (default_texts or {}).get(field.name, field.default)
            if default not in (None, dataclasses.MISSING):
                help_text += f" (default: {default})"
            if self.has_flag(f"--{field.name}"):
                raise InputError(f"{options.__name__}.{field.name}: --{field.name} already exists. Rename the field.")
            group.add_argument(
                f"--{field.name}",
                default=argparse.SUPPRESS,
                help=help_text.replace("%", "%%"),
                **_get_argument_kwargs(annotations[field.name]),
            )

    def add_flag(self, flag: str, help: str) -> None:
        """Add a boolean option that defaults to false."""
        self.add_argument(flag, default=False, help=help, **_get_argument_kwargs(bool))

    def has_flag(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def format_suggestion(self, unknown_flag: str) -> str:
        """Return a sentence that names the option that was probably meant."""
        name = unknown_flag.lstrip("-").lower().replace("-", "_")
        if f"--{name}" in _DEVICE_FLAGS and not self.has_flag("--device"):
            return _DEVICE_HINT
        actions = self._option_string_actions
        equivalent_flag = (
            "--device" if f"--{name}" in _DEVICE_FLAGS else _EQUIVALENT_FLAGS.get(f"--{name}", f"--{name}")
        )
        # Options that contain the name as complete words, such as --model_name_or_path for --model.
        containing_flags = [flag for flag in actions if f"_{name}_" in f"_{flag.lstrip('-')}_"]
        containing_flags.sort(key=lambda flag: not actions[flag].required)
        candidates = [equivalent_flag] if self.has_flag(equivalent_flag) else []
        candidates += containing_flags + difflib.get_close_matches(f"--{name}", actions, n=1)
        return f"Did you mean {candidates[0]}?" if candidates else f"`{self.prog} --help` lists the options."

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        # argparse would report a misspelled required option as a missing one.
        for flag in (token.split("=")[0] for token in argv if token.startswith("--")):
            if not self.has_flag(flag):
                raise InputError(f"there is no option {flag}. {self.format_suggestion(flag)}")
        return self.parse_args(argv)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. `{self.prog} --help` lists the options.")


def get_explicit_options(options: type, args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of the dataclass `options` that the user set."""
    return {field.name: getattr(args, field.name) for field in dataclasses.fields(options) if field.name in args}

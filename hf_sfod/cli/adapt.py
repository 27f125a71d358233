"""`hf-sfod adapt`."""

import dataclasses
import importlib.util
import sys
from pathlib import Path
from typing import Any

from hf_sfod.cli.runs import RunParser, announce, peek_option
from hf_sfod.errors import InputError
from hf_sfod.methods import METHODS, Method, get_method_class
from hf_sfod.training.api import DEFAULT_METHOD, adapt


def _import_method_file(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(f"hf_sfod_user_{path.stem}", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise InputError(f"{path}: there is no such Python file. Pass the file that calls register_method.")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _check_method_name(method_class: type[Method], requested_name: str) -> None:
    """Raise unless `requested_name` selects `method_class` or a base class, up to the nearest built-in method.

    A config for `lpld` is thus valid for a user's subclass of `LPLD`, but one for `mean_teacher` is not.
    """
    if requested_name == method_class.name:
        return
    requested_class = get_method_class(requested_name)
    for base_class in method_class.__mro__:
        if base_class is requested_class:
            return
        if base_class.__module__.startswith("hf_sfod."):
            break
    raise InputError(
        f"this recipe runs {method_class.name}, not {requested_class.name}. Use `hf-sfod adapt` for any method."
    )


def _check_dataclass(method_class: type[Method]) -> None:
    for name in dir(method_class):
        if isinstance(getattr(method_class, name, None), dataclasses.Field):
            raise InputError(
                f"{method_class.__name__}.{name} is not a dataclass field. "
                "Give it a type annotation, and decorate the class with @dataclasses.dataclass."
            )


class AdaptParser(RunParser):
    """Parses the options of `adapt`. With `method`, a class or a registered name, it accepts no other method."""

    def __init__(self, method: str | type[Method] | None = None, argv: list[str] | None = None) -> None:
        argv = sys.argv[1:] if argv is None else argv
        super().__init__("adapt", "Adapt a detector to unlabeled images. Each --method adds options.", argv)
        if "--method_file" in self.config_tokens:
            raise InputError(
                f"{self.config_path}: method_file is not allowed in a config file, because it executes code. "
                "Pass --method_file on the command line."
            )
        if method_file := peek_option(argv, "--method_file"):
            _import_method_file(Path(method_file))
        requested_name = peek_option(self.argv, "--method")
        selected_method = method or requested_name or DEFAULT_METHOD
        self.method_class = get_method_class(selected_method) if isinstance(selected_method, str) else selected_method
        _check_dataclass(self.method_class)
        if requested_name:
            _check_method_name(self.method_class, requested_name)
        method_names = self.method_class.name if method else f"{', '.join(sorted(METHODS))} (default: {DEFAULT_METHOD})"
        self.add_argument("--model_name_or_path", required=True, help="the source model: a directory or a Hub id")
        self.add_argument("--method", help=method_names)
        self.add_argument("--method_file", help="a Python file that registers a method")


def parse_adaptation(method: str | None = None, argv: list[str] | None = None) -> dict[str, Any]:
    """Return the keyword arguments of `adapt`, parsed from `argv`. With `method`, no other method is accepted."""
    parser = AdaptParser(method, argv)
    args, options = parser.parse_run(parser.method_class)
    return {
        "model": args.model_name_or_path,
        "dataset": args.dataset_name,
        "output_dir": args.output_dir,
        "method": parser.method_class.name,
        **options,
    }


def main(argv: list[str]) -> None:
    announce(adapt(**parse_adaptation(argv=argv)))

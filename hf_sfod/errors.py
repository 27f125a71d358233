"""Exceptions for invalid user input."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """An invalid file or option. The message is one line that names the file, the cause and the fix."""


class NoLabelsError(InputError):
    """A split has no labels, as opposed to labels that cannot be parsed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise `InputError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which is not installed. In your clone of hf_sfod, run: pip install '.[{extra}]'"
        ) from error

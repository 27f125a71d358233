"""Options are dataclass fields, so that Python, the command line and YAML files use one definition."""

import difflib
import math
from collections.abc import Callable
from dataclasses import field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from hf_sfod.errors import InputError

BOOLEAN_LITERALS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def option(default: Any, help: str) -> Any:
    """Return a dataclass field with the `help` text of its command-line option."""
    return field(default=default, metadata={"help": help})


def parse_boolean(text: object) -> bool:
    """Return the value of one of `BOOLEAN_LITERALS`, in any letter case, or raise `ValueError`."""
    try:
        return BOOLEAN_LITERALS[str(text).lower()]
    except KeyError:
        raise ValueError(f"{text!r} is not a boolean") from None


def require(options: Any, names: str, is_valid: Callable[[Any], bool], expected: str) -> None:
    """Raise `InputError` unless each field in the space-separated `names` is `None` or satisfies `is_valid`.

    Args:
        expected: describes the valid values, as the end of "but must be ...".
    """
    for name in names.split():
        value = getattr(options, name)
        if value is not None and not is_valid(value):
            raise InputError(f"--{name} is {value!r}, but must be {expected}.")


def require_fractions(options: Any, names: str) -> None:
    require(options, names, lambda value: 0 <= value <= 1, "from 0 to 1")


def require_positive(options: Any, names: str) -> None:
    require(options, names, lambda value: 0 < value < math.inf, "above 0")


def require_non_negative(options: Any, names: str) -> None:
    require(options, names, lambda value: 0 <= value < math.inf, "0 or more")


def require_choices(options: Any) -> None:
    """Raise `InputError` unless each field with a `Literal` type has one of its values."""
    for name, annotation in get_type_hints(type(options)).items():
        for member_type in (annotation, *get_args(annotation)):
            if get_origin(member_type) is Literal:
                choices = get_args(member_type)
                require(options, name, choices.__contains__, f"one of {', '.join(map(str, choices))}")


def split_options(keywords: dict[str, Any], *option_classes: type) -> list[dict[str, Any]]:
    """Return the `keywords` that are fields of each of `option_classes`. Any other keyword raises `InputError`."""
    names_per_class = [[field.name for field in fields(option_class)] for option_class in option_classes]
    valid_names = [name for names in names_per_class for name in names]
    if unknown_names := sorted(keywords.keys() - valid_names):
        close_matches = difflib.get_close_matches(unknown_names[0], valid_names, n=1)
        suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
        raise InputError(f"there is no option {unknown_names[0]!r}.{suggestion}")
    return [{name: keywords[name] for name in names if name in keywords} for names in names_per_class]


def make_options[Options](option_class: type[Options], keywords: dict[str, Any]) -> Options:
    """Instantiate `option_class` from `keywords`. An unknown keyword raises `InputError`."""
    return option_class(**split_options(keywords, option_class)[0])

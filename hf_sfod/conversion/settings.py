"""Typed access to another library's settings, from YAML files or from Python values."""

import ast
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hf_sfod.data.files import MAX_YAML_BYTES, File, read_yaml
from hf_sfod.errors import InputError
from hf_sfod.options import parse_boolean

MAX_BASE_FILE_COUNT = 16
MAX_LIST_LENGTH = 64

FieldMapping = Mapping[str, tuple[str, Any]]
"""For each key of a library's settings: the field of `FasterRcnnConfig`, and the library's default value."""


def _cast_value(value: Any, example: Any) -> Any:
    """Convert `value`, which may be a string, to the type of `example`. It may be negative only if `example` is."""
    if isinstance(example, list):
        items = ast.literal_eval(value) if isinstance(value, str) else value  # Detectron2 parses "(1, 2)" as a tuple
        if not isinstance(items, list | tuple) or not 0 < len(items) <= MAX_LIST_LENGTH:
            raise ValueError
        if isinstance(example[0], list) and not isinstance(items[0], list | tuple):
            items = [items]
        return [_cast_value(item, example[0]) for item in items]
    if isinstance(value, list | tuple | dict):
        raise ValueError
    if isinstance(example, bool):
        return parse_boolean(value)
    if isinstance(example, str):
        return str(value)
    number, number_type = float(value), type(example)
    if not math.isfinite(number) or number != number_type(number) or number < 0 <= example:
        raise ValueError
    return number_type(number)


def get_nested_value(layer: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key in a flat or nested dict, or None."""
    if key in layer:
        return layer[key]
    section, *names = key.split(".")
    value = layer.get(section.lower())  # `read_yaml` converts the outermost keys to lowercase
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


@dataclass
class Settings:
    """A stack of dicts, in which the first that defines a key determines its value.

    Args:
        origin: identifies the settings in messages.
        aliases: for some keys, a second name that is also accepted.
    """

    origin: str
    layers: list[dict[str, Any]]
    aliases: Mapping[str, str] = field(default_factory=dict)

    def _find_entry(self, key: str) -> tuple[str, Any]:
        """Return the key or its alias, whichever is defined first, and its value."""
        for layer in self.layers:
            for name in (key, self.aliases.get(key, key)):
                if (value := get_nested_value(layer, name)) is not None:
                    return name, value
        return key, None

    def get_raw(self, key: str) -> Any:
        """Return the unconverted value of a dotted key, or None."""
        return self._find_entry(key)[1]

    def get(self, key: str, default: Any) -> Any:
        """Return the value of a dotted key, converted to the type of `default`."""
        value = self.get_raw(key)
        try:
            return _cast_value(default if value is None else value, default)
        except ValueError, TypeError, KeyError, SyntaxError:
            self.reject_value(key, f"it must have the form {default!r}")

    def reject_value(self, key: str, reason: str) -> NoReturn:
        name, value = self._find_entry(key)
        raise InputError(f"{self.origin}: {name} is {reprlib.repr(value)}, but {reason}.")

    def require_values(self, supported_values: Mapping[str, Any]) -> None:
        for key, supported_value in supported_values.items():
            if self.get(key, supported_value) != supported_value:
                self.reject_value(key, f"only {supported_value!r} is supported")

    def get_choice(self, key: str, default: Any, choices: Mapping[Any, Any]) -> Any:
        """Return the entry of `choices` for the value of `key`."""
        if (value := self.get(key, default)) not in choices:
            self.reject_value(key, f"only {', '.join(map(repr, choices))} are supported")
        return choices[value]

    def get_numbers(self, key: str, default: list[float]) -> list[float]:
        """Return a list of the same length as `default`."""
        if len(values := self.get(key, default)) != len(default):
            self.reject_value(key, f"it must have {len(default)} numbers")
        return values

    def get_config_fields(self, mapping: FieldMapping) -> dict[str, Any]:
        """Return the settings in `mapping` as fields of `FasterRcnnConfig`."""
        fields = {}
        for key, (field_name, default) in mapping.items():
            value = self.get_numbers(key, default) if isinstance(default, list) else self.get(key, default)
            if type(default) is int and default > 0 and not value:
                self.reject_value(key, "it must be above 0")
            fields[field_name] = value
        return fields

    def get_anchor_fields(
        self, sizes_key: str, ratios_key: str, default_sizes: list[list[float]], level_count: int
    ) -> dict[str, Any]:
        """Return `anchor_sizes` and `anchor_ratios`. Each setting has one list per level, or one for all levels."""
        sizes = self.get(sizes_key, default_sizes)
        ratios = self.get(ratios_key, [[0.5, 1.0, 2.0]])
        has_valid_sizes = all(len(level_sizes) == len(sizes[0]) and all(level_sizes) for level_sizes in sizes)
        if len(sizes) not in (1, level_count) or not has_valid_sizes:
            self.reject_value(sizes_key, f"each of the {level_count} levels must have equally many sizes, all above 0")
        if any(level_ratios != ratios[0] or not all(level_ratios) for level_ratios in ratios):
            self.reject_value(ratios_key, "all levels must have the same ratios, all above 0")
        return {"anchor_sizes": sizes * (level_count // len(sizes)), "anchor_ratios": ratios[0]}


def read_settings(path: Path) -> Settings:
    """Read a YAML file and its chain of `_BASE_` files. Values are loaded as strings, so no YAML tag runs code."""
    settings = Settings(str(path), [])
    current_path = path
    while len(settings.layers) <= MAX_BASE_FILE_COUNT:
        if not current_path.is_file():
            advice = f"It is a _BASE_ of {path}: copy it there" if settings.layers else "Pass a YAML config"
            raise InputError(f"{current_path}: there is no such file. {advice}.")
        if current_path.stat().st_size > MAX_YAML_BYTES:
            raise InputError(f"{current_path}: larger than {MAX_YAML_BYTES} bytes. Pass the model's YAML config.")
        layer = read_yaml(File(current_path.name, str(current_path)))
        settings.layers.append(layer)
        if not (base_name := Settings(str(current_path), [layer]).get("_BASE_", "")):
            return settings
        current_path = current_path.parent / Path(base_name).expanduser()
    raise InputError(f"{path}: the _BASE_ chain has a cycle, or more than {MAX_BASE_FILE_COUNT} files. Correct it.")

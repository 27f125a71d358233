"""YAML config files for `train`, `adapt` and the recipes."""

from pathlib import Path

import yaml

from hf_sfod.errors import InputError

MAX_CONFIG_BYTES = 2**16
PACKAGED_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
_NULL_LITERALS = ("", "~", "null", "Null", "NULL", "None")


def find_config(name: str) -> Path:
    """Return the file at the path `name`, or the packaged config of that name, such as `foggy_cityscapes/lpld`."""
    packaged_name = name.removeprefix("recipes/configs/").removesuffix(".yaml")
    for path in (Path(name).expanduser(), PACKAGED_CONFIG_DIRECTORY / f"{packaged_name}.yaml"):
        if path.is_file():
            return path
    packaged_names = sorted(f"{path.parent.name}/{path.stem}" for path in PACKAGED_CONFIG_DIRECTORY.glob("*/*.yaml"))
    raise InputError(f"{name}: there is no such file. Give a YAML file, or one of: {', '.join(packaged_names)}.")


def read_config(path: Path) -> dict[str, list[str]]:
    """Return each option's command-line tokens by flag, so that one parser validates the file and the command line."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: larger than {MAX_CONFIG_BYTES} bytes. Give a YAML file of options.")
    try:
        # BaseLoader parses every scalar as a string, so a class named `no` does not become a boolean.
        options = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())}). Correct it.") from error
    if not isinstance(options, dict):
        raise InputError(f"{path}: the top level is not a mapping. Write one `name: value` per line.")

    tokens_by_flag = {}
    for name, value in options.items():
        flag = "--" + name.lower().replace("-", "_")
        if isinstance(value, str):
            if value not in _NULL_LITERALS:
                tokens_by_flag[flag] = [f"{flag}={value}"]
            continue
        items = list(value.values() if isinstance(value, dict) else value)
        if not all(isinstance(item, str) for item in items):
            raise InputError(f"{path}: {name} is nested too deeply. Give a value or a list of values.")
        if isinstance(value, dict):
            items = [f"{key}={item}" for key, item in value.items()]
        if items:
            tokens_by_flag[flag] = [flag, *items]
    return tokens_by_flag

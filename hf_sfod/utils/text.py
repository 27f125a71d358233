"""Sanitize user-provided text for publication: remove local paths and escape Markdown."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from huggingface_hub import constants

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_MARKUP_PATTERN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]")
_LIST_NUMBER_PATTERN = re.compile(r"^(\d+)([.)] )")
# The directories of a path that starts at a root, `~` or `.`. A directory name has at most three words.
_ROOTED_DIRECTORIES = (
    r"(?:~\w*|\.\.?|[A-Za-z]:|file:/*|\\)?[/\\](?=\S)(?:(?:[^\s/\\]+|[\w-]+(?: [\w()-]+){1,2})[/\\](?=\S))*"
)
# "boxes/image" and "3/4" are not paths: a relative path has two directories, or ends in a file name.
_RELATIVE_DIRECTORIES = r"(?:[\w.-]+[/\\]){2,}|[\w.-]+[/\\](?=[\w.-]+\.[A-Za-z])"
_DIRECTORIES_PATTERN = re.compile(rf"(?<![^\s(\[<='\"`,])(?:{_ROOTED_DIRECTORIES}|{_RELATIVE_DIRECTORIES})")
_MODEL_ID_LINE_PATTERN = re.compile(rb"^model_id = [^\r\n]*", re.MULTILINE)


def to_single_line(text: object) -> str:
    """Replace each sequence of whitespace and non-printable characters with one space."""
    printable_text = "".join(character if character.isprintable() else " " for character in str(text))
    return " ".join(printable_text.split())


def escape_markdown(text: object) -> str:
    """Return `text` as one line that renders literally in a paragraph, a list item or a table cell."""
    escaped_text = _MARKUP_PATTERN.sub(r"\\\g<0>", to_single_line(text))
    return _LIST_NUMBER_PATTERN.sub(r"\1\\\2", escaped_text)


def format_code_block(code: str, language: str) -> str:
    """Return a fenced code block whose fence is longer than any sequence of backticks in `code`."""
    max_backtick_count = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, max_backtick_count + 1)
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def is_hub_id(source: str, repo_type: str) -> bool:
    """Whether `source` is in the Hub client's cache and is not a local path.

    `data/night` is both a valid id and a valid path, and the directory may have been moved since the run. The cache
    distinguishes the two without a request.
    """
    cached_names = {path.name for path in Path(constants.HF_HUB_CACHE).glob(f"{repo_type}s--*")}
    return f"{repo_type}s--{source.replace('/', '--')}" in cached_names and not Path(source).exists()


def get_basename(path: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return to_single_line(PureWindowsPath(path).name) or "."


def get_public_name(source: str) -> str:
    """Return a Hub id unchanged, and the basename of any other string."""
    return source if is_hub_id(source, "model") or is_hub_id(source, "dataset") else get_basename(source)


def strip_directories(text: str, candidate_paths: Iterable[str]) -> str:
    """Replace each path in `text` with its basename.

    Args:
        candidate_paths: Strings that may be paths. They are replaced even if they do not match the path patterns.
    """
    paths = {path for path in candidate_paths if re.search(r"\w[/\\]+\w", path) and get_public_name(path) != path}
    paths |= {str(Path(path).absolute()) for path in paths}
    for path in sorted(paths, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/\\]){re.escape(path)}(?![\w-])", get_basename(path), text)
    return _DIRECTORIES_PATTERN.sub("", text)


def format_model_id_line(repo_id: str | None) -> str:
    """Return the `model_id` assignment of a card's usage snippet."""
    return f"model_id = {repo_id!r}" if repo_id else "model_id = '.'  # run this in the model directory"


def set_card_model_id(card: bytes, repo_id: str) -> bytes:
    """Return `card` with a usage snippet that loads `repo_id`."""
    return _MODEL_ID_LINE_PATTERN.sub(lambda _: format_model_id_line(repo_id).encode(), card, count=1)

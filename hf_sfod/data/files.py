"""List files, and parse them within size limits and with errors that name the file and the line."""

import json
import math
import os
import posixpath
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import yaml

from hf_sfod.errors import InputError
from hf_sfod.options import BOOLEAN_LITERALS

MIB = 2**20
MAX_JSON_BYTES = 2048 * MIB  # BDD100k's training labels take 1.5 GB.
MAX_TEXT_BYTES = 256 * MIB
MAX_XML_BYTES = 16 * MIB
MAX_YAML_BYTES = MIB
# Identifies the output directory of `predict --draw` in versions that wrote no manifest.
VISUALIZATION_MARKER_FILE = ".drawn_by_hf_sfod"

_PREFIX_BYTES = 8192
_LINE_ATTRIBUTE = "#line"  # Not a valid XML name, so it cannot collide with an attribute of the document.
_SURROGATE_TO_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


class ArchiveMember(NamedTuple):
    """The size in bytes of a file inside an archive, and a function that returns its content."""

    size: int
    read: Callable[[], bytes]


class File(NamedTuple):
    """A file on disk or in an archive. `name` is its POSIX path relative to the dataset, `location` its full path."""

    name: str
    location: str
    member: ArchiveMember | None = None

    @property
    def directory(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.basename)[0]

    @property
    def suffix(self) -> str:
        return self.name[self.name.rfind(".") :].lower()

    def get_size(self) -> int:
        try:
            return self.member.size if self.member else Path(self.location).stat().st_size
        except OSError as error:
            raise self._build_read_error(error) from None

    def read(self, limit: int) -> bytes:
        """Return the content, or raise `InputError` if it exceeds `limit` bytes."""
        size = self.get_size()
        if size > limit:
            raise InputError(
                f"{self.location}: {size / MIB:,.0f} MiB exceeds the limit of {limit // MIB:,} MiB for this file type. "
                "Split the file, or move it out of the dataset."
            )
        try:
            return self.member.read() if self.member else Path(self.location).read_bytes()
        except OSError as error:
            raise self._build_read_error(error) from None

    def read_prefix(self) -> str:
        """Return the ASCII characters of the first 8 KiB, to identify the format. Empty for an unreadable file."""
        try:
            if self.member:
                content = self.read(MAX_TEXT_BYTES)[:_PREFIX_BYTES]
            else:
                with Path(self.location).open("rb") as stream:
                    content = stream.read(_PREFIX_BYTES)
        except OSError, InputError:
            return ""
        return content.replace(b"\0", b"").decode("ascii", "ignore")

    def _build_read_error(self, error: OSError) -> InputError:
        return InputError(f"{self.location}: cannot read the file ({error.strerror}). Restore it, or remove it.")


def is_hidden(name: str) -> bool:
    return (name.startswith(".") and name != VISUALIZATION_MARKER_FILE) or name in ("__MACOSX", "@eaDir")


def decode_file_name(name: str) -> str:
    """Return a file system name as valid Unicode. Each byte that is invalid in UTF-8 maps to its Latin-1 character."""
    if name.isascii():
        return name
    return os.fsencode(name).decode("utf-8", "surrogateescape").translate(_SURROGATE_TO_LATIN_1)


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case and the Unicode normalization form."""
    return unicodedata.normalize("NFC", name).lower()


def list_files(root: Path, *, recursive: bool = True) -> list[File]:
    """Return the visible files below `root`, sorted by path. Symbolic links are followed unless they form a cycle."""
    files = []
    pending: list[tuple[str, str, tuple[Path, ...]]] = [(str(root), "", ())]
    while pending:
        directory, name_prefix, ancestors = pending.pop()
        resolved_directory = Path(directory).resolve()
        if any(ancestor.is_relative_to(resolved_directory) for ancestor in ancestors):
            continue
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_hidden(entry.name) or entry.name == "lost+found":
                    continue
                name = name_prefix + decode_file_name(entry.name)
                if not entry.is_dir():
                    files.append(File(name, entry.path))
                elif recursive:
                    pending.append((entry.path, f"{name}/", (*ancestors, resolved_directory)))
    return sorted(files)


def read_text(file: File) -> str:
    try:
        return file.read(MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file.location}: this is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(file: File) -> Iterator[tuple[str, str]]:
    """Yield `(location, line)` for each non-blank line, stripped. `location` has the path and the line number."""
    for line_number, line in enumerate(read_text(file).splitlines(), start=1):
        if line := line.strip():
            yield f"{file.location}, line {line_number}", line


def _build_syntax_error(file: File, language: str, cause: object, line_number: int | None = None) -> InputError:
    location = file.location if line_number is None else f"{file.location}, line {line_number}"
    return InputError(f"{location}: not valid {language} ({cause}). Correct the file, or export it again.")


def read_json(file: File, object_hook: Callable[[dict], Any] | None = None) -> Any:
    content = file.read(MAX_JSON_BYTES)
    try:
        return json.loads(content, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise _build_syntax_error(file, "JSON", f"{error.msg}, column {error.colno}", error.lineno) from None
    except ValueError as error:
        raise _build_syntax_error(file, "JSON", error) from None
    except RecursionError:
        raise _build_syntax_error(file, "JSON", "nested too deeply") from None


def read_yaml(file: File) -> dict[str, Any]:
    """Return the top-level mapping with lowercase keys. Scalars stay strings, so `no` and `007` are valid names."""
    try:
        content = yaml.load(file.read(MAX_YAML_BYTES), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else None
        raise _build_syntax_error(file, "YAML", error.problem, line_number) from None
    except yaml.YAMLError:
        raise _build_syntax_error(file, "YAML", "not UTF-8 text") from None
    except RecursionError:
        raise _build_syntax_error(file, "YAML", "nested too deeply") from None
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _normalize_xml_name(name: str) -> str:
    return name.rpartition(":")[2].lower()


def read_xml(file: File, limit: int = MAX_XML_BYTES) -> Element:
    """Return the root element. Tag and attribute names are lowercase and have no namespace prefix."""
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        attributes = {_normalize_xml_name(name): value for name, value in attributes.items()}
        attributes[_LINE_ATTRIBUTE] = str(parser.CurrentLineNumber)
        builder.start(_normalize_xml_name(tag), attributes)

    def reject_entity(*_: object) -> None:
        raise InputError(
            f"{file.location}, line {parser.CurrentLineNumber}: XML entities are not expanded. "
            "Remove the declaration, and replace each reference with its text."
        )

    parser.StartElementHandler = start_element
    parser.EndElementHandler = lambda tag: builder.end(_normalize_xml_name(tag))
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = reject_entity
    try:
        parser.Parse(file.read(limit), True)
    except expat.ExpatError as error:
        raise _build_syntax_error(file, "XML", expat.ErrorString(error.code), error.lineno) from None
    except InputError:
        raise
    except (ValueError, LookupError) as error:
        raise _build_syntax_error(file, "XML", f"{error}; save it as UTF-8", 1) from None
    return builder.close()


def get_element_location(file: File, element: Element) -> str:
    """Return the path and the line number of an element from `read_xml`."""
    return f"{file.location}, line {element.get(_LINE_ATTRIBUTE)}"


def parse_number(value: Any, location: str, field_name: str) -> float:
    """Return `value` as a finite float. `location` and `field_name` identify it in the error message."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        description = "missing" if value in (None, "") else f"{str(value)[:40]!r}, not a number"
        raise InputError(f"{location}: {field_name} is {description}. Write a number such as 12 or 0.5.")
    return number


def parse_flag(value: Any, location: str, field_name: str) -> bool:
    text = str(value or "").strip().lower()
    if text in ("", "unspecified"):
        return False
    return BOOLEAN_LITERALS[text] if text in BOOLEAN_LITERALS else parse_number(value, location, field_name) != 0


def parse_class_name(value: Any, location: str, field_name: str) -> str:
    """Return `value` as a non-empty class name, stripped and in Unicode normalization form C."""
    name = str(value).strip() if isinstance(value, str | int | float) else ""
    if not name:
        raise InputError(f"{location}: {field_name} is missing. Add the class name, or remove the object.")
    return unicodedata.normalize("NFC", name)

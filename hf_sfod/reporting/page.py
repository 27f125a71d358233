"""The data model of the report, and its rendering to HTML. Every string is escaped."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_sfod.utils.text import to_single_line

MODEL_COLORS = {"Source": "#d9822b", "Adapted": "#1f66c1", "Trained": "#1f66c1"}
# The end of the <title> element in every version of the report.
_TITLE_SUFFIX = " · hf-sfod report</title>".encode()
_MAX_HEAD_BYTES = 4096


@dataclass
class Panel:
    """An embedded chart or image."""

    caption: str
    media_type: str
    content: bytes

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


@dataclass
class Bar:
    text: str
    length: float  # a fraction of the available width


@dataclass
class Figure:
    """Panels or rows of bars. `description` explains how to interpret them, or why there are none."""

    title: str
    description: str
    panels: list[Panel] = field(default_factory=list)
    bar_rows: list[tuple[str, dict[str, Bar]]] = field(default_factory=list)  # a row's name, and its bars by model
    legend: dict[str, str] = field(default_factory=dict)  # colors by series name
    layout: Literal["cell", "row", "small_multiples"] = "cell"


@dataclass
class Section:
    title: str
    description: str  # states which images the section covers
    figures: list[Figure]


@dataclass
class Summary:
    level: Literal["info", "success", "warning"]
    message: str
    findings: list[str]
    metrics: dict[str, str]
    properties: dict[str, str]

    def add_warning(self, message: str) -> None:
        """Make `message` the main message, and move the current one to the findings."""
        self.findings.insert(0, self.message)
        self.level, self.message = "warning", message


def render_page(title: str, summary: Summary, sections: list[Section]) -> str:
    environment = Environment(
        loader=PackageLoader("hf_sfod.reporting"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["to_single_line"] = to_single_line
    return environment.get_template("page.html").render(title=title, summary=summary, sections=sections)


def is_report_file(path: Path) -> bool:
    """Whether `path` is a page from `render_page`. This identifies reports that no manifest lists."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_MAX_HEAD_BYTES)
    return head.startswith(b"<!doctype html>") and _TITLE_SUFFIX in head

"""`run.json`: the record of a finished run, and the names of the other files in a run directory."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from hf_sfod.errors import InputError

RECORD_FILE = "run.json"
LOG_FILE = "log.jsonl"
REPORT_FILE = "report.html"
SOURCE_MODEL_DIRECTORY = "source_model"
RECORD_VERSION = 2

# "stopped": a guarded run rolled back to its last healthy weights. "skipped": the method did not train.
HealthStatus = Literal["healthy", "unhealthy", "stopped", "skipped"]


@dataclass
class Verdict:
    """The result of the health checks. Code reads `status`; `summary` and `findings` are for display."""

    healthy: bool
    summary: str
    findings: list[str]
    status: HealthStatus


@dataclass
class RunRecord:
    """The options, inputs and results of a run. Local paths are absolute, and scores are fractions."""

    kind: Literal["train", "adapt", "convert"]
    run_id: str | None = None  # random, and the same after a resume; None in format version 1
    method: str | None = None
    method_summary: str = ""
    citation: str = ""
    method_options: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    data_options: dict[str, Any] = field(default_factory=dict)
    architecture: str | None = None
    transformers_class: str | None = None  # such as DetrForObjectDetection; None for Faster R-CNN
    image_size: int | None = None
    class_names: list[str] = field(default_factory=list)
    source_model: str | None = None
    model_digest: str | None = None  # of the initial weights
    dataset: str | None = None
    split: str | None = None
    images: int | None = None  # the image count of one epoch; None for a stream that was not counted
    data_digest: str | None = None  # of the file names and any labels
    eval_dataset: str | None = None
    eval_split: str | None = None
    eval_overlap_count: int | None = None  # the number of evaluation images that are also training images
    source_scores: dict[str, Any] | None = None
    scores: dict[str, Any] | None = None
    verdict: Verdict | None = None
    steps: int | None = None
    skipped_steps: int = 0
    unreadable_images: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Build a record from the keys of `run.json` in any format version. Unknown keys are ignored."""
        arguments = {entry.name: values[entry.name] for entry in fields(cls) if entry.name in values}
        if verdict := arguments.get("verdict"):
            arguments["verdict"] = _parse_verdict(verdict)
        return cls(**arguments)

    def to_json(self) -> str:
        return json.dumps({"format_version": RECORD_VERSION, **asdict(self)}, indent=2, default=str)


def _parse_verdict(values: dict[str, Any]) -> Verdict:
    is_healthy, summary = values["healthy"], values.get("summary", "")
    status: HealthStatus | None = values.get("status")
    if status is None:  # format version 1 stored the status only as the first word of the summary
        if is_healthy:
            status = "healthy" if summary.startswith("Healthy") else "skipped"
        else:
            status = "stopped" if summary.startswith("Stopped") else "unhealthy"
    return Verdict(is_healthy, summary, values.get("findings", []), status)


def load_run_record(run_directory: Path) -> RunRecord:
    """Read `run.json` in the current or an older format version."""
    path = run_directory / RECORD_FILE
    if not path.is_file():
        raise InputError(
            f"{run_directory}: there is no {RECORD_FILE}. Give the --output_dir of a finished train or adapt."
        )
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Copy the run directory again.") from error
    if not isinstance(values, dict) or not isinstance(values.get("format_version"), int) or "kind" not in values:
        raise InputError(f"{path}: hf_sfod did not write this file. Give the --output_dir of a finished run.")
    if values["format_version"] > RECORD_VERSION:
        raise InputError(f"{path}: format_version {values['format_version']} needs a newer hf_sfod. Upgrade it.")
    return RunRecord.from_dict(values)

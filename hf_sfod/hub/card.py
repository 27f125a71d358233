"""The model card, rendered from a `RunRecord` with `templates/model_card.md.jinja`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_sfod.evaluation.scores import METRIC_TITLES, format_ap_title, format_percent
from hf_sfod.run_record import RunRecord, Verdict
from hf_sfod.utils.files import write_bytes_atomically
from hf_sfod.utils.text import (
    escape_markdown,
    format_code_block,
    format_model_id_line,
    get_basename,
    get_public_name,
    is_hub_id,
    strip_directories,
    to_single_line,
)
from hf_sfod.version import __version__

LIBRARIES = ("torch", "torchvision", "transformers", "timm", "accelerate", "datasets")
# Options for output locations and Hub credentials do not describe the model.
PRIVATE_OPTION_PATTERN = re.compile(r"_dir$|^hub_|_to_hub$|token|^resume_from_checkpoint$")
COCO_SUMMARY_TITLES = {"map_75": "AP75", "map": "AP50:95"}


@dataclass(frozen=True)
class ScoreTable:
    metric_title: str
    header: list[str]
    rows: list[list[str]]


def write_model_card(output_dir: str | Path, run: RunRecord | Mapping[str, Any], repo_id: str | None = None) -> Path:
    """Write `README.md` into `output_dir`, and return its path. The card contains no local path.

    Args:
        run: A `RunRecord`, or a dict with `kind` (`train`, `adapt` or `convert`) and any of `method`,
            `method_summary`, `citation`, `method_options`, `options`, `architecture`, `image_size`, `class_names`,
            `source_model`, `dataset`, `split`, `images`, `steps`, `eval_dataset`, `eval_split`, `source_scores`,
            `scores`, `eval_overlap_count` and `verdict`.
        repo_id: The Hub id that the usage snippet loads. By default it loads the working directory.
    """
    record = run if isinstance(run, RunRecord) else _parse_record(run)
    name = get_basename(repo_id or str(Path(output_dir).resolve()))
    path = Path(output_dir) / "README.md"
    write_bytes_atomically(path, render_model_card(record, name, repo_id).encode())
    return path


def render_model_card(record: RunRecord, name: str, repo_id: str | None = None) -> str:
    """Return the text of a card with the title `name`."""
    model_properties = {
        "Architecture": _format_option(record.architecture or ""),
        "Image size (short side)": record.image_size,
        "Classes": ", ".join(record.class_names),
        "Source model": _format_origin(record.source_model, "model"),
    }
    data_properties = {
        "Dataset": _format_origin(record.dataset, "dataset"),
        "Split": record.split,
        "Images": record.images,
        "Steps": record.steps,
    }
    environment = Environment(
        loader=PackageLoader("hf_sfod.hub"), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        escape_markdown=escape_markdown, format_code_block=format_code_block, format_table=_format_table
    )
    return environment.get_template("model_card.md.jinja").render(
        record=record,
        name=name,
        metadata=_build_metadata(record, name).to_yaml(),
        model_id_line=format_model_id_line(repo_id),
        model_rows=_build_property_rows(model_properties),
        method_option_rows=_build_option_rows(record.method_options),
        data_rows=_build_property_rows(data_properties),
        eval_dataset=_format_origin(record.eval_dataset, "dataset"),
        score_table=_build_score_table(record),
        verdict=_sanitize_verdict(record),
        option_rows=_build_option_rows(record.options),
        version_rows=[("hf_sfod", __version__), *((library, version(library)) for library in LIBRARIES)],
    )


def _parse_record(values: Mapping[str, Any]) -> RunRecord:
    """Build a record from a dict in which every key except `kind` may be missing or None."""
    values = {key: value for key, value in values.items() if value is not None}
    if verdict := values.pop("verdict", None):
        values["verdict"] = {"healthy": False} | {key: value for key, value in verdict.items() if value is not None}
    return RunRecord.from_dict(values)


def _get_hub_id(source: str | None, repo_type: str) -> str | None:
    return source if source and is_hub_id(source, repo_type) else None


def _format_origin(source: str | None, repo_type: str) -> str | None:
    """Return a Hub id unchanged, and a local path as `basename (local)`."""
    if not source:
        return None
    return _get_hub_id(source, repo_type) or f"{get_basename(source)} (local)"


def _build_metadata(record: RunRecord, name: str) -> ModelCardData:
    tags = ["hf_sfod", to_single_line(record.architecture or "") if record.transformers_class else "faster-rcnn"]
    if record.kind == "adapt":
        tags.append("source-free-domain-adaptation")
        if record.method:
            tags.append(to_single_line(record.method))
    dataset_id = _get_hub_id(record.dataset, "dataset")
    eval_results = _build_eval_results(record)
    return ModelCardData(
        pipeline_tag="object-detection",
        library_name="transformers",
        tags=tags,
        base_model=_get_hub_id(record.source_model, "model"),
        datasets=[dataset_id] if dataset_id else None,
        model_name=name if eval_results else None,
        eval_results=eval_results or None,
    )


def _get_summary_titles(scores: Mapping[str, Any]) -> dict[str, str]:
    """Return the title of each mean AP in `scores`, by its key."""
    titles = {"map_50": format_ap_title(scores), **COCO_SUMMARY_TITLES}
    return {key: title for key, title in titles.items() if key in scores}


def _build_eval_results(record: RunRecord) -> list[EvalResult]:
    """Return the scores for the metadata, which cannot carry a caveat, unless they include labeled training images."""
    scores = record.scores
    if not scores or (record.kind == "train" and record.eval_overlap_count):
        return []
    return [
        EvalResult(
            task_type="object-detection",
            dataset_type=_get_hub_id(record.eval_dataset, "dataset") or "local",
            dataset_name=_format_origin(record.eval_dataset, "dataset") or "local",
            dataset_split=to_single_line(record.eval_split) if record.eval_split else None,
            metric_type=key,
            metric_name=f"{title} ({METRIC_TITLES[scores['metric']]})",
            metric_value=round(float(scores[key]), 4),
        )
        for key, title in _get_summary_titles(scores).items()
    ]


def _format_table(rows: Sequence[Sequence[object]], header: Sequence[str]) -> str:
    escaped_rows = [[escape_markdown(cell) for cell in row] for row in rows]
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *escaped_rows])


def _build_property_rows(properties: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in properties.items() if value not in (None, "")]


def _format_option(value: Any) -> str:
    """Format an option's value, with each local path reduced to its basename."""
    if isinstance(value, Mapping):
        return ", ".join(f"{_format_option(key)}={_format_option(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_option, value))
    text = str(value)
    return get_public_name(text) if re.search(r"[/\\]", text) else text


def _build_option_rows(options: Mapping[str, Any]) -> list[tuple[str, object]]:
    public_options = {
        name: _format_option(value)
        for name, value in options.items()
        if value is not None and not PRIVATE_OPTION_PATTERN.search(name)
    }
    return _build_property_rows(public_options)


def _format_score(score: float | None) -> str:
    return "" if score is None else format_percent(score)


def _build_score_table(record: RunRecord) -> ScoreTable | None:
    """Return AP per class and mean AP, with one column for each model that was scored."""
    all_columns = {"Source model": record.source_scores, "This model": record.scores}
    columns = {title: scores for title, scores in all_columns.items() if scores}
    if not columns:
        return None
    model_scores = list(columns.values())
    class_names = dict.fromkeys(name for scores in model_scores for name in scores["per_class"])
    rows = [[name, *(_format_score(scores["per_class"].get(name)) for scores in model_scores)] for name in class_names]
    for key, title in _get_summary_titles(model_scores[0]).items():
        rows.append([f"Mean {title}", *(_format_score(scores.get(key)) for scores in model_scores)])
    metric_title = f"{METRIC_TITLES[model_scores[0]['metric']]} {format_ap_title(model_scores[0])}"
    return ScoreTable(metric_title, ["Class", *columns], rows)


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings and paths in nested dicts, lists and tuples."""
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, Mapping):
        yield from _iterate_strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_strings(item)


def _sanitize_verdict(record: RunRecord) -> Verdict | None:
    """Return the verdict with the directories removed from its messages."""
    if not (verdict := record.verdict):
        return None
    path_fields = [record.source_model, record.dataset, record.eval_dataset, record.options, record.method_options]
    candidate_paths = list(_iterate_strings(path_fields))
    return replace(
        verdict,
        summary=strip_directories(verdict.summary, candidate_paths),
        findings=[strip_directories(finding, candidate_paths) for finding in verdict.findings],
    )

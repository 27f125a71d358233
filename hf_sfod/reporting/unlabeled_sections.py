"""The sections that need no labels: detection counts, score distributions and training curves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hf_sfod.evaluation.health import DETECTION_SCORE_THRESHOLD, count_detections
from hf_sfod.reporting import charts
from hf_sfod.reporting.comparison import ModelResults, concatenate_scores
from hf_sfod.reporting.page import Figure, Section
from hf_sfod.reporting.run_artifacts import RunArtifacts

MAX_LINES = len(charts.PALETTE) - 1  # one color is reserved for the total
LOW_CONFIDENCE_TITLES = {"mined": "mined proposals (LPLD)", "soft_proposals": "soft-labeled proposals (LPU)"}


def build_detections_section(
    results: Mapping[str, ModelResults], class_names: Sequence[str], sample_description: str
) -> Section:
    title = "Counts and scores"
    scores = {model_name: concatenate_scores(result.detections) for model_name, result in results.items()}
    if not any(len(model_scores) for model_scores in scores.values()):
        return Section(title, f"There is no detection at any score on {sample_description}.", [])

    counts = {
        model_name: count_detections(result.detections, DETECTION_SCORE_THRESHOLD, len(class_names))
        for model_name, result in results.items()
    }
    count_figure = charts.build_bar_figure(
        "Detections per class",
        f"Boxes that score above {DETECTION_SCORE_THRESHOLD}. "
        "If a count falls to zero or multiplies, inspect the example images.",
        [
            (class_name, {model_name: class_counts[label] for model_name, class_counts in counts.items()})
            for label, class_name in enumerate(class_names)
        ],
        "{:,}".format,
    )
    score_figure = Figure(
        "Score distribution",
        "A shift to the right means higher confidence, which does not imply higher accuracy.",
        [charts.plot_histogram(scores, xlabel="score", ylabel="detections")],
        legend=charts.assign_colors(scores),
    )
    return Section(title, f"On {sample_description}.", [count_figure, score_figure])


def extract_log_lines(
    entries: Sequence[Mapping[str, Any]], prefix: str, total_name: str
) -> dict[str, tuple[list, list]]:
    """Return `(steps, values)` for the `MAX_LINES` largest log metrics whose keys start with `prefix`.

    If there are several, the first line, `total_name`, is the sum of all metrics with that prefix.
    """
    steps = [entry["step"] for entry in entries]
    step_metrics = [
        {key.removeprefix(prefix): value for key, value in entry.items() if key.startswith(prefix)} for entry in entries
    ]
    metric_sums: Counter[str] = Counter()
    for metrics in step_metrics:
        metric_sums.update(metrics)

    lines = {}
    if len(metric_sums) > 1:
        lines[total_name] = (steps, [sum(metrics.values()) for metrics in step_metrics])
    for name, _ in metric_sums.most_common(MAX_LINES):
        lines[name] = (steps, [metrics.get(name, 0) for metrics in step_metrics])
    return lines


def build_training_section(run: RunArtifacts) -> Section:
    entries = [entry for entry in run.log if "loss" in entry]
    if not entries:
        cause = "The log has no training step" if run.record.steps else "This run took no training steps"
        return Section("Training", f"{cause}, so there are no losses or pseudo-labels to show.", [])

    steps = [entry["step"] for entry in entries]
    pseudo_label_lines = extract_log_lines(entries, "pseudo_labels/", "all classes")
    low_confidence_lines = {
        title: (steps, [entry.get(key, 0) for entry in entries])
        for key, title in LOW_CONFIDENCE_TITLES.items()
        if any(key in entry for entry in entries)
    }
    chart_specs = [
        (
            "Pseudo-labels",
            "The teacher's boxes that the student was trained on. A fall to zero or unbounded growth is a failure.",
            pseudo_label_lines,
        ),
        (
            "Losses",
            "A sustained rise means unstable training, but a low loss does not imply a better model.",
            extract_log_lines(entries, "loss/", "all terms"),
        ),
        (
            "Low-confidence labels",
            "The low-confidence proposals that the method also trains on. At zero it reduces to a mean teacher.",
            low_confidence_lines,
        ),
    ]
    figures = [
        charts.build_line_figure(title, description, lines, xlabel="step", ylabel="per image")
        for title, description, lines in chart_specs
        if lines
    ]
    description = "From the run's log. Each point is a mean over the images since the previous point."
    if pseudo_label_lines and len(run.record.class_names) > MAX_LINES:
        description += f" Only the {MAX_LINES} classes with the most pseudo-labels have separate lines."
    return Section("Training", description, figures)

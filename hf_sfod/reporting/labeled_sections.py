"""The sections that need labels: AP, false negatives, metrics per epoch, and the analyses of the papers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hf_sfod.evaluation.false_negatives import SIZES
from hf_sfod.evaluation.scores import METRIC_TITLES, format_percent
from hf_sfod.reporting import analyses, charts
from hf_sfod.reporting.comparison import ModelResults
from hf_sfod.reporting.page import Figure, Section
from hf_sfod.reporting.run_artifacts import RunArtifacts

CLASS_GROUPS = ("major", "minor")
MAX_CURVES = 24
UNIT_LIMITS = (-0.02, 1.02)  # axis limits with a margin for markers at 0 and 1


def _build_curves_figure(results: Mapping[str, ModelResults], box_counts: Mapping[str, int]) -> Figure:
    """Return the precision-recall curves of the `MAX_CURVES` classes with the most ground-truth boxes."""
    class_names = sorted(box_counts, key=lambda name: -box_counts[name])[:MAX_CURVES]
    axes_settings = {"xlabel": "recall", "ylabel": "precision", "xlim": UNIT_LIMITS, "ylim": UNIT_LIMITS}
    panels = []
    for class_name in class_names:
        lines = {model_name: result.curves[class_name] for model_name, result in results.items()}
        panels.append(charts.plot_lines(lines, class_name, charts.SMALL_SIZE, **axes_settings))
    title = "Precision-recall curves"
    if len(box_counts) > MAX_CURVES:
        title += f", {MAX_CURVES} most frequent classes"
    description = "A curve that extends further right has fewer false negatives; a higher one, fewer false positives."
    return Figure(title, description, panels, legend=charts.assign_colors(results), layout="small_multiples")


def build_accuracy_section(results: Mapping[str, ModelResults], image_count: int) -> Section:
    first_scores = next(iter(results.values())).scores
    box_counts, metric = first_scores["boxes_per_class"], first_scores["metric"]
    rows: list[tuple[str, Mapping[str, float]]] = [
        ("mean over classes", {model_name: result.scores["map_50"] for model_name, result in results.items()})
    ]
    for class_name, box_count in box_counts.items():
        class_aps = {model_name: result.scores["per_class"][class_name] for model_name, result in results.items()}
        rows.append((f"{class_name} ({box_count:,})", class_aps))
    ap_figure = charts.build_bar_figure(
        "AP per class",
        "Higher is better. The AP of a class with few ground-truth boxes (in parentheses) has high variance.",
        rows,
        format_percent,
        max_value=1,
    )
    ap_figure.layout = "row"
    description = (
        f"{METRIC_TITLES[metric]} AP at IoU 0.5 on all {image_count:,} images, "
        f"as from hf-sfod evaluate --metric {metric}."
    )
    return Section("Accuracy", description, [ap_figure, _build_curves_figure(results, box_counts)])


def _build_rates_figure(
    title: str, description: str, rates_by_model: Mapping[str, Any], groups: Iterable[str]
) -> Figure:
    """Return a bar chart of false-negative rates. A group without objects, whose rate is None, has no row."""
    rows: list[tuple[str, Mapping[str, float]]] = []
    for group in groups:
        group_rates = {model_name: rates[group] for model_name, rates in rates_by_model.items()}
        if None not in group_rates.values():
            rows.append((group, group_rates))
    return charts.build_bar_figure(title, description, rows, "{:.1%}".format, max_value=1)


def build_false_negatives_section(results: Mapping[str, ModelResults], image_count: int) -> Section:
    rates_by_model = {model_name: result.scores["false_negative_rate"] for model_name, result in results.items()}
    first_rates = next(iter(rates_by_model.values()))
    group_members = "; ".join(
        f"{group}: {', '.join(first_rates[f'{group}_classes'])}"
        for group in CLASS_GROUPS
        if first_rates[group] is not None
    )
    figures = [
        _build_rates_figure(
            "False-negative rate by size",
            "Lower is better. Small is an area under 32² pixels, and medium under 96².",
            rates_by_model,
            ("all", *SIZES),
        ),
        _build_rates_figure(
            "False-negative rate by class group",
            f"Pseudo-labels favor frequent classes, so check that the rare ones improved too ({group_members}).",
            rates_by_model,
            CLASS_GROUPS,
        ),
        _build_rates_figure(
            "False-negative rate by class",
            "A high rate marks a class that the model rarely detects.",
            {model_name: rates["per_class"] for model_name, rates in rates_by_model.items()},
            first_rates["per_class"],
        ),
    ]
    description = (
        f"The fraction of objects that match no detection with a score of at least {first_rates['score_threshold']}, "
        f"on all {image_count:,} images."
    )
    return Section("False negatives", description, figures)


def extract_rates_by_epoch(entries: Sequence[Mapping[str, Any]], groups: Iterable[str]) -> dict[str, tuple[list, list]]:
    """Return `(epochs, false-negative rates in percent)` for each group, from log entries that have `scores`."""
    epochs = [entry["epoch"] for entry in entries]
    epoch_rates = [entry["scores"]["false_negative_rate"] for entry in entries]
    return {
        group: (epochs, [100 * rates[group] for rates in epoch_rates])
        for group in groups
        if epoch_rates[0][group] is not None
    }


def build_epochs_section(run: RunArtifacts) -> Section:
    title = "Metrics per epoch"
    entries = [entry for entry in run.log if "scores" in entry]
    if not run.record.steps:
        return Section(title, "This run took no training steps, so it has no epochs.", [])
    if not entries:
        return Section(title, "The log has no scores per epoch. Only a run with --eval_dataset_name records them.", [])

    epochs = [entry["epoch"] for entry in entries]
    mean_aps = [100 * entry["eval/map_50"] for entry in entries]
    figures = [
        charts.build_line_figure(
            "AP by epoch",
            "An early peak followed by a decline means that the run had too many steps.",
            {"mean over classes": (epochs, mean_aps)},
            xlabel="epoch",
            ylabel="AP50",
        )
    ]
    for grouping_name, groups in (("class group", CLASS_GROUPS), ("size", SIZES)):
        figure = charts.build_line_figure(
            f"False-negative rate by epoch and {grouping_name}",
            "A rising line means that the model learns to classify objects as background.",
            extract_rates_by_epoch(entries, ("all", *groups)),
            xlabel="epoch",
            ylabel="false-negative rate (%)",
        )
        figures.append(figure)
    description = "From the run's log, on its --eval_dataset_name. The last point is the saved model."
    return Section(title, description, figures)


def build_analyses_section(measurements: Mapping[str, analyses.Measurements], sample_description: str) -> Section:
    proposal_figure = Figure(
        "Proposals: confidence against IoU (LPLD)",
        "Darker cells contain more proposals. The top left are objects classified as background, "
        "the top right are true positives, and the bottom right are false positives.",
        charts.plot_densities(
            {model_name: values.proposals for model_name, values in measurements.items()},
            xlabel="top class probability",
            ylabel="max IoU with ground truth",
        ),
        layout="row" if len(measurements) > 1 else "cell",
    )
    distance_figure = charts.build_line_figure(
        "IoU against teacher-student feature distance (LPLD)",
        "LPLD weights each mined proposal by this distance, which favors real objects if the line rises. "
        "A run saves no student, so each model processes both the weakly and the strongly augmented image.",
        {name: analyses.compute_iou_by_distance(values.mined_proposals) for name, values in measurements.items()},
        xlabel="feature distance, 1 − cosine",
        ylabel="mean IoU with ground truth",
    )
    assignment_figure = charts.build_line_figure(
        "Label assignment by pseudo-label confidence (LPU)",
        "The fraction of the proposals matched to a pseudo-label that also match a ground-truth box of its class. "
        "Where it is low, hard labels would be wrong.",
        {name: analyses.compute_accuracy_by_score(values.assignments) for name, values in measurements.items()},
        xlabel="pseudo-label score",
        ylabel="fraction assigned correctly",
        xlim=UNIT_LIMITS,
        ylim=UNIT_LIMITS,
    )
    shift_figure = charts.build_line_figure(
        "Class probability of shifted boxes (LPU)",
        "Each ground-truth box is shifted horizontally in ten steps. "
        "A flatter line means that classification is less sensitive to localization error.",
        {
            model_name: (analyses.SHIFT_IOUS, values.shifted_box_scores.mean(0))
            for model_name, values in measurements.items()
            if len(values.shifted_box_scores)
        },
        xlabel="IoU with ground truth",
        ylabel="mean top class probability",
        xlim=(1.01, 0.49),
        ylim=UNIT_LIMITS,
    )
    figures = [proposal_figure, distance_figure, assignment_figure, shift_figure]
    return Section("Analyses from the papers", f"On {sample_description}.", figures)

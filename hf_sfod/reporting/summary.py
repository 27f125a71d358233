"""The header of the report: the verdict, the main metrics and the run's properties."""

from collections.abc import Mapping

import numpy as np

from hf_sfod.evaluation.health import DETECTION_SCORE_THRESHOLD
from hf_sfod.evaluation.inference import filter_by_score
from hf_sfod.evaluation.scores import format_percent
from hf_sfod.models import Detector
from hf_sfod.reporting.comparison import ModelResults
from hf_sfod.reporting.dataset import ReportDataset
from hf_sfod.reporting.page import Summary
from hf_sfod.run_record import RunRecord

Models = Mapping[str, Detector]


def _format_model_metrics(result: ModelResults, ap_title: str) -> dict[str, str]:
    metrics = {}
    if result.scores:
        metrics[ap_title] = format_percent(result.scores["map_50"])
        metrics["False-negative rate"] = f"{result.scores['false_negative_rate']['all']:.1%}"
    box_counts = np.array([len(filter_by_score(image, DETECTION_SCORE_THRESHOLD).boxes) for image in result.detections])
    metrics[f"Boxes above {DETECTION_SCORE_THRESHOLD} per image"] = f"{box_counts.mean():.2f}"
    metrics["Images with no such box"] = f"{(box_counts == 0).mean():.0%}"
    return metrics


def _format_metrics(results: Mapping[str, ModelResults], ap_title: str) -> dict[str, str]:
    """Return each metric as `source → final`, by its title."""
    model_metrics = [_format_model_metrics(result, ap_title) for result in results.values()]
    return {title: " → ".join(metrics[title] for metrics in model_metrics) for title in model_metrics[0]}


def _format_properties(record: RunRecord, models: Models, dataset: ReportDataset) -> dict[str, str]:
    image_sizes = dict.fromkeys(str(model.config.image_size) for model in models.values())
    skipped_suffix = f" ({record.skipped_steps:,} skipped)" if record.skipped_steps else ""
    properties = {
        "Models": " → ".join(models).lower(),
        "Method": record.method or "unknown",
        "Detector": f"{record.architecture} at {' → '.join(image_sizes)} pixels",
        "Steps": f"{record.steps or 0:,}{skipped_suffix}",
        "Images on this page": f"{dataset.title} ({'with' if dataset.evaluator else 'without'} labels)",
    }
    if record.unreadable_images:
        properties["Unreadable in training"] = f"{len(record.unreadable_images):,}, listed in run.json"
    return properties


def _add_health_verdict(summary: Summary, record: RunRecord) -> None:
    if not (verdict := record.verdict):
        return
    summary.level = "success" if verdict.status in ("healthy", "skipped") else "warning"
    # The stored summary of an unhealthy run advises running `hf-sfod report`, which is redundant here.
    is_unhealthy = verdict.status == "unhealthy"
    summary.message = "Unhealthy: the model failed a health check." if is_unhealthy else verdict.summary
    summary.findings += verdict.findings


def _add_ap_comparison(summary: Summary, source: ModelResults, final: ModelResults) -> None:
    before, after = format_percent(source.scores["map_50"]), format_percent(final.scores["map_50"])
    if float(after) < float(before):
        # The health checks use no labels, so they can pass a model that is less accurate.
        summary.add_warning(f"Worse than the source model on these labels: AP50 fell from {before} to {after}.")
    elif before == after:
        summary.findings.append(f"On these labels, AP50 stayed at {after}.")
    else:
        summary.findings.append(f"On these labels, AP50 rose from {before} to {after}.")


def _add_training_overlap(
    summary: Summary, record: RunRecord, training_image_count: int | None, image_count: int | None
) -> None:
    if training_image_count is None:
        if record.kind == "train":
            summary.findings.append(
                "The run's training dataset is unavailable, so it is unknown whether these are held-out images."
            )
        return
    if training_image_count == 0:
        return
    overlap = f"{training_image_count:,} of these {image_count:,} images"
    if record.kind == "train":
        summary.add_warning(
            f"{overlap} are training images, so the scores overestimate accuracy on new images. "
            "Pass held-out images as --dataset_name or --split."
        )
    else:
        summary.findings.append(f"{overlap} are training images: the run adapted on them, without their labels.")


def build_summary(
    record: RunRecord,
    models: Models,
    dataset: ReportDataset,
    results: Mapping[str, ModelResults],
    training_image_count: int | None,
) -> Summary:
    """Return the header. `training_image_count` labeled images were trained on; it is None if that is unknown."""
    has_training_labels = record.kind == "train" and bool(training_image_count)
    summary = Summary(
        level="info",
        message="Trained on labels. Only an adaptation has health checks.",
        findings=[],
        metrics=_format_metrics(results, "AP50, with training images" if has_training_labels else "AP50"),
        properties=_format_properties(record, models, dataset),
    )
    _add_health_verdict(summary, record)
    if dataset.evaluator is None:
        summary.findings.append("This page used no labels. For AP and false negatives, pass a labeled --dataset_name.")
        return summary
    if len(results) > 1:
        _add_ap_comparison(summary, *results.values())
    _add_training_overlap(summary, record, training_image_count, dataset.image_count)
    return summary

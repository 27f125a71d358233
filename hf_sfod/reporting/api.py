"""`report`: run the models, build the sections and write `report.html`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hf_sfod.data.loading import Source
from hf_sfod.errors import InputError, import_extra
from hf_sfod.models import Detector
from hf_sfod.models.loading import ModelSource
from hf_sfod.reporting.analyses import analyze_model, build_mining_method
from hf_sfod.reporting.comparison import ModelResults, run_model
from hf_sfod.reporting.dataset import ReportDataset, count_training_images, load_report_dataset, sample_indices
from hf_sfod.reporting.examples import build_examples_section
from hf_sfod.reporting.labeled_sections import (
    build_accuracy_section,
    build_analyses_section,
    build_epochs_section,
    build_false_negatives_section,
)
from hf_sfod.reporting.page import Section, is_report_file, render_page
from hf_sfod.reporting.run_artifacts import RunArtifacts, load_models, load_run_artifacts
from hf_sfod.reporting.summary import build_summary
from hf_sfod.reporting.unlabeled_sections import build_detections_section, build_training_section
from hf_sfod.run_record import REPORT_FILE
from hf_sfod.utils.distributed import get_inference_context, is_global_main_process, run_on_main_process
from hf_sfod.utils.manifest import read_manifest
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory

MAX_IMAGES = 500
MAX_ANALYZED_IMAGES = 100

Models = Mapping[str, Detector]


def _describe_sample(sample_size: int, image_count: int | None) -> str:
    if sample_size == image_count:
        return f"all {image_count:,} images"
    population = f"of the {image_count:,} images" if image_count else "images of the stream"
    return f"a seeded sample of {sample_size:,} {population}"


def _run_analyses(run: RunArtifacts, models: Models, dataset: ReportDataset) -> Section:
    assert dataset.evaluator is not None
    subsample = sample_indices(len(dataset.sampled_indices), MAX_ANALYZED_IMAGES)
    row_indices = [dataset.sampled_indices[index] for index in subsample]
    references = [dataset.evaluator.references[index] for index in row_indices]
    method = build_mining_method(run.record)
    measurements = {
        name: analyze_model(model, dataset.select_rows(row_indices), references, method)
        for name, model in models.items()
    }
    return build_analyses_section(measurements, _describe_sample(len(row_indices), dataset.image_count))


def _render_report(
    run: RunArtifacts, models: Models, dataset: ReportDataset, results: Mapping[str, ModelResults]
) -> str:
    class_names = run.record.class_names
    sample_description = _describe_sample(len(dataset.sampled_indices), dataset.image_count)
    sections = [
        build_examples_section(dataset, results, class_names),
        build_detections_section(results, class_names, sample_description),
        build_training_section(run),
    ]
    training_image_count = None
    if dataset.evaluator:
        image_count = len(dataset.evaluator.references)
        training_image_count = count_training_images(run.record, dataset)
        sections += [
            build_accuracy_section(results, image_count),
            build_false_negatives_section(results, image_count),
            build_epochs_section(run),
            _run_analyses(run, models, dataset),
        ]
    elif any("scores" in entry for entry in run.log):
        sections.append(build_epochs_section(run))
    summary = build_summary(run.record, models, dataset, results, training_image_count)
    return render_page(run.directory.resolve().name, summary, sections)


def _register_existing_report(output: OutputDirectory) -> None:
    """Mark an existing `report.html` as replaceable, or raise `InputError` unless it is an unmodified report."""
    path = output.path / REPORT_FILE
    if not path.exists(follow_symlinks=False):
        return
    entry = read_manifest(output.path).get(REPORT_FILE)
    is_replaceable = entry.matches_file(path) if entry else is_report_file(path)
    if not is_replaceable:
        raise InputError(
            f"{path}: `hf-sfod report` did not write this content, so it is never replaced. Move or rename the file."
        )
    output.register_files([REPORT_FILE], "report")


def _check_destination(run_directory: Path) -> None:
    with open_output_directory(run_directory, overwrite=True) as output:
        _register_existing_report(output)


def _write_report(run_directory: Path, page: str) -> None:
    with open_output_directory(run_directory, overwrite=True) as output:
        _register_existing_report(output)
        with output.stage_files("report") as staging_directory:
            (staging_directory / REPORT_FILE).write_text(page, encoding="utf-8")


def report(
    run_dir: str | Path,
    dataset: Source | None = None,
    *,
    split: str | None = None,
    source_model: ModelSource | None = None,
    max_images: int = MAX_IMAGES,
    device: str | torch.device | None = None,
    **data_options: Any,
) -> Path:
    """Write `report.html` into the directory of a finished run, and return its path.

    Args:
        dataset: the images to report on, with or without labels. By default the run's evaluation dataset, else its
            training images.
        source_model: the run's source model, if it is no longer at the path in `run.json`.
        max_images: the sample size for example images, counts and analyses. AP covers the entire split.
        device: such as "cpu" or "cuda:1". By default a GPU if there is one.
        data_options: fields of `DataOptions`, which override those of the run.
    """
    if max_images < 1:
        raise InputError(f"--max_images is {max_images}, but must be at least 1.")
    import_extra("matplotlib", "report")  # fail before inference
    run = load_run_artifacts(Path(run_dir).expanduser())
    report_path = run.directory / REPORT_FILE
    context = get_inference_context(device)
    if context.num_processes == 1 and not is_global_main_process():
        return report_path  # called from the user's distributed job, where rank 0 writes the report
    run_on_main_process(context, lambda: _check_destination(run.directory))

    models = load_models(run, source_model, context.device)
    report_dataset = load_report_dataset(run.record, dataset, split, data_options, max_images)
    metric = run.record.options["metric"]
    results = {name: run_model(model, report_dataset, metric, context) for name, model in models.items()}
    run_on_main_process(
        context, lambda: _write_report(run.directory, _render_report(run, models, report_dataset, results))
    )
    return report_path

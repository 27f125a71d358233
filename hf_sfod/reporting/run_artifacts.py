"""Load the record, the log and the models of a finished run."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hf_sfod.errors import InputError
from hf_sfod.evaluation.inference import load_detector
from hf_sfod.models import Detector, load_model
from hf_sfod.models.loading import ModelSource
from hf_sfod.run_record import LOG_FILE, SOURCE_MODEL_DIRECTORY, RunRecord, load_run_record

logger = logging.getLogger(__name__)


@dataclass
class RunArtifacts:
    directory: Path
    record: RunRecord
    log: list[dict[str, Any]]  # the entries of log.jsonl


def _read_log(path: Path) -> list[dict[str, Any]]:
    """Return the log's entries. Training continues if it cannot write the log, so it may be missing or truncated."""
    if not path.is_file():
        return []
    entries = []
    for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            entries.append(json.loads(line))
        except ValueError:
            logger.warning("%s, line %d: not valid JSON, so the charts omit it.", path, line_number)
    return entries


def load_run_artifacts(directory: Path) -> RunArtifacts:
    return RunArtifacts(directory, load_run_record(directory), _read_log(directory / LOG_FILE))


def _load_recorded_source_model(run: RunArtifacts) -> Detector | None:
    source = run.record.source_model
    if source is None:
        return None
    # An in-memory source model was saved inside the run directory, which may have been moved since.
    saved_copy = run.directory / SOURCE_MODEL_DIRECTORY
    is_saved_copy = Path(source).name == SOURCE_MODEL_DIRECTORY and saved_copy.is_dir()
    try:
        if is_saved_copy:
            return load_model(saved_copy)
        return load_model(source, revision=run.record.options.get("model_revision"))
    except InputError as error:
        raise InputError(
            f"{source}: the run's source model can no longer be loaded. Pass its directory as --source_model."
        ) from error


def load_models(run: RunArtifacts, source_model: ModelSource | None, device: torch.device) -> dict[str, Detector]:
    """Return the source model, if it is comparable, and then the run's model, by their titles in the report."""
    is_adaptation = run.record.kind == "adapt"
    final_model = load_detector(run.directory, device)
    models = {"Adapted" if is_adaptation else "Trained": final_model}
    source = _load_recorded_source_model(run) if source_model is None else load_model(source_model)
    if source is None or source.config.converted_from == "msra":  # an ImageNet backbone detects nothing
        return models
    # The source scores of a run are measured at its image size. Faster R-CNN is compared at the size that it stores.
    image_size = run.record.options.get("image_size") if run.record.transformers_class else None
    class_names = final_model.config.class_names
    if source.config.class_names == class_names:
        return {"Source": load_detector(source, device, image_size=image_size), **models}
    if run.record.options.get("class_names") and set(class_names) <= set(source.config.class_names):
        return {"Source": load_detector(source, device, class_names=class_names, image_size=image_size), **models}
    # Supervised training may replace the classes of its initial model. Adaptation only selects among them.
    if is_adaptation or source_model is not None:
        raise InputError(
            f"{source.name_or_path or 'the source model'}: its classes are not those of {run.directory}. "
            "Pass the model that the run started from as --source_model."
        )
    return models

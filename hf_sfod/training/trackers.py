"""The experiment trackers of `--report_to`."""

import os
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers

from hf_sfod.errors import InputError

DEFAULT_PROJECT_NAME = "hf_sfod"
LOGGING_DIRECTORY = "logs"
# Accelerate always passes a project name, which would override these environment variables.
_PROJECT_VARIABLES = {
    "wandb": "WANDB_PROJECT",
    "trackio": "TRACKIO_PROJECT",
    "comet_ml": "COMET_PROJECT_NAME",
    "swanlab": "SWANLAB_PROJECT",
}
_RUN_NAME_ARGUMENTS = {"wandb": "name", "trackio": "name", "mlflow": "run_name", "swanlab": "experiment_name"}


def resolve_tracker_names(report_to: list[str] | None) -> list[str]:
    """Expand `all` and `none`, and raise `InputError` for a tracker that is unknown or not installed."""
    requested_names = [name.lower() for name in report_to or [] if name.lower() != "none"]
    installed_names = [str(tracker) for tracker in get_available_trackers()]
    if "all" in requested_names:
        return installed_names
    for name in requested_names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise InputError(
                f"--report_to: there is no tracker {name!r}. Choose from {', '.join(LOGGER_TYPE_TO_CLASS)}."
            )
        if name not in installed_names:
            raise InputError(f"--report_to {name} needs that package. Run: pip install {name}")
    return list(dict.fromkeys(requested_names))


def start_tracker(name: str, output_dir: Path, run_name: str | None, hyperparameters: dict[str, Any]) -> GeneralTracker:
    """Start the tracker `name` and record the `hyperparameters`. Only the main process calls this."""
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    project_name = os.environ.get(_PROJECT_VARIABLES[name]) if name in _PROJECT_VARIABLES else None
    arguments = {}
    if tracker_class.requires_logging_directory:
        arguments["logging_dir"] = str(output_dir / LOGGING_DIRECTORY)
    if name == "wandb":
        run_name = run_name or os.environ.get("WANDB_NAME")
    if name in _RUN_NAME_ARGUMENTS:
        arguments[_RUN_NAME_ARGUMENTS[name]] = run_name or output_dir.resolve().name

    tracker = tracker_class(project_name or DEFAULT_PROJECT_NAME, **arguments)
    tracker.start()
    # TensorBoard accepts only scalars and strings.
    scalars = {
        key: value if isinstance(value, int | float) else str(value)
        for key, value in hyperparameters.items()
        if value is not None
    }
    tracker.store_init_configuration(scalars)
    return tracker

"""The metrics of a run, written to `log.jsonl` and to the experiment trackers."""

import json
from contextlib import suppress
from typing import Any

from accelerate.tracking import GeneralTracker

from hf_sfod.run_record import LOG_FILE
from hf_sfod.training.metrics import StepMetrics
from hf_sfod.utils.output_directory import OutputDirectory


def format_step_metrics(metrics: StepMetrics) -> dict[str, float]:
    """Return the log keys of `metrics`, each as a mean per image."""
    image_count = metrics.image_count
    losses = {f"loss/{name}": value / image_count for name, value in metrics.losses.items()}
    counts = {name: value / image_count for name, value in metrics.counts.items()}
    counts |= {f"overflow/{name}": value / image_count for name, value in metrics.overflow_counts.items()}
    labels = {f"pseudo_labels/{name}": value / image_count for name, value in metrics.pseudo_label_counts.items()}
    return {"images": image_count, "loss": sum(losses.values()), **counts, **losses, **labels}


def format_evaluation_scores(scores: dict[str, Any]) -> dict[str, Any]:
    """Return the log keys of the result of `Evaluator.score`."""
    class_scores = {f"eval/ap_50/{name}": value for name, value in scores["per_class"].items()}
    return {"eval/map_50": scores["map_50"], **class_scores, "scores": scores}


class LogWriter:
    """Writes log entries. Only the main process has one."""

    def __init__(self, output: OutputDirectory, trackers: list[GeneralTracker], history: list[dict[str, Any]]) -> None:
        """Replace `log.jsonl` with `history`, which drops any entries from after the resumed checkpoint."""
        self.output = output
        self.trackers = trackers
        if history or (output.path / LOG_FILE).exists():
            with output.stage_files("run") as staging_directory:
                lines = "".join(json.dumps(entry) + "\n" for entry in history)
                (staging_directory / LOG_FILE).write_text(lines, encoding="utf-8")

    def write_entry(self, entry: dict[str, Any]) -> None:
        path = self.output.path / LOG_FILE
        # Each checkpoint contains the history, so a full disk need not stop the run here.
        with suppress(OSError):
            if not path.exists():  # created late, so that a run that fails at its start does not block the retry
                path.touch()
                self.output.register_files([LOG_FILE], "run")
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        scalars = {name: value for name, value in entry.items() if name not in ("step", "scores")}
        for tracker in self.trackers:
            tracker.log(scalars, step=entry["step"])

    def close(self) -> None:
        with suppress(OSError):
            self.output.register_files([LOG_FILE], "run")  # records the final size and digest
        for tracker in self.trackers:
            tracker.finish()

"""The output directory of a run: where the run starts from, which files it may replace, and how it saves them."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hf_sfod.errors import InputError
from hf_sfod.hub.card import render_model_card
from hf_sfod.models import Detector
from hf_sfod.models.loading import MODEL_FILES, has_saved_model, register_saved_model, write_model_files
from hf_sfod.reporting.page import is_report_file
from hf_sfod.run_record import LOG_FILE, RECORD_FILE, REPORT_FILE, SOURCE_MODEL_DIRECTORY, RunRecord, load_run_record
from hf_sfod.training import checkpoints
from hf_sfod.training.checkpoints import Checkpoint
from hf_sfod.training.identity import RunIdentity
from hf_sfod.training.options import TrainingOptions
from hf_sfod.utils.manifest import read_manifest
from hf_sfod.utils.output_directory import OutputDirectory

CARD_FILE = "README.md"
SOURCE_MODEL_FILES = tuple(f"{SOURCE_MODEL_DIRECTORY}/{name}" for name in MODEL_FILES)


@dataclass
class StartPoint:
    """Where a run starts: from step 0, from `checkpoint`, or not at all because it has a `finished_record`."""

    run_id: str | None
    checkpoint: Checkpoint | None = None
    finished_record: RunRecord | None = None

    @property
    def saved_identity(self) -> RunIdentity | None:
        if self.finished_record:
            return RunIdentity.from_record(self.finished_record)
        return self.checkpoint.identity if self.checkpoint else None


def _is_same_run(record: RunRecord, checkpoint: Checkpoint) -> bool:
    if record.run_id is not None:
        return record.run_id == checkpoint.run_id
    # Format version 1 has no run id, so the options are compared.
    recorded_options = RunIdentity.from_record(record).options
    has_same_options = all(
        recorded_options.get(key, value) == value for key, value in checkpoint.identity.options.items()
    )
    return checkpoint.format_version == 1 and has_same_options


class RunDirectory:
    """Manages the locked output directory of a run. Only the main process calls its methods."""

    def __init__(self, path: Path, options: TrainingOptions) -> None:
        self.path = path
        self.options = options
        # Permission to overwrite is checked once, by `check_replaceable`, before the run writes anything.
        self.output = OutputDirectory(path, overwrite=True)

    def is_replaced_by_run(self, model_source: str) -> bool:
        """Whether the run may replace or delete the model directory `model_source`, an absolute path."""
        directories = (self.path, *checkpoints.list_checkpoints(self.path))
        return Path(model_source) in (directory.resolve() for directory in directories)

    def find_start_point(self) -> StartPoint:
        requested_checkpoint = self.options.resume_from_checkpoint
        if record := self._find_finished_record():
            return StartPoint(record.run_id, finished_record=record)
        checkpoint = None
        if requested_checkpoint == "latest":
            checkpoint = checkpoints.find_latest_checkpoint(self.path)
        elif requested_checkpoint:
            checkpoint = checkpoints.read_checkpoint(Path(requested_checkpoint).expanduser())
            checkpoint.verify_files()
        return StartPoint(checkpoint.run_id if checkpoint else uuid.uuid4().hex, checkpoint)

    def check_replaceable(self, writes_source_model: bool) -> None:
        """Raise `InputError` if the run would replace a user's file, or without permission, another run's."""
        is_resumed = self._is_resumed_in_place()
        has_checkpoints = bool(checkpoints.list_checkpoints(self.path))
        has_record = (self.path / RECORD_FILE).exists()
        if has_checkpoints and not (has_record or is_resumed or self.options.overwrite_output_dir):
            raise InputError(
                f"{self.path}: it contains an unfinished run. Continue it with --resume_from_checkpoint latest, "
                "choose another --output_dir, or pass --overwrite_output_dir."
            )

        # An interrupted run has written its log, and if it was interrupted in the final evaluation, its model.
        may_replace_log = self.options.overwrite_output_dir or (is_resumed and not has_record)
        may_replace_result = self.options.overwrite_output_dir or (may_replace_log and has_checkpoints)
        result_names = [*MODEL_FILES, CARD_FILE, RECORD_FILE, REPORT_FILE]
        if writes_source_model:
            result_names += SOURCE_MODEL_FILES
        if may_replace_result:
            self._register_version_1_files(writes_source_model)
        elif has_record and self._load_record() is not None:
            raise InputError(
                f"{self.path}: it contains a finished run. Choose another --output_dir, or pass --overwrite_output_dir."
            )
        elif has_saved_model(self.path):
            raise InputError(
                f"{self.path}: it contains a model. Choose another --output_dir, or pass --overwrite_output_dir."
            )
        OutputDirectory(self.path, may_replace_result).check_replaceable(result_names)
        OutputDirectory(self.path, may_replace_log).check_replaceable([LOG_FILE])

    def remove_stale_checkpoints(self) -> None:
        """Delete the checkpoints of an overwritten run, which `latest` would otherwise select."""
        if not self._is_resumed_in_place():
            for directory in checkpoints.list_checkpoints(self.path):
                checkpoints.remove_checkpoint(directory)

    def save_model(self, model: Detector) -> None:
        """Write the result, and delete the files that describe the model that it replaces."""
        with self.output.stage_files("model", remove_stale=True) as staging_directory:
            write_model_files(model, staging_directory)
            self.output.remove_files([RECORD_FILE, CARD_FILE, REPORT_FILE])

    def save_source_model(self, model: Detector) -> None:
        with self.output.stage_files("run") as staging_directory:
            write_model_files(model, staging_directory / SOURCE_MODEL_DIRECTORY)

    def save_record(self, record: RunRecord, repo_id: str | None) -> None:
        """Write the model card and then `run.json`, which marks the run as finished."""
        model_name = repo_id.rpartition("/")[2] if repo_id else self.path.resolve().name
        with self.output.stage_files("run") as staging_directory:
            if not (self.path / LOG_FILE).exists():  # a run without steps has no entries
                (staging_directory / LOG_FILE).touch()
            (staging_directory / CARD_FILE).write_bytes(render_model_card(record, model_name, repo_id).encode())
            (staging_directory / RECORD_FILE).write_text(record.to_json(), encoding="utf-8")

    def _is_resumed_in_place(self) -> bool:
        requested_checkpoint = self.options.resume_from_checkpoint
        if requested_checkpoint is None or requested_checkpoint == "latest":
            return requested_checkpoint == "latest"
        return Path(requested_checkpoint).expanduser().resolve().parent == self.path.resolve()

    def _load_record(self) -> RunRecord | None:
        try:
            return load_run_record(self.path)
        except InputError:
            return None

    def _find_finished_record(self) -> RunRecord | None:
        """Return the record of the run to resume, if that run has finished."""
        if not self._is_resumed_in_place() or not has_saved_model(self.path):
            return None
        saved_checkpoints = self._read_checkpoints()
        is_latest = self.options.resume_from_checkpoint == "latest"
        if self.options.overwrite_output_dir and not (is_latest and saved_checkpoints):
            return None  # the user asks to train again, from step 0 or from a specific checkpoint
        record = self._load_record()
        if record and saved_checkpoints and not _is_same_run(record, saved_checkpoints[-1]):
            return None  # the checkpoints belong to an unfinished run that overwrites the recorded one
        return record

    def _read_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints that have a valid `checkpoint.json`, in ascending order of steps."""
        saved_checkpoints = []
        for directory in checkpoints.list_checkpoints(self.path):
            with suppress(checkpoints.CorruptCheckpointError):
                saved_checkpoints.append(checkpoints.read_checkpoint(directory))
        return saved_checkpoints

    def _register_version_1_files(self, writes_source_model: bool) -> None:
        """Add the files of a run of format version 1, which wrote no manifest, to the manifest."""
        register_saved_model(self.output)
        record = self._load_record()
        has_finished_run = record is not None and record.run_id is None
        listed_names = read_manifest(self.path).keys()
        has_unfinished_run = any(checkpoint.format_version == 1 for checkpoint in self._read_checkpoints())
        if LOG_FILE in listed_names or not (has_finished_run or has_unfinished_run):
            return
        names = [LOG_FILE]
        if has_finished_run:
            names += [RECORD_FILE, CARD_FILE]
        if has_finished_run and is_report_file(self.path / REPORT_FILE):
            self.output.register_files({REPORT_FILE} - listed_names, "report")
        if writes_source_model and has_saved_model(self.path / SOURCE_MODEL_DIRECTORY):
            names += SOURCE_MODEL_FILES
        self.output.register_files(names, "run")

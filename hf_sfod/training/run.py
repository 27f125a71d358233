"""One run from start to end: validation, training, and the saved model with its record."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from hf_sfod.data import check_images
from hf_sfod.data.overlap import count_shared_images
from hf_sfod.errors import InputError
from hf_sfod.evaluation.evaluator import Evaluator
from hf_sfod.methods import Method
from hf_sfod.models import Detector, TransformersDetector, load_model
from hf_sfod.models.loading import ModelSource
from hf_sfod.run_record import SOURCE_MODEL_DIRECTORY, RunRecord
from hf_sfod.training import identity, inputs, publishing, trackers
from hf_sfod.training.class_selection import iterate_fit_images
from hf_sfod.training.device_defaults import get_requested_precision, select_default_precision
from hf_sfod.training.loader import TrainingLoader
from hf_sfod.training.logging import LogWriter
from hf_sfod.training.monitor import HealthMonitor, compute_sample_size
from hf_sfod.training.options import TrainingOptions
from hf_sfod.training.run_config import (
    RunConfig,
    build_run_config,
    check_launcher_config,
    get_method_options,
    log_run_config,
)
from hf_sfod.training.run_directory import RunDirectory, StartPoint
from hf_sfod.training.step import TrainingStep
from hf_sfod.training.trainer import Trainer
from hf_sfod.utils.distributed import run_on_main_process, start_accelerator
from hf_sfod.utils.output_directory import open_output_directory

logger = logging.getLogger(__name__)


@dataclass
class RunResult:
    """The result of `train` or `adapt`.

    Attributes:
        source_scores: the initial model's scores, as `evaluate` returns them. They need `eval_dataset_name`.
        scores: the final model's scores.
        verdict: the `healthy`, `status`, `summary` and `findings` of the health checks; None for `train`.
        url: the Hub repository, if the model was uploaded.
    """

    model: Detector
    output_dir: Path
    source_scores: dict[str, Any] | None
    scores: dict[str, Any] | None
    verdict: dict[str, Any] | None
    url: str | None = None


class Run:
    """Use as `with run.lock_output_directory(): run.fit(...)`, on every process.

    Args:
        source_model: the initial model as the user gave it, or None for a new detector.
    """

    def __init__(
        self,
        source_model: ModelSource | None,
        dataset: inputs.DatasetInput,
        output_dir: str | Path,
        options: TrainingOptions,
        is_supervised: bool,
    ) -> None:
        check_launcher_config()
        self.source_model = source_model
        self.dataset = dataset
        self.eval_dataset = inputs.resolve_eval_dataset(options, dataset)
        self.output_dir = Path(output_dir).expanduser()
        self.options = options
        self.is_supervised = is_supervised
        self.tracker_names = trackers.resolve_tracker_names(options.report_to)
        self.accelerator = start_accelerator(get_requested_precision(options), options.num_threads)
        self.directory = RunDirectory(self.output_dir, options)

    @contextmanager
    def lock_output_directory(self) -> Iterator[None]:
        """Hold the lock on the main process, and run the checks that need neither the model nor the images."""
        with ExitStack() as stack:
            run_on_main_process(self.accelerator, lambda: stack.enter_context(open_output_directory(self.output_dir)))
            self.model_origin, self.start_point, self.repo_id = run_on_main_process(
                self.accelerator, self._check_destinations
            )
            torch.manual_seed(self.options.seed)
            yield

    def fit(
        self,
        model: Detector,
        method: Method,
        rows: Dataset | IterableDataset,
        class_mapping: dict[int, int] | None = None,
    ) -> RunResult:
        """Train `model` in place, then save and upload the result.

        Args:
            class_mapping: for supervised training, the model's class index for each class index of `rows`.
        """
        self._apply_image_size(model)
        method.apply_model_defaults(model.config)
        method.check(model.config)
        if self.options.torch_compile and not model.supports_static_shapes:
            raise InputError(f"--torch_compile does not support {model.config.architecture} models. Omit it.")
        saved_identity = self.start_point.saved_identity
        self._select_precision(method, saved_identity)
        config = build_run_config(model, method, rows, class_mapping, self.options, self.accelerator, saved_identity)
        if saved_identity:
            run_on_main_process(self.accelerator, lambda: self._check_identity(saved_identity, config, method, rows))

        if record := self.start_point.finished_record:
            if self.accelerator.is_main_process:
                logger.info("%s: this run has already finished, so no file is changed.", self.output_dir)
            model = load_model(self.output_dir).to(self.accelerator.device)
        else:
            processor = model.get_image_processor()
            loader = TrainingLoader(rows, processor, config.options.seed, class_mapping)
            model, record = self._train_and_save(model, method, loader, config)
        url = run_on_main_process(self.accelerator, lambda: self._publish_result(record))
        verdict = asdict(record.verdict) if record.verdict else None
        return RunResult(model, self.output_dir, record.source_scores, record.scores, verdict, url)

    def _check_destinations(self) -> tuple[str | None, StartPoint, str | None]:
        """Return the origin of the initial model, the start point and the Hub repository id."""
        model_origin = inputs.resolve_model_origin(self.source_model, self.options.model_revision)
        if model_origin and self.directory.is_replaced_by_run(model_origin):
            if isinstance(self.source_model, str | Path):
                raise InputError(f"{self.output_dir}: it contains the initial model. Choose another --output_dir.")
            model_origin = None
        start_point = self.directory.find_start_point()
        if start_point.finished_record is None:
            self.directory.check_replaceable(writes_source_model=model_origin is None and not self.is_supervised)
        repo_id = None
        if self.options.push_to_hub:
            # A modified model object has no origin, but its repository must not be replaced either.
            source_name = model_origin or getattr(self.source_model, "name_or_path", None) or None
            repo_id = publishing.check_repository(self.output_dir, self.options, start_point.run_id, source_name)
        return model_origin, start_point, repo_id

    def _select_precision(self, method: Method, saved_identity: identity.RunIdentity | None) -> None:
        """Unless the user selected a precision, use the resumed run's or, if the method allows it, the device's."""
        if not method.tunes_for_device or get_requested_precision(self.options):
            return
        saved_options = saved_identity.options if saved_identity else {}
        precision = saved_options.get("mixed_precision") or select_default_precision()
        if precision != self.accelerator.mixed_precision and self.accelerator.device.type != "cpu":
            self.accelerator = start_accelerator(precision, self.options.num_threads)

    def _apply_image_size(self, model: Detector) -> None:
        if self.options.image_size:
            model.config.set_image_size(self.options.image_size)

    def _check_identity(
        self, saved: identity.RunIdentity, config: RunConfig, method: Method, rows: Dataset | IterableDataset
    ) -> None:
        non_default_names = identity.list_non_default_fields(self.options) + identity.list_non_default_fields(method)
        differences = identity.describe_differences(saved, config.identity, non_default_names)
        differences = differences or identity.describe_modified_images(saved, config.identity, rows)
        if differences:
            checkpoint = self.start_point.checkpoint
            raise InputError(
                f"{checkpoint.path if checkpoint else self.output_dir}: this run differs from the saved one: "
                f"{'; '.join(differences)}. "
                "Resume with the same options and data, or start a new run in another --output_dir."
            )
        # An unreadable image keeps its original size, so that the run can also be resumed once it is restored.
        config.identity.image_byte_counts = saved.image_byte_counts

    def _train_and_save(
        self, model: Detector, method: Method, loader: TrainingLoader, config: RunConfig
    ) -> tuple[Detector, RunRecord]:
        evaluator = self.eval_dataset.build_evaluator(model.config.class_names) if self.eval_dataset else None
        if self.start_point.checkpoint is None:
            run_on_main_process(self.accelerator, lambda: check_images(loader.dataset))
        overlap_count = None
        if evaluator:
            count_overlap = partial(count_shared_images, evaluator.rows, loader.dataset)
            overlap_count = run_on_main_process(self.accelerator, count_overlap)
        model.to(self.accelerator.device).to(memory_format=torch.channels_last)
        source_scores = self._evaluate_source_model(model, evaluator)
        model.commit_class_selection(iterate_fit_images(model, loader, self.accelerator.device))
        trainer = self._build_trainer(model, method, loader, config, evaluator)
        run_on_main_process(self.accelerator, self.directory.remove_stale_checkpoints)

        with self._open_log(trainer), trainer.checkpoint_on_signal():
            if source_scores and not trainer.state.log_history:
                trainer.log_scores(source_scores)
            trainer.train()
            trainer.model.eval()
            run_on_main_process(self.accelerator, lambda: self._save_models(trainer.model))
            record = self._build_record(trainer, source_scores, trainer.evaluate())
            record.eval_overlap_count = overlap_count
            run_on_main_process(self.accelerator, lambda: self.directory.save_record(record, self.repo_id))
        return trainer.model, record

    def _evaluate_source_model(self, model: Detector, evaluator: Evaluator | None) -> dict[str, Any] | None:
        if evaluator is None or self.source_model is None:
            return None
        scores = evaluator.score(model, self.accelerator, self.options.metric)
        if self.accelerator.is_main_process:
            logger.info("Source model: AP50 %.1f", 100 * scores["map_50"])
        return scores

    def _build_trainer(
        self,
        model: Detector,
        method: Method,
        loader: TrainingLoader,
        config: RunConfig,
        evaluator: Evaluator | None,
    ) -> Trainer:
        """Return a trainer at the start point: after `Method.start`, or with the state of the checkpoint."""
        accelerator, checkpoint, run_id = self.accelerator, self.start_point.checkpoint, self.start_point.run_id
        assert run_id is not None
        monitor = None
        sample_size = compute_sample_size(config.total_steps * config.global_batch_size)
        sample_pixels = partial(loader.sample_pixels, device=accelerator.device)
        if not self.is_supervised:
            model.freeze_batch_norm()
            monitor = HealthMonitor(model, loader.sample_rows, sample_size, accelerator, method.guarded)
        method_modules = method.build_modules(model).to(accelerator.device)

        skip_reason = None
        if checkpoint is None:
            with accelerator.autocast():  # as in the steps, so that cached pseudo-labels agree with recomputed ones
                local_skip_reason = method.start(model.eval(), method_modules, sample_pixels)
            skip_reason = run_on_main_process(accelerator, lambda: local_skip_reason)  # all processes must agree
            if monitor and method.guarded and not skip_reason:
                monitor.update_baseline_counts(model)

        training_step = TrainingStep(model, method, method_modules, config.options, accelerator, self.is_supervised)
        trainer = Trainer(
            training_step,
            loader,
            method,
            config,
            output_dir=self.output_dir,
            run_id=run_id,
            evaluator=evaluator,
            monitor=monitor,
        )
        trainer.state.skip_reason = skip_reason
        if checkpoint is not None:
            trainer.load_checkpoint(checkpoint)
        if monitor and trainer.total_steps:
            with accelerator.autocast():
                labels = method.compute_reference_labels(
                    training_step.teacher, method_modules, sample_pixels(sample_size)
                )
            monitor.set_reference_labels(labels or ())
        if trainer.total_steps and accelerator.is_main_process:
            log_run_config(config, self.options, accelerator)
        return trainer

    @contextmanager
    def _open_log(self, trainer: Trainer) -> Iterator[None]:
        def attach_log_writer() -> None:
            hyperparameters = {**trainer.config.identity.options, "num_processes": self.accelerator.num_processes}
            started_trackers = [
                trackers.start_tracker(name, self.output_dir, self.options.run_name, hyperparameters)
                for name in self.tracker_names
            ]
            log_writer = LogWriter(self.directory.output, started_trackers, trainer.state.log_history)
            trainer.log_writer = stack.enter_context(closing(log_writer))

        with ExitStack() as stack:
            run_on_main_process(self.accelerator, attach_log_writer)
            yield

    def _save_models(self, model: Detector) -> None:
        self.directory.save_model(model)
        if self.model_origin is None and self.source_model is not None and not self.is_supervised:
            # The report compares the result with the source model, which exists only in memory.
            source_model = inputs.load_trainable_model(self.source_model, self.options)
            self._apply_image_size(source_model)
            self.directory.save_source_model(source_model)

    def _build_record(
        self, trainer: Trainer, source_scores: dict[str, Any] | None, scores: dict[str, Any] | None
    ) -> RunRecord:
        config, method, model = trainer.config, trainer.method, trainer.model
        model_config = model.config
        options = replace(config.options, eval_dataset_name=None)
        if self.eval_dataset:
            options.eval_dataset_config_name = self.eval_dataset.options.dataset_config_name
        model_origin = self.model_origin
        if model_origin is None and not self.is_supervised:
            model_origin = str(self.output_dir.resolve() / SOURCE_MODEL_DIRECTORY)
        return RunRecord(
            kind="train" if self.is_supervised else "adapt",
            run_id=trainer.run_id,
            method=method.name,
            method_summary=method.get_summary(model_config),
            citation=method.citation,
            method_options=get_method_options(method),
            options={**asdict(options), "num_processes": self.accelerator.num_processes},
            data_options=asdict(self.dataset.options),
            architecture=model_config.architecture,
            transformers_class=type(model.model).__name__ if isinstance(model, TransformersDetector) else None,
            image_size=model_config.image_size,
            class_names=model_config.class_names,
            source_model=model_origin,
            model_digest=config.identity.model_digest,
            dataset=self.dataset.origin,
            split=self.dataset.split,
            images=config.image_count,
            data_digest=config.identity.data_digest,
            eval_dataset=self.eval_dataset.origin if self.eval_dataset else None,
            eval_split=self.eval_dataset.split if self.eval_dataset else None,
            source_scores=source_scores,
            scores=scores,
            verdict=trainer.monitor.build_verdict(trainer.state.skip_reason) if trainer.monitor else None,
            steps=trainer.state.step,
            skipped_steps=trainer.state.skipped_steps,
            unreadable_images=trainer.gather_unreadable_images(),
        )

    def _publish_result(self, record: RunRecord) -> str | None:
        """Log the verdict, and upload the model if requested. Returns the repository's URL."""
        if record.skipped_steps:
            logger.warning("%d steps were skipped for a non-finite loss or no readable image.", record.skipped_steps)
        if verdict := record.verdict:
            level = logging.INFO if verdict.healthy else logging.WARNING
            logger.log(level, "\n- ".join([verdict.summary, *verdict.findings]))
        return publishing.upload_result(self.output_dir, self.options, record, self.repo_id) if self.repo_id else None

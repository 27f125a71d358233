"""The training loop: steps, EMA updates, health checks, evaluation, logging and checkpoints."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from hf_sfod.errors import InputError
from hf_sfod.evaluation.evaluator import Evaluator
from hf_sfod.methods import Method
from hf_sfod.models.loading import load_weights
from hf_sfod.training import checkpoints, interruption
from hf_sfod.training.collate import Batch, Collator
from hf_sfod.training.loader import TrainingLoader
from hf_sfod.training.logging import LogWriter, format_evaluation_scores, format_step_metrics
from hf_sfod.training.metrics import StepMetrics, StepResult
from hf_sfod.training.monitor import HealthMonitor
from hf_sfod.training.run_config import RunConfig
from hf_sfod.training.sampler import BatchSampler, derive_seed
from hf_sfod.training.schedules import compute_learning_rate
from hf_sfod.training.state import TrainerState
from hf_sfod.training.step import TrainingStep
from hf_sfod.utils.distributed import COLLECTIVE_TIMEOUT, get_default_worker_count, run_on_main_process

logger = logging.getLogger(__name__)

# Enough for the float16 loss scale to converge at the start of a run.
MAX_CONSECUTIVE_SKIPS = 20
GUARD_CHECK_COUNT = 4
MAX_GUARD_CHECK_INTERVAL = 2000
# With static shapes, the host waits for the device once in this many steps, and more often at the start of a run.
SYNCHRONIZATION_INTERVAL = 32
MAX_CAPACITY_LEVEL = 8


class Trainer:
    """Runs the steps of one run. Every process makes every call.

    Attributes:
        log_writer: None on all processes but the main one.
    """

    def __init__(
        self,
        training_step: TrainingStep,
        loader: TrainingLoader,
        method: Method,
        config: RunConfig,
        *,
        output_dir: Path,
        run_id: str,
        evaluator: Evaluator | None,
        monitor: HealthMonitor | None,
    ) -> None:
        self.training_step = training_step
        self.loader = loader
        self.method = method
        self.config = config
        self.output_dir = output_dir
        self.run_id = run_id
        self.evaluator = evaluator
        self.monitor = monitor
        self.options = config.options
        self.accelerator = training_step.accelerator
        self.model = training_step.output_model
        self.state = TrainerState()
        self.log_writer: LogWriter | None = None
        self._signals = interruption.SignalMonitor()
        # Collectives on the host, which do not wait for the device.
        self._host_group: Any = None
        if self.accelerator.num_processes > 1:
            self._host_group = torch.distributed.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._unread_results: list[StepResult] = []
        self._unlogged_metrics = StepMetrics()
        self._last_log_time = time.perf_counter()
        self._progress_bar = tqdm(disable=True)

    @property
    def total_steps(self) -> int:
        return 0 if self.state.skip_reason else self.config.total_steps

    def load_checkpoint(self, checkpoint: checkpoints.Checkpoint) -> None:
        training_state = checkpoint.load_training_state()
        load_weights(self.model, checkpoint.path)
        self.training_step.load_state_dict(training_state["learner"])
        if self.monitor:
            self.monitor.load_state_dict(training_state["monitor"])
        self.state = TrainerState(**training_state["trainer_state"])
        self._log_info(f"Resuming from {checkpoint.path}.")

    @contextmanager
    def checkpoint_on_signal(self) -> Iterator[None]:
        """Within this block, SIGINT and SIGTERM save a checkpoint of the last completed step, and then exit."""
        with self._signals.install_handlers():
            try:
                yield
            except interruption.RunInterrupted:
                self.training_step.discard_gradients()
                path = self._save_checkpoint()
                self._log_info(f"Interrupted, and saved {path}. Continue with --resume_from_checkpoint latest.")
            if signal_number := self._gather_signal_number():
                raise interruption.build_exit_exception(signal_number)

    def train(self) -> None:
        """Run the remaining steps, until the last one or until a guard stops the run."""
        state = self.state
        if state.is_finished:
            return
        with ExitStack() as stack:
            batches = stack.enter_context(closing(self._iterate_batches()))
            self._progress_bar = stack.enter_context(self._build_progress_bar())
            if self.accelerator.device.type == "cpu" and self.accelerator.num_processes == 1:
                stack.enter_context(interruption.poll_signals_during_backward(self.training_step.parameters))
            self._last_log_time = time.perf_counter()

            should_continue = not state.has_pending_checks or self._run_pending_checks()
            while should_continue and state.step < self.total_steps:
                self._run_step(batches)
                should_continue = self._run_pending_checks()
                if should_continue and self._is_checkpoint_due():
                    self._save_checkpoint()
            if should_continue and self.monitor:
                self._check_health(self.monitor)
        state.is_finished = True

    def evaluate(self) -> dict[str, Any] | None:
        """Evaluate the model and log its scores. Returns None if there is no evaluator or an image is unreadable."""
        if self.evaluator is None:
            return None
        try:
            with self._interrupt_inference():
                scores = self.evaluator.score(self.model, self.accelerator, self.options.metric)
        except InputError as error:
            logger.warning("The evaluation at step %d is skipped: %s", self.state.step, error)
            return None
        self.log_scores(scores)
        return scores

    def log_scores(self, scores: dict[str, Any]) -> None:
        self._write_log_entry(format_evaluation_scores(scores))

    def gather_unreadable_images(self) -> list[str]:
        return sorted(set(gather_object(self.state.unreadable_images)))

    def _iterate_batches(self) -> Generator[Batch]:
        accelerator, student = self.accelerator, self.training_step.student
        sampler = BatchSampler(
            self.loader.dataset,
            self.loader.seed,
            self.config.global_batch_size,
            accelerator.process_index,
            accelerator.num_processes,
            self.state.epoch,
            self.state.epoch_offset,
        )
        collator = Collator(
            self.options.per_device_train_batch_size, student.compute_padded_size, student.live_batch_norm
        )
        worker_count = self.options.dataloader_num_workers
        if worker_count is None:
            worker_count = get_default_worker_count(accelerator.device)
        return self.loader.iterate_batches(sampler, collator, accelerator.device, worker_count)

    def _build_progress_bar(self) -> tqdm:
        disable = self.options.disable_tqdm or not self.accelerator.is_main_process
        return tqdm(
            desc=self.method.name, total=self.total_steps, initial=self.state.step, disable=disable, mininterval=1
        )

    def _run_step(self, batches: Iterator[Batch]) -> None:
        state = self.state
        with self._interrupt_step():
            batch = next(batches)
            # For methods and backbones that draw from the global generator.
            torch.manual_seed(derive_seed(self.options.seed, state.step, self.accelerator.process_index, 1))
            metrics = self.training_step.compute_gradients(batch, state.step, state.epoch, state.capacity_levels)
        learning_rate = compute_learning_rate(self.options, state.step, self.total_steps)
        self._unread_results.append(self.training_step.apply_gradients(metrics, learning_rate))
        state.images_since_ema_update += batch.global_size
        state.step += 1
        state.epoch += batch.ends_epoch
        state.epoch_offset = 0 if batch.ends_epoch else state.epoch_offset + batch.global_size
        state.has_pending_checks = True
        self._progress_bar.update()
        for message in batch.read_errors:
            if message not in state.unreadable_images:
                state.unreadable_images.append(message)
                logger.warning("Training skips %s", message)

        is_boundary = batch.ends_epoch or state.step == self.total_steps
        ema_decay = self.method.teacher_keep(state.images_since_ema_update, is_boundary)
        if ema_decay is not None and state.images_since_ema_update:
            self.training_step.update_teacher(ema_decay)
            state.images_since_ema_update = 0
        if is_boundary or state.step % self.options.logging_steps == 0:
            self._flush_metrics()
        if is_boundary:
            self.training_step.synchronize_processes()
        if self._is_synchronization_due():
            self._read_results()
            self._raise_capacities()
        if self._gather_signal_number():
            raise interruption.RunInterrupted

    def _is_synchronization_due(self) -> bool:
        """This depends on the step alone, so that logging, saving and resuming do not change when a capacity rises."""
        step = self.state.step
        if not self.training_step.uses_static_shapes:
            return True
        return step % SYNCHRONIZATION_INTERVAL == 0 or SYNCHRONIZATION_INTERVAL % step == 0

    def _read_results(self) -> None:
        """Wait for the device, and add the steps since the last call to the state and to the unlogged metrics."""
        state = self.state
        for result in self._unread_results:
            if result.is_skipped:
                state.skipped_steps += 1
                state.consecutive_skipped_steps += 1
                continue
            state.consecutive_skipped_steps = 0
            for device_metrics in result.metrics:
                metrics = device_metrics.read()
                self._unlogged_metrics.accumulate(metrics)
                state.overflowed_capacities += [name for name, count in metrics.overflow_counts.items() if count]
        self._unread_results = []
        if self.training_step.uses_static_shapes:
            state.overflowed_capacities = sorted(set(gather_object(state.overflowed_capacities)))

    def _raise_capacities(self) -> None:
        levels = self.state.capacity_levels
        for name in self.state.overflowed_capacities:
            levels[name] = min(levels.get(name, 0) + 1, MAX_CAPACITY_LEVEL)
        self.state.overflowed_capacities = []

    def _run_pending_checks(self) -> bool:
        """Run the checks and the evaluation that follow a step. Returns whether training should continue."""
        state = self.state
        is_last_step = state.step == self.total_steps
        guard = self.monitor if self.method.guarded else None
        if not self._check_skipped_steps(guard):
            return False
        guard_interval = min(math.ceil(self.total_steps / GUARD_CHECK_COUNT), MAX_GUARD_CHECK_INTERVAL)
        if guard and state.step % guard_interval == 0 and not is_last_step and not self._check_health(guard):
            return False
        if state.epoch_offset == 0 and not is_last_step and (scores := self.evaluate()):
            self._log_info(f"Epoch {state.epoch}: AP50 {100 * scores['map_50']:.1f}")
        state.has_pending_checks = False
        return True

    def _check_skipped_steps(self, guard: HealthMonitor | None) -> bool:
        """After too many consecutive skipped steps, roll back and return False, or without a `guard`, raise."""
        state = self.state
        max_skips = MAX_CONSECUTIVE_SKIPS if self.accelerator.scaler else min(MAX_CONSECUTIVE_SKIPS, self.total_steps)
        if state.consecutive_skipped_steps < max_skips:
            return True
        cause = (
            f"{state.consecutive_skipped_steps} consecutive steps had no readable image, "
            "or a loss or gradient that was not finite."
        )
        if guard is None:
            raise InputError(
                f"stopped at step {state.step}: {cause} No checkpoint contains non-finite weights. "
                "Lower --learning_rate, set --max_grad_norm, or check the images."
            )
        guard.record_findings(self.model, state.step, [cause])
        return False

    def _check_health(self, monitor: HealthMonitor) -> bool:
        self._flush_metrics()
        is_final = self.state.step == self.total_steps
        with self._interrupt_inference():
            findings = monitor.run_checks(self.model, self.state.pseudo_labels_per_image, is_final)
        monitor.record_findings(self.model, self.state.step, findings)
        return not findings

    def _interrupt_step(self) -> AbstractContextManager[None]:
        """Abort the block on a signal. With several processes it completes, because it contains collectives."""
        if self.accelerator.num_processes > 1:
            return nullcontext()
        return self._signals.call_on_signal(interruption.raise_interrupted)

    def _interrupt_inference(self) -> AbstractContextManager[None]:
        """Abort a block that changes no state on a signal. With several processes, save at once and complete it."""
        if self.accelerator.num_processes > 1 and self.accelerator.is_main_process:
            return self._signals.call_on_signal(self._write_checkpoint)
        return self._interrupt_step()

    def _gather_signal_number(self) -> int:
        """Return the number of a signal that any process received, or 0."""
        if self.accelerator.num_processes == 1:
            return self._signals.signal_number
        signal_number = torch.tensor([self._signals.signal_number])
        torch.distributed.all_reduce(signal_number, torch.distributed.ReduceOp.MAX, self._host_group)
        return int(signal_number)

    def _is_checkpoint_due(self) -> bool:
        if not self.config.save_steps or self.state.step % self.config.save_steps:
            return False
        self._read_results()
        # Checkpoints of consecutive skipped steps must not displace the earlier ones.
        return self.state.consecutive_skipped_steps <= 1

    def _save_checkpoint(self) -> Path:
        self._flush_metrics()
        self.state.unreadable_images = self.gather_unreadable_images()
        return run_on_main_process(self.accelerator, self._write_checkpoint)

    def _write_checkpoint(self) -> Path:
        training_state = {
            "learner": self.training_step.state_dict(),
            "monitor": self.monitor.state_dict() if self.monitor else None,
            "trainer_state": asdict(self.state),
        }
        path = checkpoints.save_checkpoint(
            self.output_dir, self.state.step, self.model, training_state, self.run_id, self.config.identity
        )
        checkpoints.prune_checkpoints(self.output_dir, self.state.step, self.options.save_total_limit)
        return path

    def _flush_metrics(self) -> None:
        """Log the metrics of all processes since the last entry, and add their pseudo-labels to the state."""
        self._read_results()
        metrics = StepMetrics()
        for process_metrics in gather_object([self._unlogged_metrics]):
            metrics.accumulate(process_metrics)
        self._unlogged_metrics = StepMetrics()
        start_time, self._last_log_time = self._last_log_time, time.perf_counter()
        if not metrics.image_count:
            return
        learning_rate = compute_learning_rate(self.options, self.state.step - 1, self.total_steps)
        means = format_step_metrics(metrics)
        self._write_log_entry({"learning_rate": learning_rate, "seconds": self._last_log_time - start_time, **means})

        postfix = {"loss": f"{means['loss']:.3f}"}
        if metrics.pseudo_label_counts:
            label_count = round(metrics.pseudo_label_counts.total())
            self.state.pseudo_label_count += label_count
            self.state.pseudo_labeled_image_count += metrics.image_count
            postfix["pseudo_labels"] = f"{label_count / metrics.image_count:.1f}"
        self._progress_bar.set_postfix(postfix, refresh=False)

    def _write_log_entry(self, values: dict[str, Any]) -> None:
        epoch_fraction = self.state.epoch_offset / (self.config.image_count or math.inf)
        entry = {"step": self.state.step, "epoch": self.state.epoch + epoch_fraction, **values}
        self.state.log_history.append(entry)
        if self.log_writer:
            self.log_writer.write_entry(entry)

    def _log_info(self, message: str) -> None:
        if self.accelerator.is_main_process:
            with tqdm.external_write_mode():
                logger.info(message)

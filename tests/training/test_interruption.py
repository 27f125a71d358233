"""SIGINT and SIGTERM save the last completed step, without waiting for the operation in progress."""

import signal
from dataclasses import dataclass

import pytest
import runs
import torch

import hf_sfod
from hf_sfod.evaluation.evaluator import Evaluator
from hf_sfod.methods import Supervised
from hf_sfod.training import interruption
from hf_sfod.training.step import TrainingStep


def raise_signal_at_call(monkeypatch, owner, method_name, call_number):
    """Raise SIGTERM at the start of the 1-based `call_number`. Returns a list of the calls that completed."""
    original_method, started_calls, completed_calls = getattr(owner, method_name), [], []

    def call_method(*arguments):
        started_calls.append(len(started_calls) + 1)
        if started_calls[-1] == call_number:
            signal.raise_signal(signal.SIGTERM)
        result = original_method(*arguments)
        completed_calls.append(started_calls[-1])
        return result

    monkeypatch.setattr(owner, method_name, call_method)
    return completed_calls


@pytest.mark.parametrize(
    ("signal_number", "exception_type", "interrupted_step"),
    [(signal.SIGINT, KeyboardInterrupt, 1), (signal.SIGTERM, SystemExit, 3)],
)
def test_signal_aborts_the_step_and_saves_the_previous_one(
    signal_number, exception_type, interrupted_step, tiny_model, scenes, finished_run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        runs.record_steps(patch, lambda step, _: step == interrupted_step and signal.raise_signal(signal_number))
        with pytest.raises(exception_type):
            runs.adapt(tiny_model, scenes, tmp_path)
    assert runs.list_checkpoint_names(tmp_path) == [f"checkpoint-{interrupted_step - 1}"]
    steps = runs.record_steps(monkeypatch)
    runs.adapt(tiny_model, scenes, tmp_path, resume_from_checkpoint="latest")
    assert steps == list(range(interrupted_step, 9))
    assert runs.have_identical_weights(finished_run, tmp_path)


def test_signal_does_not_abort_an_optimizer_update(tiny_model, scenes, tmp_path, monkeypatch):
    completed_calls = raise_signal_at_call(monkeypatch, TrainingStep, "apply_gradients", 2)
    with pytest.raises(SystemExit, match="143"):
        runs.adapt(tiny_model, scenes, tmp_path)
    assert completed_calls == [1, 2]
    assert runs.list_checkpoint_names(tmp_path) == ["checkpoint-2"]


def test_signal_during_backward_restores_batch_norm_statistics(tiny_model, scenes, tmp_path, monkeypatch):
    options = {**runs.FAST_OPTIONS, "model": tiny_model, "max_steps": 3}
    hf_sfod.train(scenes, tmp_path / "uninterrupted", save_steps=1, save_total_limit=3, **options)

    @dataclass
    class InterruptedSupervised(Supervised):
        def losses(self, step):
            losses = super().losses(step)
            if steps[-1] == 2:
                losses["roi_class"].register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
            return losses

    steps = runs.record_steps(monkeypatch)
    monkeypatch.setattr("hf_sfod.training.api.Supervised", InterruptedSupervised)
    with pytest.raises(SystemExit):
        hf_sfod.train(scenes, tmp_path / "interrupted", **options)
    assert runs.have_identical_weights(tmp_path / "uninterrupted/checkpoint-1", tmp_path / "interrupted/checkpoint-1")


@pytest.mark.parametrize(("call_number", "remaining_steps"), [(2, [5, 6, 7, 8]), (3, [])])
def test_signal_aborts_an_evaluation_and_resume_repeats_it(
    call_number, remaining_steps, tiny_model, scenes, finished_run, tmp_path, monkeypatch
):
    options = {"eval_dataset_name": scenes, "save_steps": 0, "resume_from_checkpoint": "latest"}
    with monkeypatch.context() as patch:
        completed_calls = raise_signal_at_call(patch, Evaluator, "score", call_number)
        with pytest.raises(SystemExit):
            runs.adapt(tiny_model, scenes, tmp_path, **options)
    assert call_number not in completed_calls
    steps = runs.record_steps(monkeypatch)
    runs.adapt(tiny_model, scenes, tmp_path, **options)
    assert steps == remaining_steps
    assert [entry["epoch"] for entry in runs.read_log(tmp_path) if "scores" in entry] == [0, 1, 2]
    assert runs.have_identical_weights(finished_run, tmp_path)


def test_call_on_signal_calls_back_once_for_repeated_signals():
    monitor, calls = interruption.SignalMonitor(), []
    with monitor.install_handlers(), monitor.call_on_signal(lambda: calls.append(monitor.signal_number)):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
    assert calls == [signal.SIGINT]


def test_poll_signals_during_backward_removes_its_hooks():
    parameter = torch.nn.Parameter(torch.ones(1))
    with interruption.poll_signals_during_backward([parameter]):
        assert len(parameter._post_accumulate_grad_hooks) == 1
    assert not parameter._post_accumulate_grad_hooks

"""Training runs for tests: in this process, or as jobs under `accelerate launch` with injected faults."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file

import hf_sfod
from hf_sfod.methods.auto import low_score_classes
from hf_sfod.models.faster_rcnn import modeling
from hf_sfod.models.transformers_detector import modeling as transformers_modeling
from hf_sfod.training import checkpoints
from hf_sfod.training.monitor import HealthMonitor
from hf_sfod.training.step import TrainingStep
from hf_sfod.training.trainer import Trainer
from hf_sfod.utils.distributed import distribute_inference, start_accelerator

# On the 7 training images of the `scenes` fixture, this gives 8 steps in epochs of 4.
FAST_OPTIONS = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 1e-5, "disable_tqdm": True}


def adapt(model, data, output_dir, method="lpld", **options):
    if method == "auto":  # `source_model` has the BatchNorm statistics of `scenes`, so `auto` would skip training
        options = {"min_shift": 0, **options}
    return hf_sfod.adapt(model, data, output_dir, method=method, **{**FAST_OPTIONS, **options})


def load_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def have_identical_weights(first_directory, second_directory):
    first, second = load_weights(first_directory), load_weights(second_directory)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def compute_weight_distance(first_directory, second_directory):
    """Return the L2 distance between two saved models."""
    first, second = load_weights(first_directory), load_weights(second_directory)
    squared_distance = sum((first[name].double() - second[name].double()).square().sum() for name in first)
    return float(squared_distance.sqrt())


def read_log(directory):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


def read_record(directory):
    return json.loads(Path(directory, "run.json").read_text())


def read_files(directory):
    """Return the content of every file under `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def list_checkpoint_names(directory):
    return sorted(path.name for path in directory.iterdir() if "checkpoint" in path.name)


def record_steps(monkeypatch, callback=None):
    """Return a list that receives the 1-based number of each step that starts.

    `callback(step, batch)` is called before the step's forward pass.
    """
    steps = []
    run_step, compute_gradients = Trainer._run_step, TrainingStep.compute_gradients

    def run_recorded_step(trainer, batches):
        steps.append(trainer.state.step + 1)
        run_step(trainer, batches)

    def compute_gradients_after_callback(training_step, batch, *arguments):
        callback(steps[-1], batch)
        return compute_gradients(training_step, batch, *arguments)

    monkeypatch.setattr(Trainer, "_run_step", run_recorded_step)
    if callback:
        monkeypatch.setattr(TrainingStep, "compute_gradients", compute_gradients_after_callback)
    return steps


def inject_nan(batch):
    images = batch.micro_batches[0].images
    images.pixel_values = images.pixel_values * torch.nan


def launch(process_count, script, *arguments):
    """Run `script` with one thread per process."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    command = [sys.executable]
    if process_count > 1:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
        command += ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(process_count)]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port]
    command += [str(argument) for argument in (script, *arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def launch_jobs(process_count, jobs):
    """Run `jobs` in one launch. Each writes `rank<N>.json` into its `output_dir`.

    A job is a dict of arguments for `adapt`, or for the function named by its `call`, with an optional `fault`.
    """
    return launch(process_count, __file__, json.dumps(jobs, default=str))


def _inject_fault(fault, monkeypatch):
    """Install `fault`, and return the list of `record_steps`."""
    state = PartialState()
    fsync_file = checkpoints.fsync_file
    run_checks = HealthMonitor.run_checks

    def fail_step(step, batch):
        if step != fault.get("step") or not state.is_last_process:
            return
        if fault["kind"] == "nan":
            inject_nan(batch)
        else:
            os.kill(os.getpid(), getattr(signal, fault["kind"]))

    def fail_save(path):
        if steps[-1] == fault.get("save_step"):
            os.truncate(path.with_name(checkpoints.STATE_FILE), 100)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync_file(path)

    def fail_health_check(*arguments):
        if steps[-1] == fault["health_check_step"]:  # as if the check outlasted the launcher's timeout
            signal.raise_signal(signal.SIGTERM)
            state.wait_for_everyone()
            signal.raise_signal(signal.SIGKILL)
        return run_checks(*arguments)

    def select_no_detections(select_detections, *arguments, **keywords):
        detections = select_detections(*arguments, **keywords)
        return detections[detections.scores > 1]

    steps = record_steps(monkeypatch, fail_step)
    monkeypatch.setattr(checkpoints, "fsync_file", fail_save)
    if "health_check_step" in fault:
        monkeypatch.setattr(HealthMonitor, "run_checks", fail_health_check)
    if state.process_index in fault.get("ranks_without_detections", ()):
        for module in (modeling, transformers_modeling):
            monkeypatch.setattr(module, "select_detections", partial(select_no_detections, module.select_detections))
    if fault.get("low_score_classes"):
        monkeypatch.setattr(low_score_classes, "is_low_score_class", lambda scores, image_count: True)
    return steps


def _run_job(job, monkeypatch):
    accelerator = start_accelerator("bf16" if job.get("bf16") else None)
    steps = _inject_fault(job.pop("fault", {}), monkeypatch)
    function_name, output_dir = job.pop("call", "adapt"), Path(job["output_dir"])
    report = {"process_count": accelerator.num_processes, "steps": steps}
    if function_name == "evaluate":
        output_dir.mkdir(exist_ok=True)
        with distribute_inference():
            report["scores"] = hf_sfod.evaluate(job["model"], job["data"])
            predictions = hf_sfod.predict(job["model"], job["data"], threshold=0)
        report["boxes"] = [prediction.boxes.tolist() for prediction in predictions]
    else:
        result = hf_sfod.train(**FAST_OPTIONS | job) if function_name == "train" else adapt(num_threads=1, **job)
        report["checksum"] = sum(float(tensor.double().abs().sum()) for tensor in result.model.state_dict().values())
        report["dtypes"] = sorted({str(parameter.dtype) for parameter in result.model.parameters()})
    (output_dir / f"rank{accelerator.process_index}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    for job_arguments in json.loads(sys.argv[1]):
        with pytest.MonkeyPatch.context() as job_monkeypatch:
            _run_job(job_arguments, job_monkeypatch)

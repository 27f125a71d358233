"""Inference within the caller's training loop."""

import json
import os
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState

import hf_sfod
from hf_sfod.utils import distributed

TWO_PROCESS_SCRIPT = """
import json, sys
from pathlib import Path
from accelerate import Accelerator
import hf_sfod
from hf_sfod.evaluation import inference
from hf_sfod.utils.distributed import distribute_inference

model, dataset, directory = sys.argv[1:]
accelerator = Accelerator(cpu=True)
report = {}
if accelerator.is_main_process:
    report["main_only"] = hf_sfod.evaluate(model, dataset)
accelerator.wait_for_everyone()
report["image_count"] = len(hf_sfod.predict(model, dataset, Path(directory, "local")))

inference.CPU_PIXELS_PER_BATCH = 1
detector = hf_sfod.load_model(model)
forward_calls = []
detector.backbone.register_forward_hook(lambda *_: forward_calls.append(None))
with distribute_inference():
    predictions = hf_sfod.predict(detector, dataset, Path(directory, "sharded"))
report["sharded_names"] = [image.file_name for image in predictions]
report["forward_count"] = len(forward_calls)
Path(directory, f"{accelerator.process_index}.json").write_text(json.dumps(report))
accelerator.end_training()
"""


@pytest.fixture
def reset_accelerate_state():
    def reset_state():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset_state()
    yield
    reset_state()


@pytest.mark.parametrize("function_name", ["evaluate", "predict"])
def test_inference_preserves_the_callers_accelerator(function_name, source_model, scenes, reset_accelerate_state):
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
    getattr(hf_sfod, function_name)(source_model, scenes)
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)


def test_evaluate_sets_no_process_wide_state(source_model, scenes, reset_accelerate_state, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: pytest.fail("the thread count was set"))
    monkeypatch.setattr(distributed, "configure_allocator", lambda: pytest.fail("the allocator was configured"))
    rng_state = torch.get_rng_state()
    hf_sfod.evaluate(source_model, scenes)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not PartialState._shared_state


def test_evaluate_restores_the_mode_of_each_submodule(source_model, scenes):
    model = hf_sfod.load_model(source_model).train()
    model.backbone.eval()
    expected_flags = [module.training for module in model.modules()]
    assert hf_sfod.evaluate(model, scenes) == hf_sfod.evaluate(source_model, scenes)
    assert [module.training for module in model.modules()] == expected_flags


def test_load_detector_copies_a_model_that_is_on_another_device(source_model):
    from hf_sfod.evaluation.inference import load_detector

    model = hf_sfod.load_model(source_model)
    assert load_detector(model, torch.device("cpu")) is model
    assert load_detector(model, torch.device("meta")).device.type == "meta"
    assert model.device.type == "cpu"


@pytest.mark.slow
def test_inference_in_two_processes_is_local_unless_distributed(source_model, scenes, tmp_path):
    script_path = tmp_path / "loop.py"
    script_path.write_text(TWO_PROCESS_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", script_path, source_model, scenes, tmp_path]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    assert process.returncode == 0, process.stderr
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert reports[0]["main_only"] == hf_sfod.evaluate(source_model, scenes)
    assert [report["image_count"] for report in reports] == [5, 5]
    assert [report["forward_count"] for report in reports] == [3, 2]
    assert reports[0]["sharded_names"] == reports[1]["sharded_names"] == [f"{index:04}.png" for index in range(5)]
    assert (tmp_path / "local/predictions.json").is_file() and (tmp_path / "sharded/predictions.json").is_file()

"""`log.jsonl` and the experiment trackers."""

import sys
from unittest import mock

import pytest
import runs

import hf_sfod
from hf_sfod.training import trackers


@pytest.mark.slow
def test_log_and_tensorboard_contain_losses_pseudo_labels_and_scores(tiny_model, scenes, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = runs.adapt(tiny_model, scenes, tmp_path, eval_dataset_name=scenes, report_to="tensorboard")
    log = runs.read_log(tmp_path)
    assert [entry["epoch"] for entry in log if "scores" in entry] == [0, 1, 2]
    assert result.source_scores == hf_sfod.evaluate(tiny_model, scenes)
    assert result.scores == hf_sfod.evaluate(tmp_path, scenes)
    assert sum(entry.get("images", 0) for entry in log) == 14
    tags = EventAccumulator(str(tmp_path / "logs/hf_sfod")).Reload().Tags()["scalars"]
    assert {"loss", "loss/distillation", "pseudo_labels/car", "pseudo_labels/sign", "mined", "eval/map_50"} <= set(tags)
    assert result.verdict["summary"] in (tmp_path / "README.md").read_text().replace("\\", "")


@pytest.mark.parametrize(
    ("environment", "run_name", "expected_arguments"),
    [
        ({}, None, {"project": "hf_sfod", "name": "night"}),
        ({"WANDB_PROJECT": "cameras", "WANDB_NAME": "sweep"}, None, {"project": "cameras", "name": "sweep"}),
        ({"WANDB_NAME": "sweep"}, "baseline", {"project": "hf_sfod", "name": "baseline"}),
    ],
)
def test_wandb_receives_the_project_the_run_name_and_the_hyperparameters(
    environment, run_name, expected_arguments, tiny_model, scenes, tmp_path, monkeypatch
):
    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(trackers, "get_available_trackers", lambda: ["wandb"])
    for name in ("WANDB_PROJECT", "WANDB_NAME"):
        monkeypatch.setenv(name, environment.get(name, ""))
    runs.adapt(tiny_model, scenes, tmp_path / "night", report_to="wandb", run_name=run_name, max_steps=1)
    wandb.init.assert_called_once_with(**expected_arguments)
    hyperparameters = wandb.config.update.call_args.args[0]
    expected = {"method": "lpld", "learning_rate": 1e-5, "global_batch_size": 2, "class_threshold": 0.9}
    assert expected.items() <= hyperparameters.items()
    assert wandb.init.return_value.log.call_args.args[0]["images"] == 2
    wandb.init.return_value.finish.assert_called_once()

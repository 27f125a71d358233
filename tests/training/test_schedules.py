import logging
from types import SimpleNamespace

import pytest
import runs

import hf_sfod
from hf_sfod import TrainingOptions
from hf_sfod.training.identity import RunIdentity
from hf_sfod.training.run_config import RunConfig, log_run_config
from hf_sfod.training.schedules import compute_learning_rate, scale_defaults


def test_compute_learning_rate_with_step_decay():
    options = TrainingOptions(learning_rate=1, warmup_steps=4, lr_scheduler_type="step")
    assert [compute_learning_rate(options, index, 70) for index in (0, 1, 3, 49, 50)] == [0.25, 0.5, 1, 1, 0.1]


def test_compute_learning_rate_with_cosine_decay():
    options = TrainingOptions(learning_rate=2, warmup_steps=0.2, lr_scheduler_type="cosine")
    assert [compute_learning_rate(options, index, 10) for index in (0, 2, 6)] == pytest.approx([1, 2, 1])


@pytest.mark.parametrize(
    ("default_batch_size", "world_size", "options", "expected"),
    [
        (1, 1, {}, (1, 1e-3, 0)),
        (1, 8, {}, (1, 8e-3, 0.05)),
        (4, 2, {}, (2, 1e-3, 0)),
        (4, 8, {}, (1, 2e-3, 0.05)),
        (4, 1, {"per_device_train_batch_size": 2}, (2, 5e-4, 0)),
        (1, 2, {"gradient_accumulation_steps": 4}, (1, 8e-3, 0.05)),
        (1, 4, {"optim": "adamw"}, (1, 2e-3, 0.05)),
        (1, 8, {"learning_rate": 0.5}, (1, 0.5, 0)),
    ],
)
def test_scale_defaults_follows_the_global_batch_size(default_batch_size, world_size, options, expected):
    defaults = {"learning_rate": 1e-3, "per_device_train_batch_size": default_batch_size}
    options = TrainingOptions(**options)
    options = options.with_defaults(scale_defaults(defaults, options, world_size))
    assert (options.per_device_train_batch_size, options.learning_rate, options.warmup_steps) == pytest.approx(expected)


def test_scale_defaults_keeps_the_image_count_of_step_counts():
    defaults = {"learning_rate": 1e-3, "per_device_train_batch_size": 1, "max_steps": 800, "warmup_steps": 80}
    scaled_defaults = scale_defaults(defaults, TrainingOptions(), world_size=8)
    assert (scaled_defaults["max_steps"], scaled_defaults["warmup_steps"]) == (100, 10)


def test_adapt_logs_the_global_batch_size_and_the_scaled_learning_rate(tiny_model, scenes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hf_sfod")
    hf_sfod.adapt(tiny_model, scenes, tmp_path, method="lpld", gradient_accumulation_steps=2, max_steps=1)
    assert "global batch size 8 " in caplog.text
    assert "learning rate 0.002, in float32." in caplog.text
    assert runs.read_log(tmp_path)[0]["learning_rate"] == 2e-3


@pytest.mark.parametrize(
    ("options", "expected_decay"), [({}, 0.992016), ({"teacher_keep_rate": 0.9}, 0.9), ({"learning_rate": 1e-3}, 0.996)]
)
def test_adapt_scales_the_default_per_step_ema_decay(options, expected_decay, tiny_model, scenes, tmp_path):
    hf_sfod.adapt(tiny_model, scenes, tmp_path, method="lpu", per_device_train_batch_size=8, max_steps=1, **options)
    assert runs.read_record(tmp_path)["method_options"]["teacher_keep_rate"] == pytest.approx(expected_decay)


def test_log_run_config_warns_that_an_explicit_learning_rate_is_not_scaled(caplog):
    options = TrainingOptions(learning_rate=1e-3, per_device_train_batch_size=1, optim="sgd")
    config = RunConfig(
        options, global_batch_size=8, image_count=80, total_steps=10, save_steps=0, identity=RunIdentity({})
    )
    log_run_config(config, options, SimpleNamespace(num_processes=8, mixed_precision="no"))
    assert "at batch size 1, the equivalent is --learning_rate 0.008." in caplog.text

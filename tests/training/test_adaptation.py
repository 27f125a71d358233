"""What `adapt` and `train` do to the weights."""

import json
import random
import shutil

import model_factories
import pytest
import runs
import torch
from PIL import Image

import hf_sfod
from hf_sfod import LPLD, LPU, InputError
from hf_sfod.data.scenes import write_scenes
from hf_sfod.training.step import update_ema


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lpld", "lpu", "auto", "adabn"])
def test_adapt_does_not_depend_on_target_labels(method, tiny_model, scenes, tmp_path):
    labels = json.loads((scenes / "train/_annotations.coco.json").read_text())
    rng = random.Random(0)
    for annotation in labels["annotations"]:
        annotation.update(category_id=rng.choice(labels["categories"])["id"], bbox=[rng.randrange(40)] * 4)
    labels["images"] = labels["images"][:1:-1]
    for name in ("randomized", "removed"):
        shutil.copytree(scenes, tmp_path / name)
    (tmp_path / "randomized/train/_annotations.coco.json").write_text(json.dumps(labels))
    for path in tmp_path.glob("removed/*/*.json"):
        path.unlink()

    result = runs.adapt(tiny_model, scenes, tmp_path / "reference_run", method, eval_dataset_name=scenes)
    assert result.verdict["healthy"]
    assert not runs.have_identical_weights(result.output_dir, tiny_model)
    for name in ("randomized", "removed"):
        runs.adapt(tiny_model, tmp_path / name, tmp_path / f"{name}_run", method)
        assert runs.have_identical_weights(result.output_dir, tmp_path / f"{name}_run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options", "min_gain"),
    [
        # BatchNorm is frozen, so this gain comes from gradient steps alone.
        ("lpld", {"teacher_keep_rate": 0.5, "learning_rate": 3e-3}, 0.05),
        ("auto", {}, 0.15),
    ],
)
def test_adapt_raises_ap_on_synthetic_fog(method, options, min_gain, tiny_model, tmp_path):
    train_images = write_scenes(tmp_path / "train", 32, seed=5, fog=0.45, labeled=False)
    test_images = write_scenes(tmp_path / "test", 32, seed=6, fog=0.45)
    result = hf_sfod.adapt(tiny_model, train_images, tmp_path / "run", method=method, num_train_epochs=6, **options)
    source_ap, adapted_ap = (hf_sfod.evaluate(model, test_images)["map_50"] for model in (tiny_model, result.model))
    assert adapted_ap > source_ap + min_gain
    assert result.verdict["status"] == "healthy"


def test_update_ema_interpolates_the_parameters():
    teacher, student = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch.nn.init.constant_(teacher.weight, 4.0)
    torch.nn.init.constant_(student.weight, 8.0)
    update_ema(teacher, student, ema_decay=0.75)
    assert (teacher.weight.item(), student.weight.item()) == (5, 8)


@pytest.mark.parametrize(
    ("method", "image_count", "is_boundary", "expected_decay"),
    [
        (LPLD(), 2999, False, None),
        (LPLD(), 3000, False, 0.75),
        (LPLD(), 5, True, 0.75),
        (LPLD(max_teacher_interval=0), 10**5, False, None),
        (LPU(), 2, False, 0.996),
    ],
)
def test_teacher_keep_returns_the_ema_decay_when_an_update_is_due(method, image_count, is_boundary, expected_decay):
    assert method.teacher_keep(image_count, is_boundary) == expected_decay


def test_trainer_updates_the_teacher_after_a_partial_epoch(tiny_model, scenes, tmp_path):
    runs.adapt(tiny_model, scenes, tmp_path, max_steps=2, save_steps=2, learning_rate=0.01)
    student = torch.load(tmp_path / "checkpoint-2/training_state.pt")["learner"]["other_network"]
    source, teacher = runs.load_weights(tiny_model), runs.load_weights(tmp_path)
    assert not torch.allclose(student["classifier.weight"], source["classifier.weight"])
    for name in source:
        torch.testing.assert_close(teacher[name].float(), 0.75 * source[name] + 0.25 * student[name])


@pytest.mark.slow
def test_bf16_changes_the_result_and_keeps_float32_weights(source_model, scenes, tmp_path):
    result = runs.adapt(source_model, scenes, tmp_path / "bf16", "lpu", max_steps=2, bf16=True)
    runs.adapt(source_model, scenes, tmp_path / "float32", "lpu", max_steps=2)
    assert {parameter.dtype for parameter in result.model.parameters()} == {torch.float32}
    assert runs.read_record(tmp_path / "bf16")["skipped_steps"] == 0
    assert not runs.have_identical_weights(tmp_path / "bf16", tmp_path / "float32")


def test_adabn_estimates_target_statistics_and_changes_no_parameter(source_model, scenes, tmp_path):
    model = runs.adapt(source_model, scenes / "val", tmp_path, "adabn").model
    processor = hf_sfod.FasterRcnnImageProcessor.from_config(model.config)
    pixels = processor([Image.open(path) for path in scenes.glob("val/*.png")])["pixel_values"]
    mean, std = (torch.tensor(values)[:, None, None] for values in (model.config.pixel_mean, model.config.pixel_std))
    activations = model.backbone.body.conv1((pixels - mean) / std)
    batch_norm = model.backbone.body.bn1
    torch.testing.assert_close(batch_norm.running_mean, activations.mean((0, 2, 3)), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(batch_norm.running_var, activations.var((0, 2, 3)), rtol=1e-3, atol=1e-4)
    source = runs.load_weights(source_model)
    assert all(torch.equal(parameter, source[name]) for name, parameter in model.named_parameters())


@pytest.mark.slow
def test_adabn_rejects_frozen_statistics_and_auto_keeps_them(scenes, tmp_path):
    model = model_factories.build_detector(source_statistics=False, live_batch_norm=False)
    with pytest.raises(InputError, match="statistics from source training"):
        runs.adapt(model, scenes, tmp_path, "adabn")
    adapted_model = runs.adapt(model, scenes, tmp_path, "auto", max_steps=2).model
    assert all(torch.equal(after, before) for after, before in zip(adapted_model.buffers(), model.buffers()))


@pytest.mark.slow
def test_train_matches_classes_by_name_and_synonym(scenes, tmp_path):
    model = model_factories.build_detector(classes=["Sign", "tram", "CAR", "pedestrian"])
    options = {**runs.FAST_OPTIONS, "model": model, "max_steps": 1, "learning_rate": 0}
    fine_tuned_model = hf_sfod.train(scenes, tmp_path / "fine_tuned", **options).model
    assert fine_tuned_model.config.class_names == ["Sign", "tram", "CAR", "pedestrian"]
    replaced_model = hf_sfod.train(scenes, tmp_path / "replaced", replace_classes=True, **options).model
    assert replaced_model.config.class_names == ["car", "person", "sign"]
    assert torch.equal(replaced_model.classifier.weight, model.classifier.weight[[2, 3, 0, 4]])
    assert torch.equal(replaced_model.regressor.weight[:8], model.regressor.weight[8:])

"""Models, datasets and methods that are passed as objects."""

import shutil

import datasets
import pytest
import runs
import torch
from PIL import Image

import hf_sfod
from hf_sfod import LPLD, InputError
from hf_sfod.data import DataOptions, load_images, load_labelled


def test_adapt_records_the_origins_of_a_loaded_model_and_datasets(tiny_model, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(scenes.parent)
    images = load_images(scenes.name, "val", DataOptions(label_format="coco"))
    eval_rows = load_labelled(scenes.name, "train")
    runs.adapt(hf_sfod.load_model(tiny_model), images, tmp_path, max_steps=1, eval_dataset_name=eval_rows)
    record = runs.read_record(tmp_path)
    assert record["source_model"] == str(tiny_model)
    assert (record["dataset"], record["split"], record["images"]) == (str(scenes), "val", 5)
    assert (record["eval_dataset"], record["eval_split"]) == (str(scenes), "train")
    assert record["data_options"]["label_format"] == "coco"
    assert scenes.name in (tmp_path / "README.md").read_text()
    assert not (tmp_path / "source_model").exists()


@pytest.mark.parametrize("modified_part", ["weights", "config"])
def test_adapt_records_no_origin_for_modified_inputs(modified_part, tiny_model, scenes, tmp_path):
    model = hf_sfod.load_model(tiny_model)
    if modified_part == "weights":
        model.classifier.bias.data += 0.1
    else:
        model.config.nms_iou = 0.4
    runs.adapt(model, load_images(scenes).select(range(4)), tmp_path, max_steps=1)
    record = runs.read_record(tmp_path)
    assert (record["source_model"], record["dataset"]) == (str(tmp_path / "source_model"), None)
    assert torch.equal(runs.load_weights(tmp_path / "source_model")["classifier.bias"], model.classifier.bias)


@pytest.mark.parametrize(("eval_split", "expected_count"), [("train", 7), ("val", 0)])
def test_train_counts_evaluation_images_in_the_training_set(eval_split, expected_count, tiny_model, scenes, tmp_path):
    hf_sfod.train(scenes, tmp_path, model=tiny_model, max_steps=1, eval_dataset_name=scenes, eval_split=eval_split)
    assert runs.read_record(tmp_path)["eval_overlap_count"] == expected_count


def test_adapt_saves_a_loaded_model_whose_directory_it_overwrites(tiny_model, scenes, tmp_path):
    output_dir = shutil.copytree(tiny_model, tmp_path / "model")
    runs.adapt(hf_sfod.load_model(output_dir), scenes, output_dir, max_steps=1, overwrite_output_dir=True)
    assert runs.have_identical_weights(output_dir / "source_model", tiny_model)


def test_train_on_loaded_rows_matches_train_on_their_path(tiny_model, scenes, tmp_path):
    options = {**runs.FAST_OPTIONS, "model": tiny_model, "max_steps": 1}
    hf_sfod.train(scenes, tmp_path / "path", **options)
    hf_sfod.train(load_labelled(scenes, purpose="train"), tmp_path / "loaded", **options)
    assert runs.have_identical_weights(tmp_path / "path", tmp_path / "loaded")
    assert runs.read_record(tmp_path / "loaded")["dataset"] == str(scenes)


def test_adapt_on_images_in_memory_matches_adapt_on_files(tiny_model, scenes, tmp_path):
    scene = Image.open(scenes / "train/0000.png")
    images = [scene.convert("L"), scene.convert("RGBA").resize((50, 120)), scene.resize((700, 40)).convert("P")]
    (tmp_path / "images").mkdir()
    for index, image in enumerate(images):
        image.save(tmp_path / f"images/{index}.png")
    model = hf_sfod.load_model(tiny_model)
    runs.adapt(tiny_model, tmp_path / "images", tmp_path / "files")
    runs.adapt(model, datasets.Dataset.from_dict({"photo": images}), tmp_path / "memory")
    assert runs.have_identical_weights(tmp_path / "files", tmp_path / "memory")
    assert torch.equal(model.classifier.weight, runs.load_weights(tiny_model)["classifier.weight"])


def test_adapt_runs_an_unregistered_method_subclass(tiny_model, scenes, tmp_path):
    class ConstantLossLPLD(LPLD):
        def __init__(self, constant):
            super().__init__()
            self.constant = constant

        def losses(self, step):
            return {**super().losses(step), "constant": torch.full((len(step.images),), self.constant)}

    method = ConstantLossLPLD(0.25)
    runs.adapt(tiny_model, scenes, tmp_path, method, max_steps=1, class_threshold=0.5)
    record = runs.read_record(tmp_path)
    assert runs.read_log(tmp_path)[0]["loss/constant"] == 0.25
    assert (record["method"], record["citation"]) == ("ConstantLossLPLD", "")
    assert (record["method_options"]["class_threshold"], method.class_threshold) == (0.5, 0.9)


def test_adapt_passes_model_revision_to_load_model(tiny_model, scenes, tmp_path, monkeypatch):
    models = {("owner/model", "v2"): hf_sfod.load_model(tiny_model)}
    monkeypatch.setattr("hf_sfod.training.inputs.load_model", lambda source, revision: models[source, revision])
    runs.adapt("owner/model", scenes, tmp_path, max_steps=1, model_revision="v2")
    assert runs.read_record(tmp_path)["options"]["model_revision"] == "v2"


@pytest.mark.parametrize(
    ("variable", "name"), [("ACCELERATE_USE_FSDP", "FSDP"), ("ACCELERATE_USE_DEEPSPEED", "DeepSpeed")]
)
def test_adapt_rejects_sharded_launcher_configs(variable, name, tiny_model, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "true")
    with pytest.raises(InputError, match=f"enables {name} .* data parallel only"):
        runs.adapt(tiny_model, scenes, tmp_path / "run")
    assert not (tmp_path / "run").exists()

"""The model through transformers' interfaces."""

import json
import os
import subprocess
import sys

import model_factories
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection, Trainer, TrainingArguments

import hf_sfod
from hf_sfod import InputError
from hf_sfod.models.loading import MODEL_FILES

LOADING_SCRIPT = """
import json, sys
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection, pipeline
model_directory, saved_copy, path = sys.argv[1:]
remote = {remote}
if not remote:
    import hf_sfod
trust_options = dict(trust_remote_code=True) if remote else dict()
processor = AutoImageProcessor.from_pretrained(model_directory, **trust_options)
model = AutoModelForObjectDetection.from_pretrained(model_directory, **trust_options)
model.save_pretrained(saved_copy), processor.save_pretrained(saved_copy)
image = Image.open(path)
(result,) = processor.post_process_object_detection(model(**processor(image)), 0.5, [image.size[::-1]])
pipeline_results = pipeline("object-detection", model=saved_copy, **trust_options)(path)
print(json.dumps([{{key: value.tolist() for key, value in result.items()}}, pipeline_results]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True], ids=["after import", "trust_remote_code"])
def test_auto_classes_and_pipeline_match_predict_in_a_new_process(remote, source_model, scenes, tmp_path):
    image = scenes / "val/0000.png"
    command = [sys.executable, "-c", LOADING_SCRIPT.format(remote=remote), source_model, tmp_path / "saved_copy", image]
    offline_environment = {**os.environ, "HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, env=offline_environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stderr
    assert "not supported" not in process.stderr
    auto_class_result, pipeline_results = json.loads(process.stdout)
    (expected,) = hf_sfod.predict(source_model, image)
    assert len(expected.boxes) > 0
    np.testing.assert_allclose(auto_class_result["boxes"], expected.boxes, atol=0.01)
    np.testing.assert_allclose([detection["score"] for detection in pipeline_results], expected.scores, atol=1e-4)
    np.testing.assert_allclose(
        [list(detection["box"].values()) for detection in pipeline_results], expected.boxes, atol=1.01
    )
    assert [detection["label"] for detection in pipeline_results] == [
        model_factories.CLASSES[label] for label in expected.labels
    ]
    assert {path.name for path in (tmp_path / "saved_copy").iterdir()} == set(MODEL_FILES)


def test_forward_on_mixed_sizes_equals_each_image_alone(source_model, scenes):
    model, processor = (
        auto_class.from_pretrained(source_model) for auto_class in (AutoModelForObjectDetection, AutoImageProcessor)
    )
    small = Image.open(scenes / "val/0000.png").resize((128, 64))
    images = [small, small.rotate(90, expand=True).convert("L"), small.resize((900, 100)).convert("RGBA")]

    def detect(batch, sizes):
        return processor.post_process_object_detection(model(**processor(batch)), 0.05, sizes)

    batch_results = detect(images, [image.size[::-1] for image in images])
    for image, result in zip(images, batch_results):
        torch.testing.assert_close(result, detect(image, [image.size[::-1]])[0], rtol=1e-4, atol=1e-3)
        assert 0.5 * max(image.size) < result["boxes"].max() <= max(image.size) + 1e-3
    # The first image needs no resizing, so the stages return its original coordinates.
    torch.testing.assert_close(
        batch_results[0]["boxes"], model.detect([processor.to_tensor(small)])[0].boxes, rtol=0, atol=0.01
    )


def test_processor_normalizes_labels_to_the_unpadded_image():
    images = [Image.new("RGB", (200, 100)), Image.new("RGB", (50, 100))]
    objects = [
        {"bbox": [[20, 10, 40, 50]], "category": [2]},
        {"annotations": [{"bbox": [0, 0, 25, 25], "category_id": 1}]},
    ]
    first, second = hf_sfod.FasterRcnnImageProcessor(64)(images, objects)["labels"]
    assert first["boxes"].tolist() == [pytest.approx([0.2, 0.35, 0.2, 0.5])]
    assert (second["boxes"].tolist(), second["class_labels"].tolist()) == ([[0.25, 0.125, 0.5, 0.25]], [1])


@pytest.mark.parametrize(
    ("size", "expected"), [((1024, 2048), (600, 1200)), ((375, 1242), (402, 1333)), ((501, 333), (903, 600))]
)
def test_resized_size_matches_hand_computed_value(size, expected):
    assert hf_sfod.FasterRcnnImageProcessor().resized_size(*size) == expected


@pytest.mark.slow
def test_trainer_fine_tunes_and_keeps_frozen_layers_frozen(source_model, scenes, tmp_path):
    model, processor = (
        auto_class.from_pretrained(source_model) for auto_class in (AutoModelForObjectDetection, AutoImageProcessor)
    )
    rows = [
        {"image": Image.open(row["image"]["path"]), "objects": row["objects"]} for row in hf_sfod.load_labelled(scenes)
    ]
    rows[0] = {"image": Image.new("L", (40, 90)), "objects": {"bbox": [], "category": []}}
    stem = model.backbone.body.conv1.weight.clone()
    arguments = TrainingArguments(
        tmp_path, max_steps=8, learning_rate=1e-3, remove_unused_columns=False, report_to="none", use_cpu=True
    )

    def collate(batch):
        return processor([row["image"] for row in batch], [row["objects"] for row in batch])

    trainer = Trainer(model, arguments, collate, rows, rows, processing_class=processor)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before
    assert torch.equal(model.backbone.body.conv1.weight, stem)
    assert torch.equal(hf_sfod.load_model(tmp_path / "checkpoint-8").classifier.weight, model.classifier.weight)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["resnet50-c4", "vgg16", "resnet50-fpn", "convnext_atto-fpn"])
def test_save_and_load_preserve_detections_and_frozen_layers(architecture, tmp_path):
    model, pixels = model_factories.build_detector(architecture), model_factories.make_images((64, 96))
    hf_sfod.save_model(model, tmp_path)
    loaded = hf_sfod.load_model(tmp_path)
    assert torch.equal(loaded.detect(pixels)[0].scores, model.detect(pixels)[0].scores)
    frozen = [
        {name for name, parameter in variant.named_parameters() if not parameter.requires_grad}
        for variant in (model, loaded)
    ]
    assert frozen[0] == frozen[1] != set()


@pytest.mark.slow
def test_pretrained_backbone_equals_timm():
    import timm

    model, (image,) = hf_sfod.build_model("resnet18-lite", ["car"]).eval(), model_factories.make_images((64, 96))
    reference = timm.create_model("resnet18.tv_in1k", pretrained=True, features_only=True).eval()
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = reference(((image / 255 - mean) / std)[None])[3][0].flatten(1).T
    torch.testing.assert_close(model.extract_features([image]).flat_features[0], expected, rtol=0, atol=1e-4)


def test_build_model_rejects_an_unknown_or_remote_backbone():
    for name in ("resnet5", "hf-hub:timm/resnet18"):
        with pytest.raises(InputError, match="no backbone"):
            hf_sfod.build_model(f"{name}-fpn", ["car"])


def test_forward_accepts_return_dict(source_model):
    model, pixel_values = hf_sfod.load_model(source_model), torch.rand(1, 3, 64, 96)
    output = model(pixel_values, return_dict=True)
    torch.testing.assert_close(
        model(pixel_values, return_dict=False), (output.scores, output.class_labels, output.boxes)
    )

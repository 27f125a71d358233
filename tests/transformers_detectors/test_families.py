"""The contract of `TransformersDetector`, for every family and every method that it supports."""

import json
import subprocess
import sys

import pytest
import torch
from model_factories import make_images, make_step
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers_factories import SETTINGS, assert_same_detections

import hf_sfod
from hf_sfod.methods import METHODS
from hf_sfod.models.transformers_detector.configuration import MODEL_TYPES
from hf_sfod.structures import ImageBatch

pytestmark = pytest.mark.slow

SOFTMAX_TYPES = ("detr", "table-transformer", "yolos")
LIVE_BATCH_NORM_TYPES = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2", "lw_detr")
DETECT_WITHOUT_HF_SFOD = """
import json, sys, torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

image, results = Image.open(sys.argv[1]), []
for directory in sys.argv[2:]:
    processor = AutoImageProcessor.from_pretrained(directory)
    model = AutoModelForObjectDetection.from_pretrained(directory)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (result,) = processor.post_process_object_detection(outputs, 0.05, [(image.height, image.width)])
    results.append([type(model).__name__, *(result[key].tolist() for key in ("boxes", "scores", "labels"))])
assert "hf_sfod" not in sys.modules
print(json.dumps(results))
"""


def detect_in_image(detector, image):
    """Return the boxes, scores and labels of `detector`, in the pixels of `image`."""
    pixels = detector.get_image_processor().to_tensor(image)
    (detections,) = detector.detect([pixels])
    scale = torch.tensor([image.width / pixels.shape[2], image.height / pixels.shape[1]] * 2)
    return detections.boxes * scale, detections.scores, detections.labels


def test_factories_cover_every_model_type():
    assert sorted(SETTINGS) == sorted(MODEL_TYPES)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_detect_equals_post_process_object_detection(model_type, get_source_directory, scenes):
    directory, image = get_source_directory(model_type), Image.open(scenes / "val/0000.png")
    model = AutoModelForObjectDetection.from_pretrained(directory)
    processor = AutoImageProcessor.from_pretrained(directory)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.05, [(image.height, image.width)])

    detector = hf_sfod.load_model(directory)
    assert detector.config.score_type == ("softmax" if model_type in SOFTMAX_TYPES else "sigmoid")
    assert detector.config.source_statistics == (model_type in LIVE_BATCH_NORM_TYPES)
    assert_same_detections(detect_in_image(detector, image), [expected[key] for key in ("boxes", "scores", "labels")])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_extract_features_does_not_depend_on_the_batch(model_type, get_source_directory):
    detector = hf_sfod.load_model(get_source_directory(model_type)).train()
    images = make_images((64, 64), (96, 96), (64, 64))
    batch_outputs = detector.extract_features(ImageBatch.from_images(images)).outputs
    assert (len(batch_outputs) > 1) == (model_type != "yolos")
    for index in (1, 2):
        for batch_output, output in zip(batch_outputs, detector.extract_features([images[index]]).outputs, strict=True):
            torch.testing.assert_close(batch_output.logits[index], output.logits[0], atol=1e-3, rtol=0)
            torch.testing.assert_close(batch_output.boxes[index], output.boxes[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_method_losses_are_finite_with_and_without_pseudo_labels(model_type, get_source_directory):
    detector = hf_sfod.load_model(get_source_directory(model_type))
    step = make_step(hf_sfod.Auto(), detector, make_images((64, 64), (64, 64)))
    for has_labels in (True, False):
        step.teacher.config.score_threshold = 0.05 if has_labels else 1.0
        for name in ("auto", "mean_teacher", "pseudo_label", "lpld", "lpu"):
            method = METHODS[name]() if name == "auto" else METHODS[name](confidence_threshold=0.2)
            method.apply_model_defaults(detector.config)
            method.check(detector.config)
            step.student.zero_grad()
            losses = method.losses(step)
            assert (losses["set_l1"] > 0).tolist() == [has_labels] * 2, name
            assert all(loss.shape == (2,) and loss.isfinite().all() for loss in losses.values()), name
            sum(losses.values()).sum().backward()
            gradients = [parameter.grad for parameter in step.student.parameters() if parameter.grad is not None]
            assert torch.nn.utils.get_total_norm(gradients).isfinite(), name


def test_adapt_saves_models_that_plain_transformers_loads(get_source_directory, scenes, tmp_path):
    results = []
    for model_type in MODEL_TYPES:
        source = get_source_directory(model_type)
        # Pseudo-labels have no guard that could roll the update back.
        options = {"max_steps": 1, "learning_rate": 1e-3, "confidence_threshold": 0.2, "save_steps": 0}
        options |= {"class_names": ["sign", "car"], "image_size": 96, "per_device_train_batch_size": 2}
        results.append(hf_sfod.adapt(source, scenes, tmp_path / model_type, method="pseudo_label", **options))
        assert (results[-1].model.config.class_names, results[-1].model.config.image_size) == (["sign", "car"], 96)
        if model_type in LIVE_BATCH_NORM_TYPES:
            results.append(hf_sfod.adapt(source, scenes, tmp_path / f"{model_type}_adabn", method="adabn"))
            source_norm = hf_sfod.load_model(source).get_batch_norms()[0]
            assert not results[-1].model.get_batch_norms()[0].running_mean.equal(source_norm.running_mean)
        else:
            with pytest.raises(hf_sfod.InputError, match="adabn needs BatchNorm"):
                hf_sfod.adapt(source, scenes, tmp_path / "refused", method="adabn")

    image_path = scenes / "val/0000.png"
    command = [sys.executable, "-c", DETECT_WITHOUT_HF_SFOD, image_path, *(result.output_dir for result in results)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for result, (class_name, *expected) in zip(results, json.loads(process.stdout), strict=True):
        assert class_name == type(result.model.model).__name__
        assert_same_detections(detect_in_image(result.model, Image.open(image_path)), expected, tolerance=1e-3)

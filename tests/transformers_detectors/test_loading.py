import json
import shutil

import pytest
import runs
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers_factories import build_processor, build_transformers_model

import hf_sfod


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_load_model_never_imports_code_from_the_directory(get_source_directory, tmp_path):
    directory = shutil.copytree(get_source_directory("detr"), tmp_path / "model")
    (directory / "custom.py").write_text("raise SystemExit('imported')")
    auto_map = dict.fromkeys(("AutoConfig", "AutoModelForObjectDetection", "AutoImageProcessor"), "custom.Custom")
    update_json(directory / "config.json", auto_map=auto_map)
    update_json(directory / "preprocessor_config.json", auto_map=auto_map)
    hf_sfod.save_model(hf_sfod.load_model(directory), tmp_path / "copy")
    assert not any("auto_map" in path.read_text() for path in (tmp_path / "copy").glob("*config.json"))

    update_json(directory / "config.json", model_type="pp_ocrv5_mobile_det")
    with pytest.raises(hf_sfod.InputError, match="its model type is 'pp_ocrv5_mobile_det'"):
        hf_sfod.load_model(directory)


def test_load_model_refuses_a_model_without_detection_heads():
    with pytest.raises(hf_sfod.InputError, match="DetrModel is not a detector"):
        hf_sfod.load_model(build_transformers_model("detr").model)


def test_load_model_finds_the_processor_of_a_model_object(get_source_directory):
    model = AutoModelForObjectDetection.from_pretrained(get_source_directory("detr"))
    assert hf_sfod.load_model(model).config.image_size == 64
    assert hf_sfod.load_model(build_transformers_model("detr")).config.image_size == 800


def test_adapt_does_not_overwrite_a_model_that_another_program_saved(get_source_directory, scenes, tmp_path):
    directory = shutil.copytree(get_source_directory("rt_detr"), tmp_path / "model")
    with pytest.raises(hf_sfod.InputError, match="already exists"):
        runs.adapt(get_source_directory("detr"), scenes, directory, overwrite_output_dir=True)
    assert runs.have_identical_weights(directory, get_source_directory("rt_detr"))


@pytest.mark.parametrize(
    ("model_type", "image_size", "expected_size"),
    [("detr", 32, (32, 96)), ("detr", 128, (85, 256)), ("rt_detr", 100, (96, 96)), ("rf_detr", 75, (80, 80))],
)
def test_set_image_size_is_saved_with_the_processor(model_type, image_size, expected_size, tmp_path):
    detector = hf_sfod.TransformersDetector(build_transformers_model(model_type), build_processor(model_type))
    detector.config.set_image_size(image_size)
    hf_sfod.save_model(detector, tmp_path)
    inputs = AutoImageProcessor.from_pretrained(tmp_path)(Image.new("RGB", (300, 100)), return_tensors="pt")
    assert inputs["pixel_values"].shape[2:] == detector.get_image_processor().resized_size(100, 300) == expected_size


def test_build_inputs_equals_a_processor_that_pads(scenes):
    options = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}
    processor, image = build_processor("detr", **options), Image.open(scenes / "val/0000.png")
    wrapper = hf_sfod.TransformersDetector(build_transformers_model("detr"), processor).get_image_processor()
    expected = processor(image, return_tensors="pt")
    actual = wrapper.build_inputs(wrapper.to_tensor(image)[None])
    torch.testing.assert_close(actual, (expected["pixel_values"], expected["pixel_mask"]))


def test_predict_names_an_image_size_with_too_few_positions(scenes):
    detector = hf_sfod.TransformersDetector(
        build_transformers_model("rt_detr", num_queries=30), build_processor("rt_detr")
    )
    with pytest.raises(hf_sfod.InputError, match="Raise --image_size"):
        hf_sfod.predict(detector, scenes, image_size=32)


@pytest.mark.slow
def test_repeated_class_names_are_distinct_in_scores_and_unchanged_in_the_saved_model(scenes, tmp_path):
    names = ["N/A", "car", "N/A", "person", "N/A"]
    detector = hf_sfod.TransformersDetector(build_transformers_model("detr", names), build_processor("detr"))
    assert detector.config.class_names == ["N/A", "car", "N/A (2)", "person", "N/A (4)"]
    result = runs.adapt(detector, scenes, tmp_path, max_steps=1, eval_dataset_name=scenes)
    assert {"car", "person"} <= result.scores["per_class"].keys()
    assert list(json.loads((tmp_path / "config.json").read_text())["id2label"].values()) == names
    assert "Source" in hf_sfod.report(tmp_path).read_text()

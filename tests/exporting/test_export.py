"""Validation and overwriting in `export`. tests/conversion loads the exported checkpoints in their libraries."""

import copy

import peers
import pytest
import yaml

import hf_sfod
from hf_sfod import InputError
from hf_sfod.exporting.legacy_exports import register_legacy_export
from hf_sfod.utils.output_directory import open_output_directory


@pytest.fixture(scope="module")
def converted_model():
    reference_model = peers.build_torchvision_model("fasterrcnn_mobilenet_v3_large_fpn")
    return hf_sfod.from_torchvision(reference_model, peers.CLASS_NAMES)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("format", ["torchvision", "detectron2"])
def test_export_rejects_a_library_that_the_model_was_not_converted_from(source_model, tmp_path, format):
    with pytest.raises(InputError, match=f"not converted from {format}.* Use --format onnx"):
        hf_sfod.export(source_model, tmp_path, format)


@pytest.mark.parametrize("name", ["model_final.pth", "config.yaml"])
def test_export_refuses_to_replace_a_user_file_before_loading_the_model(name, tmp_path):
    (tmp_path / name).write_text("user data")
    (tmp_path / "class_names.json").write_text('["car"]')
    with pytest.raises(InputError, match=f"{name} already exists .* never replaced"):
        hf_sfod.export(tmp_path / "missing", tmp_path, "detectron2", overwrite_output_dir=True)
    assert read_files(tmp_path) == {name: b"user data", "class_names.json": b'["car"]'}


@pytest.mark.parametrize(
    ("sections", "expected_names"),
    [
        (["INPUT", "MODEL", "TEST", "VERSION"], ["class_names.json", "config.yaml", "model_final.pth"]),
        (["INPUT", "MODEL", "TEST", "VERSION", "SOLVER"], []),
    ],
)
def test_register_legacy_export_distinguishes_an_export_from_a_training_run(sections, expected_names, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(dict.fromkeys(sections, 2), default_flow_style=None))
    for name in ("model_final.pth", "model.pth", "model.onnx", "class_names.json"):
        (tmp_path / name).write_text("[]")
    with open_output_directory(tmp_path) as output:
        register_legacy_export(output)
        assert output.list_files("export") == expected_names


@pytest.mark.slow
def test_export_replaces_an_export_without_a_manifest_only_after_verification(converted_model, tmp_path):
    model = copy.deepcopy(converted_model)
    hf_sfod.export(model, tmp_path, "torchvision")
    original_files = read_files(tmp_path)
    (tmp_path / "hf_sfod_manifest.json").unlink()
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        hf_sfod.export(model, tmp_path, "torchvision")

    model.config.roi_aligned = True  # torchvision does not implement this
    with pytest.raises(InputError, match="nothing was written"):
        hf_sfod.export(model, tmp_path, "torchvision", overwrite_output_dir=True)
    assert read_files(tmp_path) == original_files
    assert model.config.score_threshold == 0.05

    model.config.roi_aligned, model.config.image_size = False, 128
    hf_sfod.export(model, tmp_path, "torchvision", overwrite_output_dir=True)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["min_size"] == 128

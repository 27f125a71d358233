"""The files that `predict` writes, and those that it must not replace."""

import errno
import os
import re
import shutil

import pytest
import yaml
from PIL import Image

import hf_sfod
from hf_sfod import InputError
from hf_sfod.evaluation import prediction
from hf_sfod.utils.manifest import read_manifest

LABEL_FILES = {"coco": "predictions.json", "voc": "Annotations/0000.xml", "yolo": "labels/train/0000.txt"}
IMAGE_DIRECTORIES = {"coco": ".", "voc": "JPEGImages", "yolo": "images/train"}


@pytest.fixture(scope="module")
def model(source_model):
    return hf_sfod.load_model(source_model)


@pytest.fixture
def image_directory(scenes, tmp_path):
    """Five images without labels."""
    return shutil.copytree(scenes / "val", tmp_path / "photos", ignore=shutil.ignore_patterns("*.json"))


@pytest.fixture
def forbid_inference(monkeypatch):
    """Return a function after which `predict` fails the test if it runs the model."""
    return lambda: monkeypatch.setattr(prediction, "detect_rows", lambda *_, **__: pytest.fail("the model ran"))


def edit_label_file(path):
    """Change the file's content but not its boxes, as an annotation tool does. Such tools do not export scores."""
    path.write_text(re.sub(r', "score": [^,}]+', "", path.read_text()) + "\n")


def test_predict_writes_the_yolo_layout_that_cvat_imports(model, image_directory, tmp_path):
    output_directory = tmp_path / "out"
    predictions = hf_sfod.predict(model, image_directory, output_directory, format="yolo")
    config = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert config == {"train": "train.txt", "names": {0: "car", 1: "person", 2: "sign"}}
    image_paths = (output_directory / "train.txt").read_text().splitlines()
    assert image_paths == [f"./images/train/{index:04}.png" for index in range(5)]
    row_counts = [len(path.read_text().splitlines()) for path in sorted(output_directory.glob("labels/train/*.txt"))]
    assert row_counts == [len(image.boxes) for image in predictions]


def test_predict_records_the_role_of_each_file(model, image_directory, tmp_path):
    hf_sfod.predict(model, image_directory / "0000.png", tmp_path / "out", draw=True)
    roles = {name: entry.role for name, entry in read_manifest(tmp_path / "out").items()}
    assert roles == {"predictions.json": "prediction", "pictures/0000.png.jpg": "visualization"}


@pytest.mark.parametrize("format", LABEL_FILES)
def test_predict_never_replaces_edited_predictions(model, image_directory, tmp_path, format, forbid_inference):
    hf_sfod.predict(model, image_directory, tmp_path / "out", format=format)
    label_path = tmp_path / "out" / LABEL_FILES[format]
    edit_label_file(label_path)
    edited_text = label_path.read_text()
    forbid_inference()
    with pytest.raises(InputError, match=f"{LABEL_FILES[format]} was edited"):
        hf_sfod.predict(model, image_directory, tmp_path / "out", format=format, overwrite_output_dir=True)
    assert label_path.read_text() == edited_text


@pytest.mark.parametrize(
    ("format", "name"),
    [
        *LABEL_FILES.items(),
        ("voc", "Annotations/other.XML"),
        ("yolo", "labels/val/other.txt"),
        ("yolo", "data.yaml"),
        ("coco", "pictures/holiday.png"),
    ],
)
def test_predict_never_replaces_or_mixes_with_unlisted_files(
    model, image_directory, tmp_path, format, name, forbid_inference
):
    user_path = tmp_path / "out" / name
    user_path.parent.mkdir(parents=True)
    user_path.write_text("user")
    forbid_inference()
    with pytest.raises(InputError, match=f"{name} already exists and is not listed"):
        hf_sfod.predict(model, image_directory, tmp_path / "out", format=format, draw=True, overwrite_output_dir=True)
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [user_path]
    assert user_path.read_text() == "user"


def test_predict_overwrite_removes_stale_files_of_the_same_format_only(model, image_directory, tmp_path):
    output_directory = tmp_path / "out"
    hf_sfod.predict(model, image_directory, output_directory, format="voc", draw=True)
    hf_sfod.predict(model, image_directory, output_directory, format="coco")
    image_path = image_directory / "0001.png"
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        hf_sfod.predict(model, image_path, output_directory, format="voc")
    hf_sfod.predict(model, image_path, output_directory, format="voc", draw=True, overwrite_output_dir=True)
    assert [path.name for path in output_directory.glob("Annotations/*")] == ["0001.xml"]
    assert [path.name for path in output_directory.glob("pictures/*")] == ["0001.png.jpg"]
    assert (output_directory / "predictions.json").is_file()


def test_predict_overwrites_visualizations_that_have_a_marker_and_no_manifest(model, image_directory, tmp_path):
    visualization_directory = tmp_path / "out/pictures"
    visualization_directory.mkdir(parents=True)
    for name in (".drawn_by_hf_sfod", "old.jpg"):
        (visualization_directory / name).touch()
    hf_sfod.predict(model, image_directory / "0000.png", tmp_path / "out", draw=True, overwrite_output_dir=True)
    assert [path.name for path in visualization_directory.iterdir()] == ["0000.png.jpg"]


def test_predict_rejects_an_unwritable_output_before_inference(model, image_directory, forbid_inference):
    forbid_inference()
    with pytest.raises(InputError, match=r"0000\.png/out: cannot write to this directory"):
        hf_sfod.predict(model, image_directory, image_directory / "0000.png/out")


def test_predict_leaves_no_partial_output_when_the_disk_is_full(model, image_directory, tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", raise_disk_full)
        with pytest.raises(InputError, match=r"out: cannot write .*No space left on device"):
            hf_sfod.predict(model, image_directory, tmp_path / "out", format="voc", draw=True)
    assert not (tmp_path / "out").exists()
    hf_sfod.predict(model, image_directory, tmp_path / "out", format="voc", draw=True)
    assert len(list(tmp_path.glob("out/pictures/*.jpg"))) == 5


def test_predict_passes_a_low_threshold_without_editing_the_config(model, image_directory):
    config_thresholds = []
    with model.classifier.register_forward_hook(lambda *_: config_thresholds.append(model.config.score_threshold)):
        predictions = hf_sfod.predict(model, image_directory, threshold=0.001)
    assert 0.001 < min(image.scores.min() for image in predictions) < 0.05
    assert set(config_thresholds) == {0.05}


@pytest.mark.parametrize("format", LABEL_FILES)
def test_evaluate_accepts_predictions_as_ground_truth_only_after_an_edit(model, image_directory, tmp_path, format):
    dataset_directory = tmp_path / "dataset"
    shutil.copytree(image_directory, dataset_directory / IMAGE_DIRECTORIES[format])
    hf_sfod.predict(model, dataset_directory, dataset_directory, format=format, draw=True)
    with pytest.raises(InputError, match="predict"):
        hf_sfod.evaluate(model, dataset_directory)
    for name in read_manifest(dataset_directory):
        if name.startswith(("predictions.json", "Annotations/", "labels/")):
            edit_label_file(dataset_directory / name)
    assert hf_sfod.evaluate(model, dataset_directory, metric="voc")["map_50"] == pytest.approx(1)

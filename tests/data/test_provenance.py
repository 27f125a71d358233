"""Datasets that contain the output of `predict`."""

import json
import shutil

import numpy as np
import pytest
from label_fixtures import CAR, CLASS_LIST, VOC_XML, YOLO_ROW, build_coco, load_file_names
from synthetic_datasets import generate_image_file

from hf_sfod.data import DataOptions, LabeledImage, load_labelled
from hf_sfod.data.writing import stage_labels
from hf_sfod.errors import NoLabelsError
from hf_sfod.utils.manifest import MANIFEST_FILE
from hf_sfod.utils.output_directory import open_output_directory

LABEL_FORMATS = ["coco", "voc", "yolo"]
BUS = [("bus", 12, 8, 12, 8)]
LABEL_FILES = {"coco": "predictions.json", "voc": "Annotations/a.xml", "yolo": "labels/train/a.txt"}


def write_predictions(output_dir, label_format, file_names):
    """Write one bus per image, with the manifest that `predict` writes."""
    detections = (np.array([[12.0, 8, 24, 16]]), np.array([0]), np.array([0.75]))
    images = [LabeledImage(name, 96, 64, *detections) for name in file_names]
    with (
        open_output_directory(output_dir, False) as output,
        stage_labels(output, label_format, images, ["bus", "car"], "prediction"),
    ):
        return output.path


def correct_prediction(directory, label_format):
    """Replace the bus in a.jpg with the car."""
    path = directory / LABEL_FILES[label_format]
    if label_format == "coco":
        document = json.loads(path.read_text())
        document["annotations"][0] |= {"category_id": 2, "bbox": [24, 16, 48, 32]}
        path.write_text(json.dumps(document))
    else:
        path.write_text(VOC_XML if label_format == "voc" else "1 0.5 0.5 0.5 0.5\n")


@pytest.mark.parametrize("subdirectory", [".", "output/run"])
@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_load_labelled_accepts_predictions_only_after_a_correction(
    label_format, subdirectory, write_dataset, get_boxes, caplog
):
    root = write_dataset(["a.jpg", "b.jpg", "c.jpg"])
    output_dir = write_predictions(root / subdirectory, label_format, ["a.jpg", "b.jpg", "c.jpg"])
    with pytest.raises(NoLabelsError, match="no labels except unedited predictions"):
        load_labelled(root)
    assert load_file_names(root) == ["a.jpg", "b.jpg", "c.jpg"]

    correct_prediction(output_dir, label_format)
    boxes = get_boxes(load_labelled(root, options=DataOptions(keep_unlisted_images=True)))
    if label_format == "coco":
        assert boxes == {"a.jpg": CAR, "b.jpg": BUS, "c.jpg": BUS}
    else:
        assert boxes == {"a.jpg": CAR}
        assert "Skipped images with only unedited predictions: 2" in caplog.text


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_load_labelled_detects_moved_and_reformatted_predictions(label_format, write_dataset):
    root = write_dataset(["a.jpg"])
    path = write_predictions(root / "output", label_format, ["a.jpg"]) / LABEL_FILES[label_format]
    path = shutil.move(path, root / path.name)
    content = json.dumps(json.loads(path.read_text()), indent=2) if label_format == "coco" else path.read_text()
    path.write_text(content, newline="\r\n")
    with pytest.raises(NoLabelsError, match="unedited predictions"):
        load_labelled(root)


def test_load_labelled_detects_scored_coco_predictions_without_a_manifest(write_dataset):
    root = write_dataset(["a.jpg"], {"predictions.json": build_coco("a.jpg", annotation={"score": 0.9})})
    with pytest.raises(NoLabelsError, match=r"unedited predictions \(predictions.json\)"):
        load_labelled(root)


GROUND_TRUTH = {
    "coco": {"train/labels.json": build_coco("t.jpg"), "val/labels.json": build_coco("a.jpg", "b.jpg")},
    "voc": {"train/t.xml": VOC_XML, "val/a.xml": VOC_XML},
    "yolo": {"train/t.txt": YOLO_ROW, "val/a.txt": YOLO_ROW, "obj.names": CLASS_LIST["classes.txt"]},
}


@pytest.mark.parametrize("state", ["unedited", "corrected", "no_manifest"])
@pytest.mark.parametrize("subdirectory", [".", "output"])
@pytest.mark.parametrize("prediction_format", LABEL_FORMATS)
@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_predictions_change_neither_labels_nor_splits(
    label_format, prediction_format, subdirectory, state, write_dataset, get_boxes
):
    root = write_dataset(["train/t.jpg", "val/a.jpg", "val/b.jpg"], GROUND_TRUTH[label_format])
    output_dir = write_predictions(root / subdirectory, prediction_format, ["a.jpg", "b.jpg"])
    if state == "corrected":
        path = output_dir / LABEL_FILES[prediction_format]
        path.write_text(path.read_text().replace("0.75", "0.5") + "\n")
        if prediction_format == "yolo" and subdirectory == "output":
            (output_dir / "train.txt").write_text("./images/train/a.jpg")
    elif state == "no_manifest":
        (output_dir / MANIFEST_FILE).unlink()
        if prediction_format == "yolo":  # the layout of the versions that wrote no manifest
            (output_dir / "train.txt").unlink()
            (output_dir / "data.yaml").write_text("train: images\nval: images\nnames: [car, bus]")
            (output_dir / "classes.txt").write_text(CLASS_LIST["classes.txt"])
    assert load_file_names(root) == ["t.jpg"]
    assert load_file_names(root, purpose="score") == ["a.jpg", "b.jpg"]
    assert get_boxes(load_labelled(root)) == {"a.jpg": CAR, "b.jpg": []}


def test_load_images_keeps_a_split_list_that_equals_a_predicted_list(write_dataset):
    files = {"ImageSets/Main/train.txt": "t\n", "ImageSets/Main/val.txt": "a\n"}
    root = write_dataset(["JPEGImages/a.jpg", "JPEGImages/t.jpg"], files)
    write_predictions(root / "output", "voc", ["a.jpg"])
    assert load_file_names(root, "val") == ["a.jpg"]


def test_load_images_skips_visualizations_from_predict(write_dataset, caplog):
    root = write_dataset(["a.jpg", "old/pictures/a.jpg"], {"old/pictures/.drawn_by_hf_sfod": ""})
    with open_output_directory(root / "new", False) as output, output.stage_files("visualization") as directory:
        for name in ("b.jpg", "c.jpg"):
            (directory / name).write_bytes(generate_image_file(name))
    (root / "new/c.jpg").rename(root / "renamed.jpg")
    assert load_file_names(root) == ["a.jpg"]
    assert "Skipped visualizations from predict: 3" in caplog.text

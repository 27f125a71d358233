"""Which images a dataset directory contains, and how they are split."""

import logging
import os
import shutil

import pytest
from datasets import Dataset
from label_fixtures import CAR, CLASS_LIST, VOC_XML, YOLO_ROW, build_coco, load_file_names
from synthetic_datasets import build_voc_xml, generate_image_file

from hf_sfod.data import (
    DataOptions,
    check_images,
    class_names,
    compute_fingerprint,
    load_images,
    load_labelled,
    open_image,
)
from hf_sfod.errors import InputError

# Each export has the training image a.jpg and the validation image b.v2.JPG, with one car in both.
EXPORTS = {
    "roboflow_coco": (
        ["train/a.jpg", "valid/b.v2.JPG"],
        {"train/_annotations.coco.json": build_coco("a.jpg"), "valid/_annotations.coco.json": build_coco("b.v2.JPG")},
    ),
    "coco_2017": (
        ["train2017/a.jpg", "val2017/b.v2.JPG"],
        {
            "annotations/instances_train2017.json": build_coco("a.jpg"),
            "annotations/instances_val2017.json": build_coco("b.v2.JPG"),
            "annotations/captions_val2017.json": build_coco("b.v2.JPG"),
        },
    ),
    "cvat_coco": (
        ["images/Train/a.jpg", "images/Validation/b.v2.JPG"],
        {
            "annotations/instances_Train.json": build_coco("a.jpg"),
            "annotations/instances_Validation.json": build_coco(r"C:\old\b.v2.jpg"),
        },
    ),
    "qualified_split_names": (
        ["night_train/a.jpg", "night_val/b.v2.JPG"],
        {"night_train/labels.json": build_coco("a.jpg"), "night_val/labels.json": build_coco("b.v2.JPG")},
    ),
    "roboflow_voc": (["train/a.jpg", "valid/b.v2.JPG"], {"train/a.xml": VOC_XML, "valid/b.v2.XML": VOC_XML}),
    "voc": (
        ["JPEGImages/a.jpg", "JPEGImages/b.v2.JPG", "SegmentationClass/a.png"],
        {
            "Annotations/a.xml": VOC_XML,
            "Annotations/b.v2.xml": VOC_XML,
            "ImageSets/Main/car_train.txt": "a  1\n",
            "ImageSets/Main/train.txt": "\ufeffa\r\n\r\n",
            "ImageSets/Main/val.txt": "b.v2",
        },
    ),
    "roboflow_yolo": (
        ["train/images/a.jpg", "valid/images/b.v2.JPG"],
        {
            "train/labels/a.txt": YOLO_ROW,
            "valid/labels/b.v2.txt": YOLO_ROW,
            "README.roboflow.txt": "Hello",
            "data.yaml": "train: ../train/images\nval: /content/deleted/images\ntest: ../test/images\nnames: [car]",
        },
    ),
    "ultralytics": (
        ["images/train/a.jpg", "images/val/b.v2.JPG"],
        {"labels/train/a.txt": YOLO_ROW, "labels/val/b.v2.txt": YOLO_ROW, "data.yaml": "names:\n  0: car"},
    ),
    "ultralytics_custom_directories": (
        ["images/monday/a.jpg", "images/friday/b.v2.JPG"],
        {
            "labels/monday/a.txt": YOLO_ROW,
            "labels/friday/b.v2.txt": YOLO_ROW,
            "data.yaml": "train: /home/someone/set/images/monday\nval: images/friday/\nnames: [car]",
        },
    ),
    "yaml_overrides_directory_names": (
        ["images/val/a.jpg", "images/train/b.v2.JPG"],
        {
            "labels/val/a.txt": YOLO_ROW,
            "labels/train/b.v2.txt": YOLO_ROW,
            "data.yaml": "path: ../datasets/x\ntrain: [images/val]\nval: images/train\nnames: [car]",
        },
    ),
    "yaml_names_list_files": (
        ["images/a.jpg", "images/b.v2.JPG"],
        {
            "labels/a.txt": YOLO_ROW,
            "labels/b.v2.txt": YOLO_ROW,
            "day.txt": "./images/a.jpg",
            "lists/night.txt": "# comment\n/home/someone/images/b.v2.JPG",
            "streets.yaml": "train: day.txt\nval: lists/night.txt\nnames: [car]",
        },
    ),
    "darknet": (
        ["obj_train_data/a.jpg", "obj_train_data/b.v2.JPG"],
        {
            "obj_train_data/a.txt": YOLO_ROW,
            "obj_train_data/b.v2.txt": YOLO_ROW,
            "obj.names": "car\r\n\r\n",
            "train.txt": "data/obj_train_data/a.jpg\n",
            "valid.txt": "data\\obj_train_data\\b.v2.JPG\n",
        },
    ),
}
UNRELATED_FILES = {
    "__MACOSX/train/._a.jpg": "resource fork",
    ".thumbnails/c.jpg": "thumbnail",
    "calibration.yaml": "%YAML:1.0\n---\nmatrix: !!opencv-matrix\n  rows: 1",
    "authors.yaml": "names: [Ada, Grace]",
    "runs/args.yaml": "val: true\ndata: data.yaml",
    "events.json": '{"event": 1}\n{"event": 2}',
    "gallery.json": '{"images": ["x.jpg"], "categories": ["holiday"]}',
    "metadata.jsonl": '{"file_name": "a.jpg", "text": "a caption"}',
    "test.txt": "Température: 20 °C".encode("latin-1"),
    "notes/labels.txt": "café".encode("latin-1"),
    "gps.csv": "filename,latitude,longitude\na.jpg,52.1,4.3",
    "project.xml": "<project>",
}


@pytest.mark.parametrize("extra_files", [{}, UNRELATED_FILES], ids=["clean", "with_unrelated_files"])
@pytest.mark.parametrize("export", EXPORTS)
def test_loaders_read_tool_exports(export, extra_files, write_dataset, get_boxes):
    image_names, files = EXPORTS[export]
    root = write_dataset(image_names, files | extra_files)
    (train_name,), (validation_name,) = load_file_names(root), load_file_names(root, purpose="score")
    assert [train_name.split("/")[-1], validation_name.split("/")[-1]] == ["a.jpg", "b.v2.JPG"]
    assert get_boxes(load_labelled(root, "train")) == {train_name: CAR}
    assert get_boxes(load_labelled(root)) == get_boxes(load_labelled(root, "val")) == {validation_name: CAR}


@pytest.mark.parametrize("export", ["roboflow_coco", "coco_2017", "roboflow_voc", "roboflow_yolo", "ultralytics"])
def test_load_labelled_finds_labels_above_a_split_directory_or_image(export, write_dataset, get_boxes):
    image_names, files = EXPORTS[export]
    path = write_dataset(image_names, files) / image_names[1]
    assert get_boxes(load_labelled(path.parent)) == get_boxes(load_labelled(path)) == {"b.v2.JPG": CAR}
    assert load_file_names(path.parent) == load_file_names(path.parent, "validation") == ["b.v2.JPG"]
    assert load_file_names(path) == ["b.v2.JPG"]


@pytest.mark.parametrize("export", ["roboflow_coco", "coco_2017", "voc", "ultralytics", "darknet"])
def test_load_images_does_not_depend_on_labels(export, write_dataset):
    image_names, files = EXPORTS[export]
    split_lists = {name: files[name] for name in files if name.split("/")[-1] in ("train.txt", "val.txt", "valid.txt")}
    versions = {"valid": files, "corrupt": dict.fromkeys(files, b"\xff{<") | split_lists, "removed": split_lists}
    datasets = [load_images(write_dataset(image_names, version, name)) for name, version in versions.items()]
    assert len(set(map(compute_fingerprint, datasets))) == 1


def test_load_images_follows_subdirectories_and_links(write_dataset):
    root = write_dataset(["cam2/1.png", "cam1/1.png", "z.jpg"], {"notes.txt": "hello"})
    (root / "cam1/cycle").symlink_to(root)
    (root / "linked").symlink_to(write_dataset(["x.jpg"], name="other"))
    dataset = load_images(root)
    assert dataset.column_names == ["image", "file_name"]
    assert dataset["file_name"] == ["cam1/1.png", "cam2/1.png", "linked/x.jpg", "z.jpg"]


@pytest.mark.parametrize(
    "image_names",
    [
        ["bus_station/a.jpg", "car_park/a.jpg", "test_track/a.jpg", "train_station/a.jpg"],
        ["cameras/test_track/a.jpg", "cameras/train_station/a.jpg"],
        ["a.jpg", "b.jpg", "test/c.jpg"],
        ["cam1/a.jpg", "val/b.jpg"],
        ["bus/a.jpg", "train/a.jpg"],
    ],
)
@pytest.mark.parametrize("purpose", ["train", "score"])
def test_load_images_ignores_split_names_that_do_not_describe_the_layout(image_names, purpose, write_dataset):
    assert load_file_names(write_dataset(image_names), purpose=purpose) == image_names


def test_load_images_selects_a_partial_split_by_name(write_dataset, caplog):
    caplog.set_level(logging.INFO)
    root = write_dataset(["a.jpg", "b.jpg", "test/c.jpg"])
    assert load_file_names(root, "test") == ["c.jpg"]
    assert "using 1 of 3 images (split test)" in caplog.text
    assert load_file_names(root, "train") == ["a.jpg", "b.jpg"]


def test_load_labelled_never_trains_on_a_val_subdirectory(write_dataset, get_boxes):
    root = write_dataset(["a.jpg", "val/b.jpg"], {"a.xml": VOC_XML, "val/b.xml": VOC_XML})
    assert get_boxes(load_labelled(root, purpose="train")) == {"a.jpg": CAR}
    assert get_boxes(load_labelled(root)) == {"b.jpg": CAR}


def test_load_images_logs_a_summary(write_dataset, caplog):
    root = write_dataset(["train/a.jpg", "train/b.jpg", "val/c.jpg", "logo.png"])
    assert load_file_names(root) == ["a.jpg", "b.jpg"]
    assert caplog.messages == [
        f"{root}: using 2 of 4 images (split train). Splits from directory names: train 2, validation 1. "
        "Skipped images that are in no split: 1 (first: logo.png)."
    ]


def test_load_images_accepts_a_definition_whose_splits_are_equal(write_dataset):
    root = write_dataset(["images/a.jpg"], {"data.yaml": "train: images\nval: images\nnames: [car]"})
    assert load_file_names(root) == load_file_names(root, "val") == ["a.jpg"]


@pytest.mark.parametrize(
    ("image_name", "derived_name"),
    [
        ("images/a.jpg", "masks/a.png"),
        ("images/a.jpg", "masks/a.jpg"),
        ("a.jpg", "Masks/a_mask.png"),
        ("images/a.jpg", "ground_truth/0001.png"),
        ("cam/a.jpg", "depth_maps/a.png"),
        ("JPEGImages/a.jpg", "AnnotationsVisualization/a.jpg"),
        ("cam/a.jpg", "vis/a.jpg"),
        ("a.jpg", "a_mask.png"),
    ],
)
def test_load_images_skips_masks_and_visualizations(image_name, derived_name, write_dataset, caplog):
    (file_name,) = load_file_names(write_dataset([image_name, derived_name]))
    assert image_name.endswith(file_name)
    assert f"Skipped masks or visualizations: 1 (first: {derived_name})" in caplog.text


@pytest.mark.parametrize(
    "image_names",
    [["bottles/1.jpg", "labels/1.jpg"], ["a.jpg", "labels/b.jpg"], ["no_mask/1.png", "with_mask/1.png"]],
)
def test_load_images_keeps_photos_in_directories_named_like_masks(image_names, write_dataset):
    assert load_file_names(write_dataset(image_names)) == image_names


def test_loaders_read_latin_1_and_decomposed_file_names(write_dataset, get_boxes):
    root = write_dataset(["re\u0301sume\u0301.jpg"], {"résumé.xml": VOC_XML, "café.xml": VOC_XML})
    try:
        (root / os.fsdecode(b"caf\xe9.jpg")).write_bytes(generate_image_file("a.jpg"))
    except OSError:
        pytest.skip("this file system requires UTF-8 names")
    dataset = load_images(root)
    check_images(dataset)
    assert open_image(dataset[0]["image"]).size == (96, 64)
    assert get_boxes(load_labelled(root)) == {"café.jpg": CAR, "re\u0301sume\u0301.jpg": CAR}


def test_load_labelled_reads_label_studio_yolo_and_coco_exports(write_dataset, get_boxes):
    yolo_files = {"labels/a.txt": YOLO_ROW, "notes.json": '{"categories": []}'} | CLASS_LIST
    assert get_boxes(load_labelled(write_dataset(["images/a.jpg"], yolo_files))) == {"a.jpg": CAR}
    coco_files = {"result.json": build_coco("/data/upload/1/a%20b.jpg")}
    assert get_boxes(load_labelled(write_dataset(["images/a b.jpg"], coco_files, "coco"))) == {"a b.jpg": CAR}


@pytest.mark.parametrize("directory", ["images", "train"])
def test_load_labelled_splits_one_directory_by_coco_files(directory, write_dataset, get_boxes):
    files = {"annotations/train.json": build_coco("a.jpg"), "annotations/val.json": build_coco("b.jpg")}
    other_images = ["test/c.jpg"] if directory == "train" else []
    root = write_dataset([f"{directory}/a.jpg", f"{directory}/b.jpg", *other_images], files)
    assert get_boxes(load_labelled(root, purpose="train")) == {"a.jpg": CAR}
    assert get_boxes(load_labelled(root)) == {"b.jpg": CAR}


def test_load_labelled_does_not_split_by_camera_names_in_coco_files(write_dataset, get_boxes):
    files = {"train_station.json": build_coco("a.jpg"), "test_track.json": build_coco("b.jpg")}
    assert get_boxes(load_labelled(write_dataset(["a.jpg", "b.jpg"], files))) == {"a.jpg": CAR, "b.jpg": CAR}


def test_load_labelled_skips_a_coco_file_whose_images_are_all_absent(write_dataset, get_boxes):
    files = {f"annotations/instances_{name}2017.json": build_coco(f"{name}.jpg") for name in ("train", "val")}
    assert get_boxes(load_labelled(write_dataset(["val2017/val.jpg"], files))) == {"val.jpg": CAR}


def test_load_labelled_omits_images_that_coco_does_not_list(write_dataset, get_boxes, caplog):
    root = write_dataset(["a.jpg", "empty.jpg", "new.jpg"], {"labels.json": build_coco("a.jpg", "empty.jpg")})
    assert get_boxes(load_labelled(root)) == {"a.jpg": CAR, "empty.jpg": []}
    assert "using 2 of 3 images" in caplog.text
    assert len(load_labelled(root, options=DataOptions(keep_unlisted_images=True))) == len(load_images(root)) == 3


@pytest.mark.parametrize(("suffix", "content"), [("txt", YOLO_ROW), ("xml", VOC_XML)])
@pytest.mark.parametrize(("labeled_count", "expected_count"), [(5, 5), (18, 20)])
def test_load_labelled_omits_images_if_most_label_files_are_absent(
    suffix, content, labeled_count, expected_count, write_dataset, caplog
):
    files = {f"{index}.{suffix}": content for index in range(labeled_count)}
    root = write_dataset([f"{index}.jpg" for index in range(20)], files | CLASS_LIST)
    assert len(load_labelled(root)) == expected_count
    assert ("using 5 of 20 images" in caplog.text) == (labeled_count == 5)
    assert len(load_labelled(root, options=DataOptions(keep_unlisted_images=True))) == len(load_images(root)) == 20


@pytest.mark.parametrize(("directory", "expected_count"), [("cam2", 6), ("background", 10)])
def test_load_labelled_omits_a_directory_without_label_files(directory, expected_count, write_dataset):
    image_names = [f"cam1/{index}.jpg" for index in range(6)] + [f"{directory}/{index}.jpg" for index in range(4)]
    root = write_dataset(image_names, {f"cam1/{index}.xml": VOC_XML for index in range(6)})
    assert len(load_labelled(root)) == expected_count


def test_class_names_are_equal_in_every_split_and_ignore_case(write_dataset):
    validation_xml = build_voc_xml([("Car", 1, 1, 5, 5), ("bus", 1, 1, 5, 5)])
    files = {"train/a.xml": VOC_XML, "train/b.xml": VOC_XML, "val/c.xml": validation_xml}
    root = write_dataset(["train/a.jpg", "train/b.jpg", "val/c.jpg"], files)
    assert class_names(load_labelled(root, "train")) == class_names(load_labelled(root, "val")) == ["bus", "car"]


def test_load_labelled_tolerates_invalid_labels_of_another_split(write_dataset, get_boxes):
    image_names, files = EXPORTS["roboflow_coco"]
    root = write_dataset(image_names, files | {"train/_annotations.coco.json": "{"})
    assert get_boxes(load_labelled(root)) == {"b.v2.JPG": CAR}


def test_compute_fingerprint_follows_edits_but_not_a_move(write_dataset, tmp_path, get_boxes):
    root = write_dataset(["a.jpg"], {"a.txt": YOLO_ROW} | CLASS_LIST)
    image_digest, label_digest = compute_fingerprint(load_images(root)), compute_fingerprint(load_labelled(root))
    root = shutil.move(root, tmp_path / "moved")
    assert compute_fingerprint(load_images(root)) == image_digest
    assert compute_fingerprint(load_labelled(root)) == label_digest

    original_stat = (root / "a.txt").stat()
    (root / "a.txt").write_text("0 0.5 0.5 1.0 1.0\n")
    os.utime(root / "a.txt", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert get_boxes(load_labelled(root)) == {"a.jpg": [("car", 0, 0, 96, 64)]}
    assert compute_fingerprint(load_labelled(root)) != label_digest
    assert compute_fingerprint(load_images(root)) == image_digest
    (root / "a.jpg").write_bytes((root / "a.jpg").read_bytes() + b"\0")
    assert compute_fingerprint(load_images(root)) != image_digest


CONFLICTING_DEFINITIONS = {"x.yaml": "train: a\nval: b\nnames: [car]", "y.yaml": "train: b\nval: a\nnames: [car]"}


@pytest.mark.parametrize(
    ("image_names", "files", "split", "message"),
    [
        ([], {"notes.txt": ""}, None, "contains no images"),
        (["train/a.jpg", "val/b.jpg"], {}, "test", "no test split. Choose from: train, validation"),
        (["a.jpg"], {}, None, "has no labels"),
        (["train/a.jpg", "test/b.jpg"], {"train/a.xml": VOC_XML}, None, "the test split has no labels"),
        (["train/a.jpg", "test/a.jpg", "bus/a.jpg", "car/a.jpg"], {}, None, "2 of 4 images are in neither"),
        (["a/1.jpg", "b/2.jpg"], CONFLICTING_DEFINITIONS, None, "y.yaml: its splits differ from those in x.yaml"),
        (["a/1.jpg", "b/2.jpg"], {"data.yaml": "train: [a\nval: b"}, None, "data.yaml, line 2: not valid YAML"),
        (["a/1.jpg", "b/2.jpg"], {"data.yaml": "train: a\nval: c"}, None, "validation path in data.yaml matches no"),
        (["a.jpg", "a.png"], {"a.xml": VOC_XML}, None, "could belong to a.jpg or a.png"),
        (["a.jpg"], {"train.txt": "a.jpg\nb.jpg"}, None, "train.txt, line 2: there is no image b.jpg"),
        (["a.jpg"], {"val.txt": "a.jpg".encode("utf-16")}, None, "val.txt: this is not UTF-8"),
        (["a.jpg"], {"ImageSets/Main/val.txt": "b"}, None, "val.txt: this list names none of the images"),
        (["x/a.jpg", "y/a.jpg"], {"l.json": build_coco("a.jpg")}, None, "matches both x/a.jpg and y/a.jpg"),
        (
            ["a.jpg"],
            {"l.json": build_coco("a.jpg"), "m.json": build_coco("a.jpg", annotation={"bbox": [1, 1, 9, 9]})},
            None,
            "also labeled in l.json",
        ),
    ],
)
def test_load_labelled_rejects_ambiguous_or_incomplete_layouts(image_names, files, split, message, write_dataset):
    with pytest.raises(InputError, match=message):
        load_labelled(write_dataset(image_names, files), split)


def test_load_images_rejects_a_missing_directory(tmp_path):
    with pytest.raises(InputError, match="there is no such directory"):
        load_images(tmp_path / "typo")


def test_load_images_passes_dataset_revision(monkeypatch):
    def load_dataset(path, name, *, revision, streaming):
        return Dataset.from_dict({"image": [{"bytes": generate_image_file("a.jpg"), "path": f"{revision}.jpg"}]})

    monkeypatch.setattr("hf_sfod.data.loading.load_dataset", load_dataset)
    assert load_file_names("owner/name", options=DataOptions(dataset_revision="v2")) == ["v2.jpg"]


def test_load_images_explains_a_script_dataset(monkeypatch):
    def load_dataset(*arguments, **keywords):
        raise RuntimeError("Dataset scripts are no longer supported, but found name.py")

    monkeypatch.setattr("hf_sfod.data.loading.load_dataset", load_dataset)
    with pytest.raises(InputError, match="--dataset_revision refs/convert/parquet") as error:
        load_images("owner/name")
    assert "spelling" not in str(error.value)

"""The content of COCO, VOC and YOLO files."""

from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from label_fixtures import CAR, CLASS_LIST, VOC_XML, YOLO_ROW, build_coco
from pycocotools.coco import COCO
from synthetic_datasets import build_voc_xml, generate_image_file, write_files

from hf_sfod.data import DataOptions, LabeledImage, class_names, load_images, load_labelled, write_labels
from hf_sfod.errors import InputError

IMAGE_DIRECTORIES = {"coco": ".", "voc": "JPEGImages", "yolo": "images/train"}
SPECIAL_CLASS_NAMES = ["<script>&amp;", "no", "007", "a: b # c", "Straße 车", "background"]


@pytest.mark.parametrize("seed", range(5))
def test_write_labels_round_trips_random_boxes(seed, tmp_path):
    generator, images = np.random.default_rng(seed), []
    for index, name in enumerate(["a.jpg", "a.png", "b 1.2.JPG", "cam/a.jpg", "cam/é.png"]):
        size = generator.integers(20, 200, 2)
        box_count = generator.integers(1, 6) if index != 2 else 0
        top_left = generator.uniform(0, 0.7, (box_count, 2))
        bottom_right = np.minimum(top_left + generator.uniform(0.05, 0.6, (box_count, 2)), 1)
        boxes = np.hstack([top_left, bottom_right]) * np.tile(size, 2)
        images.append(LabeledImage(name, *size, boxes, generator.integers(0, len(SPECIAL_CLASS_NAMES), box_count)))
    images[0].labels[0] = SPECIAL_CLASS_NAMES.index("background")
    image_files = {image.file_name: generate_image_file(image.file_name, image.width, image.height) for image in images}

    for label_format, image_directory in IMAGE_DIRECTORIES.items():
        write_labels(label_format, iter(images), SPECIAL_CLASS_NAMES, tmp_path / label_format)
        write_files(image_files, tmp_path / label_format / image_directory)
        rows = load_labelled(tmp_path / label_format)
        assert class_names(rows) == SPECIAL_CLASS_NAMES
        for row, image in zip(rows, images, strict=True):
            assert (row["file_name"], row["width"], row["height"]) == image[:3]
            assert row["objects"]["category"] == image.labels.tolist()
            xywh = np.reshape(row["objects"]["bbox"], (-1, 4))
            np.testing.assert_allclose(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]), image.boxes, atol=2e-3)


def test_write_labels_is_readable_by_other_parsers(tmp_path):
    image = LabeledImage("a.jpg", 100, 50, np.array([[10, 5, 30, 45]]), np.array([1]), np.array([0.75]))
    paths = {name: write_labels(name, [image], ["no", "<b>"], tmp_path) for name in IMAGE_DIRECTORIES}

    reference = COCO(paths["coco"])
    (annotation,) = reference.anns.values()
    assert (annotation["bbox"], annotation["score"]) == ([10, 5, 20, 40], 0.75)
    assert reference.cats[annotation["category_id"]]["name"] == "<b>"
    assert reference.imgs[annotation["image_id"]]["file_name"] == "a.jpg"
    element = ElementTree.parse(paths["voc"] / "a.xml").find("object")
    assert element.findtext("name") == "<b>"
    assert [corner.text for corner in element.find("bndbox")] == ["11", "6", "30", "45"]
    assert np.loadtxt(paths["yolo"] / "a.txt").tolist() == [1, 0.2, 0.5, 0.2, 0.8]
    assert yaml.safe_load((tmp_path / "data.yaml").read_text())["names"] == {0: "no", 1: "<b>"}


@pytest.mark.parametrize("label_format", IMAGE_DIRECTORIES)
def test_write_labels_stays_inside_output_dir_and_keeps_existing_files(label_format, tmp_path):
    def write_empty_labels(*names, **keywords):
        images = [LabeledImage(name, 9, 9, np.zeros((0, 4)), np.zeros(0)) for name in names]
        return write_labels(label_format, images, ["car"], tmp_path / "out", **keywords)

    for names in (["../a.jpg"], [str(tmp_path / "a.jpg")], ["x\\..\\..\\a.jpg"], ["a.jpg", "a.jpg"]):
        with pytest.raises(InputError, match=r"leads out|two images"):
            write_empty_labels(*names)
    assert not list(tmp_path.iterdir())
    path = write_empty_labels("a.jpg")
    with pytest.raises(InputError, match="overwrite_output_dir"):
        write_empty_labels("a.jpg")
    assert write_empty_labels("a.jpg", overwrite=True) == path


def test_read_coco_handles_mixed_types_polygons_and_invalid_boxes(write_dataset, get_boxes, caplog):
    categories = [
        {"id": 90, "name": "bus", "supercategory": "vehicles"},
        {"id": 0, "name": "vehicles", "supercategory": "none"},
        {"id": 7, "name": "car", "supercategory": "vehicles"},
    ]
    annotations = [
        {"image_id": "1", "category_id": 90.0, "bbox": ["1", 2, 3, 4], "iscrowd": 1},
        {"image_id": 1, "category_id": 7, "bbox": [], "segmentation": [[5, 6, 20, 6, 10, 30]], "iscrowd": "0"},
        {"image_id": 1, "category_id": 7, "bbox": [90, -4, 20, 10]},
        {"image_id": 1, "category_id": 7, "bbox": [5, 5, 0, 10]},
        {"image_id": 2, "category_id": 7, "bbox": []},
    ]
    content = "\ufeff" + build_coco("a.jpg", "b.jpg", categories=categories, annotations=annotations)
    rows = load_labelled(write_dataset(["a.jpg", "b.jpg"], {"l.json": content}))
    assert class_names(rows) == ["car", "bus"]
    expected = [("bus", 1, 2, 3, 4, "iscrowd"), ("car", 5, 6, 15, 24), ("car", 90, 0, 6, 6)]
    assert get_boxes(rows) == {"a.jpg": expected, "b.jpg": []}
    assert "boxes clipped to the image: 1" in caplog.text
    assert "boxes dropped for having no area inside the image: 1" in caplog.text


def test_read_yolo_handles_whitespace_polygons_and_confidences(write_dataset, get_boxes, caplog):
    rows = "\ufeff1.0\t0.5 0.5  0.5 0.5\r\n\r\n0 0.25 0.25 0.75 0.25 0.5 1\r\n0 0.5 0.5 1 1 0.93"
    files = {"a.txt": rows, "empty.txt": "", "orphan.txt": "", "data.yaml": "names: [no, 007]"}
    assert get_boxes(load_labelled(write_dataset(["a.jpg", "absent.jpg", "empty.jpg"], files))) == {
        "a.jpg": [("007", 24, 16, 48, 32), ("no", 24, 16, 48, 48), ("no", 0, 0, 96, 64)],
        "absent.jpg": [],
        "empty.jpg": [],
    }
    assert "label files without an image: 1 (first: orphan.txt)" in caplog.text


def build_sized_coco(width, height, bbox):
    images = [{"id": 1, "file_name": "a.jpg", "width": width, "height": height}]
    return build_coco(images=images, annotation={"bbox": bbox})


VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes></object>"
CAR_ENCODINGS = {
    "yolo_confidence_and_track_id": {"a.txt": "0 .5 .5 .5 .5 0.91 1"} | CLASS_LIST,
    "yolo_large_track_id": {"a.txt": "0 .5 .5 .5 .5 0.91 17"} | CLASS_LIST,
    "yolo_negative_size": {"a.txt": "0 .5 .5 -.5 -.5"} | CLASS_LIST,
    "yolo_keypoints": {"a.txt": "0 .5 .5 .5 .5 .1 .1 .9 .9", "data.yaml": "kpt_shape: [2, 2]\nnames: [car]"},
    "yolo_one_undeclared_keypoint": {"a.txt": "0 .5 .5 .5 .5 .3 .3 1"} | CLASS_LIST,
    "yolo_visible_undeclared_keypoints": {"a.txt": "0 .5 .5 .5 .5 .3 .3 2 .6 .6 2"} | CLASS_LIST,
    "yolo_occluded_undeclared_keypoints": {"a.txt": "0 .5 .5 .5 .5 0 0 0 .6 .6 1"} | CLASS_LIST,
    "yolo_class_comments": {"a.txt": YOLO_ROW, "classes.txt": "# our classes\ncar  # includes vans\nbus"},
    "yolo_numbered_classes": {"a.txt": YOLO_ROW, "classes.txt": "0: car\n1: bus"},
    "yolo_consistent_class_lists": {"a.txt": YOLO_ROW, "data.yaml": "names: [car]"} | CLASS_LIST,
    "yolo_next_to_caption": {"labels/a.txt": YOLO_ROW, "a.txt": "a street"} | CLASS_LIST,
    "coco_next_to_sidecars": {"l.json": build_coco("a.jpg"), "a.txt": "a street", "a.xml": "<camera/>", "a.json": "{}"},
    "coco_negative_size": {"l.json": build_coco("a.jpg", annotation={"bbox": [72, 48, -48, -32]})},
    "coco_normalized": {"l.json": build_sized_coco(96, 64, [0.25, 0.25, 0.5, 0.5])},
    "coco_rotation": {
        "l.json": build_coco("a.jpg", annotation={"bbox": [32, 8, 32, 48], "attributes": {"rotation": 90}})
    },
    "coco_resized_image": {"l.json": build_sized_coco(960, 640, [240, 160, 480, 320])},
    "coco_swapped_size": {"l.json": build_sized_coco(64, 96, [24, 16, 48, 32])},
    "coco_constant_score": {"l.json": build_coco("a.jpg", annotation={"score": 1.0})},
    "voc_swapped_corners": {"a.xml": build_voc_xml([("car", 72, 48, 25, 17)])},
    "voc_resized_image": {"a.xml": build_voc_xml([("car", 49, 33, 144, 96)], 192, 128)},
    "voc_rotation": {"a.xml": build_voc_xml([("car", 33, 9, 64, 56)]).replace("</object>", VOC_ROTATION)},
    "voc_and_equal_yolo": {"a.xml": VOC_XML, "a.txt": YOLO_ROW} | CLASS_LIST,
}


@pytest.mark.parametrize("encoding", CAR_ENCODINGS)
def test_load_labelled_decodes_the_same_box(encoding, write_dataset, get_boxes):
    assert get_boxes(load_labelled(write_dataset(["a.jpg"], CAR_ENCODINGS[encoding]))) == {"a.jpg": CAR}


def test_read_yolo_reads_a_triangle_in_a_polygon_dataset(write_dataset, get_boxes):
    files = {"a.txt": "0 .5 .5 .25 .5 .75 1", "b.txt": "0 .25 .25 .75 .25 .75 .75 .25 .75"} | CLASS_LIST
    expected = {"a.jpg": [("car", 24, 32, 48, 32)], "b.jpg": CAR}
    assert get_boxes(load_labelled(write_dataset(["a.jpg", "b.jpg"], files))) == expected


def test_read_yolo_reads_a_polygon_on_the_image_border_in_a_polygon_dataset(write_dataset, get_boxes):
    files = {"a.txt": "0 .5 .5 .5 .25 .75 .25 1 .5 .75 1", "b.txt": "0 .25 .25 .75 .25 .75 .75 .25 .75"} | CLASS_LIST
    expected = {"a.jpg": [("car", 48, 16, 48, 48)], "b.jpg": CAR}
    assert get_boxes(load_labelled(write_dataset(["a.jpg", "b.jpg"], files))) == expected


@pytest.mark.parametrize("track_id", [1, 17])
def test_read_yolo_reads_an_unclipped_tracking_row_as_a_box(track_id, write_dataset, get_boxes):
    files = {"a.txt": f"0 .5 .5 .5 .5 .9 {track_id}", "b.txt": "0 1 .5 .5 .5 .9 0"} | CLASS_LIST
    expected = {"a.jpg": CAR, "b.jpg": [("car", 72, 16, 24, 32)]}
    assert get_boxes(load_labelled(write_dataset(["a.jpg", "b.jpg"], files))) == expected


def test_read_yolo_warns_once_about_an_ignored_sixth_column(write_dataset, get_boxes, caplog):
    files = {"a.txt": "0 .5 .5 .5 .5 45", "b.txt": "0 .5 .5 .5 .5 45"} | CLASS_LIST
    assert get_boxes(load_labelled(write_dataset(["a.jpg", "b.jpg"], files))) == {"a.jpg": CAR, "b.jpg": CAR}
    assert caplog.text.count("never read as an angle") == 1


def test_read_yolo_uses_the_class_list_of_each_subdataset(write_dataset, get_boxes):
    files = {"x/classes.txt": "car", "y/classes.txt": "bus\ncar", "x/a.txt": YOLO_ROW, "y/a.txt": YOLO_ROW}
    rows = load_labelled(write_dataset(["x/a.jpg", "y/a.jpg"], files))
    assert get_boxes(rows) == {"x/a.jpg": CAR, "y/a.jpg": [("bus", 24, 16, 48, 32)]}


def test_load_labelled_skips_a_single_file_in_another_format(write_dataset, get_boxes, caplog):
    files = {f"{stem}.txt": YOLO_ROW for stem in "abc"} | {"a.xml": build_voc_xml([("bus", 1, 1, 9, 9)])} | CLASS_LIST
    root = write_dataset(["a.jpg", "b.jpg", "c.jpg"], files)
    assert get_boxes(load_labelled(root)) == {"a.jpg": CAR, "b.jpg": CAR, "c.jpg": CAR}
    assert "Skipped label files in another format: 1 (first: a.xml)" in caplog.text
    assert get_boxes(load_labelled(root, options=DataOptions(label_format="voc"))) == {"a.jpg": [("bus", 0, 0, 9, 9)]}


DEFINITION = {"data.yaml": "names: [car, bus]"}
XML_WITH_ENTITY = '<!DOCTYPE a [<!ENTITY e SYSTEM "secret.txt">]>\n<annotation>&e;</annotation>'
DUPLICATE_CATEGORIES = [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]
FILES_BY_ERROR = {
    r"l.json, line 2: not valid JSON": {"l.json": '{"images":\n[,]}'},
    r"l.json: not valid JSON \(nested too deeply": {"l.json": "[" * 100_000},
    r"l.json, annotations\[0\]: `bbox` is not": {"l.json": build_coco("a.jpg", annotation={"bbox": [1, 2, 3]})},
    r"a bbox value is 'nan'": {"l.json": build_coco("a.jpg", annotation={"bbox": [1, 2, 3, float("nan")]})},
    r"category_id 5 is not in `categories`": {"l.json": build_coco("a.jpg", annotation={"category_id": 5})},
    r"image_id 5 is not in `images`": {"l.json": build_coco("a.jpg", annotation={"image_id": 5})},
    r"images\[0\]: `file_name` is missing": {"l.json": build_coco(images=[{"id": 1}])},
    r"there is no image b.jpg": {"l.json": build_coco("a.jpg", "b.jpg")},
    r"there is no image c.jpg": {"l.json": build_coco("c.jpg")},
    r"duplicate id 1": {"l.json": build_coco("a.jpg", categories=DUPLICATE_CATEGORIES)},
    r"l.json: the boxes are normalized .* may be centers": {"l.json": build_sized_coco(96, 64, [0.8, 0.5, 0.4, 0.2])},
    r"l.json: the labels are for a size of 640×640": {"l.json": build_sized_coco(640, 640, [10, 10, 300, 300])},
    r"a.xml, line 2: not valid XML": {"a.xml": "<annotation>\n</object>"},
    r"a.xml, line 3: this object's <ymax> is '4,5'": {"a.xml": build_voc_xml([("car", 1, 1, 5, "4,5")])},
    r"a.xml, line 1: XML entities are not expanded": {"a.xml": XML_WITH_ENTITY},
    r"a.xml: 17 MiB exceeds the limit of 16 MiB": {"a.xml": bytes(17 * 2**20)},
    r"a.txt, line 3: class 7, but data.yaml lists 2 classes \(0-1\)": {"a.txt": "\n\n7 .5 .5 1 1"} | DEFINITION,
    r"a.txt, line 1: the coordinate 48 is not normalized": {"a.txt": "0 48 32 10 10"} | DEFINITION,
    r"a.txt, line 1: neither a box nor a polygon": {"a.txt": "0 .5 .5 .5"} | DEFINITION,
    r"a.txt, line 1: the sixth value 1.57": {"a.txt": "0 .5 .5 .5 .5 1.57"} | DEFINITION,
    r"a.txt, line 1: the sixth value -30": {"a.txt": "0 .5 .5 .5 .5 -30"} | DEFINITION,
    r"a.txt, line 2: the sixth value 90": {"a.txt": "0 .5 .5 .5 .5 90\n0 .2 .2 .1 .1 90"} | DEFINITION,
    r"a.txt: these are not YOLO rows": {"a.txt": "car .5 .5 .5 .5"} | DEFINITION,
    r"a.txt: this is not UTF-8": {"a.txt": YOLO_ROW.encode("utf-16")} | DEFINITION,
    r"data.yaml, line 2: not valid YAML": {"a.txt": YOLO_ROW, "data.yaml": "names: [car\nnc: 1"},
    r"`names` is not a list of class": {"a.txt": YOLO_ROW, "data.yaml": "names: [!!python/object/apply:exit [1]]"},
    r"no class names. Add a classes.txt": {"a.txt": YOLO_ROW},
    r"classes.txt: class 0 is 'bus', but data.yaml says 'car'": (
        {"labels/a.txt": YOLO_ROW, "labels/classes.txt": "bus\ncar"} | DEFINITION
    ),
    r"a.txt: these YOLO labels for a.jpg disagree .* --label_format voc or --label_format yolo": (
        {"a.txt": "0 .2 .2 .2 .2", "a.xml": VOC_XML} | DEFINITION
    ),
}


@pytest.mark.parametrize("message", FILES_BY_ERROR)
def test_load_labelled_names_an_invalid_file_in_one_line(message, write_dataset):
    root = write_dataset(["a.jpg"], FILES_BY_ERROR[message])
    with pytest.raises(InputError, match=message) as error:
        load_labelled(root)
    assert "\n" not in str(error.value)
    assert len(load_images(root)) == 1


def test_load_labelled_agrees_on_real_exports_of_the_same_images(shared, get_boxes):
    directory = shared / "formats/same_images"
    voc_boxes = get_boxes(load_labelled(directory / "voc"))
    assert sum(map(len, voc_boxes.values())) == 19
    assert any("difficult" in box for boxes in voc_boxes.values() for box in boxes)
    for export in ("cvat_coco", "darknet"):
        export_boxes = get_boxes(load_labelled(directory / export))
        assert export_boxes.keys() == voc_boxes.keys()
        for file_name, boxes in export_boxes.items():
            for box, expected in zip(sorted(boxes), sorted(voc_boxes[file_name]), strict=True):
                assert box == pytest.approx(expected[:5], abs=2)


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo"])
def test_load_labelled_reads_real_roboflow_layouts(layout, shared):
    train, validation = (load_labelled(shared / "formats/roboflow_layouts" / layout, name) for name in ("train", "val"))
    assert (len(train), len(validation), class_names(train)) == (2, 1, ["label_0", "label_1"])

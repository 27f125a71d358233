"""CVAT, LabelMe, Label Studio, CSV, VisDrone and imagefolder labels. Images are 96×64."""

import json

import pytest
from label_fixtures import CAR, YOLO_ROW, build_coco

from hf_sfod.data import class_names, image_index, load_labelled
from hf_sfod.data.formats.visdrone import CLASS_NAMES as VISDRONE_CLASS_NAMES
from hf_sfod.errors import InputError

CVAT_BOX = '<box label="car" xtl="24" ytl="16" xbr="72" ybr="48"/>'
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
LABEL_STUDIO_BOX = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["car"]}


def build_cvat(shapes, body=None):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("car", "bus"))
    body = body or f'<image id="0" name="a.jpg" width="96" height="64">{shapes}</image>'
    return f"<annotations><version>1.1</version><meta><task><labels>{labels}</labels></task></meta>{body}</annotations>"


def build_labelme(*shapes):
    shapes = [{"label": "car", "shape_type": "rectangle", "points": [[24, 16], [72, 48]]} | shape for shape in shapes]
    return json.dumps({"imagePath": "a.jpg", "imageWidth": 96, "imageHeight": 64, "shapes": shapes})


def build_task(*values, image="/data/upload/3/0badcafe-a.jpg", **fields):
    results = [{"id": "x", "original_width": 96, "original_height": 64, "value": value} for value in values]
    return {"data": {"image": image}, "annotations": [{"result": results}]} | fields


CAR_ENCODINGS = {
    "cvat_box": {"annotations.xml": build_cvat(CVAT_BOX + '<points label="car" points="1,2"/><tag label="bus"/>')},
    "cvat_rotation": {"l.xml": build_cvat('<box label="car" xtl="32" ytl="8" xbr="64" ybr="56" rotation="90"/>')},
    "cvat_polygon": {"l.xml": build_cvat('<polygon label="car" points="24,16;72,30;40,48"/>')},
    "cvat_ellipse": {"l.xml": build_cvat('<ellipse label="car" cx="48" cy="32" rx="16" ry="24" rotation="90"/>')},
    "cvat_mask": {"l.xml": build_cvat('<mask label="car" rle="0" left="24" top="16" width="48" height="32"/>')},
    "labelme_rectangle": {"a.json": build_labelme({"points": [[72, 16], [24, 48]]}, {"shape_type": "point"})},
    "labelme_grouped_polygons": {
        "annotations/a.json": build_labelme(
            {"shape_type": "polygon", "group_id": 0, "points": [[24, 16], [30, 16], [30, 20]]},
            {"shape_type": "polygon", "group_id": 0, "points": [[60, 40], [72, 40], [72, 48]]},
        )
    },
    "label_studio_upload": {"l.json": json.dumps([build_task(LABEL_STUDIO_BOX, {"choices": ["day"]})])},
    "label_studio_local_file": {
        "l.json": json.dumps([build_task(LABEL_STUDIO_BOX, image="/data/local-files/?d=set%2Fa.jpg")])
    },
    # A 32×48 rectangle with its top-left corner at (72, 16), rotated by 90° about that corner.
    "label_studio_rotation": {
        "l.json": json.dumps([build_task(LABEL_STUDIO_BOX | {"x": 75, "width": 100 / 3, "height": 75, "rotation": 90})])
    },
    "label_studio_separate_labels": {
        "l.json": json.dumps([build_task({"x": 25, "y": 25, "width": 50, "height": 50}, {"labels": ["car"]})])
    },
    "label_studio_polygon": {
        "l.json": json.dumps([build_task({"points": [[25, 25], [75, 50], [50, 75]], "polygonlabels": ["car"]})])
    },
    "label_studio_min": {
        "l.json": json.dumps([{"image": "a.jpg", "label": [LABEL_STUDIO_BOX], "annotator": 1, "annotation_id": 1}])
    },
    "csv_roboflow": {"_annotations.csv": CSV_HEADER + "a.jpg,96,64,car,24,16,72,48"},
    "csv_spreadsheet": {
        "l.CSV": "\ufeffExport\r\n\r\nLabel ;X2;Y2;X1;Y1;File Name;\r\n\r\n car ;72,0;48;24.0;16;a.jpg;\r\n;;;;;;\r\n"
    },
    "csv_headerless": {"l.csv": "a.jpg,24,16,72,48,car\n"},
    "csv_normalized": {"l.csv": "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,car,1,0.25,0.75,0.25,0.75"},
    "csv_box_size_columns": {"l.csv": CSV_HEADER + "a.jpg,48,32,car,24,16,72,48"},
    "visdrone": {"annotations/a.txt": "24,16,48,32,1,4,0,0\n0,0,9,9,0,0,0,0\n0,0,9,9,1,11,0,0,\n"},
    "visdrone_and_its_yolo_conversion": {
        "annotations/a.txt": "24,16,48,32,1,4,0,0",
        "labels/a.txt": YOLO_ROW.replace("0", "3", 1),
        "classes.txt": "\n".join(VISDRONE_CLASS_NAMES),
    },
}


@pytest.mark.parametrize("encoding", CAR_ENCODINGS)
def test_load_labelled_decodes_the_same_box(encoding, write_dataset, get_boxes):
    assert get_boxes(load_labelled(write_dataset(["images/a.jpg"], CAR_ENCODINGS[encoding]))) == {"a.jpg": CAR}


def test_read_cvat_keeps_declared_classes_flags_and_background_images(write_dataset, get_boxes):
    shape = CVAT_BOX.replace("/>", '><attribute name="difficult">true</attribute></box>')
    content = build_cvat("", f'<image name="a.jpg">{shape}</image><image name="b.jpg"/>')
    rows = load_labelled(write_dataset(["a.jpg", "b.jpg", "new.jpg"], {"annotations.xml": content}))
    assert class_names(rows) == ["car", "bus"]
    assert get_boxes(rows) == {"a.jpg": [(*CAR[0], "difficult")], "b.jpg": []}


def test_read_cvat_reads_video_tracks(write_dataset, get_boxes):
    shapes = [CVAT_BOX.replace('label="car"', f'frame="{frame}" outside="{frame}"') for frame in (0, 1)]
    files = {"annotations.xml": build_cvat("", f'<track label="car">{"".join(shapes)}</track>')}
    root = write_dataset(["images/frame_000000.png", "images/frame_000001.png"], files)
    assert get_boxes(load_labelled(root)) == {"frame_000000.png": CAR, "frame_000001.png": []}


def test_read_labelme_converts_a_circle(write_dataset, get_boxes):
    files = {"a.json": build_labelme({"shape_type": "circle", "points": [[40, 30], [43, 34]]})}
    assert get_boxes(load_labelled(write_dataset(["a.jpg"], files))) == {"a.jpg": [("car", 35, 25, 10, 10)]}


def test_read_label_studio_ignores_predictions_and_unsubmitted_tasks(write_dataset, get_boxes):
    annotations = build_task(LABEL_STUDIO_BOX)["annotations"]
    tasks = [
        build_task(LABEL_STUDIO_BOX, image="a.jpg"),
        build_task(image="b.jpg"),
        build_task(image="c.jpg", annotations=[], predictions=annotations),
        build_task(image="d.jpg", annotations=[{"was_cancelled": True, "result": []}]),
    ]
    root = write_dataset(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], {"export.json": json.dumps(tasks)})
    assert get_boxes(load_labelled(root)) == {"a.jpg": CAR, "b.jpg": []}


def test_read_csv_uses_the_classes_of_all_splits_and_keeps_background_images(write_dataset, get_boxes):
    files = {
        "train/_annotations.csv": CSV_HEADER + "a.jpg,96,64,bus,1,1,9,9",
        "valid/_annotations.csv": CSV_HEADER + "a.jpg,96,64,car,24,16,72,48\nb.jpg,96,64,,,,,",
    }
    rows = load_labelled(write_dataset(["train/a.jpg", "valid/a.jpg", "valid/b.jpg", "valid/c.jpg"], files))
    assert class_names(rows) == ["bus", "car"]
    assert get_boxes(rows) == {"a.jpg": CAR, "b.jpg": [], "c.jpg": []}


def build_metadata(*file_names):
    objects = {"bbox": [[24, 16, 48, 32]], "category": ["car"], "area": [48 * 32]}
    return "\n".join(json.dumps({"file_name": name, "objects": objects}) for name in file_names)


def test_read_imagefolder_reads_metadata_above_the_splits(write_dataset, get_boxes):
    image_names = ["train/a.jpg", "val/b.jpg"]
    root = write_dataset(image_names, {"metadata.jsonl": build_metadata(*image_names)})
    assert get_boxes(load_labelled(root, "train")) == {"a.jpg": CAR}
    assert get_boxes(load_labelled(root)) == {"b.jpg": CAR}


def test_read_imagefolder_ignores_split_words_in_file_names_and_keeps_the_row_order(write_dataset, get_boxes):
    image_names = ["train_station.jpg", "a.jpg"]
    rows = load_labelled(write_dataset(image_names, {"metadata.jsonl": build_metadata(*image_names)}))
    assert list(get_boxes(rows).items()) == [("train_station.jpg", CAR), ("a.jpg", CAR)]


FILES_BY_ERROR = {
    r"l.xml, line 1: `xbr` is missing": {"l.xml": build_cvat('<box label="car" xtl="1" ytl="1" ybr="5"/>')},
    r"l.xml, line 1: not valid XML": {"l.xml": build_cvat("<box>")},
    r"no image is named like frame_000000": {"l.xml": build_cvat("", '<track label="car"/>')},
    r"a.json, shapes\[0\]: `label` is missing": {"a.json": build_labelme({"label": None})},
    r"unknown shape_type 'star'": {"a.json": build_labelme({"shape_type": "star"})},
    r"b.json, line 1: not valid JSON": {"a.json": build_labelme({}), "b.json": ""},
    r"region \[0\]: x is 'left'": {"l.json": json.dumps([build_task(LABEL_STUDIO_BOX | {"x": "left"})])},
    r"`brushlabels` is not supported": {"l.json": json.dumps([build_task({"brushlabels": ["car"]})])},
    r"l.csv: there is no `ymax` column": {"l.csv": "filename,class,xmin,ymin,xmax\na.jpg,car,1,1,5"},
    r"l.csv, row 2: `xmax` is '1,234'": {"l.csv": CSV_HEADER + 'a.jpg,96,64,car,1,1,"1,234",9'},
    r"unedited predictions \(l.csv\)": {"l.csv": "filename,class,x1,y1,x2,y2,score\na.jpg,car,1,1,9,9,0.8"},
    r"a.txt, line 1: category is 12": {"a.txt": "1,1,9,9,1,12,0,0"},
    r"a.txt, line 1: score is 0.8": {"a.txt": "1,1,9,9,0.8,4,-1,-1"},
    r"no row has both `bbox` and an existing image": {"metadata.jsonl": build_metadata("c.jpg")},
    r"metadata.jsonl, line 2: not valid JSON": {"metadata.jsonl": build_metadata("a.jpg") + "\n{"},
}


@pytest.mark.parametrize("message", FILES_BY_ERROR)
def test_load_labelled_names_an_invalid_file(message, write_dataset):
    with pytest.raises(InputError, match=message):
        load_labelled(write_dataset(["a.jpg", "b.jpg"], FILES_BY_ERROR[message]))


def test_load_labelled_builds_one_image_index_for_many_json_files(write_dataset, monkeypatch):
    """An index per file makes the time quadratic in the number of images."""
    index_sizes = []
    initialize_index = image_index.ImageIndex.__init__

    def record_index_size(index, images):
        index_sizes.append(len(images))
        initialize_index(index, images)

    monkeypatch.setattr(image_index.ImageIndex, "__init__", record_index_size)
    files = {f"{index}.json": build_coco(f"{index}.jpg") for index in range(30)}
    assert len(load_labelled(write_dataset([f"{index}.jpg" for index in range(30)], files))) == 30
    assert sum(index_sizes) <= 3 * 30

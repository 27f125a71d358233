"""Tests on in-memory datasets with the schemas of Hub datasets. `test_prepare.py` loads one from a server."""

import json
import logging

import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, IterableDataset, List, Value
from PIL import Image as PillowImage
from synthetic_datasets import generate_image_file

from hf_sfod.data import DataOptions, class_names, compute_fingerprint, load_images, load_labelled, open_image
from hf_sfod.data.loading import get_image_byte_counts
from hf_sfod.errors import InputError

# The same two boxes in a 96×64 image. Each list is valid in only one format, apart from the axis order.
EXPECTED = [("car", 0, 0, 24, 16), ("bus", 72, 48, 24, 16)]
BOXES_BY_FORMAT = {
    "xywh": [[0, 0, 24, 16], [72, 48, 24, 16]],
    "xyxy": [[0, 0, 24, 16], [72, 48, 96, 64]],
    "yxyx": [[0, 0, 16, 24], [48, 72, 64, 96]],
    "cxcywh": [[12, 8, 24, 16], [84, 56, 24, 16]],
    "normalized_xyxy": [[0, 0, 0.25, 0.25], [0.75, 0.75, 1, 1]],
    "normalized_cxcywh": [[0.125, 0.125, 0.25, 0.25], [0.875, 0.875, 0.25, 0.25]],
}


def build_hub_dataset(bbox, paths=("a.jpg",), **extra_fields):
    objects = {"bbox": List(List(Value("float32"))), "category": List(ClassLabel(names=["car", "bus"]))}
    features = Features({"photo": Image(), "objects": objects | {key: List(Value("float32")) for key in extra_fields}})
    rows = [
        {
            "photo": {"bytes": generate_image_file(f"{index}.jpg"), "path": path},
            "objects": {"bbox": bbox, "category": list(range(len(bbox))), **extra_fields},
        }
        for index, path in enumerate(paths)
    ]
    return Dataset.from_list(rows, features=features)


@pytest.mark.parametrize("box_format", BOXES_BY_FORMAT)
def test_load_labelled_infers_and_logs_box_format(box_format, get_boxes, caplog):
    caplog.set_level(logging.INFO, "hf_sfod")
    dataset = build_hub_dataset(BOXES_BY_FORMAT[box_format])
    assert get_boxes(load_labelled(dataset)) == {"a.jpg": EXPECTED}
    assert f"reading boxes as {box_format}" in caplog.text
    stream = load_labelled(dataset.to_iterable_dataset())
    assert stream.features == load_labelled(dataset).features
    assert list(get_boxes(stream).values()) == [EXPECTED]


def test_load_labelled_reads_normalized_yxyx_on_request(get_boxes, caplog):
    dataset = build_hub_dataset([[0.25, 0.5, 0.5, 1], [0.75, 0.75, 1, 1]])
    load_labelled(dataset)
    assert "--box_format normalized_yxyx" in caplog.text
    rows = load_labelled(dataset, options=DataOptions(box_format="normalized_yxyx"))
    assert get_boxes(rows)["a.jpg"][0] == ("car", 48, 16, 48, 16)


def test_load_labelled_reads_tfds_boxes_and_flags(get_boxes):
    objects = {
        "bbox": [[0.25, 0.5, 0.5, 1], [0.75, 0.75, 1, 1]],
        "label": ["car", "bus"],
        "is_crowd": [True, False],
        "is_difficult": [False, True],
    }
    dataset = Dataset.from_list([{"image": PillowImage.new("L", (96, 64)), "objects": objects}])
    expected = [("car", 48, 16, 48, 16, "iscrowd"), ("bus", 72, 48, 24, 16, "difficult")]
    assert get_boxes(load_labelled(dataset)) == {"000000": expected}


def test_load_labelled_rejects_flags_of_wrong_length():
    with pytest.raises(InputError, match="is_crowd has 1 values for 2 boxes"):
        load_labelled(build_hub_dataset(BOXES_BY_FORMAT["xywh"], is_crowd=[0]))


def test_load_labelled_requires_box_format_for_ambiguous_values(get_boxes):
    with pytest.raises(InputError, match=r"could be xywh or xyxy.*--box_format"):
        load_labelled(build_hub_dataset([[2, 2, 20, 30]]))
    rows = load_labelled(build_hub_dataset([[2, 2, 20, 30]]), options=DataOptions(box_format="xyxy"))
    assert get_boxes(rows) == {"a.jpg": [("car", 2, 2, 18, 28)]}
    assert get_boxes(load_labelled(build_hub_dataset([[2, 2, 20, 30]], area=[600]))) == {
        "a.jpg": [("car", 2, 2, 20, 30)]
    }


def test_load_labelled_collects_string_classes_from_all_splits(get_boxes):
    def build_split(*objects):
        return Dataset.from_list([{"image": PillowImage.new("L", (96, 64)), "objects": entry} for entry in objects])

    car, bus = ({"bbox": bbox, "label": name} for bbox, name in zip(BOXES_BY_FORMAT["xywh"], ("car", "bus")))
    splits, options = (
        DatasetDict(train=build_split([car], []), valid=build_split([bus])),
        DataOptions(box_format="xywh"),
    )
    assert class_names(load_labelled(splits, "train", options)) == ["bus", "car"]
    assert get_boxes(load_labelled(splits, "train", options)) == {"000000": EXPECTED[:1], "000001": []}
    assert get_boxes(load_labelled(splits, options=options)) == {"000000": EXPECTED[1:]}


@pytest.mark.parametrize("paths", [[None, None], ["/home/me/x/a.jpg", "C:\\me\\y\\a.jpg"], ["../me/a.jpg", "b.jpg"]])
def test_load_images_gives_unique_file_names_without_absolute_paths(paths):
    dataset = build_hub_dataset(BOXES_BY_FORMAT["xywh"], paths)
    for source in (dataset, dataset.to_iterable_dataset()):
        rows = list(load_images(source))
        assert [sorted(row) for row in rows] == [["file_name", "image"]] * 2
        assert len({row["file_name"] for row in rows}) == 2
        assert not any("me" in row["file_name"] for row in rows)


def test_load_images_reads_stream_without_features():
    stream = load_images(
        IterableDataset.from_generator(lambda: iter([{"frame": PillowImage.new("L", (9, 7)), "x": 1}]))
    )
    assert [open_image(row["image"]).size for row in stream] == [(9, 7)]
    assert (
        compute_fingerprint(stream)
        == compute_fingerprint(stream)
        != compute_fingerprint(load_images(build_hub_dataset([]).to_iterable_dataset()))
    )


def test_load_labelled_reads_saved_dataset_and_imagefolder(write_dataset, tmp_path, get_boxes):
    build_hub_dataset(BOXES_BY_FORMAT["xywh"]).save_to_disk(tmp_path / "saved")
    assert get_boxes(load_labelled(tmp_path / "saved")) == {"a.jpg": EXPECTED}
    row = {"file_name": "a.jpg", "objects": {"bbox": BOXES_BY_FORMAT["xywh"], "categories": ["car", "bus"]}}
    assert get_boxes(load_labelled(write_dataset(["a.jpg"], {"metadata.jsonl": json.dumps(row)}))) == {
        "a.jpg": EXPECTED
    }


def test_loaders_name_missing_labels_column_and_split():
    with pytest.raises(InputError, match="has no labels"):
        load_labelled(build_hub_dataset([]))
    with pytest.raises(InputError, match="has no labels"):
        load_labelled(build_hub_dataset([]).remove_columns("objects"))
    with pytest.raises(InputError, match=r"no column image among text.*--image_column"):
        load_images(Dataset.from_dict({"text": ["a"]}))
    with pytest.raises(InputError, match=r"no train split. Choose from: a, b"):
        load_images(DatasetDict(a=build_hub_dataset([]), b=build_hub_dataset([])))


@pytest.mark.parametrize(("bbox", "expects_warning"), [([24, 16, 24, 16], True), ([2, 2, 24, 16], False)])
def test_load_labelled_warns_if_xywh_boxes_with_areas_are_also_valid_as_cxcywh(bbox, expects_warning, caplog):
    assert load_labelled(build_hub_dataset([bbox], area=[24 * 16]))[0]["objects"]["bbox"] == [bbox]
    assert ("--box_format cxcywh" in caplog.text) == expects_warning


CARD_WITH_FEATURES = """---
dataset_info:
  features:
  - {name: photo, dtype: image}
  - name: objects
    struct:
    - {name: bbox, list: {list: float32}}
    - {name: category, list: {class_label: {names: [car, bus]}}}
---
"""


def test_load_labelled_applies_the_features_of_the_dataset_card(tmp_path, get_boxes):
    (tmp_path / "data").mkdir()
    table = build_hub_dataset(BOXES_BY_FORMAT["xywh"]).data.table.replace_schema_metadata()
    pq.write_table(table, tmp_path / "data/train.parquet")
    (tmp_path / "data/README.md").write_text(CARD_WITH_FEATURES)
    assert get_boxes(load_labelled(tmp_path / "data")) == {"a.jpg": EXPECTED}


def test_load_images_warns_about_an_ignored_config_and_split(tmp_path, caplog):
    dataset = build_hub_dataset([])
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, tmp_path / "saved"):
        caplog.clear()
        assert len(load_images(source, "test", DataOptions(dataset_config_name="fog"))) == 1
        assert "dataset_config_name=fog is ignored" in caplog.text and "split=test is ignored" in caplog.text


def test_get_image_byte_counts_returns_none_for_a_missing_file(write_dataset):
    root = write_dataset(["a.jpg", "b.jpg"])
    dataset = load_images(root)
    (root / "b.jpg").unlink()
    assert get_image_byte_counts(dataset) == [(root / "a.jpg").stat().st_size, None]

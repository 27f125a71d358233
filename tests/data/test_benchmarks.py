import json
import re

import pytest
import synthetic_datasets
from datasets import load_dataset

from hf_sfod.data import class_names, load_images, load_labelled, prepare
from hf_sfod.errors import InputError

CITYSCAPES_BOXES = [
    ("car", 60, 4, 30, 12),
    ("person", 4, 10, 16, 46),
    ("car", 20, 20, 30, 30),
    ("bicycle", 70, 36, 26, 24),
]
VOC_BOXES = [("person", 0, 0, 20, 40), ("dog", 30, 20, 30.5, 44, "difficult")]
BDD_BOXES = [("person", 0, 10, 10, 20), ("motorcycle", 20, 10, 10, 20)]
OPTIONAL_ARCHIVES = ("VOCtest_06-Nov-2007.tar", "repro_image_sets.tgz")
CASES = {
    "Cityscapes": (synthetic_datasets.build_cityscapes(), {"train": 2, "validation": 1}, CITYSCAPES_BOXES),
    "Foggy Cityscapes": (synthetic_datasets.build_foggy_cityscapes(), {"train": 2, "validation": 1}, CITYSCAPES_BOXES),
    "Sim10k": (synthetic_datasets.build_sim10k(), {"train": 2}, [("car", 0, 10, 30, 30)]),
    "KITTI": (synthetic_datasets.build_kitti(), {"train": 2}, [("car", 10.5, 20.25, 30, 30)]),
    "Pascal VOC": (synthetic_datasets.build_pascal_voc(), {"train": 3, "test": 1}, VOC_BOXES),
    "Clipart1k": (synthetic_datasets.build_artwork("clipart"), {"train": 2, "test": 1}, VOC_BOXES),
    "Watercolor2k": (synthetic_datasets.build_artwork("watercolor"), {"train": 2, "test": 1}, VOC_BOXES),
    "Comic2k": (synthetic_datasets.build_artwork("comic"), {"train": 2, "test": 1}, VOC_BOXES),
    "BDD100k": (
        synthetic_datasets.build_bdd100k(),
        {"train": 2, "validation": 2},
        [*BDD_BOXES, ("car", 40, 10, 10, 20, "iscrowd")],
    ),
    "BDD100k daytime": (synthetic_datasets.build_bdd100k(2018), {"train": 2, "validation": 2}, BDD_BOXES),
}


def get_split_sizes(path, config=None):
    return {split: len(rows) for split, rows in load_dataset(str(path), config).items()}


@pytest.mark.parametrize("title", CASES)
def test_prepare_gives_expected_boxes_for_archives_and_directories(title, tmp_path, get_boxes):
    download, expected_sizes, expected = CASES[title]
    archived = prepare(synthetic_datasets.write_archives(download, tmp_path / "archives"), tmp_path / "a")
    extracted = prepare(synthetic_datasets.write_extracted(download, tmp_path / "extracted"), tmp_path / "b")

    card = (archived / "README.md").read_text()
    assert card == (extracted / "README.md").read_text()  # it contains a digest of all rows
    assert all(text in card for text in (f"# {title}", "## License", "## Citation", "but the official split has"))
    dataset = load_dataset(str(archived))
    assert {split: len(rows) for split, rows in dataset.items()} == expected_sizes
    for rows in dataset.values():
        assert next(iter(get_boxes(rows).values())) == expected
    original_files = {content for files in download.values() for content in files.values()}
    assert all(row["image"]["bytes"] in original_files for row in load_images(archived))


@pytest.mark.parametrize("title", ["Cityscapes", "Foggy Cityscapes", "Sim10k", "KITTI", "Pascal VOC", "BDD100k"])
def test_prepare_names_missing_archive(title, tmp_path):
    paths = synthetic_datasets.write_archives(CASES[title][0], tmp_path / "archives")
    for missing_path in (path for path in paths if path.name not in OPTIONAL_ARCHIVES):
        with pytest.raises(InputError, match=f"{missing_path.name}.*http"):
            prepare([path for path in paths if path != missing_path], tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_prepare_reads_sim10k_without_split_lists(tmp_path):
    download = synthetic_datasets.build_sim10k()
    del download["repro_image_sets.tgz"]
    output_dir = prepare(synthetic_datasets.write_archives(download, tmp_path / "archives"), tmp_path / "out")
    assert load_labelled(output_dir)["file_name"] == ["3399415.jpg", "3399416.jpg"]


def test_prepare_writes_one_config_per_fog_level(tmp_path):
    synthetic_datasets.write_archives(synthetic_datasets.build_foggy_cityscapes(), tmp_path / "downloads")
    output_dir = prepare(tmp_path / "downloads", tmp_path / "foggy")
    for config, beta in ((None, "0.02"), ("beta_0.005", "0.005"), ("beta_0.01", "0.01")):
        names = load_dataset(str(output_dir), config, split="validation")["file_name"]
        assert names == [f"munster_000000_000019_leftImg8bit_foggy_beta_{beta}.png"]
    with pytest.raises(InputError, match="mixes fog levels"):
        load_images(*synthetic_datasets.write_extracted(synthetic_datasets.build_foggy_cityscapes(), tmp_path / "raw"))


def test_prepare_applies_protocol_options(tmp_path, get_boxes):
    cityscapes_path = prepare(
        synthetic_datasets.write_extracted(synthetic_datasets.build_cityscapes(), tmp_path / "c"),
        tmp_path / "a",
        groups_as_crowds=True,
    )
    assert list(get_boxes(load_labelled(cityscapes_path)).values()) == [
        [(*CITYSCAPES_BOXES[0], "iscrowd"), *CITYSCAPES_BOXES[1:]]
    ]
    kitti_path = prepare(
        synthetic_datasets.write_extracted(synthetic_datasets.build_kitti(), tmp_path / "k"),
        tmp_path / "b",
        vans_as_cars=True,
    )
    assert get_boxes(load_labelled(kitti_path))["000000.png"] == [("car", 10.5, 20.25, 30, 30), ("car", 50, 10, 20, 20)]


def test_prepare_writes_clipart_configs_and_omits_file_names_from_card(tmp_path):
    output_dir = prepare(
        synthetic_datasets.write_archives(synthetic_datasets.build_artwork("clipart"), tmp_path), tmp_path / "out"
    )
    assert load_labelled(output_dir)["file_name"] == ["100000001.jpg"]
    assert len(class_names(load_labelled(output_dir))) == 20
    assert get_split_sizes(output_dir, "all") == {"train": 3, "test": 3}
    card = (output_dir / "README.md").read_text()
    assert re.search(r"- default train: .*size.*: 1\.", card)
    assert "681633840" not in card


@pytest.mark.parametrize(
    ("name", "path", "expected_sizes", "class_count"),
    [
        ("cityscapes", "cityscape", {"train": 2, "validation": 1}, 2),
        ("foggy_cityscapes", "foggy/VOC2007", {"train": 2, "validation": 1}, 2),
        (None, "sim10k", {"train": 2}, 1),
        (None, "kitti/VOC2012", {"train": 2}, 1),
        ("kitti", "", {"train": 2}, 1),
        (None, "bdd", {"train": 2, "validation": 1}, 2),
        (None, "watercolor", {"train": 2, "test": 1}, 1),
    ],
)
def test_prepare_reads_voc_conversions_of_lpld_and_irg(
    name, path, expected_sizes, class_count, tmp_path, get_boxes, caplog
):
    synthetic_datasets.write_extracted(
        synthetic_datasets.build_voc_conversions("foggy" if "foggy" in path else "cityscape"), tmp_path
    )
    output_dir = prepare(tmp_path / "dataset" / path, tmp_path / "out", name=name)
    assert get_split_sizes(output_dir) == expected_sizes
    expected = [("car", 10, 20, 30, 30), ("motorcycle", 50, 10, 20, 20)][:class_count]
    assert list(get_boxes(load_labelled(output_dir, "train")).values()) == [expected] * 2
    assert ("Images in both train and validation: 1" in caplog.text) == (name == "cityscapes")
    assert "aachen" not in (output_dir / "README.md").read_text()


def test_prepare_requires_name_for_several_benchmarks(tmp_path):
    with pytest.raises(InputError, match=r"cityscapes, foggy_cityscapes, sim10k, kitti, watercolor, bdd100k.*--name"):
        prepare(
            synthetic_datasets.write_archives(synthetic_datasets.build_voc_conversions(), tmp_path), tmp_path / "out"
        )


def test_prepare_preserves_custom_classes_in_voc2007_directory(tmp_path):
    files = {"VOC2007/Annotations/1.xml": synthetic_datasets.build_voc_xml([("helmet", 1, 1, 9, 9)])}
    files["VOC2007/JPEGImages/1.jpg"] = synthetic_datasets.generate_image_file("1.jpg")
    output_dir = prepare(synthetic_datasets.write_files(files, tmp_path / "data"), tmp_path / "out")
    assert class_names(load_labelled(output_dir)) == ["helmet"]


@pytest.mark.parametrize("parent", ["kitti_experiments", "cityscapes_runs", "sim10k_runs", "bdd"])
def test_prepare_detects_official_voc_in_a_directory_named_after_another_benchmark(parent, tmp_path):
    archives = synthetic_datasets.build_pascal_voc().values()
    files = {name.removeprefix("VOCdevkit/"): content for members in archives for name, content in members.items()}
    files |= {f"{year}/ImageSets/Main/aeroplane_trainval.txt": "000005 -1" for year in ("VOC2007", "VOC2012")}
    output_dir = prepare(synthetic_datasets.write_files(files, tmp_path / parent), tmp_path / "out")
    assert get_split_sizes(output_dir) == {"train": 3, "test": 1}


def test_prepare_ignores_identical_copies_and_backups_but_rejects_conflicting_stems(tmp_path, get_boxes):
    (files,) = synthetic_datasets.build_artwork("comic").values()
    for name in ("a", "b"):
        synthetic_datasets.write_files(files | {"comic/Annotations/100000001.xml~": "backup"}, tmp_path / "data" / name)
    output_dir = prepare(tmp_path / "data", tmp_path / "out")
    assert get_boxes(load_labelled(output_dir)) == {"100000001.jpg": VOC_BOXES}

    (tmp_path / "data/b/comic/Annotations/100000001.xml").write_text(synthetic_datasets.build_voc_xml([]))
    with pytest.raises(InputError, match=r"100000001\.xml has the same stem and different content"):
        prepare(tmp_path / "data", tmp_path / "conflict")


def test_prepare_reads_real_cityscapes_frame(shared, tmp_path, get_boxes):
    (frame_boxes,) = get_boxes(
        load_labelled(prepare(shared / "formats/cityscapes", tmp_path / "out"), "validation")
    ).values()
    assert sorted(box[0] for box in frame_boxes) == ["car"] * 3 + ["person"] * 4


def test_prepare_reads_real_kitti_frame(shared, tmp_path, get_boxes):
    output_dir = prepare(shared / "formats/kitti", tmp_path / "out")
    assert get_boxes(load_labelled(output_dir)) == {"000001.png": [("car", 387.63, 181.54, 36.18, 21.58)]}


def test_prepare_reads_real_bdd100k_frame(shared, tmp_path, get_boxes, caplog):
    labels = (shared / "formats/bdd100k/one_frame.json").read_bytes()
    name = json.loads(labels)[0]["name"]
    files = {
        "labels/det_20/det_val.json": labels,
        f"images/100k/val/{name}": synthetic_datasets.generate_image_file(name, 1280, 720),
    }
    output_dir = prepare(synthetic_datasets.write_files(files, tmp_path / "bdd100k"), tmp_path / "out")
    assert len(get_boxes(load_labelled(output_dir))[name]) == 34 - 7 - 6
    assert "traffic light 7, traffic sign 6" in caplog.text

import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest
import synthetic_datasets
from datasets import load_dataset
from huggingface_hub import DatasetCard
from loopback_hub import LoopbackHub

from hf_sfod.cli import run_command
from hf_sfod.data import DataOptions, check_images, compute_fingerprint, load_images, load_labelled, prepare, shards
from hf_sfod.errors import InputError
from hf_sfod.utils.manifest import MANIFEST_FILE

IMAGES = ["train/a.jpg", "train/b.png", "val/c.jpg", "test/d.jpg"]


def build_label_files(box_size=0.5, class_name="car"):
    return {"train/a.txt": f"0 0.5 0.5 {box_size} {box_size}", "val/c.txt": "0 0.5 0.5 1 1", "classes.txt": class_name}


def test_prepare_preserves_rows_after_move_and_when_streamed(write_dataset, tmp_path, get_boxes):
    root = write_dataset(IMAGES, build_label_files())
    run_command("prepare", [str(root), "--output_dir", str(tmp_path / "out")])
    moved = shutil.move(tmp_path / "out", tmp_path / "moved here")

    assert list(load_dataset(str(moved))) == ["train", "validation", "test"]
    assert next(iter(load_dataset(str(moved), split="train", streaming=True)))["image"].size == (96, 64)
    for options in (None, DataOptions(streaming=True)):
        assert compute_fingerprint(load_labelled(moved, "train", options)) == compute_fingerprint(
            load_labelled(root, "train")
        )
        assert compute_fingerprint(load_images(moved, options=options)) == compute_fingerprint(load_images(root))
        assert get_boxes(load_labelled(moved, options=options)) == {"c.jpg": [("car", 0, 0, 96, 64)]}
        with pytest.raises(InputError, match="has no labels"):
            load_labelled(moved, "test", options)
    check_images(load_images(moved))


def test_prepare_invalidates_datasets_cache(write_dataset, tmp_path):
    for size, output_dir in ((0.5, "x/set"), (0.25, "x/set"), (0.75, "y/set")):
        path = prepare(write_dataset(IMAGES, build_label_files(size)), tmp_path / output_dir, overwrite_output_dir=True)
        for rows in (load_dataset(str(path), split="train"), load_labelled(path, "train")):
            assert rows[0]["objects"]["bbox"][0][2] == 96 * size
        assert len(list(path.glob("data-*"))) == 1


def test_load_labelled_bypasses_cache_for_third_party_parquet_directory(write_dataset, tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files: rows.parquet\n---\n"
    for size, output_dir in ((0.5, "x/set"), (0.25, "x/set"), (0.75, "y/set")):
        path = synthetic_datasets.write_files({"README.md": card}, tmp_path / output_dir)
        load_labelled(write_dataset(IMAGES, build_label_files(size)), "train").to_parquet(path / "rows.parquet")
        assert load_labelled(path)[0]["objects"]["bbox"][0][2] == 96 * size


def test_prepare_reads_zip_files_unlabeled_images_and_several_inputs(tmp_path, write_dataset):
    download = {
        f"{split}.zip": {"a.jpg": synthetic_datasets.generate_image_file(f"{split}.jpg")} for split in ("train", "val")
    }
    dataset = load_dataset(
        str(prepare(synthetic_datasets.write_archives(download, tmp_path / "zips"), tmp_path / "plain"))
    )
    assert {split: rows["file_name"] for split, rows in dataset.items()} == {
        "train": ["a.jpg"],
        "validation": ["a.jpg"],
    }
    assert "objects" not in dataset["train"].features

    root = write_dataset(IMAGES, build_label_files())
    output_dir = prepare(shutil.make_archive(tmp_path / "export", "zip", tmp_path, "data"), tmp_path / "out")
    assert compute_fingerprint(load_labelled(output_dir, "train")) == compute_fingerprint(load_labelled(root, "train"))


def test_prepare_shards_large_split_in_order(write_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    monkeypatch.setattr(shards, "_MAX_GROUP_BYTES", 1000)
    names = [f"{index:02d}.jpg" for index in range(12)]
    output_dir = prepare(write_dataset(names), tmp_path / "out")
    assert len(list(output_dir.rglob("*.parquet"))) > 2
    assert load_dataset(str(output_dir), split="train")["file_name"] == names


def test_prepare_preserves_existing_files(write_dataset, tmp_path):
    root, output_dir = (
        write_dataset(IMAGES, build_label_files()),
        synthetic_datasets.write_files({"data/notes.txt": "user data"}, tmp_path / "out"),
    )
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        prepare(root, output_dir)
    with pytest.raises(InputError, match="also the input"):
        prepare(root, root, overwrite_output_dir=True)
    expected_fingerprint = compute_fingerprint(load_images(prepare(root, output_dir, overwrite_output_dir=True)))
    (root / "val/c.jpg").write_bytes(b"")
    with pytest.raises(InputError, match=r"c\.jpg: .*empty"):
        prepare(root, output_dir, overwrite_output_dir=True)
    assert compute_fingerprint(load_images(output_dir)) == expected_fingerprint
    assert (output_dir / "data/notes.txt").read_text() == "user data"


def test_prepare_never_replaces_unlisted_readme(write_dataset, tmp_path):
    output_dir = synthetic_datasets.write_files({"README.md": "user data"}, tmp_path / "out")
    with pytest.raises(InputError, match=r"README\.md already exists"):
        prepare(write_dataset(IMAGES), output_dir, overwrite_output_dir=True)
    assert [path.read_text() for path in output_dir.iterdir()] == ["user data"]


def test_prepare_overwrites_dataset_without_manifest(write_dataset, tmp_path):
    output_dir = prepare(write_dataset(IMAGES, build_label_files(0.5)), tmp_path / "out")
    (output_dir / MANIFEST_FILE).unlink()
    (old_shard_directory,) = output_dir.glob("data-*")
    user_path = output_dir / "data-0123456789abcdef/default/train-00000.parquet"
    synthetic_datasets.write_files({user_path.name: "user data"}, user_path.parent)
    assert load_labelled(output_dir, "train")[0]["objects"]["bbox"][0][2] == 48

    prepare(write_dataset(IMAGES, build_label_files(0.25)), output_dir, overwrite_output_dir=True)
    assert load_labelled(output_dir, "train")[0]["objects"]["bbox"][0][2] == 24
    assert not old_shard_directory.exists()
    assert user_path.read_text() == "user data"


@pytest.mark.parametrize("archived", [False, True])
def test_prepare_preserves_imagefolder_labels(archived, write_dataset, tmp_path, get_boxes):
    def build_metadata(file_name, class_name):
        objects = {"bbox": [[72, 48, 96, 64]], "categories": [class_name]}
        return json.dumps({"file_name": file_name, "objects": objects})

    files = {
        "train/metadata.jsonl": build_metadata("a.jpg", "car"),
        "val/metadata.jsonl": build_metadata("c.jpg", "bus"),
    }
    root = write_dataset(["train/a.jpg", "val/c.jpg"], files)
    output_dir = prepare(shutil.make_archive(tmp_path / "export", "zip", root) if archived else root, tmp_path / "out")
    assert get_boxes(load_labelled(output_dir, "train")) == {"a.jpg": [("car", 72, 48, 24, 16)]}
    assert get_boxes(load_labelled(output_dir)) == {"c.jpg": [("bus", 72, 48, 24, 16)]}


def test_prepare_reads_latin_1_file_name(write_dataset, tmp_path):
    root = write_dataset(["a.jpg"])
    (root / "a.jpg").rename(root / os.fsdecode(b"caf\xe9.jpg"))
    assert load_images(prepare(root, tmp_path / "out"))["file_name"] == load_images(root)["file_name"][:]


def test_prepare_leaves_no_loadable_dataset_after_interruption(write_dataset, tmp_path, monkeypatch):
    root, output_dir, write_split = write_dataset(IMAGES, build_label_files()), tmp_path / "out", shards.write_split

    def write_split_and_interrupt(*arguments):
        write_split(*arguments)
        shutil.copytree(output_dir, tmp_path / "killed")  # the state after SIGKILL
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hf_sfod.data.preparing.write_split", write_split_and_interrupt)
        prepare(root, output_dir)
    assert not output_dir.exists()
    assert list((tmp_path / "killed").rglob("*.parquet"))
    with pytest.raises(FileNotFoundError):
        load_dataset(str(tmp_path / "killed"))
    assert len(load_images(prepare(root, tmp_path / "killed"))) == 2


@pytest.mark.parametrize("archive", ["a.zip", "a.tar", "a.tgz"])
def test_prepare_rejects_unsafe_and_corrupt_archives(archive, tmp_path):
    image = synthetic_datasets.generate_image_file("a.png")
    paths = synthetic_datasets.write_archives({archive: {"x/../../escaped.png": image}}, tmp_path / "in")
    with pytest.raises(InputError, match="points outside the archive"):
        prepare(paths, tmp_path / "out")
    (path,) = synthetic_datasets.write_archives({archive: {"a.png": image, "b.png": image}}, tmp_path / "in")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match=f"{archive}: corrupt or incomplete"):
        prepare(path, tmp_path / "out")
    assert [entry.name for entry in tmp_path.rglob("*")] == ["in", archive]


def test_prepare_rejects_excessive_compression_ratio(tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(bytes(2**20)) * 400)
    with pytest.raises(InputError, match="expands more than"):
        prepare(tmp_path / "a.tgz", tmp_path / "out")


def test_prepare_escapes_user_text_in_card(write_dataset, tmp_path):
    output_dir = prepare(
        write_dataset(IMAGES, build_label_files(class_name="<img src=x> | [a](b)")), tmp_path / "a: <b>"
    )
    card = DatasetCard.load(output_dir / "README.md")
    assert card.data.pretty_name == "a: <b>"
    assert r"| \<img src=x\> \| \[a\](b) | 1 | 1 | 0 |" in card.text
    assert str(tmp_path) not in card.content


LOAD_FROM_HUB_SCRIPT = """
from hf_sfod.data import DataOptions, compute_fingerprint, load_labelled
for streaming in (False, True):
    print(compute_fingerprint(load_labelled("tester/foggy", options=DataOptions(streaming=streaming))))
"""


@pytest.mark.slow
def test_prepare_pushes_private_dataset_that_loads_from_hub(tmp_path, monkeypatch, caplog):
    paths = synthetic_datasets.write_archives(synthetic_datasets.build_foggy_cityscapes(), tmp_path / "in")
    with LoopbackHub() as hub:
        hub.patch_client(monkeypatch, tmp_path)
        with pytest.raises(InputError, match="license forbids redistribution"):
            prepare(paths, tmp_path / "foggy", push_to_hub=True, hub_private_repo=False)
        assert not hub.datasets
        prepare(paths, tmp_path / "foggy", push_to_hub=True, groups_as_crowds=True)
        (tmp_path / "foggy/notes.txt").write_text("not for upload")
        output_dir = prepare(paths, tmp_path / "foggy", push_to_hub=True, overwrite_output_dir=True, hub_overwrite=True)

        repo = hub.datasets["tester/foggy"]
        assert repo.private
        assert "license forbids redistribution" in caplog.text
        assert set(repo.files) == {
            "README.md",
            MANIFEST_FILE,
            *(path.relative_to(output_dir).as_posix() for path in output_dir.rglob("*.parquet")),
        }
        command = [sys.executable, "-c", LOAD_FROM_HUB_SCRIPT]
        result = subprocess.run(command, env=hub.build_environment(tmp_path), capture_output=True, text=True)
    assert result.stdout.split() == [compute_fingerprint(load_labelled(output_dir))] * 2, result.stderr

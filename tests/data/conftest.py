import datasets
import pytest
from synthetic_datasets import generate_image_file, write_files


@pytest.fixture(autouse=True)
def isolate_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets_cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def write_dataset(tmp_path):
    """A function that writes a directory with a generated 96×64 image per name, and `files` by name."""

    def write_directory(image_names, files=None, name="data"):
        images = {image_name: generate_image_file(image_name) for image_name in image_names}
        return write_files(images | (files or {}), tmp_path / name)

    return write_directory


@pytest.fixture(scope="session")
def get_boxes():
    """A function that returns a dataset's boxes by file name, as `(class, x, y, w, h, *flags that are set)`."""

    def get_boxes_by_file_name(dataset):
        class_names = dataset.features["objects"]["category"].feature.names
        boxes_by_file_name = {}
        for row in dataset.remove_columns("image"):
            objects, boxes = row["objects"], []
            for index, category in enumerate(objects["category"]):
                coordinates = [round(value, 2) for value in objects["bbox"][index]]
                flags = [flag for flag in ("difficult", "iscrowd") if objects[flag][index]]
                boxes.append((class_names[category], *coordinates, *flags))
            boxes_by_file_name[row["file_name"]] = boxes
        return boxes_by_file_name

    return get_boxes_by_file_name

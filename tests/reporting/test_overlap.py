"""Detection of training images among the images that are scored."""

import shutil

import pytest
from PIL import Image, PngImagePlugin

from hf_sfod.data import load_images
from hf_sfod.data.overlap import count_shared_images


@pytest.mark.parametrize("streaming", [False, True])
def test_count_shared_images_compares_pixels(scenes, tmp_path, streaming):
    shutil.copy(scenes / "train/0000.png", tmp_path / "renamed.png")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", "different bytes")
    Image.open(scenes / "train/0001.png").save(tmp_path / "0001.png", pnginfo=metadata)
    Image.open(scenes / "train/0002.png").save(tmp_path / "0002.bmp")
    shutil.copy(scenes / "val/0003.png", tmp_path / "0003.png")  # the name of a training image, with other pixels
    (tmp_path / "0004.png").write_bytes(b"corrupt")

    datasets = [load_images(tmp_path), load_images(scenes, "train"), load_images(scenes, "validation")]
    copies, training_rows, validation_rows = [rows.to_iterable_dataset() if streaming else rows for rows in datasets]
    assert count_shared_images(copies, training_rows) == 3
    assert count_shared_images(validation_rows, training_rows) == 0
    assert count_shared_images(training_rows, training_rows) == 7

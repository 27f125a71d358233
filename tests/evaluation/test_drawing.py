import numpy as np
import pytest
import torch
from PIL import Image

from hf_sfod.evaluation.drawing import draw_detections, get_class_color, side_by_side


@pytest.mark.parametrize(("size", "scale"), [((160, 120), 3), ((2048, 1024), 1)])
def test_draw_detections_outlines_the_box_in_its_class_color(size, scale):
    image = Image.new("L", size)
    canvas = draw_detections(image, torch.tensor([[20.0, 50, 100, 110]]), [1], np.array([0.9]), ["car", "bus"])
    assert canvas.size == (size[0] * scale, size[1] * scale)
    assert canvas.getpixel((20 * scale, 80 * scale)) == get_class_color(1)
    assert canvas.getpixel((60 * scale, 110 * scale)) == get_class_color(1)
    assert canvas.getpixel((60 * scale, 80 * scale)) == (0, 0, 0)
    assert canvas.getbbox()[1] < 50 * scale - 10, "the caption must be above the box"
    assert image.getbbox() is None


def test_get_class_color_is_unique_for_twenty_labels():
    assert len({get_class_color(label) for label in range(20)}) == 20


@pytest.mark.parametrize(
    "name", ["", "two\nlines", "自転車 🚲", "x" * 5000, "{0} %s \0"], ids=lambda name: repr(name[:10])
)
def test_draw_detections_bounds_the_caption_for_any_class_name(name):
    canvas = draw_detections(Image.new("RGBA", (480, 480)), [[470, 30, 460, -5]], [0], None, [name])
    left, _, _, bottom = canvas.getbbox()
    assert left > 200 and bottom == 31


@pytest.mark.parametrize(("name", "expected_caption"), [("vélo", "velo"), ("自転車", "class 0")])
def test_draw_detections_converts_captions_to_ascii(name, expected_caption):
    def draw_caption(text):
        return draw_detections(Image.new("RGB", (480, 60)), [[5, 20, 50, 50]], [0], [1], [text])

    assert draw_caption(name) == draw_caption(expected_caption)


def test_side_by_side_preserves_image_sizes_and_order():
    colors = [[(255, 0, 0), (0, 255, 0)], [(0, 0, 255)]]
    rows = [[Image.new("RGB", (90 + 30 * index, 50), color) for index, color in enumerate(row)] for row in colors]
    grid = np.array(side_by_side(rows, ["before", "after"]))
    red, green, blue = (np.argwhere((grid == color).all(axis=-1)) for row in colors for color in row)
    assert [len(red), len(green), len(blue)] == [90 * 50, 120 * 50, 90 * 50]
    assert red[:, 1].max() < green[:, 1].min() and red[:, 0].max() < blue[:, 0].min()
    assert grid[: red[:, 0].min()].min() < 100, "the titles must be above the first row"

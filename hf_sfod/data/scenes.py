"""Synthetic street scenes, with or without fog, for the demo and the tests."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from hf_sfod.data.writing import LabeledImage, serialize_labels

CLASSES = ("car", "person", "sign")
HEIGHT, WIDTH = 96, 192
HORIZON = 0.4  # as a fraction of the image height, from the top
# Each class's height at the bottom edge, as a fraction of the image height, and its width-to-height ratio.
SHAPES = {"car": (0.32, 1.9), "person": (0.5, 0.42), "sign": (0.5, 0.5)}
# Each part's `ImageDraw` method, its xyxy box relative to the object's box, and its color (None for the object's).
PARTS = {
    "car": [
        ("rectangle", (0.22, 0.0, 0.78, 0.45), None),
        ("rectangle", (0.0, 0.4, 1.0, 0.82), None),
        ("rectangle", (0.3, 0.1, 0.7, 0.36), (170, 215, 235)),
        ("ellipse", (0.1, 0.62, 0.3, 1.0), (15, 15, 15)),
        ("ellipse", (0.7, 0.62, 0.9, 1.0), (15, 15, 15)),
    ],
    "person": [
        ("ellipse", (0.25, 0.0, 0.75, 0.22), (205, 160, 120)),
        ("rectangle", (0.0, 0.22, 1.0, 0.6), None),
        ("rectangle", (0.12, 0.6, 0.4, 1.0), (30, 35, 70)),
        ("rectangle", (0.6, 0.6, 0.88, 1.0), (30, 35, 70)),
    ],
    "sign": [
        ("rectangle", (0.44, 0.4, 0.56, 1.0), (40, 40, 40)),
        ("ellipse", (0.0, 0.0, 1.0, 0.5), None),
        ("ellipse", (0.25, 0.125, 0.75, 0.375), (245, 245, 245)),
    ],
}
SUPERSAMPLING = 3


def _sample_color(rng: np.random.Generator, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.integers(low, high, 3).tolist())


def _compute_depth(relative_y: Any) -> Any:
    """Return the depth at a fraction of the image height: 1 at the horizon and above, 0.4 at the bottom edge."""
    return np.interp(relative_y, (HORIZON, 1.0), (1.0, 0.4))


def _draw_background(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Draw the sky, the buildings, the road and its lane marking."""
    image = Image.new("RGB", (width, height), (int(rng.integers(100, 170)), 185, 235))
    draw = ImageDraw.Draw(image)
    for left in rng.uniform(-0.1, 1, 9) * width:
        top = rng.uniform(0, 0.3) * height
        right = left + rng.uniform(0.06, 0.2) * width
        draw.rectangle((left, top, right, height), _sample_color(rng, 80, 190))
    draw.rectangle((0, HORIZON * height, width, height), (int(rng.integers(75, 125)),) * 3)
    for dash_left in range(int(rng.integers(-60, 0)), width, 90):
        draw.rectangle((dash_left, 0.78 * height, dash_left + 45, 0.795 * height), (225, 225, 215))
    return image


def _draw_objects(
    rng: np.random.Generator, image: Image.Image, depth_map: Image.Image
) -> tuple[np.ndarray, np.ndarray]:
    """Draw objects that do not overlap into `image` and `depth_map`, and return their xyxy boxes and labels."""
    width, height = image.size
    image_draw, depth_draw = ImageDraw.Draw(image), ImageDraw.Draw(depth_map)
    boxes: list[np.ndarray] = []
    labels = []
    for relative_bottom in np.sort(rng.uniform(0.52, 0.98, rng.integers(3, 7))):
        label = int(rng.integers(len(CLASSES)))
        max_height, aspect_ratio = SHAPES[CLASSES[label]]
        size = np.array([aspect_ratio, 1]) * max_height * relative_bottom * height * rng.uniform(0.9, 1.1)
        top_left = np.array([rng.uniform(0, width - size[0]), relative_bottom * height - size[1]])
        if any(top_left[0] < box[2] and box[0] < top_left[0] + size[0] for box in boxes):
            continue
        object_color = _sample_color(rng, 0, 256)
        for shape, relative_box, part_color in PARTS[CLASSES[label]]:
            part_box = (np.tile(top_left, 2) + np.tile(size, 2) * relative_box).tolist()
            getattr(image_draw, shape)(part_box, part_color or object_color)
            getattr(depth_draw, shape)(part_box, float(_compute_depth(relative_bottom)))
        boxes.append(np.concatenate([top_left, top_left + size]))
        labels.append(label)
    return np.array(boxes), np.array(labels)


def draw_scene(rng: np.random.Generator, fog: float) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """Return an image, its `(box_count, 4)` xyxy boxes and their labels. `fog` is the optical depth at the horizon."""
    width, height = WIDTH * SUPERSAMPLING, HEIGHT * SUPERSAMPLING
    image = _draw_background(rng, width, height)
    row_depths = _compute_depth(np.linspace(0, 1, height))
    depth_map = Image.fromarray(row_depths[:, None].repeat(width, 1).astype(np.float32))
    boxes, labels = _draw_objects(rng, image, depth_map)

    # Koschmieder's law: transmission decays exponentially with depth, and airlight replaces the attenuated light.
    radiance = np.asarray(image.reduce(SUPERSAMPLING), dtype=np.float32)
    depth = np.asarray(depth_map.reduce(SUPERSAMPLING), dtype=np.float32)
    transmission = np.exp(-fog * rng.uniform(0.7, 1.3) * depth)[..., None]
    airlight = rng.uniform(190, 215)
    pixels = radiance * transmission + airlight * (1 - transmission) + rng.normal(0, 3, radiance.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), boxes / SUPERSAMPLING, labels


def write_scenes(directory: Path, count: int, *, seed: int, fog: float = 0.0, labeled: bool = True) -> Path:
    """Write `count` scenes into `directory`, with a COCO annotation file if `labeled`."""
    directory.mkdir(parents=True, exist_ok=True)
    labeled_images = []
    for index in range(count):
        image, boxes, labels = draw_scene(np.random.default_rng([seed, index]), fog)
        file_name = f"{index:04}.png"
        image.save(directory / file_name, compress_level=1)
        labeled_images.append(LabeledImage(file_name, WIDTH, HEIGHT, boxes, labels))
    if labeled:
        [(_, annotations)] = serialize_labels("coco", labeled_images, CLASSES)
        (directory / "_annotations.coco.json").write_text(annotations, encoding="utf-8")
    return directory

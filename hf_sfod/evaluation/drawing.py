"""Draw detections on images."""

import colorsys
import math
import unicodedata
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

MIN_LONG_SIDE = 480  # pixels
MAX_NAME_LENGTH = 30
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def get_class_color(label: int) -> tuple[int, int, int]:
    """Return an RGB color that contrasts with black text. Consecutive labels have distant hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + label * GOLDEN_RATIO) % 1, 0.62, 255)
    return round(red), round(green), round(blue)


def _to_ascii_line(text: str) -> str:
    """Strip accents, line breaks and non-ASCII characters, for which Pillow's default font has no glyphs."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return " ".join(ascii_text.split())


def _get_font_size(long_side: int) -> int:
    return max(12, round(long_side / 75))


def draw_detections(
    image: Image.Image, boxes: Any, labels: Any, scores: Any, class_names: Sequence[str]
) -> Image.Image:
    """Return a copy of `image` with a captioned box per detection. A small image is upscaled by an integer factor.

    Args:
        boxes: `(box_count, 4)` in pixel x1, y1, x2, y2, as a list, an array or a tensor.
        labels: `(box_count,)` indices into `class_names`.
        scores: `(box_count,)`, or `None` for ground-truth boxes.
    """
    scale = math.ceil(MIN_LONG_SIDE / max(image.size))
    canvas = image.convert("RGB").resize((image.width * scale, image.height * scale))
    draw = ImageDraw.Draw(canvas)
    font_size = _get_font_size(max(canvas.size))
    font, line_width = ImageFont.load_default(font_size), round(font_size / 6)

    captions = []
    # By ascending score, so that the highest-scoring boxes are drawn on top.
    for index in sorted(range(len(boxes)), key=lambda index: 0 if scores is None else float(scores[index])):
        corners = [float(value) * scale for value in boxes[index]]
        x1, x2 = sorted(corners[::2])
        y1, y2 = sorted(corners[1::2])
        label = int(labels[index])
        color = get_class_color(label)
        draw.rectangle((x1, y1, x2, y2), outline=color, width=line_width)
        name = _to_ascii_line(class_names[label])[:MAX_NAME_LENGTH] or f"class {label}"
        captions.append((x1, y1, name if scores is None else f"{name} {float(scores[index]):.2f}", color))

    for x, y, text, color in captions:
        width = round(draw.textlength(text, font)) + 2 * line_width
        height = font_size + 2 * line_width
        left = max(0, min(round(x), canvas.width - width))
        top = max(0, round(y) - height)
        draw.rectangle((left, top, left + width, top + height), fill=color)
        draw.text((left + line_width, top + height // 2), text, fill="black", font=font, anchor="lm")
    return canvas


def side_by_side(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str]) -> Image.Image:
    """Return a grid of the unscaled images in `rows`, with one of `titles` above each column."""
    max_image_width = max(image.width for row in rows for image in row)
    row_heights = [max(image.height for image in row) for row in rows]
    column_count = max(len(titles), *map(len, rows))
    font_size = round(1.6 * _get_font_size(max_image_width))
    font, padding = ImageFont.load_default(font_size), font_size // 3
    titles = [_to_ascii_line(title) for title in titles]
    cell_width = max([max_image_width, *(math.ceil(font.getlength(title)) for title in titles)])
    top = 2 * font_size if titles else padding

    grid_width = padding + column_count * (cell_width + padding)
    grid = Image.new("RGB", (grid_width, top + sum(row_heights) + padding * len(rows)), "white")
    centers = [padding + column * (cell_width + padding) + cell_width // 2 for column in range(column_count)]
    for center, title in zip(centers, titles):
        ImageDraw.Draw(grid).text((center, font_size), title, fill="black", font=font, anchor="mm")
    for row, row_height in zip(rows, row_heights):
        for center, image in zip(centers, row):
            grid.paste(image, (center - image.width // 2, top))
        top += row_height + padding
    return grid

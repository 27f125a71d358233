import base64
import json

import numpy as np
import pytest
import torch
from image_files import encode_16_bit_png
from PIL import Image
from transformers import DetrImageProcessor, pipeline

import hf_sfod
from hf_sfod import FasterRcnnImageProcessor, InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)
SIZE_OPTIONS = [
    {"size": {"shortest_edge": 20, "longest_edge": 100}},
    {"size": {"shortest_edge": 80, "longest_edge": 90}},
    {"size": 20},
    {"size": {"height": 32, "width": 16}},
    {"size": {"max_height": 30, "max_width": 30}},
    {"do_resize": False},
    {"do_resize": False, "pad_size": {"height": 64, "width": 80}},
    {"size": {"max_height": 30, "max_width": 30}, "pad_size": {"height": 30, "width": 30}},
]


@pytest.mark.parametrize("options", SIZE_OPTIONS, ids=str)
def test_size_options_match_detr_processor(options, tmp_path):
    expected = DetrImageProcessor(**options)(IMAGE, return_tensors="pt")
    FasterRcnnImageProcessor().save_pretrained(tmp_path / "default")
    FasterRcnnImageProcessor(**options).save_pretrained(tmp_path / "configured")
    batches = [
        FasterRcnnImageProcessor(**options)(IMAGE),
        FasterRcnnImageProcessor()(IMAGE, **options),
        FasterRcnnImageProcessor.from_pretrained(tmp_path / "default", **options)(IMAGE),
        FasterRcnnImageProcessor.from_pretrained(tmp_path / "configured")(IMAGE),
    ]
    for batch in batches:
        assert batch["pixel_values"].shape == expected["pixel_values"].shape
        assert torch.equal(batch["pixel_mask"], expected["pixel_mask"])


def test_size_attribute_and_image_size_stay_consistent():
    processor = FasterRcnnImageProcessor(size={"shortest_edge": 20, "longest_edge": 100})
    assert (processor.image_size, processor.max_image_size) == (20, 100)
    processor.image_size = 10
    assert processor(IMAGE)["pixel_values"].shape == (1, 3, 10, 15)
    processor.size = {"longest_edge": 30}
    assert processor(IMAGE)["pixel_values"].shape == (1, 3, 20, 30)
    assert list(processor(IMAGE, do_pad=False)) == ["pixel_values"]


def test_preprocess_rejects_small_pad_size_and_reports_unsupported_options(caplog):
    with pytest.raises(InputError, match=r"pad_size=.*height 600, width 900"):
        FasterRcnnImageProcessor()(IMAGE, pad_size={"height": 64, "width": 64})
    FasterRcnnImageProcessor(20)(IMAGE, image_mean=[0.5] * 3)
    assert "ignores image_mean" in caplog.text


def test_from_pretrained_reads_config_without_intensity_scaling(tmp_path):
    config_path = tmp_path / "preprocessor_config.json"
    config_path.write_text(json.dumps({"image_size": 20, "max_image_size": 44, "resize": "pillow"}))
    FasterRcnnImageProcessor.from_pretrained(tmp_path).save_pretrained(tmp_path)
    config = json.loads(config_path.read_text())
    assert (config["image_size"], config["max_image_size"], config["intensity_scaling"]) == (20, 44, "auto_range_v1")
    with pytest.raises(InputError, match="intensity_scaling is 'other'"):
        FasterRcnnImageProcessor.from_dict(config | {"intensity_scaling": "other"})


@pytest.mark.parametrize(
    "image",
    [PIXELS, PIXELS.astype(np.uint16) * 16, PIXELS / 255, torch.from_numpy(PIXELS).permute(2, 0, 1) / 255],
    ids=["uint8", "12-bit", "float64", "channels-first tensor"],
)
def test_preprocess_scales_arrays_of_any_depth(image):
    pixel_values = FasterRcnnImageProcessor(do_resize=False)(image)["pixel_values"]
    np.testing.assert_allclose(pixel_values[0].permute(1, 2, 0), PIXELS / 255, atol=1e-6)


@pytest.mark.slow
def test_pipeline_matches_predict_on_16_bit_and_float_images(source_model, scenes, tmp_path):
    scene = Image.open(scenes / "val/0000.png")
    gray_levels = np.asarray(scene.convert("L"))
    Image.fromarray(gray_levels.astype(np.uint16) * 257).save(tmp_path / "16_bit.tif")
    Image.fromarray(gray_levels.astype(np.float32) / 5 + 270).save(tmp_path / "kelvin.tif")
    (tmp_path / "12_bit_color.png").write_bytes(encode_16_bit_png(np.asarray(scene).astype(np.uint16) * 16))

    detector = pipeline("object-detection", model=str(source_model))
    for name in ("16_bit.tif", "kelvin.tif", "12_bit_color.png"):
        path = tmp_path / name
        (expected,) = hf_sfod.predict(source_model, path, threshold=0.1)
        assert len(expected.boxes) > 0
        with Image.open(path) as image:
            for source in (str(path), image, image, base64.b64encode(path.read_bytes()).decode()):
                detections = detector(source, threshold=0.1)
                boxes = [list(detection["box"].values()) for detection in detections]
                np.testing.assert_allclose(boxes, expected.boxes, atol=1.01)

    # With any other processor, the pipeline keeps transformers' decoder, which clips to 255.
    detector.image_processor = DetrImageProcessor(do_resize=False, do_normalize=False)
    assert detector.preprocess(str(tmp_path / "kelvin.tif"))["pixel_values"].min() == pytest.approx(1)

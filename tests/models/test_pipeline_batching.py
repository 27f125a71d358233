"""`pipeline("object-detection")` with `batch_size` above 1."""

import model_factories
import peers
import pytest
from transformers import DetrImageProcessor, pipeline
from transformers.pipelines.base import no_collate_fn

from hf_sfod import FasterRcnnImageProcessor

# With a batch size of 4, the first batch has two images of one size, and the last batch is incomplete.
IMAGE_SIZES = [(120, 80), (50, 90), (120, 80), (300, 60), (64, 64), (70, 100)]


def build_pipeline(architecture="resnet18-lite", **processor_settings):
    model = model_factories.build_detector(architecture)
    processor = FasterRcnnImageProcessor(model.config.image_size, model.config.max_image_size, **processor_settings)
    return pipeline("object-detection", model=model, image_processor=processor, device="cpu")


@pytest.mark.parametrize(
    ("architecture", "processor_settings"),
    [("resnet18-lite", {"do_pad": False}), ("resnet18-lite", {"pad_size": (150, 150)}), ("resnet18-fpn", {})],
)
def test_pipeline_batch_of_mixed_sizes_matches_single_images(architecture, processor_settings):
    detector = build_pipeline(architecture, **processor_settings)
    images = [peers.generate_image(*size, seed=seed) for seed, size in enumerate(IMAGE_SIZES)]
    for image, batched_detections in zip(images, detector(images, batch_size=4, threshold=0.3), strict=True):
        expected_detections = detector(image, threshold=0.3)
        assert expected_detections
        for expected, actual in zip(expected_detections, batched_detections, strict=True):
            assert actual["label"] == expected["label"]
            assert actual["score"] == pytest.approx(expected["score"], abs=1e-3)
            assert actual["box"] == pytest.approx(expected["box"], abs=1)  # the pipeline truncates to integers


def test_pipeline_with_another_processor_retains_its_collate_function():
    detector = build_pipeline()
    detector.image_processor = DetrImageProcessor()
    assert detector.get_iterator([], 0, 1, {}, {}, {}).loader.loader.collate_fn is no_collate_fn

"""The ONNX export of transformers' detectors, compared with transformers' preprocessing and postprocessing."""

import json

import numpy as np
import onnxruntime
import peers
import pytest
import torch
from torchvision.ops import clip_boxes_to_image
from transformers.image_transforms import get_size_with_aspect_ratio
from transformers_factories import assert_same_detections, build_processor, build_transformers_model

import hf_sfod
from hf_sfod import InputError
from hf_sfod.data.scenes import CLASSES
from hf_sfod.exporting.onnx_graph import _StableTopK
from hf_sfod.exporting.resizing import compute_shortest_edge_sides, resize_images
from hf_sfod.models import TransformersDetector

# The longer side of the last exceeds `longest_edge` after resizing.
IMAGES = [peers.generate_image(213, 131), peers.generate_image(37, 58, seed=1), peers.generate_image(400, 90, seed=2)]


def build_detector(model_type, **processor_options):
    return TransformersDetector(build_transformers_model(model_type), build_processor(model_type, **processor_options))


@torch.no_grad()
def detect_with_transformers(detector, image):
    outputs = detector.model(**detector.processor(images=image, return_tensors="pt"))
    [result] = detector.processor.post_process_object_detection(outputs, 0.05, [image.size[::-1]])
    return clip_boxes_to_image(result["boxes"], image.size[::-1]), result["scores"], result["labels"]


@pytest.mark.slow
def test_onnx_export_of_detr_matches_transformers_at_any_size(tmp_path):
    detector = build_detector("detr")
    session = onnxruntime.InferenceSession(hf_sfod.export(detector, tmp_path))
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(CLASSES)
    for image in IMAGES:
        outputs = session.run(None, {"image": np.asarray(image)})
        assert_same_detections(outputs, detect_with_transformers(detector, image), tolerance=2e-3)


@pytest.mark.slow
def test_onnx_export_of_rt_detr_matches_transformers_in_a_batch(tmp_path):
    detector = build_detector("rt_detr")
    session = onnxruntime.InferenceSession(hf_sfod.export(detector, tmp_path, batch_size=2))
    images = [peers.generate_image(150, 90, seed) for seed in (0, 1)]
    *padded_outputs, counts, is_truncated = session.run(None, {"images": np.stack(images)})
    assert not is_truncated.any()
    for index, image in enumerate(images):
        outputs = [output[index, : counts[index]] for output in padded_outputs]
        assert_same_detections(outputs, detect_with_transformers(detector, image), tolerance=2e-3)


@pytest.mark.parametrize(
    ("model_type", "processor_options", "export_options", "message"),
    [
        ("detr", {}, {"format": "torchvision"}, "torchvision has no detr architecture"),
        ("rt_detr", {}, {"format": "detectron2"}, "detectron2 has no rt_detr architecture"),
        ("detr", {}, {"cap_scale": 2}, "Omit --cap_scale"),
        ("rt_detr", {}, {"batch_size": "dynamic"}, "Give --batch_size a number"),
        ("deformable_detr", {}, {}, "Give --input_size"),
        ("detr", {"size": {"max_height": 64, "max_width": 64}}, {}, "Give --input_size"),
        ("detr", {"resample": 3}, {}, "only bilinearly"),
    ],
)
def test_export_rejects_an_unsupported_form(model_type, processor_options, export_options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        hf_sfod.export(build_detector(model_type, **processor_options), tmp_path, **export_options)


@pytest.mark.parametrize("size", [(1, 1), (30, 40), (15, 20), (7, 27), (98, 131)])
def test_resize_images_equals_torch_uint8_interpolation_exactly(size):
    images = torch.randint(256, (1, 30, 40, 3), dtype=torch.uint8, generator=torch.Generator())
    expected = torch.nn.functional.interpolate(images.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    assert resize_images(images, size, "torch_uint8").equal(expected / 255)


@pytest.mark.parametrize("longest_edge", [None, 1333])
def test_compute_shortest_edge_sides_matches_transformers(longest_edge):
    random_sizes = np.random.default_rng(0).integers(20, 3000, (300, 2)).tolist()
    for size in [(800, 800), (500, 500), (800, 1333), (1334, 800), (667, 1334), *random_sizes]:
        actual = compute_shortest_edge_sides(torch.tensor(size), 800, longest_edge)
        assert tuple(actual.tolist()) == get_size_with_aspect_ratio(size, 800, longest_edge)


def test_stable_top_k_orders_ties_by_index():
    values = torch.zeros(1, 100).index_fill(1, torch.tensor([70]), 1)
    with _StableTopK():
        assert values.topk(3, dim=1).indices.tolist() == torch.topk(values, k=3)[1].tolist() == [[70, 0, 1]]

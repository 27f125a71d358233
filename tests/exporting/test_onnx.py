"""The ONNX export of Faster R-CNN. Each export takes several seconds, so a test checks all that its graph can show."""

import json
import sys

import model_factories
import numpy as np
import onnx
import onnxruntime
import peers
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import nms

import hf_sfod
from hf_sfod import InputError
from hf_sfod.cli import run_command
from hf_sfod.conversion.torchvision_config import CONVENTIONS
from hf_sfod.exporting.resizing import resize_images
from hf_sfod.nms import compute_nms_mask

OUTPUT_NAMES = ("boxes", "scores", "labels")
# The longer side of the last exceeds `max_image_size` after resizing.
IMAGES = [peers.generate_image(213, 131), peers.generate_image(37, 58, seed=1), peers.generate_image(400, 90, seed=2)]
BLANK_IMAGE = Image.new("RGB", IMAGES[0].size, (124, 116, 104))


def detect_image(session, image):
    return dict(zip(OUTPUT_NAMES, session.run(None, {"image": np.asarray(image)}), strict=True))


def detect_batch(session, images):
    """Return each image's detections without padding, and the output `is_truncated`."""
    *padded_outputs, counts, is_truncated = session.run(None, {"images": np.stack(images)})
    detections = []
    for index, count in enumerate(counts):
        assert not any(output[index, count:].any() for output in padded_outputs)
        detections.append({name: output[index, :count] for name, output in zip(OUTPUT_NAMES, padded_outputs)})
    return detections, is_truncated.tolist()


def get_signature(session):
    return {value.name: value.shape for value in (*session.get_inputs(), *session.get_outputs())}


def assert_matches_model(model, images, detections):
    expected = [peers.detect_with_hf_sfod(model, image) for image in images]
    assert peers.compute_agreement(expected, detections) >= 0.98


@torch.no_grad()
def build_fitted_detector(architecture, **settings):
    """Fit the classifier by least squares: background for `BLANK_IMAGE`, and random logits for `IMAGES`."""
    model = model_factories.build_detector(architecture, **settings)
    processor = hf_sfod.FasterRcnnImageProcessor.from_config(model.config)
    features = model.extract_features([processor.to_tensor(image) for image in (BLANK_IMAGE, *IMAGES)])
    image_embeddings = [regions.embeddings for regions in model.classify(features, model.propose(features))]
    inputs = F.pad(torch.cat(image_embeddings), (0, 1), value=1).double()
    target_logits = torch.randn(len(inputs), 4).double()
    target_logits[: len(image_embeddings[0])] = torch.tensor([0.0, 0, 0, 12])
    solution = (torch.linalg.pinv(inputs, rtol=1e-4) @ target_logits).T
    model.classifier.load_state_dict({"weight": solution[:, :-1], "bias": solution[:, -1]})
    return model


@pytest.fixture(scope="module")
def dense_model():
    """A detector with the default caps, which finds more objects in `IMAGES[0]` than they allow."""
    return build_fitted_detector(
        "resnet18-lite", test_proposals=100, image_size=128, max_image_size=284, head_widths=[512]
    )


@pytest.mark.slow
def test_onnx_export_matches_the_model_on_dense_and_empty_images_of_any_size(dense_model, tmp_path):
    path = hf_sfod.export(dense_model, tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert b"onnx_modules.py" not in path.read_bytes()  # no stack traces with local paths
    session = onnxruntime.InferenceSession(path)
    assert get_signature(session) == {
        "image": ["height", "width", 3],
        "boxes": ["detections", 4],
        "scores": ["detections"],
        "labels": ["detections"],
    }
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == dense_model.config.class_names

    images = [*IMAGES, peers.generate_image(900, 3), peers.generate_image(1, 1)]
    detections = [detect_image(session, image) for image in images]
    assert_matches_model(dense_model, images, detections)
    assert len(detections[0]["boxes"]) > dense_model.config.max_detections
    assert (np.diff(detections[0]["scores"]) <= 0).all()
    assert [output.shape for output in detect_image(session, BLANK_IMAGE).values()] == [(0, 4), (0,), (0,)]


@pytest.mark.slow
def test_onnx_export_with_a_dynamic_batch_raises_the_caps_for_dense_images_only(dense_model, tmp_path):
    path = hf_sfod.export(dense_model, tmp_path, batch_size="dynamic")
    [loop] = [node for node in onnx.load(path).graph.node if node.op_type == "Loop"]
    assert "Conv" not in {node.op_type for node in loop.attribute[0].g.node}  # the backbone runs once
    session = onnxruntime.InferenceSession(path)
    assert get_signature(session)["images"] == ["batch_size", "height", "width", 3]
    for images in ([BLANK_IMAGE, IMAGES[0], BLANK_IMAGE], IMAGES[1:2]):
        detections, is_truncated = detect_batch(session, images)
        assert_matches_model(dense_model, images, detections)
        assert is_truncated == [False] * len(images)


@pytest.mark.slow
def test_onnx_export_matches_an_fpn_with_torchvision_conventions(tmp_path, caplog):
    model = build_fitted_detector("resnet18-fpn", **CONVENTIONS | {"converted_from": "torchvision"})
    session = onnxruntime.InferenceSession(hf_sfod.export(model, tmp_path))
    assert_matches_model(model, IMAGES, [detect_image(session, image) for image in IMAGES])
    assert "fixed caps of 12 proposals and 100 detections" in caplog.text


@pytest.mark.slow
def test_export_command_writes_fixed_shapes_with_scaled_caps(tmp_path, capsys):
    model = build_fitted_detector(
        "resnet50-c4", stride_in_1x1=True, pixel_order="bgr", test_proposals=3, max_detections=1
    )
    for parameter in model.classifier.parameters():
        parameter.data *= 3  # scores above 0.5, which count toward the cap
    hf_sfod.save_model(model, tmp_path / "model")
    argv = ["--model_name_or_path", str(tmp_path / "model"), "--output_dir", str(tmp_path / "export")]
    argv += ["--batch_size", "2", "--input_size", "131", "213", "--cap_scale", "10"]
    run_command("export", argv)
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    assert get_signature(session) == {
        "images": [2, 131, 213, 3],
        "boxes": [2, 10, 4],
        "scores": [2, 10],
        "labels": [2, 10],
        "num_detections": [2],
        "is_truncated": [2],
    }
    model.config.test_proposals, model.config.max_detections = 30, 10
    images = [IMAGES[0], BLANK_IMAGE]
    detections, is_truncated = detect_batch(session, images)
    assert_matches_model(model, images, detections)
    assert is_truncated == [bool((result["scores"] > 0.5).sum() == 10) for result in detections]
    assert is_truncated[0]

    (tmp_path / "export/hf_sfod_manifest.json").unlink()
    assert {path.name for path in (tmp_path / "export").iterdir()} == {"model.onnx", "class_names.json"}
    with pytest.raises(SystemExit):
        run_command("export", argv)
    assert "--overwrite_output_dir" in capsys.readouterr().err


@pytest.mark.slow
def test_onnx_export_rejects_an_incorrect_graph_even_without_detections(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_sfod.exporting.onnx_modules.resize_images", lambda *args: resize_images(*args).flip(1))
    with pytest.raises(InputError, match="nothing was written"):
        hf_sfod.export(model_factories.build_detector(score_threshold=1.0), tmp_path, input_size=(60, 90))
    assert not list(tmp_path.iterdir())


class ResizeModule(torch.nn.Module):
    def forward(self, images, size_template):
        return resize_images(images, size_template.shape, "pillow")


@pytest.mark.slow
def test_resize_images_in_onnx_runtime_equals_pillow_exactly():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    example_inputs = (torch.zeros(1, 8, 9, 3, dtype=torch.uint8), torch.zeros(5, 6))
    dynamic_shapes = ({1: "height", 2: "width"}, {0: "resized_height", 1: "resized_width"})
    program = torch.onnx.export(ResizeModule().eval(), example_inputs, dynamic_shapes=dynamic_shapes, verbose=False)
    for size in [(1, 1), (400, 300), (200, 150), (27, 20), (1310, 983)]:
        [resized_images] = program(torch.from_numpy(pixels)[None], torch.zeros(size[::-1]))
        expected = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
        assert np.array_equal((resized_images[0].permute(1, 2, 0) * 255).round(), expected)


def test_compute_nms_mask_matches_torchvision():
    torch.manual_seed(0)
    boxes, scores = model_factories.make_random_boxes(60, 50), torch.rand(60)
    scores[40:] = -torch.inf
    expected_indices = nms(boxes[:40], scores[:40], 0.3)[:10].sort().values
    assert compute_nms_mask(boxes[None], scores[None], 0.3, 10)[0].nonzero()[:, 0].equal(expected_indices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "--batch_size is 0"),
        ({"batch_size": "any"}, "--batch_size is 'any'"),
        ({"input_size": 640}, "a height and a width"),
        ({"input_size": (480, -1)}, "a height and a width"),
        ({"cap_scale": 1.5}, "--cap_scale is 1.5"),
        ({"batch_size": 2, "format": "torchvision"}, "apply only to --format onnx"),
    ],
)
def test_export_rejects_invalid_onnx_options_before_loading_the_model(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        hf_sfod.export(tmp_path / "missing", tmp_path, **options)


@pytest.mark.parametrize("module", ["onnxruntime", "onnxscript"])
def test_onnx_export_names_the_missing_extra(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"{module}.*\[onnx\]"):
        hf_sfod.export(model_factories.build_detector(), tmp_path)

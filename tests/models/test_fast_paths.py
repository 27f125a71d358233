"""Each fast path against the plain formula, in values and gradients, with dynamic and with static shapes."""

import pytest
import torch
import torch.nn.functional as F
from model_factories import build_detector, make_images, make_random_boxes
from torchvision import ops

from hf_sfod.models import FasterRcnnConfig
from hf_sfod.models.faster_rcnn import roi_align as roi_align_module
from hf_sfod.models.faster_rcnn import roi_heads, winograd
from hf_sfod.models.faster_rcnn.anchors import get_anchors
from hf_sfod.models.faster_rcnn.features import Level
from hf_sfod.models.faster_rcnn.layers import linear
from hf_sfod.models.faster_rcnn.roi_align import PoolingGrid, roi_align
from hf_sfod.structures import Boxes
from hf_sfod.utils.static_shapes import static_shapes

# Inside, across each border, entirely outside, smaller than a cell, empty, and far larger than the image.
EDGE_CASE_BOXES = torch.tensor(
    [
        [10.3, 7.9, 61.2, 40.4],
        [-30, -20, 25, 30],
        [70, 40, 140, 95],
        [0, 0, 96, 64],
        [200, 200, 260, 230],
        [-90, -90, -40, -50],
        [33, 21, 33.4, 21.2],
        [50, 30, 50, 30],
        [-300, -10, 400, 80],
    ]
)


def assert_same_values_and_gradients(actual, expected, inputs, tolerance=1e-4):
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, inputs, direction, retain_graph=True) for output in (actual, expected)]
    for actual_values, expected_values in [(actual, expected), *zip(*gradients)]:
        scale = float(expected_values.detach().abs().max()) if expected_values.numel() else 0
        torch.testing.assert_close(actual_values, expected_values, rtol=0, atol=tolerance * scale)


def flatten_maps(*feature_maps):
    return torch.cat([feature_map.flatten(2).transpose(1, 2) for feature_map in feature_maps], dim=1)


@pytest.fixture(autouse=True)
def set_seed_and_enable_winograd(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(winograd, "MIN_POSITIONS", 1)


@pytest.fixture(params=["dynamic", "static"])
def shape_mode(request):
    with static_shapes(request.param == "static"):
        yield


def test_anchors_are_ordered_by_row_column_size_and_ratio():
    anchors = get_anchors(FasterRcnnConfig(), [Level(0, 2, 3, 16)], torch.zeros(32, 48)).view(2, 3, 3, 3, 4)
    assert anchors[0, 0, 0, 0].tolist() == pytest.approx([-90.50967, -45.254834, 90.50967, 45.254834])
    assert anchors[1, 2, 1, 1].tolist() == [32 - 128, 16 - 128, 32 + 128, 16 + 128]


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize(("size", "step"), [(5, 1), (14, 2)])
@pytest.mark.parametrize(("box_count", "height", "width"), [(0, 8, 12), (40, 8, 12), (40, 11, 7)])
def test_roi_align_equals_torchvision(
    aligned, sampling_ratio, size, step, box_count, height, width, shape_mode, monkeypatch
):
    monkeypatch.setattr(roi_align_module, "MATMUL_REGION_COUNT", 32)
    feature_map = torch.randn(2, 6, height, width, requires_grad=True)
    boxes = torch.stack([torch.cat([EDGE_CASE_BOXES, make_random_boxes(40, 80)])[:box_count] for _ in range(2)])
    grid = PoolingGrid(size, sampling_ratio, aligned, step)
    actual = roi_align(flatten_maps(feature_map), [Level(0, height, width, 8)], boxes, grid)
    expected = ops.roi_align(feature_map, list(boxes), size, 1 / 8, sampling_ratio, aligned)[:, :, ::step, ::step]
    assert_same_values_and_gradients(actual, expected.permute(0, 2, 3, 1), [feature_map])


def test_pyramid_roi_align_equals_torchvision(shape_mode):
    feature_maps, levels, start = {}, [], 0
    for stride in (4, 8, 16, 32):
        levels.append(Level(start, 512 // stride, 640 // stride, stride))
        feature_maps[str(stride)] = torch.randn(2, 4, 512 // stride, 640 // stride, requires_grad=True)
        start += levels[-1].height * levels[-1].width
    boxes = torch.stack([make_random_boxes(60, 600) for _ in range(2)])
    actual = roi_align(flatten_maps(*feature_maps.values()), levels, boxes, PoolingGrid(7, 2, aligned=False))
    expected = ops.MultiScaleRoIAlign(list(feature_maps), 7, 2)(feature_maps, list(boxes), [(512, 640)] * 2)
    assert_same_values_and_gradients(actual, expected.permute(0, 2, 3, 1), list(feature_maps.values()))


@pytest.mark.parametrize("row_count", [0, 5, 32, 77])
def test_linear_equals_the_matrix_product(row_count):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, row_count, 70), (9, 70), (9,))]
    assert_same_values_and_gradients(linear(*inputs), F.linear(*inputs), inputs)


@pytest.mark.parametrize("size", [(7, 7), (4, 8), (1, 1), (13, 22)])
def test_winograd_convolution_equals_the_direct_one(size, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_ELEMENTS", 16 * 5)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 16, *size), (9, 16, 3, 3), (9,))]
    feature_map, weight, bias = inputs
    actual = winograd.convolve_winograd(feature_map, winograd.transform_weight(weight), bias).relu_()
    assert_same_values_and_gradients(actual, F.conv2d(*inputs, padding=1).relu(), inputs, 3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("architecture", ["resnet18-lite", "resnet50-c4"])
def test_fused_backbone_equals_timm(architecture, is_live):
    backbone = build_detector(architecture).backbone.double().train(is_live).requires_grad_(True)
    pixels = torch.randn(2, 3, 50, 67, dtype=torch.float64)
    assert backbone.uses_fused_resnet
    assert_same_values_and_gradients(backbone(pixels)[0], backbone.body(pixels)[0], list(backbone.parameters()), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("stride_in_1x1", [True, False])
def test_res5_head_equals_pooling_then_the_entire_stage(stride_in_1x1, shape_mode, monkeypatch):
    monkeypatch.setattr(roi_heads, "CPU_CHUNK_SIZE", 4)
    model = build_detector("resnet50-c4", stride_in_1x1=stride_in_1x1)
    features = model.extract_features(make_images((64, 96), (64, 96)))
    # In single precision, rounding flips a ReLU on some processors, and with it an entire gradient.
    head, boxes = model.head.double(), [EDGE_CASE_BOXES[:5].double(), EDGE_CASE_BOXES[5:].double()]
    for norm in model.get_batch_norms():
        norm.bias.normal_()
    feature_map = torch.randn(2, 1024, 4, 6, dtype=torch.float64, requires_grad=True)
    features.pooling_features = head.project_features(flatten_maps(feature_map))
    batch = Boxes.from_images(boxes)
    expected = head.res5(ops.roi_align(feature_map, boxes, 14, 1 / 16, 0, True)).mean((2, 3))
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    assert_same_values_and_gradients(head(features, batch)[batch.mask], expected, [feature_map, *parameters], 1e-6)
    assert head(features, Boxes.from_images([boxes[0][:0]] * 2)).isfinite().all()


@pytest.mark.parametrize("conv_count", [1, 2])
@pytest.mark.parametrize("architecture", ["resnet18-lite", "resnet18-fpn"])
def test_sparse_rpn_equals_dense_rpn(architecture, conv_count):
    model = build_detector(architecture, rpn_convs=conv_count)
    features = model.extract_features(make_images((64, 96), (64, 96)))
    shapes = [(2, model.backbone.channels, level.height, level.width) for level in features.levels]
    feature_maps = [torch.randn(shape, requires_grad=True) for shape in shapes]
    features.flat_features = flatten_maps(*feature_maps)
    anchor_indices = torch.stack([torch.randperm(len(features.anchors)) for _ in range(2)])
    outputs = (model.rpn.score_anchors(features, anchor_indices), model.rpn(feature_maps))
    actual, dense = (torch.cat([objectness[..., None], deltas], dim=2) for objectness, deltas in outputs)
    expected = dense[torch.arange(2)[:, None], anchor_indices]
    assert_same_values_and_gradients(actual, expected, [*feature_maps, *model.rpn.parameters()])

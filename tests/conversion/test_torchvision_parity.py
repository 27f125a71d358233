"""Comparison with torchvision's models."""

import argparse
import copy
import functools
import math

import peers
import pytest
import torch
from torch import nn
from torchvision.models import detection, mobilenet_v2
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import mobilenet_backbone, resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.transforms.functional import to_tensor

import hf_sfod
from hf_sfod import InputError
from hf_sfod.cli import run_command
from hf_sfod.models import Targets

pytestmark = pytest.mark.slow

IMAGES = [peers.generate_image(160, 96), peers.generate_image(313, 185, seed=1), peers.generate_image(67, 101, seed=2)]
TORCHVISION_LOSS_NAMES = {
    "rpn_objectness": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "roi_class": "loss_classifier",
    "roi_box": "loss_box_reg",
}
SMALL_CONFIG = "min_size: 96\nmax_size: 170\nrpn_post_nms_top_n_test: 20\n"
get_reference_model = functools.cache(peers.build_torchvision_model)


@pytest.fixture(scope="module", autouse=True)
def _release_reference_models():
    yield
    get_reference_model.cache_clear()


def build_custom_model(backbone_name, model_class=detection.FasterRCNN, **arguments):
    """Assemble a detector with a small box head, as torchvision's tutorials do."""
    torch.manual_seed(0)
    if backbone_name.startswith("mobilenet"):
        backbone = mobilenet_backbone(backbone_name=backbone_name, weights=None, fpn=True, norm_layer=nn.BatchNorm2d)
    else:
        backbone = resnet_fpn_backbone(backbone_name=backbone_name, weights=None, norm_layer=nn.BatchNorm2d)
    box_head, box_predictor = TwoMLPHead(256 * 7 * 7, 64), FastRCNNPredictor(64, len(peers.CLASS_NAMES) + 1)
    model = model_class(backbone, box_head=box_head, box_predictor=box_predictor, **peers.SMALL_ARGUMENTS, **arguments)
    return peers.calibrate_torchvision_model(model)


def assert_same_detections(reference_model, model):
    expected = [peers.detect_with_torchvision(reference_model, image) for image in IMAGES]
    assert peers.compute_agreement(expected, [peers.detect_with_hf_sfod(model, image) for image in IMAGES]) >= 0.98


def convert_state_dict(state_dict, directory, **options):
    torch.save(state_dict, directory / "last.pth")
    (directory / "arguments.yaml").write_text(SMALL_CONFIG)
    return hf_sfod.convert(directory / "last.pth", directory / "model", directory / "arguments.yaml", **options)


def get_frozen_state_dict(model):
    """Return the state dict that the model would have with FrozenBatchNorm2d layers."""
    return {name: tensor for name, tensor in model.state_dict().items() if "num_batches_tracked" not in name}


def set_batch_norm_eps(model, eps):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = eps


def count_labeled_anchors(model, pixels, boxes):
    image_list, _ = model.transform([pixels])
    anchors = model.rpn.anchor_generator(image_list, list(model.backbone(image_list.tensors).values()))
    [labels], _ = model.rpn.assign_targets_to_anchors(anchors, [{"boxes": boxes}])
    return int((labels >= 0).sum())


def test_convert_command_reproduces_a_training_checkpoint(tmp_path):
    reference_model = get_reference_model()
    state_dict = reference_model.state_dict(prefix="module.")
    torch.save({"model": state_dict, "args": argparse.Namespace(lr=0.02), "epoch": 3}, tmp_path / "last.pth")
    (tmp_path / "arguments.yaml").write_text("max_size: 170\nrpn_post_nms_top_n_test: 20\n")
    arguments = f"{tmp_path}/last.pth --config {tmp_path}/arguments.yaml --image_size 96 --output_dir {tmp_path}/model"
    run_command("convert", [*arguments.split(), "--class_names", *peers.CLASS_NAMES])
    expected = [peers.detect_with_torchvision(reference_model, image) for image in IMAGES]
    assert peers.compute_agreement(expected, peers.predict_with_cli(tmp_path / "model", IMAGES, tmp_path)) >= 0.98


@pytest.mark.parametrize(
    "build_reference_model",
    [
        pytest.param(get_reference_model, id="resnet50"),
        pytest.param(lambda: peers.build_torchvision_model("fasterrcnn_resnet50_fpn_v2"), id="resnet50_v2"),
        pytest.param(lambda: get_reference_model("fasterrcnn_mobilenet_v3_large_fpn"), id="mobilenet_v3_large"),
    ],
)
@torch.no_grad()
def test_from_torchvision_matches_detections_and_losses_and_exports_back(build_reference_model, tmp_path):
    reference_model = copy.deepcopy(build_reference_model())
    model = hf_sfod.from_torchvision(reference_model, ["__background__", *peers.CLASS_NAMES])
    assert model.config.class_names == peers.CLASS_NAMES
    assert model.config.source_statistics and not model.config.live_batch_norm
    assert_same_detections(reference_model, model)

    boxes, labels = torch.tensor([[9.0, 12, 50, 70], [80, 30, 150, 80]]), torch.tensor([0, 2])
    pixels = to_tensor(IMAGES[0])
    for module in (reference_model, reference_model.rpn, reference_model.roi_heads):
        module.training = True  # not `train()`, which would also unfreeze BatchNorm
    expected_losses = reference_model([pixels], [{"boxes": boxes, "labels": labels + 1}])
    # torchvision divides the RPN losses by the number of sampled anchors, and hf_sfod, like Detectron2, by the batch
    # size. The two differ only where, as here, the batch size exceeds the number of labeled anchors.
    rpn_scale = model.config.rpn_samples / count_labeled_anchors(reference_model, pixels, boxes)
    losses = model.supervised_losses(model.extract_features([pixels]), [Targets(boxes, labels)])
    for name, torchvision_name in TORCHVISION_LOSS_NAMES.items():
        loss = losses[name].item() * (rpn_scale if name.startswith("rpn") else 1)
        assert loss == pytest.approx(expected_losses[torchvision_name].item(), rel=2e-4), name

    for name, parameter in model.named_parameters():  # simulates adaptation
        if name.startswith(("classifier.", "regressor.", "head.layers.0.", "rpn.deltas.")):
            parameter *= 1 + 0.1 * torch.randn_like(parameter)
    reference_model.eval().load_state_dict(torch.load(hf_sfod.export(model, tmp_path, "torchvision")))
    assert_same_detections(reference_model, model)


@pytest.mark.parametrize("backbone_name", ["resnet18", "resnet34", "resnet101", "resnext50_32x4d"])
def test_convert_infers_the_resnet_and_the_head_size(backbone_name, tmp_path):
    reference_model = build_custom_model(backbone_name)
    model = convert_state_dict(reference_model.state_dict(), tmp_path)
    assert (model.config.architecture, model.config.head_widths) == (f"{backbone_name}-fpn", [64, 64])
    assert_same_detections(reference_model, model)


def test_convert_applies_the_mobilenet_defaults(tmp_path):
    reference_model = copy.deepcopy(get_reference_model("fasterrcnn_mobilenet_v3_large_fpn"))
    with torch.no_grad():  # so that rpn_score_thresh, 0.05, discards proposals
        image_list, _ = reference_model.transform([to_tensor(IMAGES[0])])
        logits, _ = reference_model.rpn.head(list(reference_model.backbone(image_list.tensors).values()))
        reference_model.rpn.head.cls_logits.bias += math.log(0.05 / 0.95) - logits[0].quantile(0.9)
    convert_state_dict(reference_model.state_dict(), tmp_path)
    model = hf_sfod.load_model(tmp_path / "model")
    assert_same_detections(reference_model, model)
    features = model.extract_features([to_tensor(IMAGES[0])])
    model.config.test_proposals = 1000
    [proposals] = model.propose(features)
    model.config.rpn_score_threshold = 0.0
    [unfiltered_proposals] = model.propose(features)
    assert 0 < len(proposals) < len(unfiltered_proposals)

    path = (tmp_path / "last.pth").rename(tmp_path / "fasterrcnn_mobilenet_v3_large_320_fpn-907ea3f9.pth")
    config = hf_sfod.convert(path, tmp_path / "low_resolution").config
    assert (config.image_size, config.max_image_size, config.test_proposals) == (320, 640, 150)


def test_mobilenet_model_adapts_and_exports_to_onnx(scenes, tmp_path):
    anchor_generator = AnchorGenerator([(24, 48)] * 3, [(0.5, 1.0, 2.0)] * 3)
    reference_model = build_custom_model("mobilenet_v3_small", rpn_anchor_generator=anchor_generator)
    model = hf_sfod.from_torchvision(reference_model, peers.CLASS_NAMES)
    assert_same_detections(reference_model, model)
    frozen_weight, trained_weight = "backbone.body.conv_stem.weight", "backbone.body.blocks.4.0.conv_pw.weight"
    source_weights = copy.deepcopy(model.state_dict())
    options = {"method": "lpld", "max_steps": 1, "learning_rate": 1e-6, "per_device_train_batch_size": 1}
    adapted_model = hf_sfod.adapt(model, scenes, tmp_path / "run", **options).model
    assert torch.allclose(adapted_model.state_dict()[frozen_weight], source_weights[frozen_weight])
    assert not adapted_model.state_dict()[trained_weight].equal(source_weights[trained_weight])
    assert hf_sfod.export(adapted_model, tmp_path / "export").is_file()  # raises unless the detections match


@pytest.mark.parametrize("branch", ["mask", "keypoint"])
def test_convert_keeps_the_box_branch_of_mask_and_keypoint_rcnn(branch, tmp_path, caplog):
    if branch == "mask":
        heads = {"mask_head": MaskRCNNHeads(256, [8], 2), "mask_predictor": MaskRCNNPredictor(8, 8, 4)}
    else:
        heads = {"keypoint_head": KeypointRCNNHeads(256, [8]), "keypoint_predictor": KeypointRCNNPredictor(8, 2)}
    reference_model = build_custom_model("resnet18", getattr(detection, f"{branch.title()}RCNN"), **heads)
    assert_same_detections(reference_model, convert_state_dict(reference_model.state_dict(), tmp_path))
    assert f"roi_heads.{branch}_head" in caplog.text
    assert_same_detections(reference_model, hf_sfod.from_torchvision(reference_model))


def test_from_torchvision_and_export_preserve_custom_settings(tmp_path):
    sizes = [(12 * 2**level, 19 * 2**level) for level in range(5)]
    reference_model = build_custom_model(
        "resnet18",
        rpn_anchor_generator=AnchorGenerator(sizes, [(0.4, 1.0, 1.7)] * 5),
        image_mean=[0.5, 0.4, 0.45],
        box_nms_thresh=0.3,
        bbox_reg_weights=(5.0, 5.0, 4.0, 4.0),
    )
    reference_model.transform.min_size = (64, 80)
    set_batch_norm_eps(reference_model, 1e-2)
    model = hf_sfod.from_torchvision(reference_model, peers.CLASS_NAMES)
    assert_same_detections(reference_model, model)
    weights_path = hf_sfod.export(model, tmp_path, "torchvision")
    assert_same_detections(reference_model, hf_sfod.convert(weights_path, tmp_path / "model", tmp_path / "config.yaml"))


def test_convert_requires_batch_norm_eps_where_coco_v1_is_possible_and_eps_changes_the_output(tmp_path):
    reference_model = copy.deepcopy(get_reference_model())
    with torch.no_grad():  # an equivalent stem with running variances near 1e-5, as pretrained ResNets have
        reference_model.backbone.body.conv1.weight *= 0.01
        reference_model.backbone.body.bn1.running_mean *= 0.01
        reference_model.backbone.body.bn1.running_var *= 0.0001
    set_batch_norm_eps(reference_model, 0.0)
    state_dict = get_frozen_state_dict(reference_model)
    with pytest.raises(InputError, match=r"--batch_norm_eps 0 if .*COCO_V1"):
        convert_state_dict(state_dict, tmp_path)
    assert_same_detections(reference_model, convert_state_dict(state_dict, tmp_path, batch_norm_eps=0))


@pytest.mark.parametrize("running_variance", [0.0, 1.0])
def test_convert_uses_the_default_eps_where_0_is_impossible_or_equivalent(running_variance, tmp_path):
    state_dict = get_frozen_state_dict(get_reference_model())
    for name in state_dict:
        if name.endswith("running_var"):
            state_dict[name] = torch.full_like(state_dict[name], running_variance)
    assert convert_state_dict(state_dict, tmp_path).config.batch_norm_eps == 1e-5


def test_convert_reads_the_layout_of_the_published_coco_weights(tmp_path, caplog):
    state_dict = get_frozen_state_dict(get_reference_model())
    state_dict |= FastRCNNPredictor(1024, 91).state_dict(prefix="roi_heads.box_predictor.")
    for name in [name for name in state_dict if name.startswith(("backbone.fpn", "rpn.head.conv"))]:
        layer_name, tensor_name = name.rsplit(".", 1)
        legacy_layer_name = layer_name.removesuffix(".0.0" if name.startswith("rpn") else ".0")
        state_dict[f"{legacy_layer_name}.{tensor_name}"] = state_dict.pop(name)
    assert {"rpn.head.conv.weight", "backbone.fpn.inner_blocks.0.bias"} < state_dict.keys()
    torch.save(state_dict, tmp_path / "coco.pth")
    config = hf_sfod.convert(tmp_path / "coco.pth", tmp_path / "model").config
    categories = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    assert config.label2id["stop sign"] == categories.index("stop sign") - 1 and len(config.label2id) == 90
    assert (config.batch_norm_eps, config.source_statistics, config.image_size) == (0, False, 800)
    assert "assumed" in caplog.text and "COCO's names" in caplog.text


@pytest.mark.parametrize(
    ("module_name", "attribute", "value"),
    [
        ("transform", "fixed_size", (64, 64)),
        ("roi_heads.box_roi_pool", "sampling_ratio", 4),
        ("roi_heads.box_roi_pool", "featmap_names", ["0"]),
        ("backbone.body.layer4.1.conv2", "dilation", (2, 2)),
        ("backbone.body.bn1", "eps", 0.1),
    ],
)
def test_from_torchvision_names_an_unsupported_setting(monkeypatch, module_name, attribute, value):
    monkeypatch.setattr(get_reference_model().get_submodule(module_name), attribute, value)
    with pytest.raises(InputError, match=attribute):
        hf_sfod.from_torchvision(get_reference_model(), peers.CLASS_NAMES)


@pytest.mark.parametrize(("background_iou", "expects_warning"), [(0.3, True), (0.5, False)])
def test_from_torchvision_warns_about_a_separate_background_iou(background_iou, expects_warning, monkeypatch, caplog):
    monkeypatch.setattr(get_reference_model().roi_heads.proposal_matcher, "low_threshold", background_iou)
    hf_sfod.from_torchvision(get_reference_model(), peers.CLASS_NAMES)
    assert (f"box_bg_iou_thresh={background_iou} is ignored" in caplog.text) == expects_warning


def test_from_torchvision_rejects_a_backbone_without_fpn():
    backbone = mobilenet_v2().features[:2]
    backbone.out_channels = 16
    with pytest.raises(InputError, match="backbone is not supported"):
        hf_sfod.from_torchvision(detection.FasterRCNN(backbone, num_classes=2))


@pytest.mark.parametrize(
    ("class_names", "message"), [(["car"], "3 classes, but 1"), (["a", "b", "a"], "'a' is empty or repeated")]
)
def test_from_torchvision_rejects_invalid_class_names(class_names, message):
    with pytest.raises(InputError, match=message):
        hf_sfod.from_torchvision(get_reference_model(), class_names)

"""Synthetic checkpoints in the layouts that Detectron2, LPLD, IRG and MSRA publish."""

import pickle

import pytest
import torch

import hf_sfod
from hf_sfod import InputError

pytestmark = pytest.mark.slow

BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
MSRA_BRANCHES = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}


def iterate_resnet50_convolutions():
    """Yield the stage number, the block index, the name and the weight shape of each convolution after the stem."""
    input_channels = 64
    for stage, block_count in zip(range(2, 6), (3, 4, 6, 3)):
        width = 16 * 2**stage
        yield stage, 0, "shortcut", (4 * width, input_channels, 1, 1)
        for block in range(block_count):
            yield stage, block, "conv1", (width, input_channels, 1, 1)
            yield stage, block, "conv2", (width, width, 3, 3)
            yield stage, block, "conv3", (4 * width, width, 1, 1)
            input_channels = 4 * width


def build_constant_tensors(shapes):
    """Return tensors that each repeat a distinct value, and so store one element."""
    return {name: torch.tensor(index / 1e6).expand(shape) for index, (name, shape) in enumerate(shapes.items(), 1)}


def build_c4_state_dict(class_count=2, anchor_count=9):
    conv_shapes = {"backbone.stem.conv1": (64, 3, 7, 7)}
    for stage, block, name, shape in iterate_resnet50_convolutions():
        conv_shapes[f"{'roi_heads' if stage == 5 else 'backbone'}.res{stage}.{block}.{name}"] = shape
    head_shapes = {
        "proposal_generator.rpn_head.conv": (1024, 1024, 3, 3),
        "proposal_generator.rpn_head.objectness_logits": (anchor_count, 1024, 1, 1),
        "proposal_generator.rpn_head.anchor_deltas": (4 * anchor_count, 1024, 1, 1),
        "roi_heads.box_predictor.cls_score": (class_count + 1, 2048),
        "roi_heads.box_predictor.bbox_pred": (4 * class_count, 2048),
    }
    shapes = {}
    for name, shape in conv_shapes.items():
        shapes[f"{name}.weight"] = shape
        shapes |= {f"{name}.norm.{tensor_name}": shape[:1] for tensor_name in BATCH_NORM_TENSORS}
    for name, shape in head_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    assert len(shapes) == 275
    return build_constant_tensors(shapes)


def save_checkpoint(checkpoint, directory):
    torch.save(checkpoint, directory / "model.pth")
    return directory / "model.pth"


def test_convert_assumes_the_lpld_settings_and_export_restores_the_tensors(tmp_path, caplog):
    state_dict = build_c4_state_dict()
    irg_tensor_names = ["GraphCN.gc1.weight", "Graph_conloss.head_1.0.bias", "pixel_std"]
    irg_tensors = dict.fromkeys(irg_tensor_names, torch.ones(3))
    model_directory = tmp_path / "source_model"
    checkpoint_path = save_checkpoint(state_dict | irg_tensors, tmp_path)
    hf_sfod.convert(checkpoint_path, model_directory, class_names=["car", "background"])
    assert "assumed: anchor sizes 128, 256, 512" in caplog.text
    assert "dropped" not in caplog.text
    card = (model_directory / "README.md").read_text()
    assert "assumed" in card and "# source" in card and str(tmp_path) not in card
    model = hf_sfod.load_model(model_directory)
    config, weights = model.config, model.state_dict()
    assert (config.image_size, config.max_image_size, config.test_proposals) == (600, 1333, 300)
    assert (config.pixel_order, config.stride_in_1x1, config.source_statistics) == ("bgr", True, False)
    assert weights["head.res5.0.downsample.1.running_var"].equal(
        state_dict["roi_heads.res5.0.shortcut.norm.running_var"]
    )
    assert weights["backbone.body.layer3.5.conv2.weight"].equal(state_dict["backbone.res4.5.conv2.weight"])

    config.image_size, config.test_proposals = 32, 4
    exported_state_dict = torch.load(hf_sfod.export(model, tmp_path / "export", "detectron2"))["model"]
    torch.testing.assert_close(exported_state_dict, state_dict, rtol=0, atol=0)


def test_convert_selects_the_teacher_and_drops_tensors_outside_the_detector(tmp_path, caplog):
    extra_tensors = dict.fromkeys(["D_img.conv1.weight", "roi_heads.class_counts", "step"], torch.ones(3))
    teacher = build_c4_state_dict() | extra_tensors
    student = teacher | {"roi_heads.box_predictor.cls_score.bias": torch.ones(3)}
    checkpoint = {f"modelStudent.{name}": tensor for name, tensor in student.items()}
    checkpoint |= {f"modelTeacher.{name}": tensor for name, tensor in teacher.items()}
    model = hf_sfod.convert(save_checkpoint({"model": checkpoint}, tmp_path), tmp_path / "model")
    assert model.state_dict()["classifier.bias"].equal(teacher["roi_heads.box_predictor.cls_score.bias"])
    assert "D_img.conv1.weight, roi_heads.class_counts, step" in caplog.text


def test_convert_drops_an_extra_detector_layer_only_with_ignore_unexpected_keys(tmp_path):
    path = save_checkpoint(build_c4_state_dict() | {"backbone.res4.0.conv2_offset.weight": torch.ones(1)}, tmp_path)
    with pytest.raises(InputError, match=r"conv2_offset\.weight.* --ignore_unexpected_keys"):
        hf_sfod.convert(path, tmp_path / "model")
    assert hf_sfod.convert(path, tmp_path / "model", ignore_unexpected_keys=True).config.architecture == "resnet50-c4"


@pytest.mark.parametrize(
    ("tensor_overrides", "message"),
    [
        ({"backbone.res3.1.conv2.norm.bias": None}, "backbone.res3.1.conv2.norm.bias is missing"),
        ({"backbone.stem.conv1.weight": torch.ones(64, 1, 7, 7)}, r"conv1.weight has the shape \(64, 1, 7, 7\)"),
        ({"backbone.stem.conv1.norm.bias": torch.full((64,), torch.nan)}, "norm.bias contains NaN"),
        ({"pixel_std": torch.full((3,), 57.0)}, "pixel_std .* --config"),
        ({"roi_heads.box_predictor.0.cls_score.bias": torch.ones(3)}, "Cascade R-CNN"),
        (build_c4_state_dict(anchor_count=12), "12 anchors .* --config"),
    ],
)
def test_convert_reports_the_name_of_an_invalid_tensor(tmp_path, tensor_overrides, message):
    tensors = build_c4_state_dict() | tensor_overrides
    state_dict = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(InputError, match=message):
        hf_sfod.convert(save_checkpoint({"model": state_dict}, tmp_path), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_convert_validates_the_config_in_the_checkpoint_directory(tmp_path):
    (tmp_path / "config.yaml").write_text("MODEL: {ROI_HEADS: {NUM_CLASSES: 8}}")
    with pytest.raises(InputError, match="NUM_CLASSES is '8', but the checkpoint has 2"):
        hf_sfod.convert(save_checkpoint(build_c4_state_dict(), tmp_path), tmp_path / "model")


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_convert_refuses_to_replace_a_user_file_before_reading_the_checkpoint(name, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=f"{name} already exists .* never replaced"):
        hf_sfod.convert(tmp_path / "missing.pth", tmp_path, overwrite_output_dir=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "user data"}


def test_convert_requires_overwrite_output_dir_for_output_without_a_manifest(tmp_path):
    path, model_directory = save_checkpoint(build_c4_state_dict(), tmp_path), tmp_path / "model"
    hf_sfod.convert(path, model_directory)
    (model_directory / "hf_sfod_manifest.json").unlink()
    (model_directory / "README.md").write_text(
        "# model\n\nA Faster R-CNN object detector, converted from another library's checkpoint with hf_sfod.\n"
    )
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        hf_sfod.convert(path, model_directory)
    hf_sfod.convert(path, model_directory, class_names=["car", "bus"], overwrite_output_dir=True)
    assert hf_sfod.FasterRcnnConfig.from_pretrained(model_directory).class_names == ["car", "bus"]


def convert_msra_weights(suffixes, directory):
    """Convert an R-50.pkl whose BatchNorm tensors have these suffixes. Return the model and the file's tensors."""
    shapes = {"conv1_w": (64, 3, 7, 7), "conv1_b": (64,), "fc1000_w": (2, 2), "fc1000_b": (2,)}
    shapes |= {f"res_conv1_bn_{suffix}": (64,) for suffix in suffixes}
    for stage, block, name, shape in iterate_resnet50_convolutions():
        branch_name = f"res{stage}_{block}_branch{MSRA_BRANCHES[name]}"
        shapes[f"{branch_name}_w"] = shape
        shapes |= {f"{branch_name}_bn_{suffix}": shape[:1] for suffix in suffixes}
    blobs = build_constant_tensors(shapes)
    (directory / "R-50.pkl").write_bytes(pickle.dumps({name: blob.numpy() for name, blob in blobs.items()}))
    return hf_sfod.convert(directory / "R-50.pkl", directory / "model", image_size=32), blobs


def test_msra_model_is_rejected_where_a_trained_detector_is_required(tmp_path, scenes):
    model, blobs = convert_msra_weights(("s", "b"), tmp_path)
    weights = model.state_dict()
    assert model.config.stride_in_1x1 and weights["head.res5.0.conv2.weight"].equal(blobs["res5_0_branch2b_w"])
    assert weights["backbone.body.bn1.bias"].equal(blobs["res_conv1_bn_b"])
    assert weights["head.res5.0.bn3.running_var"].equal(torch.ones(2048))
    for run_operation in (
        lambda: hf_sfod.adapt(tmp_path / "model", scenes, tmp_path / "output", method="lpld"),
        lambda: hf_sfod.evaluate(tmp_path / "model", scenes),
        lambda: hf_sfod.predict(model, scenes),
        lambda: hf_sfod.export(model, tmp_path / "output"),
    ):
        with pytest.raises(InputError, match="hf-sfod train"):
            run_operation()


def test_msra_model_initializes_training(tmp_path, scenes):
    model, blobs = convert_msra_weights(("gamma", "beta", "running_mean", "running_var"), tmp_path)
    weights = model.state_dict()
    assert weights["backbone.body.bn1.bias"].equal(blobs["res_conv1_bn_beta"])
    assert weights["head.res5.0.bn3.running_var"].equal(blobs["res5_0_branch2c_bn_running_var"])
    model.config.roi_samples = 4
    result = hf_sfod.train(scenes, tmp_path / "output", model=model, max_steps=1, per_device_train_batch_size=1)
    config = result.model.config
    assert (config.class_names, config.converted_from) == (["car", "person", "sign"], "detectron2")

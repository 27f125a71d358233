import pytest

from hf_sfod import InputError
from hf_sfod.conversion.detectron2_config import from_detectron2
from hf_sfod.conversion.settings import read_settings

DUMPED_CONFIG = """
INPUT: {FORMAT: RGB, MIN_SIZE_TEST: 512}
MODEL:
  META_ARCHITECTURE: student_sfda_RCNN
  ANCHOR_GENERATOR:
    SIZES:
    - [64, 128]
  RESNETS: {DEPTH: 101, STRIDE_IN_1X1: false}
  ROI_BOX_HEAD:
    BBOX_REG_WEIGHTS: !!python/tuple [8.0, 8.0, 4.0, 4.0]
"""


def parse_config(directory, text):
    (directory / "config.yaml").write_bytes(text.encode())
    return from_detectron2(read_settings(directory / "config.yaml"), ["car"])


def test_from_detectron2_merges_settings_over_the_defaults(tmp_path):
    config = parse_config(tmp_path, DUMPED_CONFIG)
    assert (config.architecture, config.pixel_order, config.stride_in_1x1) == ("resnet101-c4", "rgb", False)
    assert (config.image_size, config.anchor_sizes, config.roi_box_weights) == (512, [[64, 128]], [8, 8, 4, 4])
    assert (config.test_proposals, config.frozen_stride) == (1000, 4)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + DUMPED_CONFIG.replace("\n", "\r\n"),
        DUMPED_CONFIG.replace("512", "512.0").replace("101", "101.0").replace("false", "False"),
        DUMPED_CONFIG.replace("!!python/tuple [8.0, 8.0, 4.0, 4.0]", "(8, 8, 4, 4)").replace("\n    - [", " ["),
        "_BASE_: base/middle.yaml\nMODEL: {RESNETS: {DEPTH: 101}}",
    ],
)
def test_from_detectron2_reads_equivalent_yaml_identically(tmp_path, text):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/middle.yaml").write_text('_BASE_: "../root.yaml"')
    (tmp_path / "root.yaml").write_text(DUMPED_CONFIG.replace("101", "50"))
    assert parse_config(tmp_path, text).to_json_string() == parse_config(tmp_path, DUMPED_CONFIG).to_json_string()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MODEL: {META_ARCHITECTURE: RetinaNet}", "META_ARCHITECTURE is 'RetinaNet'"),
        ("MODEL: {RESNETS: {RES5_DILATION: 2}}", "RES5_DILATION is '2', but only 1"),
        ("MODEL: {RESNETS: {NORM: GN}}", "NORM is 'GN'"),
        ("MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}", "ROI_HEADS.NAME is 'CascadeROIHeads'"),
        ("MODEL: {ROI_BOX_HEAD: {POOLER_TYPE: ROIPool}}", "POOLER_TYPE is 'ROIPool'"),
        ("MODEL: {ANCHOR_GENERATOR: {OFFSET: 0.5}}", "OFFSET"),
        ("MODEL: {ANCHOR_GENERATOR: {SIZES: [[32], [64]]}}", "SIZES"),
        ("MODEL: {ANCHOR_GENERATOR: {SIZES: !!python/object/apply:eval ['[[2**5]]']}}", "SIZES .* have the form"),
        ("MODEL: {RPN: {ANCHOR_SIZES: [[0]]}}", "MODEL.RPN.ANCHOR_SIZES is"),
        ("MODEL: {RPN: {ANCHOR_SIZES: [[8]]}, ANCHOR_GENERATOR: {SIZES: [[9]]}}", "different values"),
        ("TEST: {AUG_ON: true}", "TEST.AUG_ON is 'true'"),
        ("MODEL: {PIXEL_MEAN: [127]}", "PIXEL_MEAN .* 3 numbers"),
        ("INPUT: {MIN_SIZE_TEST: 0}", "MIN_SIZE_TEST is '0', but it must be above 0"),
        ("INPUT: {MIN_SIZE_TEST: 600.5}", "MIN_SIZE_TEST .* have the form 800"),
        ("model: {_target_: GeneralizedRCNN}", "LazyConfig"),
        ("_BASE_: config.yaml", "cycle"),
        ("_BASE_: missing.yaml", "missing.yaml: there is no such file"),
        ("MODEL: [", "not valid YAML"),
        pytest.param("#" * 2**21, "larger than", id="too large"),
    ],
)
def test_from_detectron2_names_an_unsupported_setting(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_config(tmp_path, text)


def test_from_detectron2_warns_about_a_different_training_loss(tmp_path, caplog):
    parse_config(tmp_path, "MODEL: {RPN: {BBOX_REG_LOSS_TYPE: giou}}")
    assert "BBOX_REG_LOSS_TYPE is giou" in caplog.text


def test_from_detectron2_reads_version_1_keys(tmp_path):
    (tmp_path / "base.yaml").write_text("MODEL: {ANCHOR_GENERATOR: {SIZES: [[32, 64, 128]]}}")
    text = """
_BASE_: base.yaml
MODEL:
  WEIGHT: R-50.pkl
  RPN: {ANCHOR_SIZES: [[128, 256, 512]], ANCHOR_ASPECT_RATIOS: "((0.25, 1, 4),)"}
  ROI_HEADS: {SCORE_THRESH: 0.2, NMS: 0.3}
TEST: {DETECTIONS_PER_IMG: 7}
"""
    config = parse_config(tmp_path, text)
    assert (config.anchor_sizes, config.anchor_ratios) == ([[128, 256, 512]], [0.25, 1, 4])
    assert (config.score_threshold, config.nms_iou, config.max_detections) == (0.2, 0.3, 7)


def test_from_detectron2_accepts_subclassed_heads(tmp_path):
    text = """
MODEL:
  META_ARCHITECTURE: DAobjTwoStagePseudoLabGeneralizedRCNN
  PROPOSAL_GENERATOR: {NAME: PseudoLabRPN}
  ROI_HEADS: {NAME: StandardROIHeadsPseudoLab}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
"""
    config = parse_config(tmp_path, text)
    assert (config.head, config.head_widths, config.roi_size, config.fpn_channels) == ("mlp", [1024, 1024], 7, None)

# Non-default values for the settings that the converter translates.
_BASE_: bases/fpn.yaml
MODEL:
  PIXEL_STD: [1.1, 0.9, 1.2]
  RESNETS: {STRIDE_IN_1X1: false}
  FPN: {NORM: FrozenBN, OUT_CHANNELS: 64}
  ANCHOR_GENERATOR: {SIZES: [[20, 50]], ASPECT_RATIOS: [[0.4, 1.5]]}
  PROPOSAL_GENERATOR: {MIN_SIZE: 4}
  RPN: {CONV_DIMS: [-1, -1], SMOOTH_L1_BETA: 0.1}
  ROI_HEADS: {NMS_THRESH_TEST: 0.4}
  ROI_BOX_HEAD:
    NUM_CONV: 2
    CONV_DIM: 64
    NORM: FrozenBN
    NUM_FC: 1
    POOLER_TYPE: ROIAlign
    POOLER_SAMPLING_RATIO: 2
    SMOOTH_L1_BETA: 1.0

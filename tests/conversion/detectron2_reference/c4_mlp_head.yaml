# Adaptive Teacher's ResNet architecture, with a smaller head.
_BASE_: bases/small.yaml
VERSION: 2
MODEL:
  ANCHOR_GENERATOR: {SIZES: [[24, 48]]}
  ROI_HEADS: {NAME: StandardROIHeads}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, FC_DIM: 64, POOLER_RESOLUTION: 7}

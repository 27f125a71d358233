# The model zoo's Mask R-CNN, with a smaller mask head.
_BASE_: bases/fpn.yaml
MODEL:
  MASK_ON: true
  ROI_MASK_HEAD: {NUM_CONV: 1, CONV_DIM: 8}

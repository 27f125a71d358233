# LPLD's architecture. As in LPLD's configs, MODEL.WEIGHT makes Detectron2 read the keys of config version 1.
_BASE_: bases/small.yaml
MODEL:
  WEIGHT: ""
  RPN:
    ANCHOR_SIZES: [[24, 48, 96]]
    ANCHOR_ASPECT_RATIOS: [[0.4, 1.0, 2.5]]
  ROI_HEADS: {NAME: Res5ROIHeads, SCORE_THRESH: 0.1, NMS: 0.4}
TEST: {DETECTIONS_PER_IMG: 20}

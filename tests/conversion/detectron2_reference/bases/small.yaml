# Small images and few proposals. The batch sizes exceed the number of candidates, so sampling is deterministic.
INPUT: {MIN_SIZE_TEST: 96, MAX_SIZE_TEST: 240}
MODEL:
  RPN: {BATCH_SIZE_PER_IMAGE: 16384, POST_NMS_TOPK_TRAIN: 30, POST_NMS_TOPK_TEST: 50}
  ROI_HEADS: {NUM_CLASSES: 8, BATCH_SIZE_PER_IMAGE: 64, POSITIVE_FRACTION: 0.5}

"""Convert classified regions to detections, and limit the proposal and detection counts."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_sfod.box_ops import clip_boxes, is_larger_than
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.nms import apply_nms
from hf_sfod.structures import Boxes, Detections, Regions
from hf_sfod.utils.static_shapes import skips_masked_rows
from hf_sfod.utils.tensors import gather_rows

LITE_TEST_PROPOSALS = 100
HIGH_SCORE_THRESHOLD, LOW_SCORE_THRESHOLD = 0.5, 0.2
# Lower bound in `find_truncated_images`, so that a low object count does not raise a cap that was reduced for speed.
MIN_PROPOSAL_COUNT = 100


@dataclass(frozen=True)
class Caps:
    """The inference-time limits on one image's boxes."""

    max_proposals_before_nms: int
    max_proposals: int
    max_detections: int

    @classmethod
    def from_config(cls, config: FasterRcnnConfig, scale: int = 1, for_pseudo_labels: bool = False) -> Caps:
        """Return the config's caps, each multiplied by `scale` unless it is fixed.

        A cap is fixed if the user changed it from the architecture's default, or if the model was converted from
        another library, whose detections it must reproduce. For pseudo-labels no cap is fixed.
        """
        is_native = config.converted_from is None
        is_lite = config.architecture.endswith("-lite")
        default_proposals = LITE_TEST_PROPOSALS if is_lite else FasterRcnnConfig.test_proposals
        has_default_proposals = is_native and config.test_proposals == default_proposals
        has_default_detections = is_native and config.max_detections == FasterRcnnConfig.max_detections
        proposal_scale = scale if for_pseudo_labels or has_default_proposals else 1
        detection_scale = scale if for_pseudo_labels or has_default_detections else 1
        return cls(
            config.test_proposals_before_nms * proposal_scale,
            config.test_proposals * proposal_scale,
            config.max_detections * detection_scale,
        )

    def find_truncated_images(self, detections: Detections) -> Tensor:
        """Return `(batch_size,)`, true for the images on which these caps may have truncated the detections."""
        high_score_counts = (detections.mask & (detections.scores > HIGH_SCORE_THRESHOLD)).sum(dim=1)
        low_score_counts = (detections.mask & (detections.scores > LOW_SCORE_THRESHOLD)).sum(dim=1)
        proposal_count = max(self.max_proposals, MIN_PROPOSAL_COUNT)
        # NMS keeps several proposals per object, so the cap is reached at an object count below `proposal_count`.
        reaches_proposal_cap = (3 * high_score_counts >= proposal_count) | (2 * low_score_counts >= proposal_count)
        return reaches_proposal_cap | (high_score_counts >= self.max_detections)


def select_detections(
    config: FasterRcnnConfig, regions: Regions, image_sizes: Tensor, score_threshold: float, max_count: int
) -> Detections:
    """Threshold, clip and suppress each class's boxes."""
    class_count = config.num_labels
    scores = regions.logits.detach().softmax(dim=2)[..., :-1]
    boxes = clip_boxes(regions.class_boxes, image_sizes)
    valid_mask = regions.mask[..., None] & (scores > score_threshold) & is_larger_than(boxes, config.min_detection_size)
    labels = torch.arange(class_count, device=scores.device).expand_as(scores)
    candidates = Detections(boxes.flatten(1, 2), scores.flatten(1), labels.flatten(1), valid_mask.flatten(1))
    # A region's probabilities sum to 1, which bounds how many of its classes can pass the threshold.
    nms_skips_masked_rows = skips_masked_rows(scores) or torch.onnx.is_in_onnx_export()
    if not nms_skips_masked_rows and score_threshold * class_count > 1:
        candidates = candidates.compact(scores.shape[1] * math.ceil(1 / score_threshold))

    keep_indices, keep_mask = apply_nms(
        Boxes.from_images(candidates), candidates.scores, candidates.labels, config.nms_iou, max_count
    )
    return Detections(
        torch.where(keep_mask[..., None], gather_rows(candidates.boxes, keep_indices), 0),
        torch.where(keep_mask, candidates.scores.gather(1, keep_indices), 0),
        torch.where(keep_mask, candidates.labels.gather(1, keep_indices), 0),
        keep_mask,
    )

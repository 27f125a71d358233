"""The RoI head's training: sampling regions, and their classification and box losses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_sfod.box_ops import compute_pairwise_iou, encode_boxes, match_boxes, subsample_labels
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.structures import Boxes, Regions, Targets
from hf_sfod.utils.tensors import compute_masked_mean, gather_rows

# A soft label below this score counts as background when anchors and regions are sampled.
MIN_SOFT_LABEL_SCORE = 0.1
SOFT_LABEL_IOU = 0.5


@dataclass
class RegionSample:
    """The proposals on which the head trains. Each tensor begins with `(batch_size, sampled_count)`."""

    boxes: Boxes
    positive_mask: Tensor
    matched_labels: Tensor  # meaningful only where `positive_mask` is true, as is `matched_boxes`
    matched_boxes: Tensor


def sample_regions(config: FasterRcnnConfig, proposals: Boxes, targets: Targets, seeds: Tensor) -> RegionSample:
    if targets.scores is not None:
        targets = targets[targets.scores > MIN_SOFT_LABEL_SCORE]
    iou_threshold = config.roi_positive_iou
    positive_mask, negative_mask, matched_indices = match_boxes(proposals.boxes, targets, iou_threshold, iou_threshold)
    sampled_indices, valid_mask, sampled_positive_mask = subsample_labels(
        positive_mask & proposals.mask,
        negative_mask & proposals.mask,
        config.roi_samples,
        config.roi_positive_fraction,
        seeds,
    )
    matched_targets = targets.gather(matched_indices.gather(1, sampled_indices))
    sampled_boxes = Boxes(gather_rows(proposals.boxes, sampled_indices), valid_mask)
    return RegionSample(sampled_boxes, sampled_positive_mask, matched_targets.labels, matched_targets.boxes)


def compute_soft_labels(boxes: Tensor, targets: Targets, class_count: int) -> Tensor:
    """Return class probabilities `(batch_size, box_count, class_count + 1)` for `boxes`, with the background last.

    A class gets the best score among its targets that the box matches, and the background gets the remainder. Class
    probabilities that sum to more than 1 are scaled down.
    """
    assert targets.scores is not None
    is_match = compute_pairwise_iou(boxes, targets.boxes) >= SOFT_LABEL_IOU
    scores = torch.where(is_match & targets.object_mask[:, None], targets.scores[:, None], 0)
    foreground = scores.new_zeros(*boxes.shape[:2], class_count)
    foreground = foreground.scatter_reduce(2, targets.labels[:, None].expand_as(scores), scores, "amax")
    background = (1 - foreground.sum(dim=2, keepdim=True)).clamp(min=0)
    return F.normalize(torch.cat([foreground, background], dim=2), p=1, dim=2)


def compute_box_losses(config: FasterRcnnConfig, regions: Regions, labels: Tensor, target_boxes: Tensor) -> Tensor:
    """Return `(batch_size, region_count)`: the smooth L1 loss of each label's deltas, or 0 for a masked region."""
    predicted_deltas = regions.deltas.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
    target_deltas = encode_boxes(regions.boxes, target_boxes, config.roi_box_weights)
    errors = torch.where(regions.mask[..., None], predicted_deltas - target_deltas, 0)
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=config.roi_smooth_l1_beta, reduction="none").sum(2)


def compute_roi_losses(
    config: FasterRcnnConfig, regions: Regions, sample: RegionSample, targets: Targets
) -> dict[str, Tensor]:
    """Return the class and box losses `(batch_size,)`, each divided by the image's count of sampled regions.

    With soft labels, each region's box loss is weighted by its probability of being an object.
    """
    box_losses = compute_box_losses(config, regions[sample.positive_mask], sample.matched_labels, sample.matched_boxes)
    log_probabilities = regions.logits.log_softmax(dim=2)
    if targets.scores is None:
        labels = torch.where(sample.positive_mask, sample.matched_labels, config.num_labels)
        class_losses = -log_probabilities.gather(2, labels[..., None])[..., 0]
    else:
        soft_labels = compute_soft_labels(regions.boxes, targets, config.num_labels)
        class_losses = -(soft_labels * log_probabilities).sum(dim=2)
        box_losses = box_losses * (1 - soft_labels[..., -1])
    return {
        "roi_class": compute_masked_mean(class_losses, regions.mask),
        "roi_box": compute_masked_mean(box_losses, regions.mask),
    }

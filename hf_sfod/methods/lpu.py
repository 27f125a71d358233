"""LPU: low-confidence pseudo-label utilization (Chen, Wang and Zhang, ACM MM 2023)."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_sfod.box_ops import compute_max_iou, compute_pairwise_iou
from hf_sfod.methods.base import register_method
from hf_sfod.methods.mean_teacher import EMA_DECAY_HELP, EMA_UPDATE_HELP, THRESHOLD_HELP, MeanTeacher, filter_by_score
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Losses
from hf_sfod.options import option, require, require_fractions, require_non_negative, require_positive
from hf_sfod.structures import Boxes, Detections, Regions
from hf_sfod.utils.random_keys import draw_uniform
from hf_sfod.utils.tensors import compute_masked_mean, disable_autocast, gather_rows, mask_logits

INITIAL_SOFT_CAPACITY = 128


def compute_soft_training_loss(student_regions: Regions, teacher_regions: Regions) -> Tensor:
    """PST: cross-entropy with the teacher's probabilities, background included, averaged over each image's regions."""
    teacher_probabilities = teacher_regions.logits.softmax(dim=-1)
    losses = -(teacher_probabilities * student_regions.logits.log_softmax(dim=-1)).sum(dim=-1)
    return compute_masked_mean(losses, student_regions.mask)


def compute_contrastive_loss(
    student_regions: Regions, partner_embeddings: Tensor, mixing_ratios: Tensor, temperature: float
) -> Tensor:
    """LSCL (Eq. 9), per image. The denominator holds the student's keys only, so the loss can be negative.

    Args:
        partner_embeddings: `(batch_size, region_count, embedding_size)`, mixed into each region's embedding.
        mixing_ratios: `(batch_size, region_count)`, the partner's fraction of the mixture.
    """
    mask = student_regions.mask
    keys = F.normalize(student_regions.embeddings, dim=-1)
    mixtures = torch.lerp(keys, F.normalize(partner_embeddings.detach(), dim=-1), mixing_ratios[..., None])
    queries = F.normalize(mixtures, dim=-1) / temperature
    with disable_autocast(keys):
        logits = mask_logits(queries @ keys.transpose(1, 2), mask[:, None])
    losses = logits.logsumexp(dim=-1) - (queries * mixtures).sum(dim=-1)
    has_partner = mask.sum(dim=1, keepdim=True) >= 2
    return compute_masked_mean(losses, mask & has_partner)


@register_method("lpu")
@dataclass
class LPU(MeanTeacher):
    summary = "LPU: mean teacher, plus soft labels and a contrastive loss near the teacher's uncertain detections."
    citation = """@inproceedings{chen2023exploiting,
  title = {Exploiting Low-confidence Pseudo-labels for Source-free Object Detection},
  author = {Chen, Zhihong and Wang, Zilei and Zhang, Yixin},
  booktitle = {Proceedings of the 31st ACM International Conference on Multimedia},
  doi = {10.1145/3581783.3612273},
  year = {2023}
}"""
    is_defined_on_proposals = True

    confidence_threshold: float = option(0.8, THRESHOLD_HELP)
    teacher_keep_rate: float = option(0.996, EMA_DECAY_HELP)
    teacher_update: Literal["epoch", "step"] = option("step", EMA_UPDATE_HELP)
    low_threshold: float = option(0.1, "detections above this that are not hard labels are low-confidence labels")
    match_iou: float = option(0.5, "the IoU at which a proposal matches a low-confidence label")
    max_soft_proposals: int | None = option(None, "the most matching proposals per image to train on")
    soft_as_background: bool = option(True, "the detection losses may sample matching proposals as background")
    pst_weight: float = option(1.0, "the weight of proposal soft training")
    lscl_weight: float = option(0.1, "the weight of local spatial contrastive learning")
    temperature: float = option(0.07, "the temperature of the contrastive loss")
    mixing_partner: Literal["iou", "class", "random"] = option("iou", "how a proposal's partner is selected")
    partner_features: Literal["teacher", "student"] = option("teacher", "the network that embeds the partner")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "low_threshold match_iou")
        require_non_negative(self, "pst_weight lscl_weight")
        require_positive(self, "temperature max_soft_proposals")
        require(self, "low_threshold", lambda low: low <= self.confidence_threshold, "at most --confidence_threshold")

    def match_low_confidence_labels(self, proposals: Boxes, detections: Detections) -> Tensor:
        """Return `(batch_size, proposal_count)`, true where the best-overlapping label is a low-confidence one."""
        labels = filter_by_score(detections, self.low_threshold)
        max_iou, label_indices = compute_max_iou(proposals.boxes, labels)
        is_low_confidence = labels.mask & (labels.scores <= self.confidence_threshold)
        return proposals.mask & (max_iou >= self.match_iou) & is_low_confidence.gather(1, label_indices)

    def select_partners(self, teacher_regions: Regions, seeds: Tensor) -> tuple[Tensor, Tensor]:
        """Return each region's mixing ratio and its partner's index. The valid regions must come first."""
        mask = teacher_regions.mask
        indices = torch.arange(mask.shape[1], device=mask.device)
        if self.mixing_partner == "random":
            mixing_ratios, offset_draws = draw_uniform(seeds, mask.shape[1], 2).unbind(2)
            region_counts = mask.sum(dim=1, keepdim=True).clamp(min=1)
            return mixing_ratios, (indices + 1 + (offset_draws * (region_counts - 1)).long()) % region_counts
        if self.mixing_partner == "class":
            directions = F.normalize(teacher_regions.logits.softmax(dim=-1), dim=-1)
            with disable_autocast(directions):
                affinities = directions @ directions.transpose(1, 2)
        else:
            affinities = compute_pairwise_iou(teacher_regions.boxes, teacher_regions.boxes)
        is_candidate = mask[:, None] & (indices[:, None] != indices)
        mixing_ratios, partner_indices = torch.where(is_candidate, affinities, -1).max(dim=2)
        return mixing_ratios.clamp(min=0), partner_indices

    def compute_lscl_loss(self, student_regions: Regions, teacher_regions: Regions, seeds: Tensor) -> Tensor:
        mixing_ratios, partner_indices = self.select_partners(teacher_regions, seeds)
        partner_regions = teacher_regions if self.partner_features == "teacher" else student_regions
        partner_embeddings = gather_rows(partner_regions.embeddings, partner_indices)
        return compute_contrastive_loss(student_regions, partner_embeddings, mixing_ratios, self.temperature)

    def losses(self, step: Step) -> Losses:
        student, teacher_view = step.student, step.teacher_view()
        targets = step.targets(filter_by_score(teacher_view.detections, self.confidence_threshold))
        features = student.extract_features(step.strong_views())
        proposals = student.propose(features, for_training=True)
        soft_mask = self.match_low_confidence_labels(proposals, teacher_view.detections)
        soft_boxes = proposals[soft_mask]
        if self.max_soft_proposals:
            soft_boxes = soft_boxes[soft_mask.cumsum(dim=1) <= self.max_soft_proposals]
        soft_boxes = step.compact("soft_proposals", soft_boxes, INITIAL_SOFT_CAPACITY)

        # An image without hard labels has no detection losses, so it needs no sampled regions either.
        has_labels = targets.mask.any(dim=1)
        proposals = proposals[has_labels[:, None] if self.soft_as_background else has_labels[:, None] & ~soft_mask]
        detection_losses, student_regions = student.detection_losses(features, proposals, targets, soft_boxes)
        with torch.no_grad():
            teacher_regions = step.teacher.classify(teacher_view.features, soft_boxes)
        student_regions = student_regions[teacher_regions.mask]  # a teacher of queries may have none at a box
        return {
            **{name: loss * has_labels for name, loss in detection_losses.items()},
            "pst": self.pst_weight * compute_soft_training_loss(student_regions, teacher_regions),
            "lscl": self.lscl_weight * self.compute_lscl_loss(student_regions, teacher_regions, step.draw_seeds()),
        }

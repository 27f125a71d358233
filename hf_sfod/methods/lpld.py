"""LPLD: low-confidence pseudo-label distillation (Yoon et al., ECCV 2024). Defaults follow the published code."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_sfod.box_ops import compute_max_iou
from hf_sfod.errors import InputError
from hf_sfod.methods.base import register_method, require_roi_head
from hf_sfod.methods.mean_teacher import MeanTeacher, filter_by_score
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Losses
from hf_sfod.options import option, require_fractions, require_non_negative
from hf_sfod.structures import Detections, Regions
from hf_sfod.utils.tensors import compute_masked_mean

INITIAL_MINED_CAPACITY = 64


def amplify_foreground(logits: Tensor) -> Tensor:
    """Return class probabilities with the background removed and the rest renormalized (Eq. 5).

    Args:
        logits: `(batch_size, region_count, class_count + 1)`, background last.
    """
    return logits[..., :-1].softmax(dim=-1)


def get_refined_boxes(regions: Regions, labels: Tensor) -> Tensor:
    """Return each region's box for its entry of `labels`, unclipped. The background's box is the region itself."""
    boxes = torch.cat([regions.class_boxes, regions.boxes[:, :, None]], dim=2)
    return boxes.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]


@torch.no_grad()
def compute_feature_distance(student_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Return the adaptive weight α, one minus the cosine similarity over the last dimension, without gradient."""
    return 1 - F.cosine_similarity(student_features.float(), teacher_features.float(), dim=-1)


@register_method("lpld")
@dataclass
class LPLD(MeanTeacher):
    summary = "LPLD: mean teacher, plus distillation of the teacher's proposals that its confident labels miss."
    citation = """@inproceedings{yoon2024enhancing,
  title = {Enhancing Source-Free Domain Adaptive Object Detection with Low-confidence Pseudo Label Distillation},
  author = {Yoon, Ilhoon and Kwon, Hyeongjun and Kim, Jin and Park, Junyoung and Jang, Hyunsung and Sohn, Kwanghoon},
  booktitle = {European Conference on Computer Vision},
  pages = {337--353},
  eprint = {2407.13524},
  year = {2024}
}"""
    is_defined_on_proposals = True

    overlap_threshold: float = option(0.4, "mine proposals whose IoU with every hard label is at most this")
    background_threshold: float = option(0.99, "mine proposals whose background probability is at most this")
    class_threshold: float = option(0.9, "mine proposals whose top renormalized class probability is at least this")
    overlap_on: Literal["refined", "proposals"] = option("refined", "the boxes whose IoU is measured")
    strict_mining: bool = option(False, "make the three mining inequalities strict")
    mine_without_labels: bool = option(False, "also mine images that have no hard label")
    distillation: Literal["kl", "reverse_kl", "cross_entropy", "cross_entropy_and_box"] = option(
        "kl", "the loss on mined proposals; kl is KL(teacher ‖ student)"
    )
    distillation_weight: float = option(0.1, "the weight of that loss")
    adaptive_weights: bool = option(True, "weight each mined proposal by the teacher-student feature distance")
    distance_on: Literal["embeddings", "pooled"] = option("embeddings", "the features of that distance")
    hard_label_weight: float = option(1.0, "the weight of the detection losses")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fractions(self, "overlap_threshold background_threshold class_threshold")
        require_non_negative(self, "distillation_weight hard_label_weight")

    def check(self, config: Any) -> None:
        if self.distillation == "reverse_kl" and config.num_labels == 1:
            raise InputError("--distillation reverse_kl is always zero for a model with one class. Use kl.")
        if self.distillation == "cross_entropy_and_box":
            require_roi_head(config, "--distillation cross_entropy_and_box", "cross_entropy")
        if self.distance_on == "pooled":
            require_roi_head(config, "--distance_on pooled", "embeddings")

    def mine_proposals(self, teacher_regions: Regions, hard_labels: Detections) -> Tensor:
        """Return `(batch_size, region_count)`, true for the proposals that are low-confidence pseudo-labels."""
        logits, boxes = teacher_regions.logits, teacher_regions.boxes
        if self.overlap_on == "refined":
            boxes = get_refined_boxes(teacher_regions, logits.argmax(dim=-1))
        is_below = torch.lt if self.strict_mining else torch.le
        is_above = torch.gt if self.strict_mining else torch.ge
        mined_mask = (
            teacher_regions.mask
            & is_below(compute_max_iou(boxes, hard_labels)[0], self.overlap_threshold)
            & is_below(logits.softmax(dim=-1)[..., -1], self.background_threshold)
            & is_above(amplify_foreground(logits).amax(dim=-1), self.class_threshold)
        )
        return mined_mask if self.mine_without_labels else mined_mask & hard_labels.mask.any(dim=1, keepdim=True)

    def compute_distillation_loss(self, student: Any, student_regions: Regions, teacher_regions: Regions) -> Tensor:
        """Return each mined proposal's loss `(batch_size, region_count)`, before weighting."""
        student_logits, teacher_logits = student_regions.logits, teacher_regions.logits
        if self.distillation == "kl":
            # The student's softmax includes the background, so this also lowers the background's probability.
            student_log_probabilities = student_logits.log_softmax(dim=-1)[..., :-1]
            return F.kl_div(student_log_probabilities, amplify_foreground(teacher_logits), reduction="none").sum(-1)
        if self.distillation == "reverse_kl":
            student_log_probabilities = student_logits[..., :-1].log_softmax(dim=-1)
            log_ratios = student_log_probabilities - teacher_logits[..., :-1].log_softmax(dim=-1)
            return (student_log_probabilities.exp() * log_ratios).sum(dim=-1)
        labels = teacher_logits[..., :-1].argmax(dim=-1)
        losses = F.cross_entropy(student_logits.transpose(1, 2), labels, reduction="none")
        if self.distillation == "cross_entropy_and_box":
            return losses + student.compute_box_losses(
                student_regions, labels, get_refined_boxes(teacher_regions, labels)
            )
        return losses

    def losses(self, step: Step) -> Losses:
        student: Any = step.student
        teacher_view = step.teacher_view()
        hard_labels = filter_by_score(teacher_view.detections, self.confidence_threshold)
        mined_mask = self.mine_proposals(teacher_view.regions, hard_labels)
        teacher_regions = step.compact("mined", teacher_view.regions[mined_mask], INITIAL_MINED_CAPACITY)

        features = student.extract_features(step.strong_views())
        proposals = student.propose(features, for_training=True)
        targets = step.targets(hard_labels)
        detection_losses, student_regions = student.detection_losses(features, proposals, targets, teacher_regions)

        distillation_losses = self.compute_distillation_loss(student, student_regions, teacher_regions)
        if self.adaptive_weights:
            student_features, teacher_features = student_regions.embeddings, teacher_regions.embeddings
            if self.distance_on == "pooled":
                student_features = student.pool_features(features, teacher_regions)
                teacher_features = student.pool_features(teacher_view.features, teacher_regions)
            distillation_losses = distillation_losses * compute_feature_distance(student_features, teacher_features)
        return {
            **{name: self.hard_label_weight * loss for name, loss in detection_losses.items()},
            "distillation": self.distillation_weight * compute_masked_mean(distillation_losses, student_regions.mask),
        }

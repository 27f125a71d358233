"""IRG: instance relation graph guided adaptation (VS, Oza and Patel, CVPR 2023)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_sfod.methods.base import register_method, require_roi_head
from hf_sfod.methods.mean_teacher import EMA_DECAY_HELP, THRESHOLD_HELP, MeanTeacher, filter_by_score
from hf_sfod.methods.step import Step
from hf_sfod.models.detector import Losses, RoiDetector
from hf_sfod.options import option
from hf_sfod.utils.tensors import compute_masked_mean, compute_masked_sum, disable_autocast, mask_logits

TEMPERATURE = 0.07
CONTRASTIVE_WEIGHT = 0.5


class RelationGraph(nn.Module):
    """The graph network G, and the two projections of the contrastive loss."""

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(embedding_size, embedding_size), nn.Linear(embedding_size, embedding_size)
        widths = (embedding_size, embedding_size // 4, embedding_size // 4, embedding_size)
        layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        self.layers = nn.ModuleList(layers)
        for layer in layers:
            nn.init.xavier_normal_(layer.weight, gain=0.02)
            nn.init.zeros_(layer.bias)
        self.projections = nn.ModuleList(
            nn.Sequential(
                nn.Linear(embedding_size, embedding_size), nn.ReLU(), nn.Linear(embedding_size, embedding_size)
            )
            for _ in range(2)
        )

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        """Return `(batch_size, region_count, region_count)`."""
        return self.query(embeddings) @ self.key(embeddings).transpose(1, 2)

    def forward(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        """Mix `embeddings` `(batch_size, region_count, embedding_size)` among the regions of `mask`."""
        adjacency = F.normalize(self.compute_similarity(embeddings).square() * mask[:, None], p=1, dim=2)
        for layer in self.layers:
            embeddings = layer(adjacency @ embeddings).relu()
        return embeddings


def compute_kl_divergence(target_logits: Tensor, logits: Tensor, mask: Tensor) -> Tensor:
    """Return KL(target ‖ prediction), averaged over each image's regions, with no gradient to the target."""
    divergences = F.kl_div(logits.log_softmax(dim=-1), target_logits.detach().softmax(dim=-1), reduction="none")
    return compute_masked_mean(divergences.sum(dim=-1), mask)


def compute_graph_contrastive_loss(similarity: Tensor, queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """InfoNCE per image. A region's positives are itself and those in the upper half of its range of `similarity`."""
    similarity, key_mask = similarity.detach(), mask[:, None]
    lowest = torch.where(key_mask, similarity, torch.inf).amin(dim=2, keepdim=True)
    highest = torch.where(key_mask, similarity, -torch.inf).amax(dim=2, keepdim=True)
    is_diagonal = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
    positive_mask = ((similarity - lowest > 0.5 * (highest - lowest)) & key_mask) | is_diagonal
    logits = F.normalize(queries, dim=-1) @ F.normalize(keys, dim=-1).transpose(1, 2) / TEMPERATURE
    log_probabilities = mask_logits(logits, key_mask).log_softmax(dim=2)
    losses = -compute_masked_sum(log_probabilities, positive_mask) / positive_mask.sum(dim=2)
    return CONTRASTIVE_WEIGHT * compute_masked_mean(losses, mask)


@register_method("irg")
@dataclass
class IRG(MeanTeacher):
    summary = "IRG: mean teacher, plus distillation and a contrastive loss guided by a graph of the proposals."
    citation = """@inproceedings{vs2023instance,
  title = {Instance Relation Graph Guided Source-Free Domain Adaptive Object Detection},
  author = {VS, Vibashan and Oza, Poojan and Patel, Vishal M.},
  booktitle = {IEEE/CVF Conference on Computer Vision and Pattern Recognition},
  pages = {3520--3530},
  eprint = {2203.15793},
  year = {2023}
}"""

    confidence_threshold: float = option(0.9, THRESHOLD_HELP)
    teacher_keep_rate: float = option(0.9, EMA_DECAY_HELP)

    def check(self, config: Any) -> None:
        require_roi_head(config, "--method irg", "--method auto")

    def build_modules(self, model: RoiDetector) -> nn.Module:
        return RelationGraph(model.embedding_size)

    def losses(self, step: Step) -> Losses:
        student: Any = step.student
        teacher: Any = step.teacher
        teacher_view, graph = step.teacher_view(), step.modules
        teacher_regions, mask = teacher_view.regions, teacher_view.regions.mask
        targets = step.targets(filter_by_score(teacher_view.detections, self.confidence_threshold))
        features = student.extract_features(step.strong_views())
        proposals = student.propose_with_targets(features, targets)
        detection_losses, student_regions = student.detection_losses(features, proposals, targets, teacher_regions)

        embeddings = student_regions.embeddings
        with disable_autocast(embeddings):  # squared similarities overflow half precision
            student_graph_logits = student.classify_embeddings(graph(embeddings, mask))
            teacher_graph_logits = teacher.classify_embeddings(graph(teacher_regions.embeddings, mask))
            queries, keys = [projection(embeddings) for projection in graph.projections]
            similarity = graph.compute_similarity(embeddings.detach())
            return {
                **detection_losses,
                "distillation": compute_kl_divergence(teacher_regions.logits, student_regions.logits, mask),
                "student_graph": compute_kl_divergence(student_regions.logits, student_graph_logits, mask),
                "teacher_graph": compute_kl_divergence(teacher_regions.logits, teacher_graph_logits, mask),
                "contrastive": compute_graph_contrastive_loss(similarity, queries, keys, mask),
            }

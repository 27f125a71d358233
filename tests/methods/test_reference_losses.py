"""Each method's padded losses and gradients against a plain per-image formula, with dynamic and with static shapes.

The sample counts are so large that every anchor and proposal is used, and the reference needs no random numbers.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from model_factories import build_detector, make_images, make_step
from torchvision import ops

from hf_sfod import IRG, LPLD, LPU, Auto, MeanTeacher, PseudoLabel
from hf_sfod.box_ops import decode_boxes, encode_boxes
from hf_sfod.methods import lpld, lpu
from hf_sfod.structures import Detections, Targets
from hf_sfod.utils.static_shapes import static_shapes

SAMPLE_EVERYTHING = {"rpn_samples": 4096, "rpn_positive_fraction": 1, "roi_samples": 64, "roi_positive_fraction": 1}
IMAGE_SIZE = (64, 96)
OVERFLOW_CAPACITY = 2


class PlainImage:
    """One image in one model, computed with timm's and torchvision's operators."""

    def __init__(self, model, image):
        self.model, self.config = model, model.config
        mean, std = (torch.tensor(values)[:, None, None] for values in (self.config.pixel_mean, self.config.pixel_std))
        pixels = (((image / 255 if image.dtype == torch.uint8 else image) - mean) / std)[None]
        maps = model.backbone.body(pixels)
        self.maps = model.backbone.fpn(maps) if model.backbone.fpn else maps
        self.objectness, self.deltas = (output[0] for output in model.rpn(self.maps))
        self.anchors = model.extract_features([image]).anchors

    def propose(self, count):
        boxes = ops.clip_boxes_to_image(decode_boxes(self.anchors, self.deltas.detach()), IMAGE_SIZE)
        anchor_counts = [feature_map[0, 0].numel() * self.model.rpn.anchors_per_position for feature_map in self.maps]
        levels = torch.repeat_interleave(torch.tensor(anchor_counts))
        valid = ops.box_area(boxes) > 0
        return boxes[valid][ops.batched_nms(boxes[valid], self.objectness[valid], levels[valid], 0.7)[:count]]

    def classify(self, boxes):
        """Return embeddings, logits and deltas."""
        head, config = self.model.head, self.config
        levels = ((ops.box_area(boxes).sqrt() / 224).log2() + 2).floor().clamp(0, len(config.feature_strides) - 1)
        pooled = 0
        for level, (feature_map, stride) in enumerate(zip(self.maps, config.feature_strides)):
            if head.reduce:
                feature_map = head.reduce(feature_map.movedim(1, 3)).relu().movedim(3, 1)
            level_pooled = ops.roi_align(feature_map, [boxes], config.roi_size, 1 / stride, 0, True)
            pooled = pooled + level_pooled * (levels == level)[:, None, None, None]
        embeddings = pooled.movedim(1, 3).flatten(1)
        for layer in head.layers:
            embeddings = layer(embeddings).relu()
        return embeddings, self.model.classifier(embeddings), self.model.regressor(embeddings).unflatten(1, (-1, 4))

    def detect(self):
        proposals = self.propose(self.config.test_proposals)
        _, logits, deltas = self.classify(proposals)
        boxes = ops.clip_boxes_to_image(decode_boxes(proposals[:, None], deltas, (10, 10, 5, 5)), IMAGE_SIZE)
        scores = logits.softmax(1)[:, :-1]
        indices, labels = (scores > 0.05).nonzero().unbind(1)
        candidates = Detections(boxes[indices, labels], scores[indices, labels], labels)
        return candidates[ops.batched_nms(candidates.boxes, candidates.scores, labels, 0.5)]

    def compute_detection_loss(self, proposals, targets):
        """The four losses for hard labels, or for soft labels with `ignore_mask`."""
        is_soft = targets.scores is not None
        scores = targets.scores if is_soft else torch.ones(len(targets))
        is_visible = ~targets.ignore_mask if is_soft else scores > 0
        all_boxes, objects = targets.boxes[scores > 0.1], targets[is_visible & (scores > 0.5)]

        iou = F.pad(ops.box_iou(self.anchors, objects.boxes), (0, 1))
        is_positive = (iou.amax(1) >= 0.7) | ((iou == iou.amax(0)) & (iou > 0)).any(1)
        is_sampled = is_positive | (ops.box_iou(self.anchors, all_boxes) < 0.3).all(1)
        objectness = F.binary_cross_entropy_with_logits(self.objectness, is_positive.float(), reduction="none")
        target_deltas = encode_boxes(self.anchors[is_positive], objects.boxes[iou.argmax(1)[is_positive]])
        rpn_loss = objectness[is_sampled].sum() + (self.deltas[is_positive] - target_deltas).abs().sum()

        objects = targets[is_visible & (scores > 0.1)]
        is_positive = (ops.box_iou(proposals, objects.boxes) >= 0.5).any(1)
        is_sampled = is_positive | (ops.box_iou(proposals, all_boxes) < 0.5).all(1)
        proposals, is_positive = proposals[is_sampled], is_positive[is_sampled]
        matches = objects[F.pad(ops.box_iou(proposals[is_positive], objects.boxes), (0, 1)).argmax(1)]
        _, logits, deltas = self.classify(proposals)
        probabilities = torch.zeros_like(logits)
        if is_soft:
            for box, label, score in zip(targets.boxes[is_visible], targets.labels[is_visible], scores[is_visible]):
                match_scores = score * (ops.box_iou(proposals, box[None])[:, 0] >= 0.5)
                probabilities[:, label] = probabilities[:, label].maximum(match_scores)
        else:
            probabilities[is_positive, matches.labels] = 1
        probabilities[:, -1] = (1 - probabilities.sum(1)).clamp(min=0)
        probabilities /= probabilities.sum(1, keepdim=True)
        target_deltas = encode_boxes(proposals[is_positive], matches.boxes, (10, 10, 5, 5))
        box_losses = (deltas[is_positive, matches.labels] - target_deltas).abs().sum(1)
        box_loss = (box_losses * (1 - probabilities[is_positive, -1])).sum() / len(proposals)
        return rpn_loss / self.config.rpn_samples + F.cross_entropy(logits, probabilities) + box_loss


def get_hard_labels(method, teacher):
    detections = teacher.detect()
    return Targets(detections.boxes, detections.labels)[detections.scores > method.confidence_threshold]


def compute_mean_teacher_loss(method, student, teacher, **_):
    return student.compute_detection_loss(student.propose(24), get_hard_labels(method, teacher))


def compute_pseudo_label_loss(method, student, teacher, **_):
    targets = get_hard_labels(method, teacher)
    return student.compute_detection_loss(torch.cat([student.propose(24), targets.boxes]), targets)


def compute_lpld_loss(method, student, teacher, capacity, **_):
    targets, proposals = get_hard_labels(method, teacher), teacher.propose(12)
    teacher_embeddings, teacher_logits, _ = teacher.classify(proposals)
    embeddings, logits, _ = student.classify(proposals)
    q, log_p = teacher_logits[:, :-1].softmax(1), logits.log_softmax(1)[:, :-1]
    is_mined = (ops.box_iou(proposals, targets.boxes) <= method.overlap_threshold).all(1) & (len(targets) > 0)
    is_mined &= (teacher_logits.softmax(1)[:, -1] <= 0.99) & (q.amax(1) >= method.class_threshold)
    alpha = 1 - torch.cosine_similarity(embeddings.detach(), teacher_embeddings)
    losses = (alpha * (q.xlogy(q) - q * log_p).sum(1))[is_mined][:capacity]
    return compute_mean_teacher_loss(method, student, teacher) + 0.1 * losses.sum() / max(len(losses), 1)


def compute_lpu_loss(method, student, teacher, capacity, **_):
    detections, proposals = teacher.detect(), student.propose(24)
    detections = detections[detections.scores > method.low_threshold]
    loss = compute_mean_teacher_loss(method, student, teacher) * (len(get_hard_labels(method, teacher)) > 0)
    if not len(detections):
        return loss
    iou, indices = ops.box_iou(proposals, detections.boxes).max(1)
    boxes = proposals[(iou >= 0.5) & (detections.scores[indices] <= method.confidence_threshold)][:capacity]
    (embeddings, logits, _), (teacher_embeddings, teacher_logits, _) = student.classify(boxes), teacher.classify(boxes)
    if len(boxes):
        loss = loss + F.cross_entropy(logits, teacher_logits.softmax(1))
    if len(boxes) > 1:
        ratios, partners = ops.box_iou(boxes, boxes).fill_diagonal_(-1).max(1, keepdim=True)
        keys = F.normalize(embeddings)
        mixtures = (1 - ratios) * keys + ratios * F.normalize(teacher_embeddings[partners[:, 0]])
        queries = F.normalize(mixtures) / 0.07
        loss = loss + 0.1 * ((queries @ keys.T).logsumexp(1) - (queries * mixtures).sum(1)).mean()
    return loss


def compute_irg_loss(method, student, teacher, modules, **_):
    def apply_graph(values):
        adjacency = F.normalize((modules.query(values) @ modules.key(values).T).square(), p=1)
        for layer in modules.layers:
            values = layer(adjacency @ values).relu()
        return values

    def compute_kl(target_logits, logits):
        return F.kl_div(logits.log_softmax(1), target_logits.detach().softmax(1), reduction="batchmean")

    proposals = teacher.propose(12)
    embeddings, logits, _ = student.classify(proposals)
    teacher_embeddings, teacher_logits, _ = teacher.classify(proposals)
    loss = compute_pseudo_label_loss(method, student, teacher) + compute_kl(teacher_logits, logits)
    loss = loss + compute_kl(logits, student.model.classifier(apply_graph(embeddings)))
    loss = loss + compute_kl(teacher_logits, teacher.model.classifier(apply_graph(teacher_embeddings)))
    similarity = modules.query(embeddings) @ modules.key(embeddings).T
    is_positive = (similarity > (similarity.amin(1) + similarity.amax(1))[:, None] / 2).fill_diagonal_(True)
    queries, keys = (F.normalize(projection(embeddings)) for projection in modules.projections)
    log_probabilities = (queries @ keys.T / 0.07).log_softmax(1)
    return loss - 0.5 * ((log_probabilities * is_positive).sum(1) / is_positive.sum(1)).mean()


def compute_auto_loss(method, student, teacher, targets, **_):
    return student.compute_detection_loss(student.propose(24), targets)


CASES = {
    "mean_teacher": (MeanTeacher(), compute_mean_teacher_loss),
    "pseudo_label": (PseudoLabel(), compute_pseudo_label_loss),
    "lpld": (LPLD(class_threshold=0.6, overlap_threshold=0.9, overlap_on="proposals"), compute_lpld_loss),
    "lpu": (LPU(), compute_lpu_loss),
    "irg": (IRG(confidence_threshold=0.7), compute_irg_loss),
    "auto": (Auto(confidence_threshold=1, balance=False), compute_auto_loss),
}


@pytest.fixture(scope="module", params=["resnet18-lite", "resnet18-fpn"])
def model_and_images(request):
    """The teacher detects nothing on the second image, which is black."""
    first, third = make_images(IMAGE_SIZE, IMAGE_SIZE)
    images = [first, torch.zeros_like(first), third]
    model = build_detector(request.param, **SAMPLE_EVERYTHING)
    with torch.no_grad():
        features = model.extract_features(images)
        embeddings = model.classify(features, model.propose(features)).embeddings
        # A background row that is about 0 on the other images' regions and about 100 on the black image's.
        background_logits = torch.tensor([0.0, 100, 0]).repeat_interleave(embeddings.shape[1])
        solution = torch.linalg.pinv(embeddings.flatten(0, 1), rtol=1e-4) @ background_logits
        model.classifier.weight[-1], model.classifier.bias[-1] = solution, 0
    return model, images


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dynamic", "static", "overflow"])
@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradients_equal_the_per_image_formula(name, mode, model_and_images, monkeypatch):
    (method, compute_expected_loss), (model, images) = CASES[name], model_and_images
    capacity = OVERFLOW_CAPACITY if mode == "overflow" else None
    if capacity:
        monkeypatch.setattr(lpld, "INITIAL_MINED_CAPACITY", capacity)
        monkeypatch.setattr(lpu, "INITIAL_SOFT_CAPACITY", capacity)
    step = make_step(method, model, images)
    replay = replace(step, pseudo_labels=[])  # draws the same seeds as `step`
    with static_shapes(mode != "dynamic"):
        actual = sum(method.losses(step).values())
    assert [len(labels) > 0 for labels in step.pseudo_labels[0]] == [True, False, True]
    if name in ("lpld", "lpu"):
        assert (sum(step.overflow_counts.values()) > 0) == (mode == "overflow")

    teachers, soft_targets = [PlainImage(step.teacher, image) for image in images], [None] * 3
    if name == "auto":
        labels = Detections.from_images([teacher.detect() for teacher in teachers])
        student_images, soft_targets = method.augment_images(replay, labels)
    else:
        replay.draw_count = int(name != "lpld")  # the others draw their targets' seeds first
        student_images = images if name == "pseudo_label" else replay.strong_views()
    expected = torch.stack(
        [
            compute_expected_loss(
                method,
                PlainImage(step.student, image),
                teacher,
                capacity=capacity,
                modules=step.modules,
                targets=targets,
            )
            for image, teacher, targets in zip(student_images, teachers, soft_targets)
        ]
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    parameters = [value for value in (*step.student.parameters(), *step.modules.parameters()) if value.requires_grad]
    actual_gradient, expected_gradient = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss.sum(), parameters)])
        for loss in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() < 2e-3 * expected_gradient.norm()

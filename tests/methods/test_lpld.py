"""LPLD's mining rules and losses, against hand-computed cases."""

from math import log, sqrt

import pytest
import torch
from model_factories import build_detector, make_detections, make_regions, make_step

from hf_sfod import LPLD, FasterRcnnConfig, InputError
from hf_sfod.methods.lpld import compute_feature_distance

HARD_LABELS = make_detections([[0, 0, 10, 10, 0.9, 0]])
DISTANT_BOX = [50, 50, 60, 60]
LOW_SCORE_CAR = [0.19, 0.01, 0.8]  # 0.95 once the background is removed


def mine_proposals(boxes, probabilities, hard_labels=HARD_LABELS, deltas=None, **options):
    mined_mask = LPLD(**options).mine_proposals(make_regions(boxes, probabilities, deltas=deltas), hard_labels)
    assert not mined_mask[0, -1]  # the padding
    return mined_mask[0, :-1].tolist()


def test_mining_applies_the_overlap_threshold():
    boxes = [[0, 0, 10, 3], [0, 0, 10, 4], [0, 0, 10, 5]]  # IoU 0.3, 0.4, 0.5
    assert mine_proposals(boxes, [LOW_SCORE_CAR] * 3) == [True, True, False]
    assert mine_proposals(boxes, [LOW_SCORE_CAR] * 3, strict_mining=True) == [True, False, False]


def test_mining_applies_the_background_threshold():
    assert mine_proposals([DISTANT_BOX] * 2, [[0.0149, 0.0001, 0.985], [0.00499, 0.00001, 0.995]]) == [True, False]


def test_mining_applies_the_class_threshold():
    probabilities = [[0.182, 0.018, 0.8], [0.178, 0.022, 0.8], [0.01, 0.19, 0.8]]
    assert mine_proposals([DISTANT_BOX] * 3, probabilities) == [True, False, True]


def test_mining_measures_overlap_after_the_top_class_deltas():
    # dx = -10 moves the box left by its width, onto the hard label. A background box does not move.
    boxes, deltas = [[10, 0, 20, 10]] * 2, [[[-10, 0, 0, 0], [0, 0, 0, 0]]] * 2
    probabilities = [[0.6, 0.01, 0.39], LOW_SCORE_CAR]
    assert mine_proposals(boxes, probabilities, deltas=deltas) == [False, True]
    assert mine_proposals(boxes, probabilities, deltas=deltas, overlap_on="proposals") == [True, True]


def test_mining_skips_an_image_without_hard_labels():
    assert mine_proposals([DISTANT_BOX], [LOW_SCORE_CAR], make_detections([])) == [False]
    assert mine_proposals([DISTANT_BOX], [LOW_SCORE_CAR], make_detections([]), mine_without_labels=True) == [True]


@pytest.mark.parametrize(
    ("distillation", "expected"),
    [
        ("kl", 0.95 * log(0.95 / 0.3) + 0.05 * log(0.05 / 0.2)),
        ("reverse_kl", 0.6 * log(0.6 / 0.95) + 0.4 * log(0.4 / 0.05)),
        ("cross_entropy", -log(0.3)),
        ("cross_entropy_and_box", -log(0.3) + 1 + 0.5),
    ],
)
def test_distillation_loss_matches_hand_computed_value(distillation, expected):
    teacher_regions = make_regions([DISTANT_BOX], [LOW_SCORE_CAR], deltas=[[[1, 0, -0.5, 0], [9, 9, 9, 9]]])
    student_regions = make_regions([DISTANT_BOX], [[0.3, 0.2, 0.5]])
    method = LPLD(distillation=distillation)
    losses = method.compute_distillation_loss(build_detector(), student_regions, teacher_regions)
    assert losses[0, 0].item() == pytest.approx(expected, 1e-5)


def test_distillation_loss_with_one_class_is_negative_log_probability():
    teacher_regions = make_regions([DISTANT_BOX], [[0.05, 0.95]])
    student_regions = make_regions([DISTANT_BOX], [[0.25, 0.75]])
    assert mine_proposals([DISTANT_BOX], [[0.05, 0.95]]) == [True]
    losses = LPLD().compute_distillation_loss(None, student_regions, teacher_regions)
    assert losses[0, 0].item() == pytest.approx(log(4))
    with pytest.raises(InputError, match="one class"):
        LPLD(distillation="reverse_kl").check(FasterRcnnConfig(num_labels=1))


def test_feature_distance_is_cosine_distance_without_gradient():
    student_features = torch.tensor([[2.0, 0], [1, 1], [0, 3]], requires_grad=True)
    distances = compute_feature_distance(student_features, torch.tensor([[5.0, 0]] * 3))
    assert distances.tolist() == pytest.approx([0, 1 - sqrt(0.5), 1])
    assert not distances.requires_grad


def test_losses_without_hard_labels_train_only_the_background():
    method = LPLD(confidence_threshold=1.0)
    losses = method.losses(make_step(method, build_detector()))
    assert losses["distillation"].tolist() == losses["roi_box"].tolist() == losses["rpn_box"].tolist() == [0, 0]
    assert (losses["roi_class"] > 0).all()

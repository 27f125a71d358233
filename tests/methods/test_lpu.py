"""LPU's matching and losses, against hand-computed cases."""

from math import exp, log, sqrt

import pytest
import torch
from model_factories import build_detector, make_detections, make_regions, make_step

from hf_sfod import LPU
from hf_sfod.methods.lpu import compute_soft_training_loss
from hf_sfod.structures import Boxes

HALF_OVERLAPPING_BOXES = [[0, 0, 10, 10], [0, 0, 10, 5]]
UNIFORM_PROBABILITIES = [[0.5, 0.5]] * 2


def compute_lscl(student_regions, teacher_regions, **options):
    return LPU(**options).compute_lscl_loss(student_regions, teacher_regions, torch.tensor([0])).item()


def test_matching_requires_the_best_label_to_be_low_confidence():
    rows = [[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 7, 0.5, 0], [50, 0, 60, 10, 0.8, 0], [80, 0, 90, 10, 0.1, 0]]
    boxes = torch.tensor([[0.0, 0, 10, 9], [0, 0, 10, 6], [50, 0, 60, 5], [50, 0, 60, 4], [80, 0, 90, 10]])
    matches = LPU().match_low_confidence_labels(Boxes.from_images([boxes] * 2), make_detections(rows, []))
    assert matches.tolist() == [[False, True, True, False, False], [False] * 5]


def test_soft_training_loss_includes_the_background():
    student_regions = make_regions(HALF_OVERLAPPING_BOXES, [[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
    teacher_regions = make_regions(HALF_OVERLAPPING_BOXES, [[0.2, 0.3, 0.5], [0.5, 0.4, 0.1]])
    expected = (0.2 * log(2) + 0.8 * log(4) + 0.9 * log(10) - 0.1 * log(0.8)) / 2
    assert compute_soft_training_loss(student_regions, teacher_regions).item() == pytest.approx(expected)
    student_regions.mask.fill_(False)
    assert compute_soft_training_loss(student_regions, teacher_regions).item() == 0


def test_lscl_of_two_neighbors_matches_hand_computed_value():
    # Keys are (1, 0) and (0, 1), and each partner has half the mixture: (1, 0) with (0.6, 0.8), (0, 1) with (0, 1).
    student_regions = make_regions(HALF_OVERLAPPING_BOXES, UNIFORM_PROBABILITIES, [[2, 0], [0, 3]])
    teacher_regions = make_regions(HALF_OVERLAPPING_BOXES, UNIFORM_PROBABILITIES, [[0, 7], [3, 4]])
    norm = sqrt(0.8**2 + 0.4**2)
    first_loss = log(exp(0.8 / norm / 0.5) + exp(0.4 / norm / 0.5)) - norm / 0.5
    second_loss = log(exp(0) + exp(1 / 0.5)) - 1 / 0.5
    actual = compute_lscl(student_regions, teacher_regions, temperature=0.5)
    assert actual == pytest.approx((first_loss + second_loss) / 2, 1e-5)
    actual = compute_lscl(student_regions, teacher_regions, temperature=0.5, partner_features="student")
    assert actual == pytest.approx(log(2 * exp(sqrt(0.5) / 0.5)) - sqrt(0.5) / 0.5, 1e-5)


def test_lscl_does_not_mix_disjoint_proposals():
    boxes = [[0, 0, 5, 5], [9, 9, 20, 20]]
    student_regions = make_regions(boxes, UNIFORM_PROBABILITIES, [[1, 0], [0, 1]])
    actual = compute_lscl(student_regions, make_regions(boxes, UNIFORM_PROBABILITIES), temperature=1)
    assert actual == pytest.approx(log(1 + exp(-1)))


@pytest.mark.parametrize("region_count", [0, 1])
def test_lscl_needs_two_proposals(region_count):
    regions = make_regions(HALF_OVERLAPPING_BOXES, UNIFORM_PROBABILITIES)[torch.arange(3)[None] < region_count]
    assert compute_lscl(regions, regions) == 0


def test_select_partners_by_class_and_at_random():
    regions = make_regions([[0, 0, 5, 5]] * 3, [[0.9, 0.1], [0.1, 0.9], [0.8, 0.2]])
    mixing_ratios, partner_indices = LPU(mixing_partner="class").select_partners(regions, None)
    assert partner_indices[0, :3].tolist() == [2, 2, 0]
    assert mixing_ratios[0, 0].item() == pytest.approx(0.74 / sqrt(0.82 * 0.68))
    _, partner_indices = LPU(mixing_partner="random").select_partners(regions[[0] * 30], torch.arange(30))
    assert [set(column.tolist()) for column in partner_indices.T[:3]] == [{1, 2}, {0, 2}, {0, 1}]


def test_losses_without_hard_labels_are_only_the_soft_losses():
    method = LPU(confidence_threshold=1.0)
    losses = method.losses(make_step(method, build_detector()))
    assert {name for name, loss in losses.items() if loss.any()} == {"pst", "lscl"}

"""Box arithmetic, matching, sampling and NMS."""

import math

import pytest
import torch
from model_factories import make_random_boxes
from torchvision import ops

from hf_sfod import box_ops, nms
from hf_sfod.structures import Boxes, Targets
from hf_sfod.utils.random_keys import derive_seeds, draw_normal, draw_uniform
from hf_sfod.utils.static_shapes import static_shapes


def test_encode_boxes_matches_hand_computed_deltas_and_decodes_back():
    reference, box = torch.tensor([[0.0, 0, 10, 20]]), torch.tensor([[5.0, 5, 25, 15]])
    deltas = box_ops.encode_boxes(reference, box, (10, 10, 5, 5))
    assert deltas[0].tolist() == pytest.approx([10, 0, 5 * math.log(2), 5 * math.log(0.5)])
    torch.testing.assert_close(box_ops.decode_boxes(reference, deltas, (10, 10, 5, 5)), box)


def test_decode_boxes_limits_the_scale():
    x1, _, x2, _ = box_ops.decode_boxes(torch.tensor([0.0, 0, 16, 16]), torch.tensor([0.0, 0, 99, 0]))
    assert x2 - x1 == pytest.approx(1000)


def test_pairwise_iou_equals_torchvision_and_is_zero_for_padding():
    torch.manual_seed(0)
    first, second = make_random_boxes(20, 50), make_random_boxes(30, 50)
    torch.testing.assert_close(box_ops.compute_pairwise_iou(first, second), ops.box_iou(first, second))
    assert box_ops.compute_pairwise_iou(torch.zeros(1, 4), torch.zeros(1, 4)).item() == 0


@pytest.mark.parametrize("targets_per_pass", [1, 128])
def test_match_boxes_matches_hand_computed_case(targets_per_pass, monkeypatch):
    monkeypatch.setattr(box_ops, "MAX_TARGETS_PER_PASS", targets_per_pass)
    # IoU with the first target: 1, 0.5, 0.2, 0, 0. The second target's best is 0.1, and no box overlaps the third.
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 2], [50, 0, 60, 1], [80, 0, 90, 10]]])
    target_boxes = torch.tensor([[[0.0, 0, 10, 10], [50, 0, 60, 10], [0, 90, 9, 99], [80, 0, 90, 9]]])
    targets = Targets(target_boxes, torch.arange(4)[None], mask=torch.tensor([[True, True, True, False]]))
    positive, negative, indices = box_ops.match_boxes(boxes, targets, 0.3, 0.7, allow_low_quality_matches=True)
    assert positive[0].tolist() == [True, False, False, True, False]
    assert negative[0].tolist() == [False, False, True, False, True]
    assert indices[positive].tolist() == [0, 1]

    targets.mask, targets.ignore_mask = torch.ones(1, 4, dtype=torch.bool), ~targets.mask
    positive, negative, _ = box_ops.match_boxes(boxes, targets, 0.3, 0.7)
    assert positive[0].tolist() == [True, False, False, False, False]
    assert negative[0].tolist() == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected"),
    [(0, 90, (0, 32)), (3, 90, (3, 29)), (50, 50, (8, 24)), (50, 5, (8, 5)), (0, 0, (0, 0))],
)
def test_subsample_labels_fills_with_negatives(positive_count, negative_count, expected):
    positive = torch.arange(100)[None] < positive_count
    negative = torch.arange(100)[None] >= 100 - negative_count
    indices, valid, is_positive = box_ops.subsample_labels(positive, negative, 32, 0.25, torch.tensor([7]))
    assert (int(is_positive.sum()), int((valid & ~is_positive).sum())) == expected
    assert positive[0, indices[is_positive]].all() and negative[0, indices[valid & ~is_positive]].all()
    assert len(indices.unique()) == 32


def test_subsample_labels_is_uniform():
    positive = (torch.arange(40) < 10).expand(4000, -1)
    indices, _, _ = box_ops.subsample_labels(positive, ~positive, 8, 0.25, derive_seeds(torch.arange(4000), 0))
    frequencies = indices.flatten().bincount() / 4000
    assert frequencies.tolist() == pytest.approx([0.2] * 40, abs=0.025)  # 2 of 10, and 6 of 30


def test_random_numbers_have_the_right_moments_and_no_correlation():
    seeds = torch.arange(8)
    uniform = torch.cat([draw_uniform(derive_seeds(seeds, stream), 20_000) for stream in range(2)])
    assert uniform.mean().item() == pytest.approx(0.5, abs=0.003)
    shifted = torch.cat([uniform[:, 1:], uniform[:, :-1]])
    torch.testing.assert_close(torch.corrcoef(shifted), torch.eye(32), rtol=0, atol=0.035)
    normal = draw_normal(derive_seeds(seeds, 0), 20_000)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("mode", ["per image", "static", "blocks until convergence"])
@pytest.mark.parametrize(("iou_threshold", "max_count"), [(0.7, 10), (0.05, 40), (0.3, 2000)])
def test_apply_nms_equals_torchvision(mode, iou_threshold, max_count, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(nms, "BLOCK_SIZE", 256)
    if mode == "blocks until convergence":
        monkeypatch.setattr(nms, "skips_masked_rows", lambda _: False)
        monkeypatch.setattr(nms, "ITERATION_COUNT", 2)
    boxes = torch.stack([make_random_boxes(900, 60) for _ in range(3)])
    scores, groups = torch.rand(3, 900), torch.randint(3, (3, 900))
    mask = torch.rand(3, 900) < torch.tensor([[0], [0.05], [1]])
    with static_shapes(mode == "static") as unconverged_counts:
        indices, keep_mask = nms.apply_nms(Boxes(boxes, mask), scores, groups, iou_threshold, max_count)
    assert sum(unconverged_counts) == 0
    for image, valid in enumerate(mask):
        expected = ops.batched_nms(boxes[image, valid], scores[image, valid], groups[image, valid], iou_threshold)
        assert torch.equal(indices[image, keep_mask[image]], valid.nonzero()[:, 0][expected[:max_count]])


def test_apply_nms_reports_a_chain_longer_than_its_iterations_and_keeps_every_true_survivor():
    # Each box overlaps only its neighbors, so greedy NMS keeps the even ones and each iteration settles one box.
    boxes = torch.arange(60.0)[None, :, None] * torch.tensor([2.0, 0, 2, 0]) + torch.tensor([0.0, 0, 10, 10])
    candidates = Boxes(boxes, torch.ones(1, 60, dtype=torch.bool))
    with static_shapes() as unconverged_counts:
        indices, mask = nms.apply_nms(candidates, -torch.arange(60.0)[None], torch.zeros(1, 60), 0.5, 60)
    assert sum(unconverged_counts) == 1
    assert set(indices[mask].tolist()) > set(range(0, 60, 2))

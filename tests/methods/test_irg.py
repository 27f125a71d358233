"""IRG's terms, against hand-computed cases. The last row of each input is padding."""

from math import exp, log

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hf_sfod.methods.irg import RelationGraph, compute_graph_contrastive_loss, compute_kl_divergence


def test_relation_graph_applies_the_squared_normalized_adjacency_three_times():
    graph = RelationGraph(4)
    for module in graph.modules():
        if isinstance(module, nn.Linear):
            module.weight, module.bias = nn.Parameter(torch.eye(2)), nn.Parameter(torch.zeros(2))
    # S = [[1, 1], [1, 2]], so A = [[1/2, 1/2], [1/5, 4/5]]. Column 2's values are (0, 1), (.5, .8), (.65, .74).
    result = graph(torch.tensor([[[1.0, 0], [1, 1], [7, 9]]]), torch.tensor([[True, True, False]]))
    torch.testing.assert_close(result[0, :2], torch.tensor([[1, 0.695], [1, 0.722]]))


def test_contrastive_positives_are_the_upper_half_of_each_row_and_the_diagonal():
    similarity = torch.tensor([[10.0, 6, 0], [0, 10, 5], [10, 0, 2]])  # positives: {0, 1}, {1}, {0, 2}
    similarity = F.pad(similarity, (0, 1, 0, 1), value=99).expand(2, -1, -1)
    mask = torch.tensor([[True, True, True, False], [False] * 4])
    keys = torch.eye(4).expand(2, -1, -1)
    expected = 0.5 * (log(exp(1 / 0.07) + 2) - (0.5 + 1 + 0.5) / 3 / 0.07)
    losses = compute_graph_contrastive_loss(similarity, 2 * keys, keys, mask)
    assert losses.tolist() == pytest.approx([expected, 0], 1e-5)


def test_kl_divergence_uses_the_target_as_reference_and_detaches_it():
    target_logits = torch.tensor([[[0.4, 0.6], [0.9, 0.1]]]).log().requires_grad_()
    logits = torch.tensor([[[0.25, 0.75], [0.1, 0.9]]]).log()
    divergence = compute_kl_divergence(target_logits, logits, torch.tensor([[True, False]]))
    assert divergence.item() == pytest.approx(0.4 * log(0.4 / 0.25) + 0.6 * log(0.6 / 0.75), 1e-5)
    assert not divergence.requires_grad

"""Changing the classes of a transformers detector, such that transformers can still load it."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_CLASS_HEAD_PATTERN = re.compile(r"(^|\.)(class_labels_classifier|class_embed)(\.|$)")
# The initial probability of a new class with a sigmoid score, as in RetinaNet.
PRIOR_PROBABILITY = 0.01
# The coefficient of the squared change of the weights, against a cross-entropy that is summed over the queries.
FIT_REGULARIZATION = 0.5
FIT_ITERATION_COUNT = 300


def get_class_head(model: nn.Module) -> nn.Linear:
    """Return the last linear layer of the decoder's classifier."""
    modules = model.named_modules(remove_duplicate=False)
    return [module for name, module in modules if isinstance(module, nn.Linear) and _CLASS_HEAD_PATTERN.search(name)][
        -1
    ]


def _find_class_layers(model: Any) -> list[nn.Linear | nn.Embedding]:
    """Return the layers that have a row per class: those whose shape changes with `num_labels`."""
    config = copy.deepcopy(model.config)
    config.num_labels += 1
    with torch.device("meta"):
        resized_parameters = dict(type(model)(config).named_parameters(remove_duplicate=False))
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding)
        and resized_parameters.get(f"{name}.weight", module.weight).shape != module.weight.shape
    ]


def _build_new_rows(parameter: Tensor, class_count: int, has_background: bool) -> Tensor:
    """Return the initial weights or biases of new classes."""
    if parameter.ndim == 2:
        return torch.randn(class_count, parameter.shape[1]).to(parameter) * 0.01
    prior_logit = 0.0 if has_background else torch.tensor(PRIOR_PROBABILITY).logit().item()
    return parameter.new_full([class_count], prior_logit)


@torch.no_grad()
def replace_class_rows(model: Any, class_names: Sequence[str], source_labels: Mapping[int, int]) -> None:
    """Make `model` predict `class_names`, in place, so that tied weights stay tied.

    Args:
        source_labels: maps an index into `class_names` to the label whose weights it inherits. A background or padding
            row is retained, and the other classes are initialized randomly.
    """
    config, class_count = model.config, len(class_names)
    source_count = config.num_labels
    layers = _find_class_layers(model)
    # Two-stage Deformable DETR ranks its proposals by row 0 of an additional head, whatever that class is.
    proposal_parameters: set[nn.Parameter] = set()
    if getattr(config, "two_stage", False):
        proposal_parameters = {*model.class_embed[-1].parameters()} - {*model.class_embed[0].parameters()}

    for parameter in dict.fromkeys(parameter for layer in layers for parameter in layer.parameters()):
        background_rows = parameter[source_count:]
        class_rows = _build_new_rows(parameter, class_count, has_background=len(background_rows) > 0)
        for label, source_label in ({0: 0} if parameter in proposal_parameters else source_labels).items():
            class_rows[label] = parameter[source_label]
        parameter.data = torch.cat([class_rows, background_rows])
    for layer in layers:
        if isinstance(layer, nn.Linear):
            layer.out_features = len(layer.weight)
        else:
            layer.num_embeddings, layer.padding_idx = len(layer.weight), class_count
    config.id2label = dict(enumerate(class_names))
    config.label2id = {name: label for label, name in enumerate(class_names)}


def fit_class_head(head: nn.Linear, embeddings: Tensor, probabilities: Tensor) -> None:
    """Change a softmax `head` in place, so that it gives `probabilities` on `embeddings` as nearly as it can.

    The logit of several merged classes is a log-sum-exp, which no linear row equals. This solves the convex problem of
    the lowest KL divergence, with a penalty on the change of the weights.

    Args:
        embeddings: `(query_count, head.in_features)`.
        probabilities: `(query_count, head.out_features)`.
    """
    with torch.no_grad():
        initial_logits = head(embeddings).double()
    embeddings, probabilities = embeddings.double(), probabilities.double()
    mean = embeddings.mean(dim=0)
    scale = (embeddings - mean).square().mean().sqrt().clamp(min=1e-6)
    inputs = (embeddings - mean) / scale
    weight_change = torch.zeros_like(head.weight, dtype=torch.float64, requires_grad=True)
    bias_change = torch.zeros_like(head.bias, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight_change, bias_change], max_iter=FIT_ITERATION_COUNT, history_size=20, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = initial_logits + inputs @ weight_change.T + bias_change
        cross_entropy = -(probabilities * logits.log_softmax(dim=1)).sum()
        loss = cross_entropy + FIT_REGULARIZATION * weight_change.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    with torch.no_grad():
        head.weight.add_(weight_change / scale)
        head.bias.add_(bias_change - weight_change @ mean / scale)

"""One forward pass of a transformers detector, and the detections among its queries."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_sfod.errors import InputError
from hf_sfod.models.transformers_detector.configuration import ScoreType
from hf_sfod.models.transformers_detector.set_loss import QueryOutputs
from hf_sfod.structures import Detections, Regions
from hf_sfod.utils.tensors import gather_rows


@dataclass
class QueryFeatures:
    """The result of `TransformersDetector.extract_features`: everything that the model predicts."""

    image_sizes: Tensor  # (batch_size, 2)
    embeddings: Tensor  # (batch_size, query_count, embedding_size)
    outputs: list[QueryOutputs]  # the final predictions, followed in training by the auxiliary ones

    @classmethod
    def from_groups(cls, groups: Sequence[QueryFeatures], image_indices: Sequence[int]) -> QueryFeatures:
        """Join batches. `image_indices` has, for each of their images, its index in the result."""
        if len(groups) == 1:
            return groups[0]
        order = torch.tensor(image_indices).argsort()
        outputs = [
            QueryOutputs(
                torch.cat([output.logits for output in layer_outputs])[order],
                torch.cat([output.boxes for output in layer_outputs])[order],
            )
            for layer_outputs in zip(*(group.outputs for group in groups))
        ]
        image_sizes = torch.cat([group.image_sizes for group in groups])[order]
        return cls(image_sizes, torch.cat([group.embeddings for group in groups])[order], outputs)


def _collect_auxiliary_outputs(
    logits: Tensor,
    labels: Any,
    device: Any,
    pred_boxes: Tensor,
    config: Any,
    layer_logits: Tensor | None,
    layer_boxes: Tensor,
    *encoder_outputs: Tensor,
    **keywords: Any,
) -> tuple[None, None, list[tuple[Tensor, ...]]]:
    """Replaces a model's `loss_function`, which is the only recipient of its auxiliary logits and boxes."""
    outputs = []
    is_batch_first = "enc_topk_logits" in keywords  # the RT-DETR family
    if layer_logits is not None:
        layer_dim = 1 if is_batch_first else 0
        outputs += list(zip(layer_logits.unbind(layer_dim), layer_boxes.unbind(layer_dim)))[:-1]
    if is_batch_first:
        encoder_outputs = (keywords["enc_topk_logits"], keywords["enc_topk_bboxes"])
    return None, None, [*outputs, encoder_outputs] if encoder_outputs else [*outputs]


def run_model(
    model: Any, pixel_values: Tensor, pixel_mask: Tensor, with_auxiliary_outputs: bool
) -> tuple[Tensor, list[QueryOutputs]]:
    """Return the `embeddings` and the `outputs` of `QueryFeatures`, in float32."""
    inputs: dict[str, Any] = {"pixel_values": pixel_values.to(model.dtype), "return_dict": True}
    if "pixel_mask" in inspect.signature(model.forward).parameters:
        inputs["pixel_mask"] = pixel_mask
    user_loss_function = vars(model).get("_loss_function")
    if with_auxiliary_outputs and model.config.auxiliary_loss and hasattr(model.config, "decoder_layers"):
        model.loss_function, inputs["labels"] = _collect_auxiliary_outputs, []
    try:
        output = model(**inputs)
    except RuntimeError as error:
        if "k out of range" not in str(error):
            raise
        raise InputError(
            f"an input of {pixel_values.shape[2]} × {pixel_values.shape[3]} pixels has fewer feature positions than "
            "the model has queries. Raise --image_size."
        ) from error
    finally:
        if user_loss_function:
            model.loss_function = user_loss_function
        elif "labels" in inputs:
            del model._loss_function
    tensor_pairs = [(output.logits, output.pred_boxes), *(output.auxiliary_outputs or ())]
    embeddings = output.last_hidden_state[:, -output.logits.shape[1] :]  # YOLOS's queries follow its image patches
    return embeddings.float(), [QueryOutputs(logits.float(), boxes.float()) for logits, boxes in tensor_pairs]


def select_detections(regions: Regions, score_type: ScoreType, score_threshold: float, max_count: int) -> Detections:
    """Select as `post_process_object_detection` does, without clipping or NMS, and sort by descending score.

    A softmax gives each query's best class. Sigmoids give the best `max_count` pairs of a query and a class.
    """
    logits = regions.logits.detach()
    if score_type == "softmax":
        query_scores, query_labels = logits.softmax(dim=2)[..., :-1].max(dim=2)
        scores, query_indices = (query_scores * regions.mask).sort(dim=1, descending=True, stable=True)
        labels = query_labels.gather(1, query_indices)
    else:
        class_count = logits.shape[2] - 1
        pair_scores = (logits[..., :-1].sigmoid() * regions.mask[..., None]).flatten(1)
        scores, pair_indices = pair_scores.topk(min(max_count, pair_scores.shape[1]), dim=1)
        query_indices, labels = pair_indices // class_count, pair_indices % class_count
    boxes = gather_rows(regions.class_boxes[:, :, 0], query_indices)
    mask = scores > score_threshold
    return Detections(torch.where(mask[..., None], boxes, 0), torch.where(mask, scores, 0), labels * mask, mask)

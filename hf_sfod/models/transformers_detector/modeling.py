"""`TransformersDetector`: one adapter for the query-based detectors of transformers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert
from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING, PreTrainedModel

from hf_sfod.box_ops import compute_max_iou, encode_boxes, to_box_extents
from hf_sfod.errors import InputError
from hf_sfod.models.detector import (
    BoxesLike,
    Detector,
    Images,
    Losses,
    Prediction,
    TargetsLike,
    merge_background_logits,
)
from hf_sfod.models.transformers_detector.class_heads import fit_class_head, get_class_head, replace_class_rows
from hf_sfod.models.transformers_detector.configuration import TransformersDetectorConfig, check_model_type
from hf_sfod.models.transformers_detector.image_processing import TransformersImageProcessor, compute_size_multiple
from hf_sfod.models.transformers_detector.loading import load_pretrained_processor
from hf_sfod.models.transformers_detector.queries import QueryFeatures, run_model, select_detections
from hf_sfod.models.transformers_detector.set_loss import QueryOutputs, compute_set_losses
from hf_sfod.structures import Boxes, Detections, Regions, Targets
from hf_sfod.utils.image import to_float_image
from hf_sfod.utils.tensors import disable_autocast

MIN_QUERY_IOU = 0.5
BACKBONE_LEARNING_RATE_SCALE = 0.3
# The stem and the first stage of a convolutional backbone, which DETR's training also freezes, and the constants of
# D-FINE's box decoding, which are stored as parameters.
_FROZEN_PATTERN = re.compile(
    r"backbone\.(.*\.)?(model\.conv1|_backbone\.conv1|layer1|embedder|encoder\.stages\.0)\.|decoder\.(up|reg_scale)$"
)


class TransformersDetector(Detector):
    """A transformers model for object detection, whose regions are its queries.

    The model runs in evaluation mode in training too. Dropout, denoising queries and live BatchNorm would make an
    image's loss depend on the other images of its batch.

    Args:
        model: such as `DetrForObjectDetection`. It is not copied.
        processor: its image processor. By default the one that was saved with the model.
    """

    supports_static_shapes = False  # Hungarian matching runs on the host

    def __init__(self, model: PreTrainedModel, processor: Any = None) -> None:
        super().__init__()
        check_model_type(model.config.model_type, model.name_or_path or type(model).__name__)
        if not isinstance(model, MODEL_FOR_OBJECT_DETECTION_MAPPING[type(model.config)]):
            raise InputError(f"{type(model).__name__} is not a detector. Load it with AutoModelForObjectDetection.")
        self.model: Any = model
        self.training = model.training
        self.live_batch_norm = False
        self.config = TransformersDetectorConfig(
            model.config,
            TransformersImageProcessor(
                processor or load_pretrained_processor(model), compute_size_multiple(model.config)
            ),
            "softmax" if get_class_head(model).out_features > model.config.num_labels else "sigmoid",
            source_statistics=bool(self.get_batch_norms()),
        )

    @property
    def processor(self) -> Any:
        """The transformers image processor of `model`."""
        return self.config.processor.pretrained_processor

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.model.device

    @property
    def name_or_path(self) -> str:  # type: ignore[override]
        return self.model.name_or_path

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        self.training = mode
        for norm in self.get_batch_norms():
            norm.train(mode and self.live_batch_norm)
        return self

    def reset_frozen_layers(self) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not _FROZEN_PATTERN.search(name))
        self.freeze_batch_norm()
        self.config.disable_anchor_cache()

    def get_learning_rate_scale(self, parameter_name: str) -> float:
        is_pretrained = "backbone." in parameter_name and "projector" not in parameter_name
        return BACKBONE_LEARNING_RATE_SCALE if is_pretrained else 1.0

    def get_image_processor(self) -> TransformersImageProcessor:
        return self.config.processor

    def round_image_length(self, length: float) -> int:
        return self.config.processor.round_length(length)

    def write_files(self, directory: Path) -> None:
        if self.config.selected_labels:
            raise ValueError("the model still has all classes: call `commit_class_selection` before saving it")
        state_dict = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        self.model.save_pretrained(directory, state_dict=state_dict)
        self.processor.save_pretrained(directory)

    def select_classes(self, labels: Sequence[int]) -> None:
        model_labels = self.config.selected_labels or range(self.config.num_labels)
        self.config.selected_labels = [model_labels[label] for label in labels]

    def commit_class_selection(self, batches: Iterable[Images]) -> None:
        if not self.config.selected_labels:
            return
        head = get_class_head(self.model)
        needs_fit = self.config.score_type == "softmax" and self.config.num_labels < self.model.config.num_labels
        embeddings: list[Tensor] = []
        if needs_fit:
            with torch.no_grad():
                with head.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0].flatten(0, 1))):
                    for images in batches:
                        self.extract_features(images)
                probabilities = self._select_logits(head(torch.cat(embeddings))).softmax(dim=1)
        self.replace_classes(self.config.class_names, {label: label for label in range(self.config.num_labels)})
        if needs_fit:
            fit_class_head(head, torch.cat(embeddings), probabilities)

    def replace_classes(self, class_names: Sequence[str], source_labels: Mapping[int, int]) -> None:
        """Predict `class_names`. `source_labels` maps an index into them to the label whose weights it inherits."""
        model_labels = self.config.selected_labels or range(self.config.num_labels)
        replace_class_rows(self.model, class_names, {new: model_labels[old] for new, old in source_labels.items()})
        self.config.selected_labels = None

    def _select_logits(self, logits: Tensor) -> Tensor:
        """Return the logits of `config.selected_labels`. In a softmax, the other classes become background."""
        labels = self.config.selected_labels
        if not labels:
            return logits
        if self.config.score_type == "sigmoid":
            return logits[..., labels]
        other_labels = sorted(set(range(logits.shape[-1])) - set(labels))
        return merge_background_logits(logits[..., labels + other_labels], len(labels))

    def extract_unpadded_features(self, pixels: Tensor) -> QueryFeatures:
        """Run the model on `(batch_size, 3, height, width)` images without padding."""
        pixel_values, pixel_mask = self.config.processor.build_inputs(pixels)
        is_training = self.training and torch.is_grad_enabled()
        embeddings, outputs = run_model(self.model, pixel_values, pixel_mask, with_auxiliary_outputs=is_training)
        image_sizes = torch.tensor(list(pixels.shape[2:]), device=pixels.device).expand(pixels.shape[0], 2)
        outputs = [QueryOutputs(self._select_logits(output.logits), output.boxes) for output in outputs]
        return QueryFeatures(image_sizes, embeddings, outputs)

    def extract_features(self, images: Images) -> QueryFeatures:
        """Run the complete model, once per image size, because padding would change an image's result."""
        unpadded_images = list(images)
        groups = self.group_by_padded_size(unpadded_images)
        batches = [torch.stack([to_float_image(unpadded_images[index]) for index in group]) for group in groups]
        features = [self.extract_unpadded_features(pixels) for pixels in batches]
        return QueryFeatures.from_groups(features, [index for group in groups for index in group])

    def _get_query_regions(self, features: QueryFeatures) -> Regions:
        """Return one region per query. Sigmoid logits get a background logit of 0, so that a softmax is similar."""
        output = features.outputs[0]
        logits = output.logits if self.config.score_type == "softmax" else F.pad(output.logits, (0, 1))
        boxes = box_convert(output.boxes, "cxcywh", "xyxy") * to_box_extents(features.image_sizes)
        class_boxes = boxes[:, :, None].expand(-1, -1, self.config.num_labels, -1)
        mask = torch.ones_like(logits[..., 0], dtype=torch.bool)
        deltas = boxes.new_zeros(()).expand_as(class_boxes)
        return Regions(boxes.detach(), features.embeddings, logits, deltas, class_boxes.detach(), mask)

    def propose(self, features: QueryFeatures, *, for_training: bool = False) -> Boxes:
        return Boxes.from_images(self._get_query_regions(features))

    def classify(self, features: QueryFeatures, boxes: BoxesLike) -> Regions:
        """Return the outputs of the query that overlaps each box best. Below `MIN_QUERY_IOU` the row is masked."""
        batch, queries = Boxes.from_images(boxes), self._get_query_regions(features)
        max_iou, query_indices = compute_max_iou(batch.boxes, queries)
        regions = queries.gather(query_indices)
        mask = batch.mask & (max_iou >= MIN_QUERY_IOU)
        deltas = torch.where(mask[..., None, None], encode_boxes(batch.boxes[:, :, None], regions.class_boxes), 0)
        return replace(regions, boxes=batch.boxes, deltas=deltas, mask=mask)

    def select(self, features: QueryFeatures, regions: Regions | Sequence[Regions]) -> Detections:
        config = self.config
        max_count = config.processor.get_max_detections(features.embeddings.shape[1])
        return select_detections(Regions.from_images(regions), config.score_type, config.score_threshold, max_count)

    @torch.no_grad()
    def predict_batch(
        self,
        features: QueryFeatures,
        *,
        score_threshold: float | None = None,
        for_pseudo_labels: bool = False,
        max_cap_scale: int = 1,
    ) -> Prediction:
        config, query_count = self.config, features.embeddings.shape[1]
        score_threshold = config.score_threshold if score_threshold is None else score_threshold
        max_count = query_count if for_pseudo_labels else config.processor.get_max_detections(query_count)
        regions = self._get_query_regions(features)
        detections = select_detections(regions, config.score_type, score_threshold, max_count)
        # The query count is part of the architecture, so there is no cap that a user could raise.
        is_truncated = torch.zeros_like(detections.mask[:, 0])
        return Prediction(features, regions, replace(detections, is_truncated=is_truncated))

    def detection_losses(
        self, features: QueryFeatures, proposals: BoxesLike, targets: TargetsLike, extra_boxes: BoxesLike | None = None
    ) -> tuple[Losses, Regions]:
        """Return the set losses, and the outputs for `extra_boxes`.

        A query whose row in `proposals` is masked does not learn the background.
        """
        batch, queries = Targets.from_images(targets), self.propose(features)
        batch = replace(batch, boxes=batch.boxes / to_box_extents(features.image_sizes))
        proposal_batch = Boxes.from_images(proposals)
        is_same_box = (queries.boxes[:, :, None] == proposal_batch.boxes[:, None]).all(dim=3)
        background_mask = ~(is_same_box & ~proposal_batch.mask[:, None]).any(dim=2)

        final_output, *auxiliary_outputs = features.outputs
        score_type = self.config.score_type
        with disable_autocast(batch.boxes):
            losses = compute_set_losses(final_output, batch, score_type, background_mask)
            if auxiliary_outputs:
                layer_losses = [compute_set_losses(output, batch, score_type) for output in auxiliary_outputs]
                losses["set_auxiliary"] = torch.stack([loss for terms in layer_losses for loss in terms.values()]).sum(
                    0
                )
        if extra_boxes is None:
            extra_boxes = queries.map_rows(lambda values: values[:, :0])
        return losses, self.classify(features, extra_boxes)

"""Faster R-CNN as a transformers model and a `Detector`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from hf_sfod.box_ops import decode_boxes, to_box_extents
from hf_sfod.models.detector import (
    CAP_GROWTH_FACTOR,
    MAX_CAP_SCALE,
    BoxesLike,
    Images,
    Losses,
    Prediction,
    RoiDetector,
    TargetsLike,
    accept_feature_list,
    merge_background_logits,
)
from hf_sfod.models.faster_rcnn.anchors import get_anchors
from hf_sfod.models.faster_rcnn.backbone import Backbone
from hf_sfod.models.faster_rcnn.configuration import FasterRcnnConfig
from hf_sfod.models.faster_rcnn.features import ImageFeatures, Level
from hf_sfod.models.faster_rcnn.image_processing import FasterRcnnImageProcessor
from hf_sfod.models.faster_rcnn.postprocessing import Caps, select_detections
from hf_sfod.models.faster_rcnn.remote_code import InstalledCode
from hf_sfod.models.faster_rcnn.roi_heads import MlpHead, Res5Head, pool_regions
from hf_sfod.models.faster_rcnn.roi_losses import compute_box_losses, compute_roi_losses, sample_regions
from hf_sfod.models.faster_rcnn.rpn import RegionProposalNetwork
from hf_sfod.structures import Boxes, Detections, ImageBatch, PaddedRows, Regions, Targets, pad_rows
from hf_sfod.utils.random_keys import derive_seeds, draw_seeds
from hf_sfod.utils.static_shapes import is_static, skips_masked_rows, static_shapes
from hf_sfod.utils.tensors import get_constant

RPN_SAMPLING_STREAM, ROI_SAMPLING_STREAM = range(2)
# Per image, on an accelerator. It bounds the memory of inference on a dense image.
MAX_REGIONS_PER_PASS = 1024


@dataclass
class FasterRcnnOutput(ModelOutput):
    """Detections, padded with score 0 to at least `config.max_detections`, and the loss if labels were given.

    Args:
        scores: `(batch_size, detection_count)`.
        class_labels: `(batch_size, detection_count)`.
        boxes: `(batch_size, detection_count, 4)` as x1, y1, x2, y2, from 0 to 1 across each unpadded image.
    """

    loss: Tensor | None = None
    scores: Tensor | None = None
    class_labels: Tensor | None = None
    boxes: Tensor | None = None


def _get_sampling_seeds(targets: Targets, stream: int) -> Tensor:
    seeds = draw_seeds(len(targets), targets.boxes.device) if targets.seeds is None else targets.seeds
    return derive_seeds(seeds, stream)


def _convert_labels(labels: Sequence[Any], image_sizes: Tensor) -> Targets:
    """Turn transformers' `labels` into targets in pixels."""
    boxes = pad_rows(pad_sequence([label["boxes"].reshape(-1, 4) for label in labels], batch_first=True), 1)
    class_labels = pad_rows(pad_sequence([label["class_labels"] for label in labels], True, -1) + 1, 1) - 1
    boxes = box_convert(boxes.float(), "cxcywh", "xyxy") * to_box_extents(image_sizes)
    return Targets(boxes, class_labels.long().clamp(min=0), mask=class_labels >= 0)


class FasterRcnnForObjectDetection(InstalledCode, RoiDetector, PreTrainedModel):
    """Faster R-CNN on a timm backbone. `forward` follows transformers' conventions; `Detector` describes the stages."""

    config_class = FasterRcnnConfig
    base_model_prefix = "faster_rcnn"
    main_input_name = "pixel_values"
    accepts_loss_kwargs = False  # the loss is a mean over images, which `Trainer` must scale when it accumulates

    def __init__(self, config: FasterRcnnConfig) -> None:
        super().__init__(config)
        self.backbone = Backbone(config)
        self.rpn = RegionProposalNetwork(config, self.backbone.channels)
        self.head = Res5Head(config) if config.head == "res5" else MlpHead(config, self.backbone.channels)
        self.classifier = nn.Linear(self.head.width, config.num_labels + config.dropped_class_count + 1)
        self.regressor = nn.Linear(self.head.width, config.num_labels * 4)
        for norm in self.get_batch_norms():
            norm.eps = norm.eps if config.batch_norm_eps is None else config.batch_norm_eps
        self.post_init()  # type: ignore[operator]
        self.reset_frozen_layers()

    @torch.no_grad()
    def _init_weights(self, module: Any) -> None:
        if not isinstance(module, nn.Conv2d | nn.Linear):
            super()._init_weights(module)
            return
        if module is self.regressor:
            init.normal_(module.weight, std=0.001)
        elif module is self.classifier or module in self.rpn.modules():
            init.normal_(module.weight, std=0.01)
        else:
            init.kaiming_uniform_(module.weight, a=1)
        if module.bias is not None:
            init.zeros_(module.bias)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        result = super().from_pretrained(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        model.reset_frozen_layers()
        return result

    def reset_frozen_layers(self) -> None:
        """Freeze exactly the layers that the config names. Loading loses `requires_grad`."""
        self.requires_grad_(True)
        self.live_batch_norm = self.config.live_batch_norm
        self.backbone.freeze_up_to(self.config.frozen_stride)
        if not self.live_batch_norm:
            self.freeze_batch_norm()

    def get_image_processor(self) -> FasterRcnnImageProcessor:
        return FasterRcnnImageProcessor.from_config(self.config)

    def write_files(self, directory: Path) -> None:
        state_dict = {name: tensor.contiguous() for name, tensor in self.state_dict().items()}
        self.save_pretrained(directory, state_dict=state_dict)  # type: ignore[operator]
        self.get_image_processor().save_pretrained(directory)

    @torch.no_grad()
    def select_classes(self, labels: Sequence[int]) -> None:
        """The classifier retains the rows of the dropped classes, so that the softmax is unchanged."""
        config, class_names = self.config, self.config.class_names
        other_rows = [row for row in range(self.classifier.out_features) if row not in labels]
        for parameter in self.classifier.parameters():
            parameter.data = parameter[[*labels, *other_rows]]
        for parameter in self.regressor.parameters():
            parameter.data = parameter.unflatten(0, (-1, 4))[list(labels)].flatten(0, 1)
        self.regressor.out_features = 4 * len(labels)
        config.dropped_class_count = len(other_rows) - 1
        config.id2label = {index: class_names[label] for index, label in enumerate(labels)}
        config.label2id = {name: index for index, name in config.id2label.items()}

    def compute_padded_size(self, height: int, width: int) -> tuple[int, int]:
        multiple = self.config.pad_multiple
        return (height + multiple - 1) // multiple * multiple, (width + multiple - 1) // multiple * multiple

    def normalize_images(self, images: ImageBatch) -> Tensor:
        """Return the backbone's input: normalized, channels-last, and zero on the padding."""
        config, pixels = self.config, images.pixel_values
        scale = 255 if pixels.dtype == torch.uint8 else 1
        pixels = (pixels.flip(1) if config.pixel_order == "bgr" else pixels).float()
        mean = get_constant([value * scale for value in config.pixel_mean], pixels)[:, None, None]
        std = get_constant([value * scale for value in config.pixel_std], pixels)[:, None, None]
        pixels = torch.where(images.build_pixel_mask(), (pixels - mean) / std, 0)
        height, width = pixels.shape[2:]
        padded_height, padded_width = self.compute_padded_size(height, width)
        if config.pad_multiple > 1:
            pixels = F.pad(pixels, (0, padded_width - width, 0, padded_height - height))
        return pixels.to(self.classifier.weight.dtype).contiguous(memory_format=torch.channels_last)

    def extract_features(self, images: Images) -> Any:
        """Return `ImageFeatures` or, for a list of images whose padded sizes differ, a list with each one's.

        Padding would change an image's result. Only live BatchNorm, whose statistics need the batch, pads regardless.
        """
        shares_statistics = self.training and self.live_batch_norm
        if not isinstance(images, ImageBatch) and not shares_statistics and len(self.group_by_padded_size(images)) > 1:
            return [self.extract_features([image]) for image in images]
        batch = ImageBatch.from_images(images)
        pixels = self.normalize_images(batch)
        feature_maps = self.backbone(pixels)
        with torch.no_grad():
            objectness, anchor_deltas = self.rpn(feature_maps)

        levels, start = [], 0
        for feature_map, stride in zip(feature_maps, self.backbone.strides):
            height, width = feature_map.shape[2:]
            levels.append(Level(start, height, width, stride))
            start = start + height * width
        flat_maps = [feature_map.permute(0, 2, 3, 1).flatten(1, 2) for feature_map in feature_maps]
        flat_features = torch.cat(flat_maps, dim=1) if len(flat_maps) > 1 else flat_maps[0]
        pooling_features = self.head.project_features(flat_features)
        anchors = get_anchors(self.config, levels, pixels)
        return ImageFeatures(
            batch.image_sizes, levels, flat_features, pooling_features, anchors, objectness, anchor_deltas
        )

    @accept_feature_list
    def propose(self, features: ImageFeatures, *, for_training: bool = False) -> Boxes:
        config = self.config
        if for_training:
            return self.rpn.propose(features, config.train_proposals_before_nms, config.train_proposals)
        return self.rpn.propose(features, config.test_proposals_before_nms, config.test_proposals)

    @accept_feature_list
    def classify(self, features: ImageFeatures, boxes: BoxesLike) -> Regions:
        batch = Boxes.from_images(boxes)
        if torch.is_grad_enabled() or skips_masked_rows(batch.boxes) or torch.compiler.is_exporting():
            embeddings = self.head(features, batch)
        else:
            chunks = zip(batch.boxes.split(MAX_REGIONS_PER_PASS, dim=1), batch.mask.split(MAX_REGIONS_PER_PASS, dim=1))
            embeddings = torch.cat([self.head(features, Boxes(*chunk)) for chunk in chunks], dim=1)
        logits = self.classify_embeddings(embeddings).float()
        deltas = self.regressor(embeddings).float().unflatten(2, (self.config.num_labels, 4))
        class_boxes = decode_boxes(batch.boxes[:, :, None], deltas.detach(), self.config.roi_box_weights)
        return Regions(batch.boxes, embeddings.float(), logits, deltas, class_boxes, batch.mask)

    @accept_feature_list
    def select(self, features: ImageFeatures, regions: Regions | Sequence[Regions]) -> Detections:
        config, batch = self.config, Regions.from_images(regions)
        return select_detections(config, batch, features.image_sizes, config.score_threshold, config.max_detections)

    @torch.no_grad()
    def predict_batch(
        self,
        features: ImageFeatures,
        *,
        score_threshold: float | None = None,
        for_pseudo_labels: bool = False,
        max_cap_scale: int = 1,
    ) -> Prediction:
        """Repeat the stages with higher caps for each image that reaches one, so that a dense scene loses no object."""
        config = self.config
        score_threshold = config.score_threshold if score_threshold is None else score_threshold
        caps, scale = Caps.from_config(config), CAP_GROWTH_FACTOR
        regions, detections = self.predict_with_caps(features, caps, score_threshold)
        is_static_mode = is_static(features.objectness)
        while scale <= (min(max_cap_scale, MAX_CAP_SCALE) if is_static_mode else MAX_CAP_SCALE):
            is_truncated = detections.is_truncated
            if not is_static_mode and not is_truncated.any():
                break
            previous_caps, caps = caps, Caps.from_config(config, scale, for_pseudo_labels)
            if caps == previous_caps:
                break
            if is_static_mode:
                dense_regions, dense_detections = self.predict_with_caps(features, caps, score_threshold)
                regions = regions.merge(dense_regions, is_truncated)
                detections = detections.merge(dense_detections, is_truncated)
            else:
                results = [(image_regions, detections[index]) for index, image_regions in enumerate(regions)]
                for index in is_truncated.nonzero()[:, 0].tolist():
                    dense_regions, dense_detections = self.predict_with_caps(features[index], caps, score_threshold)
                    results[index] = dense_regions[0], dense_detections[0]
                regions = Regions.from_images([image_regions for image_regions, _ in results])
                detections = Detections.from_images([image_detections for _, image_detections in results])
            scale *= CAP_GROWTH_FACTOR
        return Prediction(features, regions, detections)

    def predict_with_caps(
        self, features: ImageFeatures, caps: Caps, score_threshold: float
    ) -> tuple[Regions, Detections]:
        """Run the stages once, with `caps`."""
        proposals = self.rpn.propose(features, caps.max_proposals_before_nms, caps.max_proposals)
        regions = self.classify(features, proposals)
        detections = select_detections(self.config, regions, features.image_sizes, score_threshold, caps.max_detections)
        return regions, replace(detections, is_truncated=caps.find_truncated_images(detections))

    @accept_feature_list
    def compute_proposal_losses(self, features: ImageFeatures, targets: TargetsLike) -> Losses:
        batch = Targets.from_images(targets)
        # The IoU with every anchor is large, so padding is dropped wherever shapes may depend on the data.
        batch = batch if is_static(batch.boxes) else batch.compact()
        return self.rpn.compute_losses(features, batch, _get_sampling_seeds(batch, RPN_SAMPLING_STREAM))

    @accept_feature_list
    def detection_losses(
        self, features: ImageFeatures, proposals: BoxesLike, targets: TargetsLike, extra_boxes: BoxesLike | None = None
    ) -> tuple[Losses, Regions]:
        """Return the RPN's and the RoI head's four losses, and the head's outputs for `extra_boxes`."""
        targets = Targets.from_images(targets)
        rpn_losses = self.compute_proposal_losses(features, targets)
        seeds = _get_sampling_seeds(targets, ROI_SAMPLING_STREAM)
        sample = sample_regions(self.config, Boxes.from_images(proposals), targets, seeds)
        boxes = sample.boxes.concatenate(Boxes.from_images(extra_boxes)) if extra_boxes else sample.boxes
        regions = self.classify(features, boxes)

        sampled_count = sample.positive_mask.shape[1]
        sampled_regions = regions.map_rows(lambda values: values[:, :sampled_count])
        extra_regions = regions.map_rows(lambda values: values[:, sampled_count:])
        return rpn_losses | compute_roi_losses(self.config, sampled_regions, sample, targets), extra_regions

    def run_batch_norms(self, images: Images) -> None:
        features = self.extract_features(images)
        if self.config.head_convs:
            self.classify(features, self.propose(features))

    @property
    def embedding_size(self) -> int:
        return self.head.width

    def classify_embeddings(self, embeddings: Tensor) -> Tensor:
        return merge_background_logits(self.classifier(embeddings), self.config.num_labels)

    def pool_features(self, features: ImageFeatures, boxes: PaddedRows) -> Tensor:
        pooled = pool_regions(self.config, features, features.flat_features, boxes.boxes)
        return pooled.reshape(*boxes.mask.shape, -1)

    def compute_box_losses(self, regions: Regions, labels: Tensor, target_boxes: Tensor) -> Tensor:
        return compute_box_losses(self.config, regions, labels, target_boxes)

    def forward(
        self,
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        labels: Sequence[Any] | None = None,
        return_dict: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> FasterRcnnOutput | tuple[Tensor, ...]:
        """Detect, and compute the loss if there are labels. In training mode, labels replace the detections.

        Args:
            pixel_values: `(batch_size, 3, height, width)`, RGB from 0 to 1, padded at the right and the bottom.
            pixel_mask: `(batch_size, height, width)`, 1 on the image and 0 on its padding.
            labels: per image, `class_labels` and `boxes`, as center x, center y, width and height from 0 to 1
                across the unpadded image.
            return_dict: False returns a tuple.
            output_attentions, output_hidden_states: must not be true, as the model returns neither.
        """
        if output_attentions or output_hidden_states:
            raise ValueError("Faster R-CNN returns no attentions or hidden states. Call `extract_features` instead.")
        if pixel_mask is None:
            pixel_mask = torch.ones_like(pixel_values[:, 0], dtype=torch.bool)
        image_sizes = torch.stack([pixel_mask[:, :, 0].sum(dim=1), pixel_mask[:, 0].sum(dim=1)], dim=1).long()
        batch = ImageBatch(pixel_values, image_sizes)

        output = FasterRcnnOutput()
        is_training_step = self.training and labels is not None
        if labels is not None:
            targets = _convert_labels(labels, image_sizes)
            if is_static(pixel_values):
                losses = self.supervised_losses(self.extract_features(batch), targets)
            elif is_training_step and pixel_values.device.type != "cpu":
                with static_shapes():
                    losses = self.supervised_losses(self.extract_features(batch), targets)
            else:
                losses = self.supervised_losses(self.extract_features(list(batch)), targets)
            output = FasterRcnnOutput(loss=torch.stack(list(losses.values())).sum(dim=0).mean())
        if not is_training_step:
            detections = self.detect(batch if is_static(pixel_values) else list(batch)).pad(self.config.max_detections)
            boxes = detections.boxes / to_box_extents(image_sizes)
            output = FasterRcnnOutput(output.loss, detections.scores, detections.labels, boxes)
        return output.to_tuple() if return_dict is False else output

"""The Faster R-CNN configuration. The defaults describe the ResNet-50 C4 of the LPLD paper, with timm's weights."""

from dataclasses import field
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hf_sfod.errors import InputError
from hf_sfod.models.faster_rcnn import remote_code

FORMAT_VERSION = 1


def _create_list_field(*values: Any) -> Any:
    return field(default_factory=lambda: list(values))


class FasterRcnnConfig(remote_code.InstalledCode, PreTrainedConfig):
    """The architecture, and the conventions in which Detectron2, torchvision and timm differ.

    The field names are the keys of `config.json`.
    """

    model_type = "hf_sfod_faster_rcnn"

    format_version: int = FORMAT_VERSION
    architecture: str = "resnet50-c4"
    # The library whose checkpoint this model was converted from, if any.
    converted_from: str | None = None

    # Input. `pixel_mean` and `pixel_std` are on a 0-1 scale, in the channel order of `pixel_order`.
    image_size: int = 600  # the length of the shorter side after resizing
    max_image_size: int = 1333  # the upper limit on the longer side
    resize: str = "pillow"  # antialiased, sizes rounded; or "torchvision": not antialiased, sizes truncated
    pixel_order: str = "rgb"
    pixel_mean: list[float] = _create_list_field(0.485, 0.456, 0.406)
    pixel_std: list[float] = _create_list_field(0.229, 0.224, 0.225)
    pad_multiple: int = 1

    # Backbone
    timm_backbone: str = "resnet50"
    feature_strides: list[int] = _create_list_field(16)  # of the feature maps that RoIAlign pools from
    stride_in_1x1: bool = False  # MSRA's bottleneck: the first 1×1 convolution has the stride, instead of the 3×3
    frozen_stride: int = 4  # layers up to the feature map of this stride are not trained
    batch_norm_eps: float | None = None  # None uses the default of each layer
    live_batch_norm: bool = False  # whether supervised training updates BatchNorm; adaptation never does
    source_statistics: bool = False  # whether the running statistics come from the source domain instead of ImageNet
    fpn_channels: int | None = None
    fpn_batch_norm: bool = False
    # MobileNet blocks, such as "blocks.5.0", whose outputs are the FPN's inputs. All have the stride
    # `feature_strides[0]`, and RoIAlign pools from the first. If empty, the inputs are the last map of each stride.
    fpn_input_blocks: list[str] = _create_list_field()

    # Anchors: sizes per level. Within a level, sizes are the outer loop and height/width ratios the inner.
    anchor_sizes: list[list[float]] = _create_list_field([128, 256, 512])
    anchor_ratios: list[float] = _create_list_field(0.5, 1.0, 2.0)
    round_anchors: bool = False  # as in torchvision: integer coordinates, with a stride of padded size // map size

    # Region proposal network. The proposal counts before NMS are per level.
    rpn_convs: int = 1
    rpn_negative_iou: float = 0.3
    rpn_positive_iou: float = 0.7
    rpn_samples: int = 256
    rpn_positive_fraction: float = 0.5
    rpn_smooth_l1_beta: float = 0.0
    rpn_nms_iou: float = 0.7
    rpn_score_threshold: float = 0.0  # proposals with a lower objectness probability are discarded
    min_proposal_size: float = 0.0
    train_proposals_before_nms: int = 12000
    train_proposals: int = 2000
    test_proposals_before_nms: int = 6000
    test_proposals: int = 300

    # RoI head: the backbone's last stage ("res5"), or optional convolutions and then linear layers ("mlp").
    head: str = "res5"
    head_input_channels: int | None = None  # the output channels of an optional 1×1 convolution before RoIAlign
    head_convs: int = 0
    head_widths: list[int] = _create_list_field()
    roi_size: int = 14
    roi_sampling_ratio: int = 0
    roi_aligned: bool = True
    roi_positive_iou: float = 0.5
    roi_samples: int = 512
    roi_positive_fraction: float = 0.25
    roi_box_weights: list[float] = _create_list_field(10.0, 10.0, 5.0, 5.0)
    roi_smooth_l1_beta: float = 0.0

    # Detections
    score_threshold: float = 0.05
    nms_iou: float = 0.5
    min_detection_size: float = 0.0
    max_detections: int = 100
    # Classifier rows between the classes and the background, whose probability counts as background.
    dropped_class_count: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.format_version > FORMAT_VERSION:
            raise InputError(
                f"config.json has format_version {self.format_version}, from a newer hf_sfod. Upgrade hf_sfod."
            )
        if self.head == "res5" and self.live_batch_norm:
            raise InputError("the res5 head needs frozen BatchNorm. Set live_batch_norm to false.")
        self.label2id = {name: index for index, name in self.id2label.items()}

    @property
    def class_names(self) -> list[str]:
        return [self.id2label[index] for index in range(self.num_labels)]

    @property
    def score_type(self) -> str:
        return "softmax"

    @property
    def has_roi_head(self) -> bool:
        return True

    @property
    def min_training_size(self) -> int:
        return self.image_size

    def set_image_size(self, image_size: int) -> None:
        """Set `image_size`, and scale `max_image_size` by the same factor."""
        self.max_image_size = round(self.max_image_size * image_size / self.image_size)
        self.image_size = image_size

    def save_pretrained(self, save_directory: str | Path, **kwargs: Any) -> None:
        self.auto_map = dict(remote_code.AUTO_MAP)
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        remote_code.write_module(save_directory)
        super().save_pretrained(save_directory, **kwargs)

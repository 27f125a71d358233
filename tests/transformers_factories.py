"""Tiny random detectors of every supported transformers family, with their image processors."""

import torch
import transformers
from model_factories import make_images
from transformers import AutoConfig, AutoModelForObjectDetection

from hf_sfod import TransformersDetector
from hf_sfod.data.scenes import CLASSES
from hf_sfod.models.batch_norm import estimate_statistics
from hf_sfod.models.transformers_detector.class_heads import get_class_head
from hf_sfod.models.transformers_detector.configuration import DEFAULT_PROCESSOR_CLASSES

IMAGE_SIZE = 64
QUERY_COUNT = 12
STAGES = ["stage2", "stage3", "stage4"]
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "layer_type": "basic"}
HGNET = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 8, 16],
    "stage_mid_channels": [4, 4, 4, 4],
    "stage_out_channels": [8, 8, 16, 16],
    "hidden_sizes": [8, 8, 16, 16],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [1, 1, 1, 1],
    "out_features": STAGES,
}
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": IMAGE_SIZE}
DECODER = {"decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": QUERY_COUNT, "auxiliary_loss": True}
ENCODER_DECODER = {
    **DECODER,
    "encoder_layers": 1,
    "encoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
DETR = {**ENCODER_DECODER, "backbone_config": {"model_type": "resnet", **RESNET, "out_features": ["stage4"]}}
RT_DETR = {
    **ENCODER_DECODER,
    "backbone_config": {"model_type": "rt_detr_resnet", **RESNET, "out_features": STAGES},
    "d_model": 32,
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [8, 16, 16],
    "decoder_in_channels": [32, 32, 32],
    "hidden_expansion": 0.25,
    "anchor_image_size": [IMAGE_SIZE, IMAGE_SIZE],
}
D_FINE = {**RT_DETR, "backbone_config": HGNET, "depth_mult": 0.34, "max_num_bins": 8, "lqe_hidden_dim": 8}
LW_DETR = {
    **DECODER,
    "d_model": 32,
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 2,
    "group_detr": 2,
    "c2f_num_blocks": 1,
}
SETTINGS = {
    "detr": {**DETR, "d_model": 32},
    "conditional_detr": {**DETR, "d_model": 32},
    "dab-detr": {**DETR, "hidden_size": 32},
    "deformable_detr": {**DETR, "d_model": 32, "num_feature_levels": 1},
    "table-transformer": {**DETR, "d_model": 32},
    "rt_detr": RT_DETR,
    "rt_detr_v2": RT_DETR,
    "d_fine": D_FINE,
    "deimv2": D_FINE,
    "lw_detr": {
        **LW_DETR,
        "projector_scale_factors": [1.0],
        "backbone_config": {
            "model_type": "lw_detr_vit",
            **VIT,
            "pretrain_image_size": IMAGE_SIZE,
            "num_windows": 4,
            "window_block_indices": [0],
            "out_indices": [1, 2],
        },
    },
    "rf_detr": {
        **LW_DETR,
        "backbone_config": {"model_type": "rf_detr_dinov2", **VIT, "num_windows": 2, "out_indices": [1, 2]},
    },
    "yolos": {**VIT, "image_size": [64, 128], "intermediate_size": 16, "num_detection_tokens": QUERY_COUNT},
}
SQUARE_INPUT_TYPES = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2", "lw_detr", "rf_detr")


def build_processor(model_type, **options):
    size = {"shortest_edge": IMAGE_SIZE, "longest_edge": 128}
    if model_type in SQUARE_INPUT_TYPES:
        size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    return getattr(transformers, DEFAULT_PROCESSOR_CLASSES[model_type])(**{"size": size, **options})


@torch.no_grad()
def build_transformers_model(model_type, class_names=CLASSES, **settings):
    """Return a random model whose queries have distinct boxes, and scores from low to high."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, id2label=dict(enumerate(class_names)), **SETTINGS[model_type] | settings)
    model = AutoModelForObjectDetection.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("detection_tokens", "embeddings.weight")):
            parameter.normal_()
        elif parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    # With its initial statistics, BatchNorm would let the activations vanish.
    detector = TransformersDetector(model, build_processor(model_type))
    if detector.config.source_statistics:
        estimate_statistics(detector, [make_images(*[(IMAGE_SIZE, IMAGE_SIZE)] * 4)])
    head = get_class_head(model)
    head.weight *= 2
    head.bias.zero_()
    head.bias[0] = 3  # confident detections of the first class, which the health checks require
    return model


def save_transformers_model(model_type, directory, **settings):
    build_transformers_model(model_type, **settings).save_pretrained(directory)
    build_processor(model_type).save_pretrained(directory)
    return directory


def assert_same_detections(actual, expected, tolerance=1e-4):
    """Compare two tuples of boxes, scores and labels, in any order. Boxes may differ by 100 times `tolerance`."""
    actual_rows, expected_rows = (
        torch.column_stack([torch.as_tensor(boxes) / 100, torch.as_tensor(scores), torch.as_tensor(labels)])
        for boxes, scores, labels in (actual, expected)
    )
    assert len(actual_rows) == len(expected_rows) > 0
    distances = torch.cdist(actual_rows.double(), expected_rows.double(), p=torch.inf)
    assert max(distances.amin(dim=0).max(), distances.amin(dim=1).max()) < tolerance

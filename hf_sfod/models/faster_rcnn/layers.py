"""Faster forms of standard layers, with the same results up to rounding."""

import torch.nn.functional as F
from torch import Tensor, nn

from hf_sfod.models.faster_rcnn.winograd import convolve_winograd, is_winograd_faster, transform_weight
from hf_sfod.utils.static_shapes import skips_masked_rows

ROW_BLOCK = 32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for `(..., features)`.

    On a CPU it runs as a 1×1 convolution: oneDNN uses every x86 processor fully, and MKL's matrix product does not.
    Rows are padded to a multiple of `ROW_BLOCK`, because oneDNN compiles a kernel per shape.
    """
    if not skips_masked_rows(inputs) or inputs.shape[:-1].numel() < ROW_BLOCK:
        return F.linear(inputs, weight, bias)
    rows = inputs.flatten(0, -2)
    row_count, padding = len(rows), -len(rows) % ROW_BLOCK
    padded_rows = F.pad(rows, (0, 0, 0, padding)) if padding else rows
    # With one thread, PyTorch selects oneDNN only for batches of 16 or more.
    feature_maps = padded_rows.reshape(16, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)
    outputs = F.conv2d(feature_maps, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(-1, len(weight))
    return (outputs[:row_count] if padding else outputs).unflatten(0, inputs.shape[:-1])


def fuse_conv_bn(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals `conv`, which has no bias, and the frozen `norm`."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


class FusedConv:
    """A convolution, an optional BatchNorm that is fused into it if frozen, a shortcut and a ReLU.

    Create one per forward pass. The parameters must stay separate, or SGD's updates would change, and a cached fusion
    would be stale after an EMA update.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None) -> None:
        self.conv = conv
        self.live_norm = norm if norm is not None and norm.training else None
        self.weight, self.bias = (conv.weight, conv.bias) if norm is None or norm.training else fuse_conv_bn(conv, norm)
        self.winograd_weight: Tensor | None = None

    def __call__(self, feature_map: Tensor, *, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        conv = self.conv
        if is_winograd_faster(conv, feature_map):
            if self.winograd_weight is None:
                self.winograd_weight = transform_weight(self.weight)
            output = convolve_winograd(feature_map, self.winograd_weight, self.bias)
        else:
            output = F.conv2d(
                feature_map, self.weight, self.bias, conv.stride, conv.padding, conv.dilation, conv.groups
            )
        if self.live_norm is not None:
            output = self.live_norm(output)
        if shortcut is not None:
            output += shortcut
        return output.relu_() if relu else output


class ConvNorm(nn.Module):
    """A convolution that preserves the feature map's size, with a bias or with BatchNorm."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, batch_norm: bool, relu: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=not batch_norm)
        self.norm = nn.BatchNorm2d(out_channels) if batch_norm else None
        self.relu = relu

    def forward(self, feature_map: Tensor) -> Tensor:
        return FusedConv(self.conv, self.norm)(feature_map, relu=self.relu)

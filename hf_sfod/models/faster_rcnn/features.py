"""What Faster R-CNN computes once per batch, before it has any box."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from hf_sfod.structures import ImageSequence


class Level(NamedTuple):
    """The location of one feature map in the flat features, which hold all levels' positions in row-major order."""

    start: int
    height: int
    width: int
    stride: int


@dataclass
class ImageFeatures(ImageSequence):
    """The backbone's and the RPN's outputs for a batch. Indexing gives one image as a batch of one."""

    image_sizes: Tensor  # (batch_size, 2), height and width without padding
    levels: list[Level]
    flat_features: Tensor  # (batch_size, position_count, channels)
    pooling_features: list[Tensor]  # the head's projections of `flat_features`, from which it pools
    anchors: Tensor  # (anchor_count, 4)
    objectness: Tensor  # (batch_size, anchor_count), without gradient
    anchor_deltas: Tensor  # (batch_size, anchor_count, 4), without gradient

    def __len__(self) -> int:
        return self.image_sizes.shape[0]

    def __getitem__(self, index: int | slice) -> ImageFeatures:
        if isinstance(index, int):
            index = range(len(self))[index]
            index = slice(index, index + 1)
        return replace(
            self,
            image_sizes=self.image_sizes[index],
            flat_features=self.flat_features[index],
            pooling_features=[projection[index] for projection in self.pooling_features],
            objectness=self.objectness[index],
            anchor_deltas=self.anchor_deltas[index],
        )

"""Pads decoded images into micro-batches of one size bucket each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import torch
from torch import Tensor

from hf_sfod.structures import ImageBatch, Targets

# Labels are padded to this times a power of two, so that a compiled step sees few shapes.
MIN_TARGET_CAPACITY = 64
Size = tuple[int, int]


@dataclass
class Example:
    pixels: Tensor  # (3, height, width)
    seed: int
    row_index: int
    targets: Targets | None = None  # None in adaptation


@dataclass
class MicroBatch:
    """The images of one forward pass."""

    images: ImageBatch
    ground_truth: Targets | None


@dataclass
class Batch:
    """The images of one optimizer step."""

    global_size: int  # the image count over all processes
    ends_epoch: bool
    micro_batches: list[MicroBatch] = field(default_factory=list)  # this process's shard
    read_errors: list[str] = field(default_factory=list)  # one message per image that is missing from the shard

    def pin_memory(self) -> Batch:
        micro_batches = [
            MicroBatch(part.images.pin_memory(), None if part.ground_truth is None else part.ground_truth.pin_memory())
            for part in self.micro_batches
        ]
        return replace(self, micro_batches=micro_batches)


def collate_examples(examples: Sequence[Example], size: Size | None = None) -> MicroBatch:
    """Pad `examples` to `size`, by default their largest height and width."""
    images = ImageBatch.from_images([example.pixels for example in examples], size)
    images.seeds = torch.tensor([example.seed for example in examples])
    images.row_indices = torch.tensor([example.row_index for example in examples])
    targets = [example.targets for example in examples if example.targets is not None]
    if not targets:
        return MicroBatch(images, None)
    capacity = MIN_TARGET_CAPACITY
    while capacity < max(map(len, targets)):
        capacity *= 2
    return MicroBatch(images, Targets.from_images(targets, capacity))


@dataclass
class Collator:
    """Splits one process's examples into micro-batches.

    Args:
        compute_bucket: the padded size of an image. It depends on no other image, and so neither do the losses.
        mixes_buckets: pad a micro-batch to its largest bucket, because live BatchNorm needs all its images in one pass.
    """

    micro_batch_size: int
    compute_bucket: Callable[[int, int], Size]
    mixes_buckets: bool = False

    def __call__(self, examples: Sequence[Example]) -> list[MicroBatch]:
        groups: dict[Size | None, list[tuple[Example, Size]]] = defaultdict(list)
        for example in examples:
            bucket = self.compute_bucket(*example.pixels.shape[1:])
            groups[None if self.mixes_buckets else bucket].append((example, bucket))
        micro_batches = []
        for group in groups.values():
            for chunk in batched(group, self.micro_batch_size):
                chunk_examples, buckets = zip(*chunk)
                size = max(height for height, _ in buckets), max(width for _, width in buckets)
                micro_batches.append(collate_examples(chunk_examples, size))
        return micro_batches

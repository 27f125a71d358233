"""Which rows each process trains on at each step. The order depends only on the seed, the epoch and the buckets."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, count, islice
from typing import NamedTuple

import numpy as np
from datasets import Dataset, IterableDataset

from hf_sfod.data.loading import Row
from hf_sfod.structures import UNKNOWN_ROW_INDEX

SHUFFLE_BUFFER_SIZE = 256
MAX_INTERLEAVED_SHARDS = 10


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class RowRequest(NamedTuple):
    row_index: int  # `UNKNOWN_ROW_INDEX` in a stream
    seed: int  # for this image's augmentation and sampling
    streamed_row: Row | None = None


class BatchRequest(NamedTuple):
    rows: tuple[RowRequest, ...]  # this process's shard
    global_size: int  # the image count over all processes; 0 if the dataset is empty
    ends_epoch: bool


def group_by_bucket(row_indices: Sequence[int], buckets: Sequence[Hashable], batch_size: int) -> list[int]:
    """Reorder `row_indices` into batches of one bucket each, followed by each bucket's remainder."""
    pending_rows: dict[Hashable, list[int]] = defaultdict(list)
    order = []
    for row_index in row_indices:
        pending_rows[buckets[row_index]].append(row_index)
        if len(pending_rows[buckets[row_index]]) == batch_size:
            order += pending_rows.pop(buckets[row_index])
    return order + [row_index for remainder in pending_rows.values() for row_index in remainder]


@dataclass
class BatchSampler:
    """Yields `BatchRequest`s indefinitely. The last batch of an epoch may be smaller.

    Args:
        first_epoch, offset: the epoch and the position within it at which to begin.
        buckets: each row's bucket, to make the batches homogeneous.
    """

    dataset: Dataset | IterableDataset
    seed: int
    global_batch_size: int = 1
    rank: int = 0
    world_size: int = 1
    first_epoch: int = 0
    offset: int = 0
    buckets: Sequence[Hashable] | None = None

    def iterate_rows(self, epoch: int, offset: int = 0) -> Iterator[RowRequest]:
        """Yield the rows in the shuffled order of `epoch`, from position `offset`."""
        if isinstance(self.dataset, IterableDataset):
            # `datasets` sleeps for seconds after it interleaves shards, which a single shard does not need.
            shuffled_dataset = self.dataset.shuffle(
                seed=derive_seed(self.seed, epoch),
                buffer_size=SHUFFLE_BUFFER_SIZE,
                max_buffer_input_shards=min(self.dataset.num_shards, MAX_INTERLEAVED_SHARDS),
            )
            for position, row in islice(enumerate(shuffled_dataset), offset, None):
                yield RowRequest(UNKNOWN_ROW_INDEX, derive_seed(self.seed, epoch, position), row)
            return
        row_indices = np.random.default_rng([self.seed, epoch]).permutation(len(self.dataset)).tolist()
        if self.buckets is not None:
            row_indices = group_by_bucket(row_indices, self.buckets, self.global_batch_size)
        for row_index in row_indices[offset:]:
            yield RowRequest(row_index, derive_seed(self.seed, epoch, row_index))

    def __iter__(self) -> Iterator[BatchRequest]:
        for epoch in count(self.first_epoch):
            offset = self.offset if epoch == self.first_epoch else 0
            row_groups = batched(self.iterate_rows(epoch, offset), self.global_batch_size)
            rows = next(row_groups, ())
            while True:
                next_rows = next(row_groups, ())
                yield BatchRequest(rows[self.rank :: self.world_size], len(rows), ends_epoch=not next_rows)
                if not (rows := next_rows):
                    break

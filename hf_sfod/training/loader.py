"""Decodes the training batches of each process, ahead of the steps."""

import math
import signal
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader

from hf_sfod.data.images import load_resized_image, read_image_size
from hf_sfod.data.loading import Row
from hf_sfod.errors import InputError
from hf_sfod.evaluation.references import to_reference, to_targets
from hf_sfod.models.detector import ImageProcessor
from hf_sfod.structures import ImageBatch
from hf_sfod.training.collate import Batch, Collator, Example, Size, collate_examples
from hf_sfod.training.sampler import BatchRequest, BatchSampler, RowRequest
from hf_sfod.utils.distributed import get_default_worker_count, prefetch

# Large enough for stable BatchNorm statistics, and small enough for any device that can train.
SAMPLE_BATCH_SIZE = 8
# On an accelerator, a dataset with more padded sizes than this is padded further, to fewer buckets.
MAX_EXACT_BUCKETS = 4
BUCKETS_PER_SHORT_SIDE, BUCKET_ALIGNMENT = 4, 32


def compute_coarse_bucket(image_size: int, height: int, width: int) -> Size:
    """Round each side up to `image_size` plus a multiple of about a quarter of it."""
    step = math.ceil(image_size / BUCKETS_PER_SHORT_SIDE / BUCKET_ALIGNMENT) * BUCKET_ALIGNMENT
    base = math.ceil(image_size / BUCKET_ALIGNMENT) * BUCKET_ALIGNMENT
    return base + math.ceil((height - base) / step) * step, base + math.ceil((width - base) / step) * step


def _ignore_signals(worker_id: int) -> None:
    """Leave a signal to the process group to the trainer, which saves a checkpoint and then stops the workers."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)


@dataclass
class _BatchDecoder:
    """The `DataLoader`'s dataset, which is indexed by requests."""

    loader: TrainingLoader
    collator: Collator

    def __getitem__(self, request: BatchRequest) -> Batch:
        results = [self.loader.load_example(row) for row in request.rows]
        examples = [result for result in results if isinstance(result, Example)]
        read_errors = [result for result in results if isinstance(result, str)]
        return Batch(request.global_size, request.ends_epoch, self.collator(examples), read_errors)


@dataclass
class TrainingLoader:
    """Shuffles, shards and decodes a dataset. It reads labels only if there is a `class_mapping`."""

    dataset: Dataset | IterableDataset
    processor: ImageProcessor
    seed: int
    class_mapping: Mapping[int, int] | None = None

    def sample_rows(self, max_count: int) -> Iterator[Row]:
        """Yield the first `max_count` rows of epoch 0."""
        return map(self._get_row, self._sample_requests(max_count))

    def sample_pixels(self, max_count: int, device: torch.device) -> Iterator[ImageBatch]:
        """Yield the readable images of `sample_rows` in batches."""
        results = prefetch(self.load_example, self._sample_requests(max_count), get_default_worker_count(device))
        for examples in batched((result for result in results if isinstance(result, Example)), SAMPLE_BATCH_SIZE):
            yield collate_examples(examples).images.to(device)

    def iterate_batches(
        self, sampler: BatchSampler, collator: Collator, device: torch.device, worker_count: int
    ) -> Generator[Batch]:
        """Yield the batches of `sampler`. For an accelerator, they are pinned and have few distinct shapes."""
        if device.type != "cpu":
            compute_bucket, buckets = self._select_buckets(collator.compute_bucket)
            sampler, collator = replace(sampler, buckets=buckets), replace(collator, compute_bucket=compute_bucket)
        decoder: Any = _BatchDecoder(self, collator)
        data_loader = DataLoader(
            decoder,
            batch_size=None,
            sampler=sampler,
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            worker_init_fn=_ignore_signals,
            # Any other start method would import the user's script and transformers again in each worker.
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
            generator=torch.Generator(),  # or the loader would draw from the global generator
        )
        batches: Any = iter(data_loader)
        try:
            for batch in batches:
                if not batch.global_size:
                    raise InputError("the dataset has no images. Check --split.")
                yield batch
        finally:
            # A traceback would keep the workers alive until exit, where they would ignore SIGTERM and block it.
            if worker_count:
                batches._shutdown_workers()

    def load_example(self, request: RowRequest) -> Example | str:
        """Return the decoded row, or the message that says why it is unreadable."""
        row = self._get_row(request)
        try:
            pixels, original_size = load_resized_image(row, self.processor.to_tensor)
        except InputError as error:
            return str(error)
        if self.class_mapping is None:
            return Example(pixels, request.seed, request.row_index)
        reference = to_reference(row["objects"], self.class_mapping)
        targets = to_targets(reference, reference["iscrowd"], original_size, pixels)
        return Example(pixels, request.seed, request.row_index, targets)

    def _sample_requests(self, max_count: int) -> Iterator[RowRequest]:
        return islice(BatchSampler(self.dataset, self.seed).iterate_rows(epoch=0), max_count)

    def _get_row(self, request: RowRequest) -> Row:
        return self.dataset[request.row_index] if request.streamed_row is None else request.streamed_row

    def _select_buckets(
        self, compute_exact_bucket: Callable[[int, int], Size]
    ) -> tuple[Callable[[int, int], Size], list[Size | None] | None]:
        """Return the bucket function and each row's bucket. A stream's sizes are not known in advance."""
        compute_bucket: Callable[[int, int], Size] = partial(compute_coarse_bucket, self.processor.image_size)
        if isinstance(self.dataset, IterableDataset):
            return compute_bucket, None
        sizes = [self._read_resized_size(row) for row in self.dataset.select_columns(["image"])]
        if len({compute_exact_bucket(*size) for size in sizes if size}) <= MAX_EXACT_BUCKETS:
            compute_bucket = compute_exact_bucket
        return compute_bucket, [compute_bucket(*size) if size else None for size in sizes]

    def _read_resized_size(self, row: Row) -> Size | None:
        try:
            return self.processor.resized_size(*read_image_size(row["image"]))
        except InputError:
            return None  # `load_example` reports it

"""Size buckets, worker processes, the fields of `Step` and the defaults on a GPU."""

import multiprocessing
from dataclasses import dataclass
from itertools import islice

import pytest
import runs
import torch
from model_factories import build_detector
from PIL import Image

import hf_sfod
from hf_sfod.training.collate import Collator
from hf_sfod.training.device_defaults import select_batch_size
from hf_sfod.training.loader import TrainingLoader, compute_coarse_bucket
from hf_sfod.training.sampler import BatchSampler, group_by_bucket

GIB = 2**30


@pytest.fixture(scope="module")
def mixed_size_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed_sizes")
    for index in range(12):
        size = (70 + 3 * index, 64) if index % 2 else (64, 70 + 3 * index)
        Image.effect_noise(size, 60).save(directory / f"{index:02}.png")
    return directory


def load_batches(directory, device, batch_count, worker_count=0, **sampler_options):
    dataset = hf_sfod.load_images(directory)
    loader = TrainingLoader(dataset, hf_sfod.FasterRcnnImageProcessor(64, 142), seed=0)
    sampler = BatchSampler(dataset, seed=0, global_batch_size=2, **sampler_options)
    batches = loader.iterate_batches(sampler, Collator(2, lambda *size: size), torch.device(device), worker_count)
    return [[part.images for part in batch.micro_batches] for batch in islice(batches, batch_count)]


def list_row_indices(batches):
    return [index for batch in batches for images in batch for index in images.row_indices.tolist()]


def test_group_by_bucket_keeps_the_order_within_each_bucket():
    assert group_by_bucket([4, 0, 3, 1, 2, 5], "aabbac", batch_size=2) == [4, 0, 3, 2, 1, 5]


@pytest.mark.parametrize(
    ("size", "expected"), [((600, 800), (608, 928)), ((900, 600), (928, 608)), ((402, 1333), (448, 1408))]
)
def test_coarse_bucket_matches_hand_computed_size(size, expected):
    assert compute_coarse_bucket(600, *size) == expected


def test_accelerator_batches_have_few_shapes_and_resume_at_any_offset(mixed_size_images):
    batches = load_batches(mixed_size_images, "meta", 6)
    assert sorted(list_row_indices(batches)) == list(range(12))
    assert len({images.pixel_values.shape[2:] for batch in batches for images in batch}) == 4
    assert sum(len(batch) == 1 for batch in batches) >= 4
    assert list_row_indices(load_batches(mixed_size_images, "meta", 4, offset=4)) == list_row_indices(batches[2:])


@pytest.mark.slow
def test_worker_processes_yield_the_same_batches(mixed_size_images):
    expected, actual = (load_batches(mixed_size_images, "cpu", 8, worker_count) for worker_count in (0, 2))
    for expected_batch, actual_batch in zip(expected, actual, strict=True):
        torch.testing.assert_close([vars(part) for part in actual_batch], [vars(part) for part in expected_batch])


@pytest.mark.slow
def test_workers_stop_after_an_exception(mixed_size_images, monkeypatch):
    monkeypatch.setattr(TrainingLoader, "load_example", lambda *_: 1 / 0)
    other_children = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError) as raised:
        load_batches(mixed_size_images, "cpu", 1, worker_count=2)
    assert raised.traceback and set(multiprocessing.active_children()) <= other_children


def test_step_exposes_its_number_epoch_and_row_indices(mixed_size_images, tmp_path):
    calls = []

    @dataclass
    class RecordingMethod(hf_sfod.MeanTeacher):
        def losses(self, step):
            calls.extend(
                (step.number, step.epoch, row, image.shape) for row, image in zip(step.row_indices, step.images)
            )
            return super().losses(step)

    runs.adapt(build_detector(), mixed_size_images, tmp_path, RecordingMethod(), per_device_train_batch_size=6)
    assert [call[:2] for call in calls] == [(0, 0)] * 6 + [(1, 0)] * 6 + [(2, 1)] * 6 + [(3, 1)] * 6
    assert all(max(shape) == 70 + 3 * row for _, _, row, shape in calls)


@pytest.mark.parametrize(
    ("memory_bytes", "is_half_precision", "training_image_count", "world_size", "expected"),
    [
        (80 * GIB, True, 20_000, 1, 8),
        (16 * GIB, True, 20_000, 1, 4),
        (16 * GIB, False, 20_000, 1, 1),
        (80 * GIB, True, 1_000, 1, 2),
        (80 * GIB, True, None, 8, 2),
    ],
)
def test_select_batch_size(memory_bytes, is_half_precision, training_image_count, world_size, expected):
    assert select_batch_size(memory_bytes, is_half_precision, 600, training_image_count, world_size) == expected

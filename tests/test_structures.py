"""Padded batches as sequences of their images."""

import torch
from model_factories import build_detector, make_detections, make_images

from hf_sfod.structures import Boxes, Detections, ImageBatch, Targets
from hf_sfod.utils.static_shapes import static_shapes

ROWS = [[0, 0, 5, 5, 0.9, 1], [1, 1, 6, 6, 0.4, 0], [2, 2, 7, 7, 0.6, 2]]


def test_detections_iterate_without_padding_and_filter_by_mask():
    batch = make_detections(ROWS, [], ROWS[:1])
    assert [len(image) for image in batch] == [3, 0, 1]
    assert [image.labels.tolist() for image in batch[batch.scores > 0.5]] == [[1, 2], [], [1]]
    assert batch[0][batch[0].scores > 0.5].labels.tolist() == [1, 2]
    assert [len(image) for image in batch[1:]] == [0, 1]


def test_compact_keeps_the_order_and_its_width_depends_on_the_mode():
    batch = make_detections(ROWS, [])
    batch = batch[batch.scores > 0.5]
    assert batch.compact().labels[0].tolist() == [1, 2]
    with static_shapes():
        assert batch.compact(3).mask.tolist() == [[True, True, False], [False] * 3]
        assert batch.compact(1)[0].labels.tolist() == [1]


def test_boxes_round_trip_through_a_list():
    per_image = [torch.rand(2, 4), torch.zeros(0, 4), torch.rand(5, 4)]
    torch.testing.assert_close(list(Boxes.from_images(per_image)), per_image)


def test_image_batch_round_trips_through_a_list():
    images = make_images((8, 12), (10, 6))
    batch = ImageBatch.from_images(images)
    assert batch.pixel_values.shape == (2, 3, 10, 12)
    assert batch.build_pixel_mask().sum(dim=(1, 2, 3)).tolist() == [96, 60]
    torch.testing.assert_close(list(batch), images)


def test_stages_accept_the_lists_of_version_0_1():
    model, images = build_detector(), make_images((64, 96), (64, 96))
    assert list(model.detect([])) == []
    features, detections = model.extract_features(images), model.detect(images)
    assert len(features + features) == len(images + ImageBatch.from_images(images)) == 4
    rebuilt = Detections(detections[1].boxes, detections[1].scores, detections[1].labels)
    assert torch.equal(Detections.from_images([detections[0], rebuilt]).mask, detections.mask)
    targets = [Targets(image.boxes, image.labels) for image in detections]
    losses, _ = model.detection_losses(list(features), list(model.propose(features)), targets, extra_boxes=[])
    assert losses["roi_class"].shape == (2,)

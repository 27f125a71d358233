from types import SimpleNamespace

import pytest
import torch
from model_factories import make_detections

from hf_sfod.methods.auto.fusion import View, detect_in_views, fuse_detections, select_views
from hf_sfod.structures import Detections


class BrightRegionDetector:
    """Detects the bounding box of the pixels above 0.5."""

    def round_image_length(self, length):
        return round(length / 8) * 8

    def detect(self, images, for_pseudo_labels):
        detections = []
        for image in images:
            rows, columns = (image[0] > 0.5).nonzero().float().unbind(1)
            box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            detections.append(Detections(box[None], torch.ones(1), torch.zeros(1, dtype=torch.long)))
        return Detections.from_images(detections)


def test_fuse_detections_matches_a_worked_example():
    first_view = make_detections([[0, 0, 10, 10, 0.8, 0], [0, 0, 10, 11, 0.3, 0], [50, 0, 60, 10, 0.9, 0]], [])
    second_view = make_detections([[0, 0, 10, 15, 0.4, 0], [50, 0, 60, 10, 0.2, 1]], [])
    fused, empty = fuse_detections([first_view, second_view])
    assert len(empty) == 0
    assert fused.labels.tolist() == [0, 0, 1]
    assert fused.scores.tolist() == pytest.approx([0.6, 0.45, 0.1])
    # The first box is (0.64 * 10 + 0.16 * 15) / 0.8 high.
    torch.testing.assert_close(fused.boxes, torch.tensor([[0.0, 0, 10, 11], [50, 0, 60, 10], [50, 0, 60, 10]]))


def test_detect_in_views_maps_boxes_back_to_each_image():
    images = [torch.zeros(3, 40, 64), torch.zeros(3, 56, 40)]
    for image in images:
        image[:, 8:24, 4:20] = 1
    for detections in detect_in_views(BrightRegionDetector(), images, [View(1), View(1.5, True), View(2)]):
        assert detections.scores.tolist() == [1]
        torch.testing.assert_close(detections.boxes, torch.tensor([[4.0, 8, 20, 24]]), atol=0.3, rtol=0)


@pytest.mark.parametrize(("image_size", "scales"), [(160, [1, 1.5, 2]), (320, [1, 1.125, 1.5]), (800, [1, 1, 4 / 3])])
def test_select_views_enlarges_toward_the_training_size(image_size, scales):
    views = select_views(SimpleNamespace(image_size=image_size, min_training_size=480))
    assert [view.scale for view in views] == pytest.approx(scales)
    assert [view.is_flipped for view in views] == [False, True, False]

"""The metrics compared with published values and with pycocotools."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hf_sfod.evaluation.scores import score_detections


def convert_xywh_to_xyxy(boxes):
    boxes = np.array(boxes, dtype=float).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def read_padilla_file(path):
    rows = np.array([line.split()[1:] for line in path.read_text().splitlines() if line.strip()], dtype=float)
    # The authors count pixels inclusively.
    return {"boxes": convert_xywh_to_xyxy(rows[:, -4:] + [0, 0, 1, 1]), "scores": rows[:, 0], "labels": [0] * len(rows)}


@pytest.mark.parametrize(
    ("iou", "voc07_ap", "voc_ap"),
    [(0.1, 0.3333, 0.3372), (0.3, 0.2684, 0.2457), (0.5, 0.0303, 0.0222), (0.75, 0, 0)],
)
def test_voc_ap_matches_the_published_example(shared, iou, voc07_ap, voc_ap):
    directory = shared / "formats/metrics/voc_example"
    predictions, references = (
        [read_padilla_file(path) for path in sorted((directory / part).iterdir())] for part in ("dets", "gts")
    )
    for metric, expected in (("voc07", voc07_ap), ("voc", voc_ap)):
        scores = score_detections(predictions, references, ["object"], metric, iou)
        assert scores["map_50"] == pytest.approx(expected, abs=5e-5)


def score_coco_files(dataset, results):
    labels = {category["id"]: index for index, category in enumerate(dataset["categories"])}

    def group_by_image(rows, **columns):
        for image_id in sorted(image["id"] for image in dataset["images"]):
            image_rows = [row for row in rows if row["image_id"] == image_id]
            yield {
                "boxes": convert_xywh_to_xyxy([row["bbox"] for row in image_rows]),
                "labels": [labels[row["category_id"]] for row in image_rows],
                **{
                    internal_key: [row.get(external_key, 0) for row in image_rows]
                    for internal_key, external_key in columns.items()
                },
            }

    predictions = list(group_by_image(results, scores="score"))
    references = list(group_by_image(dataset["annotations"], iscrowd="iscrowd", difficult="difficult"))
    return score_detections(predictions, references, [category["name"] for category in dataset["categories"]], "coco")


def test_coco_ap_matches_the_published_example(shared):
    directory = shared / "formats/metrics/coco_example"
    scores = score_coco_files(
        *(json.loads((directory / name).read_text()) for name in ("ground_truth.json", "detections.json"))
    )
    assert [scores["map"], scores["map_50"], scores["map_75"]] == pytest.approx(
        [0.503647, 0.696973, 0.571667], abs=1e-6
    )


def generate_coco_files(seed):
    """Return a dataset and results with integer boxes and 11 distinct scores, so that IoUs and scores often tie."""
    rng = np.random.default_rng(seed)

    def generate_box(image_id, class_count):
        bbox = [*rng.integers(0, 4, 2).tolist(), *rng.integers(2, 7, 2).tolist()]
        return {"image_id": image_id, "category_id": int(rng.integers(class_count)), "bbox": bbox}

    annotations, results = [], []
    for image_id in range(8):
        for _ in range(rng.choice([0, 3, 12])):
            crowd, difficult = (rng.random(2) < 0.15).tolist()
            # pycocotools has no `difficult`, but ignores a box in the same way when its area is out of range.
            flags = {"iscrowd": int(crowd), "difficult": difficult, "area": -1 if difficult else 1}
            annotations.append({"id": len(annotations) + 1, **generate_box(image_id, 2), **flags})
        # The first image exceeds the limit of 100 detections per class.
        count = rng.choice([0, 5, 30]) if image_id else 340
        results += [{**generate_box(image_id, 3), "score": round(rng.random(), 1)} for _ in range(count)]
    categories = [{"id": index, "name": name} for index, name in enumerate("abc")]
    return {
        "images": [{"id": index} for index in range(8)],
        "annotations": annotations,
        "categories": categories,
    }, results


@pytest.mark.parametrize("seed", range(20))
def test_coco_ap_matches_pycocotools(seed):
    dataset, results = generate_coco_files(seed)
    scores = score_coco_files(dataset, results)

    ground_truth = COCO()
    ground_truth.dataset = dataset
    ground_truth.createIndex()
    coco_eval = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    coco_eval.params.areaRng, coco_eval.params.maxDets = coco_eval.params.areaRng[:1], [100]
    coco_eval.evaluate()
    coco_eval.accumulate()
    class_aps = coco_eval.eval["precision"][..., 0, 0].mean(axis=1)
    evaluated_mask = class_aps[0] >= 0
    expected = class_aps[:, evaluated_mask]

    assert scores["per_class"] == pytest.approx(
        dict(zip(np.array(list("abc"))[evaluated_mask], expected[0])), abs=1e-12
    )
    assert scores["map"] == pytest.approx(expected.mean(), abs=1e-12)
    assert scores["map_75"] == pytest.approx(expected[5].mean(), abs=1e-12)

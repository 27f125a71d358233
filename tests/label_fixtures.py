"""Label files that describe one car at x=24, y=16, w=48, h=32 in a 96×64 image."""

import json

from synthetic_datasets import build_voc_xml

from hf_sfod.data import load_images

CAR = [("car", 24, 16, 48, 32)]
YOLO_ROW = "0 0.5 0.5 0.5 0.5\n"
VOC_XML = build_voc_xml([("car", 25, 17, 72, 48)])
CLASS_LIST = {"classes.txt": "car\nbus\n"}


def build_coco(*file_names, annotation=None, **sections):
    """Return a COCO file that lists `file_names`, with the car in the first image."""
    document = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(file_names, start=1)],
        "categories": [{"id": 3, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 3, "bbox": [24, 16, 48, 32], **(annotation or {})}],
    }
    return json.dumps(document | sections)


def load_file_names(*arguments, **keywords):
    return list(load_images(*arguments, **keywords)["file_name"])

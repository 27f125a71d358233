"""The daytime images of BDD100k, with the 2018 or the 2020 labels."""

from typing import Any

from hf_sfod.data.benchmarks.benchmark import DEFAULT_CONFIG, Benchmark, Configs, Download
from hf_sfod.data.benchmarks.voc_style import has_voc_layout, read_voc_layout
from hf_sfod.data.files import File, parse_number, read_json
from hf_sfod.data.rows import Annotation, Box, Example
from hf_sfod.errors import InputError

_SPLITS = {"train": "train", "val": "validation"}
_IMAGE_PATTERN = r"100k/(train|val)/(?:[^/]+/)?[^/]+\.jpg"
_LABEL_PATTERNS = {"2020": r"det_(train|val)\.json", "2018": r"bdd100k_labels_images_(train|val)\.json"}
_LABEL_ARCHIVES = "bdd100k_det_20_labels_trainval.zip or bdd100k_labels_release.zip"
_VOC_ROOT_PATTERN = r"bdd(?:100k)?/VOC2007"
# Categories that are ignore regions of a benchmark class.
_IGNORE_REGIONS = {"other person": "person", "other vehicle": "car", "trailer": "truck"}
_USED_KEYS = {"name", "attributes", "timeofday", "crowd", "labels", "category", "box2d", "x1", "y1", "x2", "y2"}


def _drop_unused_keys(entry: dict) -> dict:
    """Reduce memory during parsing: lanes and drivable areas are most of the 2018 file."""
    return {key: value for key, value in entry.items() if key in _USED_KEYS}


def _parse_box(label: dict[str, Any], location: str) -> Box:
    x1, y1, x2, y2 = (parse_number(label["box2d"].get(key), location, key) for key in ("x1", "y1", "x2", "y2"))
    name = str(label["category"])
    attributes = label.get("attributes") or {}
    is_crowd = name in _IGNORE_REGIONS or bool(attributes.get("crowd"))
    return Box(_IGNORE_REGIONS.get(name, name), x1, y1, x2 + 1, y2 + 1, iscrowd=is_crowd)  # x2 and y2 are inclusive


def _read_daytime_annotations(file: File) -> dict[str, Annotation]:
    """Return the annotations of the daytime frames by image name."""
    annotations = {}
    location = file.location
    try:
        for index, frame in enumerate(read_json(file, _drop_unused_keys)):
            location = f"{file.location}, frame {index}"
            if (frame.get("attributes") or {}).get("timeofday") == "daytime":
                labels = [label for label in frame.get("labels") or () if label.get("box2d")]
                annotations[frame["name"]] = Annotation([_parse_box(label, location) for label in labels])
    except AttributeError, KeyError, TypeError:
        raise InputError(f"{location}: not a BDD100k frame list. Use the file in {_LABEL_ARCHIVES}.") from None
    return annotations


def _has_official_files(download: Download) -> bool:
    return any(download.has_file(pattern) for pattern in (_IMAGE_PATTERN, *_LABEL_PATTERNS.values()))


def is_bdd100k(download: Download) -> bool:
    return _has_official_files(download) or has_voc_layout(download, _VOC_ROOT_PATTERN)


def read_bdd100k(benchmark: Benchmark, download: Download) -> Configs:
    if not _has_official_files(download):
        return read_voc_layout(benchmark, download, _VOC_ROOT_PATTERN, train=["train"], validation=["test"])
    release = next((year for year, pattern in _LABEL_PATTERNS.items() if download.has_file(pattern)), None)
    if release is None:
        raise benchmark.build_missing_error("labels", _LABEL_ARCHIVES)
    download.notes.append(f"The labels are from the {release} release.")

    images = {file.basename: file for file, _ in download.find_files(_IMAGE_PATTERN)}
    splits = {}
    for file, match in download.find_files(_LABEL_PATTERNS[release]):
        split = match[1].lower()
        annotations = _read_daytime_annotations(file)
        if missing_names := annotations.keys() - images.keys():
            raise benchmark.build_missing_error(f"images/100k/{split}/{min(missing_names)}", "bdd100k_images_100k.zip")
        splits[_SPLITS[split]] = [Example(images[name], name, annotations[name]) for name in sorted(annotations)]
    return {DEFAULT_CONFIG: splits}

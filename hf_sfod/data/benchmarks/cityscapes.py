"""Cityscapes and Foggy Cityscapes, whose boxes are computed from instance masks."""

from collections import defaultdict

import numpy as np
from tqdm.auto import tqdm

from hf_sfod.data.benchmarks.benchmark import DEFAULT_CONFIG, Benchmark, Configs, Download
from hf_sfod.data.benchmarks.voc_style import read_voc_layout
from hf_sfod.data.files import File
from hf_sfod.data.images import MAX_IMAGE_BYTES, read_id_mask
from hf_sfod.data.rows import Annotation, Box, Example

CLASSES_BY_LABEL_ID = {
    **{24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus"},
    **{31: "train", 32: "motorcycle", 33: "bicycle"},
}
_SPLITS = {"train": "train", "val": "validation"}  # the test labels are not public
_FRAME_PATTERN = r"(?P<split>train|val)/[^/]+/(?P<frame>[^/]+)"
_MASK_PATTERN = _FRAME_PATTERN + r"_gtFine_instanceIds\.png"
_CLEAR_PATTERN = _FRAME_PATTERN + r"_leftImg8bit\.png"
_FOGGY_PATTERN = _FRAME_PATTERN + r"_leftImg8bit_foggy_(?P<config>beta_[\d.]+)\.png"
_VOC_ROOT_PATTERN = r"(?:cityscapes?|foggy)/VOC2007"
_FOGGY_ARCHIVE = "leftImg8bit_trainvaltest_foggy.zip"
_DEFAULT_FOG_CONFIG = "beta_0.02"


def _read_annotation(mask_file: File, groups_as_crowds: bool) -> Annotation:
    """Return the bounding box of each instance id: label id × 1000 + index, or only the label id for a group."""
    mask = read_id_mask({"bytes": mask_file.read(MAX_IMAGE_BYTES)}, mask_file.location)
    rows, columns = np.nonzero(mask >= min(CLASSES_BY_LABEL_ID))
    pixel_ids = mask[rows, columns]
    sort_indices = np.argsort(pixel_ids, kind="stable")
    instance_ids, start_indices = np.unique(pixel_ids[sort_indices], return_index=True)
    boxes = []
    for instance_id, pixel_indices in zip(instance_ids.tolist(), np.split(sort_indices, start_indices[1:])):
        is_group = instance_id < 1000
        if name := CLASSES_BY_LABEL_ID.get(instance_id if is_group else instance_id // 1000):
            x, y = columns[pixel_indices], rows[pixel_indices]
            corners = int(x.min()), int(y.min()), int(x.max()) + 1, int(y.max()) + 1
            boxes.append(Box(name, *corners, iscrowd=is_group and groups_as_crowds))
    height, width = mask.shape
    return Annotation(boxes, size=(width, height))


def _read_annotations(benchmark: Benchmark, download: Download, frames: list[str]) -> dict[str, Annotation]:
    mask_files = {match["frame"]: file for file, match in download.find_files(_MASK_PATTERN)}
    if unlabeled_frames := [frame for frame in frames if frame not in mask_files]:
        raise benchmark.build_missing_error(f"{unlabeled_frames[0]}_gtFine_instanceIds.png", "gtFine_trainvaltest.zip")
    if download.options.groups_as_crowds:
        download.notes.append("Groups of objects are marked as crowds.")
    return {
        frame: _read_annotation(mask_files[frame], download.options.groups_as_crowds)
        for frame in tqdm(frames, desc="Reading masks", disable=None, leave=False)
    }


def _read_official_files(benchmark: Benchmark, download: Download, image_pattern: str, archive_name: str) -> Configs:
    images: dict[str, dict[str, tuple[str, File]]] = defaultdict(dict)  # config -> frame -> split and file
    for file, match in download.find_files(image_pattern):
        config = match.groupdict().get("config", DEFAULT_CONFIG)
        images[config][match["frame"]] = _SPLITS[match["split"].lower()], file
    default_config = _DEFAULT_FOG_CONFIG if image_pattern == _FOGGY_PATTERN else DEFAULT_CONFIG
    if default_config not in images:
        raise benchmark.build_missing_error("images at beta 0.02" if images else "images", archive_name)

    frames = sorted({frame for config_images in images.values() for frame in config_images})
    annotations = _read_annotations(benchmark, download, frames)
    configs: Configs = {}
    for config in sorted(images, key=lambda name: (name != default_config, name)):
        splits = configs[config] = {}
        for frame, (split, file) in sorted(images[config].items()):
            splits.setdefault(split, []).append(Example(file, file.basename, annotations[frame]))
    return configs


def is_foggy_cityscapes(download: Download) -> bool:
    return download.has_file(_FOGGY_PATTERN) or download.has_file(r"Main/(train|test)_t\.txt")


def is_cityscapes(download: Download) -> bool:
    has_only_masks = download.has_file(_MASK_PATTERN) and not download.has_file(_FOGGY_PATTERN)
    return download.has_file(_CLEAR_PATTERN) or download.has_file(r"Main/(train|test)_s\.txt") or has_only_masks


def _has_only_voc_layout(download: Download, image_pattern: str) -> bool:
    """Official files take precedence: the VOC version's images are re-encoded, and its test list may be incomplete."""
    return not download.has_file(image_pattern) and download.has_file(r"Main/(train|test)_[st]\.txt")


def read_cityscapes(benchmark: Benchmark, download: Download) -> Configs:
    if _has_only_voc_layout(download, _CLEAR_PATTERN):
        return read_voc_layout(benchmark, download, _VOC_ROOT_PATTERN, train=["train_s"], validation=["test_s"])
    archive_name = f"leftImg8bit_trainvaltest.zip (or {_FOGGY_ARCHIVE} for fog)"
    return _read_official_files(benchmark, download, _CLEAR_PATTERN, archive_name)


def read_foggy_cityscapes(benchmark: Benchmark, download: Download) -> Configs:
    if _has_only_voc_layout(download, _FOGGY_PATTERN):
        configs = read_voc_layout(benchmark, download, _VOC_ROOT_PATTERN, train=["train_t"], validation=["test_t"])
        return {_DEFAULT_FOG_CONFIG: configs[DEFAULT_CONFIG]}
    return _read_official_files(benchmark, download, _FOGGY_PATTERN, _FOGGY_ARCHIVE)

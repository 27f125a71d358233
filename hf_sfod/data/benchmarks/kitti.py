"""KITTI's 2D object benchmark."""

from hf_sfod.data.benchmarks.benchmark import DEFAULT_CONFIG, Benchmark, Configs, Download
from hf_sfod.data.benchmarks.voc_style import has_voc_layout, read_voc_layout
from hf_sfod.data.files import File, parse_number, read_lines
from hf_sfod.data.rows import Annotation, Box, Example
from hf_sfod.errors import InputError

_IMAGE_PATTERN = r"training/image_2/[^/]+\.png"
_LABEL_PATTERN = r"training/label_2/[^/]+\.txt"
_VOC_ROOT_PATTERN = r"kitti/VOC2012"
_FIELD_COUNT = 15


def _read_annotation(file: File) -> Annotation:
    boxes = []
    for location, line in read_lines(file):
        fields = line.split()
        if len(fields) < _FIELD_COUNT:
            raise InputError(f"{location}: expected {_FIELD_COUNT} fields, got {len(fields)}. Download the file again.")
        x1, y1, x2, y2 = (parse_number(value, location, "a box coordinate") for value in fields[4:8])
        boxes.append(Box(fields[0], x1, y1, x2, y2))
    return Annotation(boxes)


def is_kitti(download: Download) -> bool:
    has_official_files = download.has_file(_IMAGE_PATTERN) or download.has_file(_LABEL_PATTERN)
    return has_official_files or has_voc_layout(download, _VOC_ROOT_PATTERN)


def read_kitti(benchmark: Benchmark, download: Download) -> Configs:
    images = {file.stem: file for file, _ in download.find_files(_IMAGE_PATTERN)}
    labels = {file.stem: file for file, _ in download.find_files(_LABEL_PATTERN)}
    if not images and download.has_file(r"Main/trainval\.txt"):
        return read_voc_layout(benchmark, download, _VOC_ROOT_PATTERN, train=["trainval"])
    if not images:
        raise benchmark.build_missing_error("images", "data_object_image_2.zip")
    if unlabeled_stems := images.keys() - labels.keys():
        raise benchmark.build_missing_error(f"label_2/{min(unlabeled_stems)}.txt", "data_object_label_2.zip")
    examples = [Example(file, file.basename, _read_annotation(labels[stem])) for stem, file in sorted(images.items())]
    return {DEFAULT_CONFIG: {"train": examples}}

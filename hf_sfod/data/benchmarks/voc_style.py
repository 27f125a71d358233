"""Benchmarks in the VOC layout: official releases, and the conversions that LPLD's and IRG's code uses."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from hf_sfod.data.benchmarks.benchmark import DEFAULT_CONFIG, Benchmark, Configs, Download
from hf_sfod.data.files import MAX_TEXT_BYTES, File, read_lines
from hf_sfod.data.formats.voc import read_voc_file
from hf_sfod.data.images import IMAGE_SUFFIXES
from hf_sfod.data.rows import Example
from hf_sfod.errors import InputError

VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_VOC_FILE_PATTERN = r"(Annotations|JPEGImages|ImageSets/Main)/[^/]+"
_SIM10K_ROOT_PATTERN = r"(?:sim10k|repro_)[^/]*(?:/VOC2012)?"
_SIM10K_LIST_PATTERN = r"trainval10k\.txt"
_OTHER_BENCHMARK_PATH = re.compile(r"/(sim10k|repro_|kitti|bdd|cityscape|foggy)[^/]*/VOC20\d\d/", re.IGNORECASE)
_OFFICIAL_CLASS_LIST_PATTERN = r"VOC20\d\d/(ImageSets/Main/aeroplane_\w+\.txt)"
_SUFFIXES_BY_DIRECTORY = {"imagesets/main": (".txt",), "jpegimages": IMAGE_SUFFIXES, "annotations": (".xml",)}
_CLASS_CHECK_FILE_COUNT = 100


@dataclass
class VocDirectory:
    """The files of `ImageSets/Main`, `JPEGImages` and `Annotations`, each by stem."""

    split_lists: dict[str, File]
    images: dict[str, File]
    annotations: dict[str, File]

    @classmethod
    def from_download(cls, download: Download, root_pattern: str) -> VocDirectory:
        """Collect the files below the directories that match `root_pattern`, or below any if none matches."""
        matches = list(download.find_files(f"{root_pattern}/{_VOC_FILE_PATTERN}"))
        files_by_directory: dict[str, dict[str, File]] = defaultdict(dict)
        for file, match in matches or download.find_files(_VOC_FILE_PATTERN):
            directory = match[1].lower()
            if file.suffix not in _SUFFIXES_BY_DIRECTORY[directory]:
                continue
            first_file = files_by_directory[directory].setdefault(file.stem, file)
            if first_file is not file and first_file.read(MAX_TEXT_BYTES) != file.read(MAX_TEXT_BYTES):
                raise InputError(
                    f"{file.location}: {first_file.location} has the same stem and different content. "
                    "Pass only one of their directories, or remove one of the files."
                )
        return cls(
            files_by_directory["imagesets/main"], files_by_directory["jpegimages"], files_by_directory["annotations"]
        )

    def require_images_and_annotations(self, benchmark: Benchmark, image_archive: str, annotation_archive: str) -> None:
        if not self.images:
            raise benchmark.build_missing_error("images", image_archive)
        if not self.annotations:
            raise benchmark.build_missing_error("annotations", annotation_archive)

    def read_examples(self, stems: Iterable[str]) -> list[Example]:
        return [
            Example(self.images[stem], self.images[stem].basename, read_voc_file(self.annotations[stem]))
            for stem in sorted(stems)
        ]

    def read_split(self, list_name: str) -> list[Example]:
        """Read only the listed images. In Watercolor2k and Comic2k, the others have dummy boxes."""
        stems = set()
        for location, line in read_lines(self.split_lists[list_name]):
            stem = line if line in self.images else line.rpartition(".")[0]
            if stem not in self.images or stem not in self.annotations:
                missing_file_type = "XML file" if stem in self.images else "image"
                raise InputError(f"{location}: there is no {missing_file_type} for {line}. Download the dataset again.")
            stems.add(stem)
        return self.read_examples(stems)

    def read_splits(
        self, benchmark: Benchmark, list_names: Mapping[str, Sequence[str]], archive_name: str
    ) -> dict[str, list[Example]]:
        """Read each split from the first of its `list_names` that exists. Errors refer to `archive_name`."""
        self.require_images_and_annotations(benchmark, archive_name, archive_name)
        splits = {}
        for split, candidates in list_names.items():
            if list_name := next((name for name in candidates if name in self.split_lists), None):
                splits[split] = self.read_split(list_name)
        if not splits:
            raise benchmark.build_missing_error("split lists", archive_name)
        return splits


def _find_official_directories(download: Download) -> tuple[str, ...]:
    """Return the path prefixes of official VOC directories. Conversions lack their per-class split lists."""
    matches = download.find_files(_OFFICIAL_CLASS_LIST_PATTERN)
    return tuple({file.location[: match.start(1)] for file, match in matches})


def _exclude_other_benchmarks(download: Download) -> Download:
    """Return `download` without the VOC conversions of other benchmarks, such as `kitti/VOC2012`."""
    official_directories = _find_official_directories(download)
    files = [
        file
        for file in download.files
        if file.location.startswith(official_directories) or not _OTHER_BENCHMARK_PATH.search(file.location)
    ]
    return Download(files, download.options)


def has_voc_layout(download: Download, root_pattern: str) -> bool:
    """Whether a directory that matches `root_pattern` has the VOC layout and is not an official VOC release."""
    official_directories = _find_official_directories(download)
    matches = download.find_files(f"{root_pattern}/{_VOC_FILE_PATTERN}")
    return any(not file.location.startswith(official_directories) for file, _ in matches)


def read_voc_layout(
    benchmark: Benchmark, download: Download, root_pattern: str, **list_names: Sequence[str]
) -> Configs:
    """Read a benchmark that consists of one VOC directory."""
    directory = VocDirectory.from_download(download, root_pattern)
    archive_name = f"the complete {benchmark.name} archive or directory"
    return {DEFAULT_CONFIG: directory.read_splits(benchmark, list_names, archive_name)}


def _has_voc_classes(download: Download, root_pattern: str) -> bool:
    """Check the class names, because custom datasets are also stored in directories named VOC2007 or comic."""
    matches = _exclude_other_benchmarks(download).find_files(rf"{root_pattern}/Annotations/[^/]+\.xml")
    sample = [file for file, _ in islice(matches, _CLASS_CHECK_FILE_COUNT)]
    return bool(sample) and all(box.name in VOC_CLASSES for file in sample for box in read_voc_file(file).boxes)


def is_sim10k(download: Download) -> bool:
    return has_voc_layout(download, _SIM10K_ROOT_PATTERN) or download.has_file(_SIM10K_LIST_PATTERN)


def read_sim10k(benchmark: Benchmark, download: Download) -> Configs:
    """Read the split list or, because its archive is not always available, all annotated images."""
    directory = VocDirectory.from_download(download, _SIM10K_ROOT_PATTERN)
    directory.require_images_and_annotations(benchmark, "repro_10k_images.tgz", "repro_10k_annotations.tgz")
    if not directory.split_lists:
        return {DEFAULT_CONFIG: {"train": directory.read_examples(directory.images.keys() & directory.annotations)}}
    # The official list is trainval10k. LPLD's and IRG's code reads the training images from the list named val.
    list_names = {"train": ("trainval10k", "val", "trainval")}
    return {DEFAULT_CONFIG: directory.read_splits(benchmark, list_names, "repro_image_sets.tgz")}


def is_pascal_voc(download: Download) -> bool:
    return not download.has_file(_SIM10K_LIST_PATTERN) and _has_voc_classes(download, "VOC20(?:07|12)")


def read_pascal_voc(benchmark: Benchmark, download: Download) -> Configs:
    voc_download = _exclude_other_benchmarks(download)
    splits: dict[str, list[Example]] = {"train": []}
    for year, archive_name in (("VOC2007", "VOCtrainval_06-Nov-2007.tar"), ("VOC2012", "VOCtrainval_11-May-2012.tar")):
        if not voc_download.has_file(rf"{year}/ImageSets/Main/trainval\.txt"):
            archive_description = f"{archive_name} (for a custom dataset, pass --name custom)"
            raise benchmark.build_missing_error(f"{year} trainval", archive_description)
        directory = VocDirectory.from_download(voc_download, year)
        directory.require_images_and_annotations(benchmark, archive_name, archive_name)
        splits["train"] += directory.read_split("trainval")
        if year == "VOC2007" and "test" in directory.split_lists:  # the 2012 test labels are not public
            splits["test"] = directory.read_split("test")
    return {DEFAULT_CONFIG: splits}


def _build_artwork_root_pattern(name: str) -> str:
    return rf"{name}(?:\dk)?(?:\.zip)?(?:/VOC2007)?"


def is_artwork(name: str, download: Download) -> bool:
    return _has_voc_classes(download, _build_artwork_root_pattern(name))


def read_artwork(benchmark: Benchmark, download: Download) -> Configs:
    """Read Clipart1k, Watercolor2k or Comic2k."""
    directory = VocDirectory.from_download(download, _build_artwork_root_pattern(benchmark.name))
    list_names = {"train": ("train", "trainval"), "test": ("test",)}
    splits = directory.read_splits(benchmark, list_names, f"{benchmark.name}.zip")
    if benchmark.name != "clipart":
        return {DEFAULT_CONFIG: splits}
    examples_by_name = {example.file_name: example for examples in splits.values() for example in examples}
    all_examples = [examples_by_name[name] for name in sorted(examples_by_name)]
    return {DEFAULT_CONFIG: splits, "all": {"train": all_examples, "test": all_examples}}

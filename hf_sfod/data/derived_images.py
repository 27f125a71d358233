"""Separate a dataset's images from files derived from them: masks and visualizations."""

import posixpath
import re
from collections import defaultdict
from functools import lru_cache

from hf_sfod.data.file_tree import FileTree, SkippedFiles, is_layout_directory
from hf_sfod.data.files import File
from hf_sfod.data.splits import parse_split_name

# Directory names that only annotation tools and benchmarks use.
_TOOL_DIRECTORY = re.compile(r"segmentation(class|object)\w*|gtfine\w*|gtcoarse|\w+visuali[sz]ations?", re.IGNORECASE)
_MASK_WORD = re.compile(
    r"(mask|label|annotation|ann|seg|segmentation|instance|trimap|depth)s?|gt|(ground)?truth|semantic|panoptic"
)
_VISUALIZATION_WORD = re.compile(
    r"(visuali[sz]ation|overlay|preview|thumbnail|thumb|prediction|pred)s?|vi[sz]|visuali[sz]ed|annotated|drawn|predict"
)
_QUALIFIER_WORD = re.compile(r"(image|img|map|id)s?|ground|binary|colou?r|class|object|png")
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_STEM_SUFFIX = re.compile(r"[_. -](mask|seg|segmentation|gt|label|labelids|vi[sz]|overlay|annotated|pred)$")


@lru_cache(maxsize=4096)
def _classify_directory_name(name: str) -> str | None:
    """Return "tool", "mask" or "visualization" for a name that suggests derived images, otherwise None."""
    if _TOOL_DIRECTORY.fullmatch(name):
        return "tool"
    words = re.findall(r"[^\W\d_]+", name.lower())
    words = [word for word in words if not _QUALIFIER_WORD.fullmatch(word) and not parse_split_name(word)]
    if not words or not all(_MASK_WORD.fullmatch(word) or _VISUALIZATION_WORD.fullmatch(word) for word in words):
        return None
    return "visualization" if any(map(_VISUALIZATION_WORD.fullmatch, words)) else "mask"


def _find_candidate_directory(directory: str) -> str | None:
    """Return the outermost ancestor of `directory`, or itself, whose name suggests derived images."""
    parts = directory.split("/")
    for depth, part in enumerate(parts, start=1):
        if _classify_directory_name(part):
            return "/".join(parts[:depth])
    return None


def _get_source_stem(image: File) -> str:
    """Return the stem of the image that `image` would derive from: `a` for `a_mask.png` and for `a.jpg.png`."""
    return re.sub(r"\.(jpe?g|png|tiff?|bmp)$", "", _STEM_SUFFIX.sub("", image.stem.lower()))


def _find_images_in_derived_directories(images: list[File]) -> list[File]:
    """A name such as `labels` is insufficient evidence: it can also be a camera or a class of photos."""
    groups: dict[str | None, list[File]] = defaultdict(list)
    directories = {image.directory for image in images}
    candidates = {directory: _find_candidate_directory(directory) for directory in directories}
    for image in images:
        groups[candidates[image.directory]].append(image)
    source_images = groups.pop(None, [])
    if not source_images or not groups:
        return []
    source_stems = {image.stem.lower() for image in source_images}
    source_directories = {image.directory for image in source_images}
    has_image_directory = any(is_layout_directory(part) for path in source_directories for part in path.split("/"))

    derived_images = []
    for directory, group in groups.items():
        parent, name = posixpath.split(str(directory))
        kind = _classify_directory_name(name)
        has_source_stems = 2 * sum(_get_source_stem(image) in source_stems for image in group) > len(group)
        is_lossless = not any(image.suffix in _JPEG_SUFFIXES for image in group)
        is_next_to_images = has_image_directory or parent in source_directories
        if kind == "mask":
            is_unpaired_mask_set = is_lossless and is_next_to_images and len(group) <= len(source_images)
            is_derived = is_unpaired_mask_set or (has_source_stems and (is_lossless or is_next_to_images))
        else:
            is_derived = kind == "tool" or has_source_stems
        if is_derived:
            derived_images += group
    return derived_images


def _find_suffixed_images(images: list[File]) -> list[File]:
    """Return files such as `a_mask.png` that are in the same directory as `a.jpg`."""
    candidates = [image for image in images if image.suffix == ".png" and _STEM_SUFFIX.search(image.stem.lower())]
    stems = {(image.directory, image.stem.lower()) for image in images} if candidates else set()
    return [image for image in candidates if (image.directory, _get_source_stem(image)) in stems]


def select_dataset_images(tree: FileTree) -> tuple[list[File], SkippedFiles]:
    """Return the dataset's images, sorted by name, and the derived images by the reason for skipping them."""
    visualizations = set(filter(tree.provenance.is_visualization, tree.images))
    images = [image for image in tree.images if image not in visualizations]
    derived_images = {*_find_images_in_derived_directories(images), *_find_suffixed_images(images)}
    images = [image for image in images if image not in derived_images]
    skipped_files = {"visualizations from predict": visualizations, "masks or visualizations": derived_images}
    return images, {reason: sorted(files) for reason, files in skipped_files.items() if files}

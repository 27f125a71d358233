"""Read the splits that a dataset declares: in `data.yaml`, in VOC's `ImageSets` or in Darknet's list files."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from hf_sfod.data.file_tree import IMAGE_DIRECTORIES, FileTree, Splits, is_inside
from hf_sfod.data.files import File, normalize_name, read_lines, read_yaml
from hf_sfod.data.image_index import ImageIndex, iterate_path_suffixes
from hf_sfod.data.images import IMAGE_SUFFIXES
from hf_sfod.data.splits import get_directory_split, parse_split_name
from hf_sfod.errors import InputError

logger = logging.getLogger(__name__)

_DEFINITION_STEMS = ("data", "dataset")
_SPLIT_KEY = re.compile(r"^(train|val|valid|test)\s*:", re.MULTILINE | re.IGNORECASE)
_NAMES_KEY = re.compile(r"^names\s*:", re.MULTILINE | re.IGNORECASE)
_VOC_LIST_PATH = re.compile(r"(?:(.*)/)?imagesets/(?:main/)?[^/]+\.txt", re.IGNORECASE)


class DeclaredSplits(NamedTuple):
    """Splits, the name of the file that declares them, and the directories that the declaration applies to.

    `unresolved_splits` are declared with a path that matches no image.
    """

    splits: Splits
    source: str
    directories: tuple[str, ...] = ("",)
    unresolved_splits: frozenset[str] = frozenset()


def has_definition_name(file: File) -> bool:
    return file.stem.lower() in _DEFINITION_STEMS


def is_dataset_definition(file: File, content: dict[str, Any]) -> bool:
    """Whether a YAML file defines a YOLO dataset, as opposed to a camera calibration or a training config."""
    has_splits = any(map(parse_split_name, content))
    return has_definition_name(file) or "nc" in content or (has_splits and "names" in content)


def _is_prediction_output(tree: FileTree, file: File) -> bool:
    """Whether `file` describes the output of `predict`, and not the dataset that contains that output."""
    if not tree.provenance.is_listed_prediction(file):
        return False
    output_directory = file.directory.removesuffix("ImageSets/Main").rstrip("/")
    has_images = any(is_inside(image.name, output_directory) for image in tree.images)
    is_in_output = tree.provenance.get_role(file) == "prediction" and not has_images
    return is_in_output or tree.provenance.is_unedited_prediction(file)


def _read_split_list(file: File, index: ImageIndex) -> set[File]:
    """Return the images that `file` lists, or an empty set if it is not a list of this dataset's images."""
    try:
        lines = [(location, line) for location, line in read_lines(file) if not line.startswith("#")]
    except InputError:
        if any(index.find_image(line, file.directory, file.location) for line in file.read_prefix().splitlines()):
            raise
        return set()
    images, unmatched_lines = set(), []
    for location, line in lines:
        if image := index.find_image(line.strip('"'), file.directory, location):
            images.add(image)
        else:
            unmatched_lines.append((location, line))
    if not images or not unmatched_lines:
        return images
    location, line = unmatched_lines[0]
    is_image_path = posixpath.splitext(line)[1].lower() in IMAGE_SUFFIXES
    if is_image_path or len(images) >= len(unmatched_lines) or _VOC_LIST_PATH.fullmatch(file.name):
        raise InputError(f"{location}: there is no image {line}. Add the image, or remove the line.")
    return set()


def _iterate_definitions(tree: FileTree) -> Iterator[tuple[File, dict[str, Any]]]:
    for file in tree.get_files(".yaml", ".yml"):
        if _is_prediction_output(tree, file):
            continue
        try:
            content = read_yaml(file)
        except InputError:
            prefix = file.read_prefix()
            if _SPLIT_KEY.search(prefix) and (has_definition_name(file) or _NAMES_KEY.search(prefix)):
                raise
            continue
        if is_dataset_definition(file, content):
            yield file, content


class _PathResolver:
    """Resolves the paths in a `data.yaml`, whose leading components are often those of another machine."""

    def __init__(self, tree: FileTree, images: list[File]) -> None:
        self._index = ImageIndex(images)
        self._tree = tree
        self.unresolved_splits: set[str] = set()
        self._text_files = {normalize_name(file.name): file for file in tree.get_files(".txt")}
        self._images_by_ancestor: dict[str, list[File]] = defaultdict(list)
        for image in images:
            parts = normalize_name(image.name).split("/")
            for depth in range(len(parts) + 1):
                self._images_by_ancestor["/".join(parts[:depth])].append(image)

    def _read_path(self, *parts: str) -> set[File]:
        path = normalize_name(posixpath.normpath(posixpath.join(*parts)))
        if (list_file := self._text_files.get(path)) and not _is_prediction_output(self._tree, list_file):
            return _read_split_list(list_file, self._index)
        return set(self._images_by_ancestor.get("" if path == "." else path, ()))

    def resolve_path(self, path: str, definition: File, dataset_root: str) -> set[File]:
        """Return the images in the directory or list file `path`. `dataset_root` is the value of the key `path`."""
        path = path.strip().replace("\\", "/").rstrip("/")
        base_directories = [
            posixpath.join(definition.directory, root_suffix)
            for root_suffix in (*iterate_path_suffixes(dataset_root.replace("\\", "/")), "")
        ]
        if normalize_name(definition.directory) not in self._images_by_ancestor:  # Such as configs/data.yaml.
            base_directories.append(posixpath.dirname(definition.directory))
        for path_suffix in iterate_path_suffixes(path):
            removed_component = posixpath.basename(path.removesuffix(path_suffix).rstrip("/"))
            if path_suffix.lower() in IMAGE_DIRECTORIES and parse_split_name(removed_component):
                break  # `../test/images` does not refer to `images`.
            for base_directory in base_directories:
                if images := self._read_path(base_directory, path_suffix):
                    return images
        if posixpath.basename(path).lower() in IMAGE_DIRECTORIES:
            path = posixpath.dirname(path)
        # The directory may have been moved to another depth.
        name = normalize_name(posixpath.basename(path))
        scope = normalize_name(definition.directory)
        matches = [
            other for other in self._images_by_ancestor if other.endswith(f"/{name}") and is_inside(other, scope)
        ]
        return self._read_path(matches[0]) if len(matches) == 1 else set()

    def resolve_splits(self, definition: File, content: dict[str, Any]) -> dict[str, set[File]]:
        dataset_root = content["path"] if isinstance(content.get("path"), str) else ""
        splits: dict[str, set[File]] = defaultdict(set)
        for key, value in content.items():
            split = parse_split_name(key)
            for path in value if isinstance(value, list) else [value]:
                if split is None or not isinstance(path, str) or path in ("", "null", "~"):
                    continue
                if images := self.resolve_path(path, definition, dataset_root):
                    splits[split] |= images
                    continue
                self.unresolved_splits.add(split)
                # Exports list `../test/images` even if it does not exist.
                if get_directory_split(path.removesuffix(".txt")) != split:
                    logger.warning(f"{definition.location}: the `{key}` path {path} matches no image.")
        return dict(splits)


def _read_yaml_splits(tree: FileTree, images: list[File]) -> DeclaredSplits | None:
    definitions = list(_iterate_definitions(tree))
    if not definitions:
        return None
    # The outermost definition takes precedence, and `data.yaml` among those in one directory.
    definitions.sort(key=lambda item: (item[0].name.count("/"), item[0].stem.lower() != "data"))
    resolver = _PathResolver(tree, images)
    accepted: dict[File, dict[str, set[File]]] = {}
    for file, content in definitions:
        outer_file = next((other for other in accepted if is_inside(file.name, other.directory)), None)
        if outer_file and (outer_file.directory != file.directory or outer_file.stem.lower() == "data"):
            continue
        splits = resolver.resolve_splits(file, content)
        if splits and outer_file and splits != accepted[outer_file]:
            raise InputError(
                f"{file.location}: its splits differ from those in {outer_file.name}. "
                "Rename the file that applies to data.yaml."
            )
        if splits:
            accepted[file] = splits

    merged_splits: dict[str, set[File]] = defaultdict(set)
    for splits in accepted.values():
        for split, split_images in splits.items():
            merged_splits[split] |= split_images
    if not merged_splits:
        return None
    directories = tuple(file.directory for file in accepted)
    source = next(iter(accepted)).name
    return DeclaredSplits(_sort_splits(merged_splits), source, directories, frozenset(resolver.unresolved_splits))


def _sort_splits(splits: dict[str, set[File]]) -> Splits:
    return {split: sorted(images) for split, images in splits.items() if images}


def _read_voc_splits(tree: FileTree, images: list[File]) -> DeclaredSplits | None:
    # CVAT and `predict` write `default.txt` for an undivided set, which does not override split directories.
    has_split_directories = len({get_directory_split(image.directory) for image in images} - {None}) > 1
    lists_by_root = defaultdict(list)
    for file in tree.get_files(".txt"):
        match = _VOC_LIST_PATH.fullmatch(file.name)
        if not match or (file.stem == "default" and has_split_directories):
            continue
        if not _is_prediction_output(tree, file):
            lists_by_root[match[1] or ""].append(file)

    splits: dict[str, set[File]] = defaultdict(set)
    list_files = []
    for root, files in lists_by_root.items():
        if not (root_images := [image for image in images if is_inside(image.name, root)]):
            continue
        index = ImageIndex(root_images)
        class_list_suffixes = tuple(f"_{file.stem}" for file in files)
        for file in files:
            # A list such as `car_train` labels the images with one class, so it is a label file.
            if not file.stem.endswith(class_list_suffixes):
                list_files.append(file)
                splits[parse_split_name(file.stem) or file.stem.lower()] |= _read_split_list(file, index)
    if not list_files:
        return None
    if not (sorted_splits := _sort_splits(splits)):
        raise InputError(f"{list_files[0].location}: this list names none of the images. Correct or remove it.")
    if "train" not in sorted_splits and "validation" not in sorted_splits:
        for split in sorted(sorted_splits.keys() & {"trainval", "default"}):
            sorted_splits[tree.default_split] = sorted_splits.pop(split)
    return DeclaredSplits(sorted_splits, list_files[0].directory)


def _read_darknet_splits(tree: FileTree, images: list[File]) -> DeclaredSplits | None:
    files = [file for file in tree.get_files(".txt") if file.name.count("/") < 3 and parse_split_name(file.stem)]
    image_stems = {image.stem for image in images} if files else set()
    index = ImageIndex(images)
    splits: dict[str, set[File]] = defaultdict(set)
    list_names = []
    for file in files:
        # `test.txt` next to `test.jpg` is that image's label file.
        if file.stem in image_stems or _is_prediction_output(tree, file):
            continue
        if listed_images := _read_split_list(file, index):
            splits[str(parse_split_name(file.stem))] |= listed_images
            list_names.append(file.name)
    return DeclaredSplits(_sort_splits(splits), " and ".join(list_names[:3])) if splits else None


def read_declared_splits(tree: FileTree, images: list[File]) -> Iterator[DeclaredSplits]:
    """Yield the declarations in order of precedence. Each one is parsed only when the caller requests it."""
    for read_splits in (_read_yaml_splits, _read_voc_splits, _read_darknet_splits):
        if declared_splits := read_splits(tree, images):
            yield declared_splits

"""Find the class names for YOLO label files: in `data.yaml`, `classes.txt` or `*.names`."""

import posixpath
import re
from typing import NamedTuple

from hf_sfod.data.declared_splits import has_definition_name, is_dataset_definition
from hf_sfod.data.file_tree import LABEL_DIRECTORIES, is_inside, is_layout_directory
from hf_sfod.data.files import File, parse_class_name, parse_number, read_lines, read_yaml
from hf_sfod.data.formats.context import LabelContext
from hf_sfod.errors import InputError

_CLASS_LIST_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
_COMMENT = re.compile(r"(^|\s)#.*")
_NAMES_KEY = re.compile(r"^names\s*:", re.MULTILINE | re.IGNORECASE)


class ClassList(NamedTuple):
    """Class names by index. `is_generic` marks a file whose name or keys do not prove that it is a class list."""

    names: dict[int, str]
    file: File
    is_generic: bool
    has_keypoints: bool = False


def _read_yaml_list(file: File) -> ClassList | None:
    content = read_yaml(file)
    if not (names := content.get("names")):
        return None
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(isinstance(name, str) and name.strip() for name in names.values()):
        raise InputError(f"{file.location}: `names` is not a list of class names. Write it as: names: [car, bus]")
    names_by_index = {
        int(parse_number(key, file.location, "a key of `names`")): parse_class_name(name, file.location, "a name")
        for key, name in names.items()
    }
    is_generic = not is_dataset_definition(file, content)
    return ClassList(dict(sorted(names_by_index.items())), file, is_generic, "kpt_shape" in content)


def _read_text_list(file: File, yaml_lists: list[ClassList]) -> ClassList | None:
    names = [parse_class_name(line, location, "the name") for location, line in read_lines(file)]
    # If a YAML file has the same names, a `#` is part of a name and does not start a comment.
    if not any(names == list(class_list.names.values()) for class_list in yaml_lists):
        names = [name for line in names if (name := _COMMENT.sub("", line).strip())]
        numbered_names = [re.fullmatch(rf"{index}[:\s]\s*(\S.*)", name) for index, name in enumerate(names)]
        if all(numbered_names):
            names = [match[1] for match in numbered_names if match]
    return ClassList(dict(enumerate(names)), file, file.basename.lower() == "labels.txt") if names else None


def read_class_lists(context: LabelContext) -> list[ClassList]:
    """Return every class list in order of precedence: `data.yaml`, other YAML files, then text files."""
    yaml_lists = []
    for file in sorted(context.tree.get_files(".yaml", ".yml"), key=lambda file: file.stem.lower() != "data"):
        try:
            if class_list := _read_yaml_list(file):
                yaml_lists.append(class_list)
        except InputError as error:
            if has_definition_name(file) and _NAMES_KEY.search(file.read_prefix()):
                raise
            context.skip_file(file, "invalid YAML files", error)
    text_files = [
        file for file in context.tree.files if file.suffix == ".names" or file.basename.lower() in _CLASS_LIST_FILES
    ]
    text_lists, errors = [], []
    for file in text_files:
        try:
            if class_list := _read_text_list(file, yaml_lists):
                text_lists.append(class_list)
        except InputError as error:
            context.skip_file(file, "unreadable class lists")
            errors.append(error)
    if errors and not yaml_lists + text_lists:
        raise errors[0]
    return yaml_lists + text_lists


def _get_scope(class_list: ClassList) -> str:
    """Return the root of the dataset that a list belongs to: `x` for `x/train/labels/classes.txt`."""
    directory = class_list.file.directory
    while (name := posixpath.basename(directory)) and (is_layout_directory(name) or name.lower() in LABEL_DIRECTORIES):
        directory = posixpath.dirname(directory)
    return directory


def _merge_class_lists(class_lists: list[ClassList]) -> ClassList:
    """Merge lists that agree on every common index, or raise `InputError`."""
    specific_lists = [class_list for class_list in class_lists if not class_list.is_generic]
    specific_names = {name for class_list in specific_lists for name in class_list.names.values()}
    related_lists = [item for item in class_lists if item.is_generic and specific_names & set(item.names.values())]
    first_list, *other_lists = specific_lists + related_lists or class_lists
    names = dict(first_list.names)
    for class_list in other_lists:
        for index, name in class_list.names.items():
            if names.setdefault(index, name).casefold() != name.casefold():
                raise InputError(
                    f"{class_list.file.location}: class {index} is {name!r}, but {first_list.file.name} says "
                    f"{names[index]!r}. Correct or remove one of the two class lists."
                )
    return first_list._replace(names=dict(sorted(names.items())))


def select_class_list(context: LabelContext, class_lists: list[ClassList], label_file: File) -> ClassList:
    """Return the class list for `label_file`. Datasets in sibling directories may number their classes differently."""
    provenance = context.tree.provenance
    is_prediction = provenance.is_prediction(label_file)
    same_origin_lists = [item for item in class_lists if provenance.is_prediction(item.file) == is_prediction]
    class_lists = same_origin_lists or class_lists
    enclosing_lists = [item for item in class_lists if is_inside(label_file.name, item.file.directory)]
    if not enclosing_lists:
        return _merge_class_lists(class_lists)
    innermost_scope = max(map(_get_scope, enclosing_lists), key=len)
    return _merge_class_lists([item for item in enclosing_lists if _get_scope(item) == innermost_scope])

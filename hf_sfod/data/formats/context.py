"""The input that every label reader receives, and the result that it returns."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hf_sfod.data.file_tree import FileTree, SkippedFiles, Splits
from hf_sfod.data.files import File, read_json
from hf_sfod.data.image_index import ImageIndex
from hf_sfod.data.options import BoxFormat
from hf_sfod.data.rows import Annotation
from hf_sfod.errors import InputError
from hf_sfod.utils.manifest import MANIFEST_FILE

UNEDITED_PREDICTIONS = "unedited predictions"
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


@dataclass
class Labels:
    """The labels in one format. Images are identified by `File.name`.

    Attributes:
        class_names: The classes of all splits.
        lists_background_images: Whether the format has entries for images without objects, as COCO does. An image
            without an entry is then unlabeled.
        image_splits: The split that is named by the label file that lists each image.
        unedited_images: The images whose only label file is an unedited prediction.
        is_paired_by_stem: Whether the label files are outside the conventional directories.
    """

    class_names: list[str] = field(default_factory=list)
    annotations: dict[str, Annotation] = field(default_factory=dict)
    lists_background_images: bool = False
    image_splits: dict[str, str] = field(default_factory=dict)
    unedited_images: set[str] = field(default_factory=set)
    is_paired_by_stem: bool = False


@dataclass
class LabelContext:
    """A dataset's files, with the state that the readers have in common.

    Attributes:
        required_images: The names of the images whose labels the caller needs. An invalid label file is an error
            only if it applies to one of them.
        box_format: The format of imagefolder boxes. None infers it.
        skipped_errors: The errors of files that were skipped because they may be unrelated to the dataset.
    """

    tree: FileTree
    images: list[File]
    splits: Splits
    required_images: set[str]
    box_format: BoxFormat | None = None
    skipped_files: SkippedFiles = field(default_factory=dict)
    skipped_errors: dict[File, InputError] = field(default_factory=dict)
    _indices: dict[str | None, ImageIndex] = field(default_factory=dict)

    def skip_file(self, file: File, reason: str, error: InputError | None = None) -> None:
        self.skipped_files.setdefault(reason, []).append(file)
        if error:
            self.skipped_errors[file] = error

    def skip_unedited_predictions(self, files: list[File]) -> list[File]:
        """Record the unedited predictions among `files` as skipped, and return the other files."""
        other_files = []
        for file in files:
            if self.tree.provenance.is_unedited_prediction(file, allow_rename=True):
                self.skip_file(file, UNEDITED_PREDICTIONS)
            else:
                other_files.append(file)
        return other_files

    def get_image_index(self, split: str | None = None) -> ImageIndex:
        """Return the index of the images in `split`, or of all images if there is no such split."""
        split = split if split in self.splits else None
        if split not in self._indices:
            self._indices[split] = ImageIndex(self.images if split is None else self.splits[split])
        return self._indices[split]

    @cached_property
    def image_stem_counts(self) -> Counter[str]:
        return Counter(image.stem.lower() for image in self.images)

    @cached_property
    def json_documents(self) -> dict[File, Any]:
        """The content of each JSON file, parsed once for all formats. The value for invalid JSON is its error."""
        documents: dict[File, Any] = {}
        files = [file for file in self.tree.get_files(".json") if file.basename != MANIFEST_FILE]
        for file in self.skip_unedited_predictions(files):
            if file.basename.startswith(_OTHER_COCO_TASKS) and file.stem.lower() not in self.image_stem_counts:
                continue
            try:
                documents[file] = read_json(file)
            except InputError as error:
                documents[file] = error
                self.skip_file(file, "invalid JSON files", error)
            if isinstance(documents[file], dict):
                documents[file].pop("imageData", None)  # LabelMe embeds the image, which would exhaust the memory.
        return documents

    def get_json_document(self, file: File) -> Any:
        """Return the content of a label file, or raise its syntax error."""
        document = self.json_documents[file]
        if isinstance(document, InputError):
            raise document
        return document


def unify_class_names(labels: Labels, *, are_declared: bool = True) -> Labels:
    """Merge class names that differ only in case, and order them: the declared ones, then the rest alphabetically.

    The declared spelling takes precedence, then the most frequent one.

    Args:
        are_declared: Whether `labels.class_names` comes from a class list, and not from the boxes.
    """
    declared_names = labels.class_names if are_declared else []
    counts = Counter(box.name for annotation in labels.annotations.values() for box in annotation.boxes)
    spellings: dict[str, str] = {}
    for name in (*declared_names, *(name for name, _ in counts.most_common()), *labels.class_names):
        spellings.setdefault(name.casefold(), name)
    canonical_names = {*declared_names, *spellings.values()}
    if replacements := {name: spellings[name.casefold()] for name in counts.keys() - canonical_names}:
        for annotation in labels.annotations.values():
            annotation.boxes = [box._replace(name=replacements.get(box.name, box.name)) for box in annotation.boxes]
    labels.class_names = declared_names + sorted(canonical_names - set(declared_names), key=str.casefold)
    return labels

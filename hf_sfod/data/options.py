"""Options for loading and for preparing a dataset."""

from dataclasses import dataclass
from typing import Literal

from hf_sfod.options import option

BoxFormat = Literal[
    "xywh", "xyxy", "yxyx", "cxcywh", "normalized_xywh", "normalized_xyxy", "normalized_yxyx", "normalized_cxcywh"
]
# The formats that `predict` writes, and the formats that a dataset directory may have.
LabelFormat = Literal["coco", "voc", "yolo"]
InputLabelFormat = Literal["coco", "voc", "yolo", "cvat", "labelme", "label_studio", "csv", "visdrone", "imagefolder"]


@dataclass
class DirectoryOptions:
    """Options for directories of images and label files, common to `prepare` and every other command."""

    label_format: InputLabelFormat | None = option(None, "The label format to read in a directory that has several.")
    keep_unlisted_images: bool = option(
        False, "Treat images that have no label file, or no entry in one, as background images."
    )
    box_format: BoxFormat | None = option(
        None, "The box format of a Hub dataset or a metadata.jsonl. Inferred from the values by default."
    )


@dataclass
class DataOptions(DirectoryOptions):
    """Options for loading a dataset. The defaults suit most datasets."""

    dataset_config_name: str | None = option(None, "The config of a Hub or prepared dataset, such as beta_0.01.")
    dataset_revision: str | None = option(None, "The branch, tag or commit hash of a Hub dataset.")
    streaming: bool = option(False, "Stream a Hub or prepared dataset instead of downloading it.")
    class_map: list[str] | dict[str, str] | None = option(
        None, "Pairs dataset_name=model_name, for classes that the dataset and the model name differently."
    )
    image_column: str | None = option(None, "The image column, in a dataset that has several.")


@dataclass
class PrepareOptions(DirectoryOptions):
    """Options for `prepare`: the benchmark, the output directory and the upload."""

    name: str | None = option(
        None, "The benchmark, such as foggy_cityscapes, or custom for any other dataset. Detected by default."
    )
    groups_as_crowds: bool = option(False, "Cityscapes: mark groups of objects as crowds, not as ordinary boxes.")
    vans_as_cars: bool = option(False, "KITTI: count Van as car.")
    overwrite_output_dir: bool = option(False, "Replace the prepared dataset in the output directory.")
    push_to_hub: bool = option(False, "Upload the dataset, images included.")
    hub_dataset_id: str | None = option(None, "The repository to upload to. By default, the output directory's name.")
    hub_private_repo: bool = option(True, "Create a private repository.")
    hub_overwrite: bool = option(False, "Replace a different dataset or an edited card in the repository.")
    hub_token: str | None = option(None, "A Hub token, which overrides the saved login.")

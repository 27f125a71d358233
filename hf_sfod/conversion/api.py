"""`convert`: from a checkpoint file to a model directory."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from hf_sfod.conversion.checkpoints import Checkpoint, read_checkpoint_file
from hf_sfod.conversion.detectron2_layout import load_detectron2
from hf_sfod.conversion.model_selection import select_model
from hf_sfod.conversion.msra import load_msra
from hf_sfod.conversion.settings import Settings, read_settings
from hf_sfod.conversion.torchvision_layout import load_torchvision
from hf_sfod.errors import InputError
from hf_sfod.hub.card import render_model_card
from hf_sfod.hub.upload import CARD_FILE
from hf_sfod.models import FasterRcnnConfig, FasterRcnnForObjectDetection
from hf_sfod.models.loading import MODEL_FILES, has_saved_model, write_model_files
from hf_sfod.run_record import RECORD_FILE, REPORT_FILE, RunRecord
from hf_sfod.utils.manifest import read_manifest
from hf_sfod.utils.output_directory import OutputDirectory, open_output_directory

logger = logging.getLogger(__name__)

MSRA_SUMMARY = (
    "Only the ResNet is trained, on ImageNet. The model is an initialization for `hf-sfod train`, and detects nothing."
)
CONFIG_DESCRIPTIONS = {
    "detectron2": "the config.yaml that it was trained with",
    "torchvision": "a YAML file of the FasterRCNN arguments that you changed, such as `min_size: 600`",
}


def _find_config_path(checkpoint_path: Path, library: str, config: str | Path | None) -> Path | None:
    if config:
        return Path(config).expanduser()
    default_path = checkpoint_path.with_name("config.yaml")
    if library == "detectron2" and default_path.is_file():
        logger.info("Reading the settings from %s, where Detectron2 saves them.", default_path)
        return default_path
    return None


def _load_model(
    library: str,
    checkpoint: Checkpoint,
    settings: Settings | None,
    class_names: Sequence[str] | None,
    batch_norm_eps: float | None,
) -> FasterRcnnForObjectDetection:
    if library == "torchvision":
        settings = settings or Settings(checkpoint.origin, [])
        settings.layers.insert(0, {"batch_norm_eps": batch_norm_eps})
        return load_torchvision(checkpoint, settings, class_names)
    if batch_norm_eps is not None:
        raise InputError(f"{checkpoint.origin}: --batch_norm_eps applies only to torchvision checkpoints. Omit it.")
    if library == "detectron2":
        return load_detectron2(checkpoint, settings, class_names)
    if class_names is not None:
        raise InputError(
            f"{checkpoint.origin}: an ImageNet backbone gets its classes from training. Omit --class_names."
        )
    return load_msra(checkpoint, settings)


def _format_numbers(values: Iterable[float], scale: float = 1) -> str:
    return ", ".join(f"{scale * value:g}" for value in values)


def _describe_assumptions(config: FasterRcnnConfig) -> str:
    anchor_sizes = dict.fromkeys(size for level_sizes in config.anchor_sizes for size in level_sizes)
    return (
        "No config was given, so these settings are assumed: "
        f"anchor sizes {_format_numbers(anchor_sizes)} at ratios {_format_numbers(config.anchor_ratios)}; "
        f"{config.pixel_order.upper()} pixels with mean {_format_numbers(config.pixel_mean, 255)} "
        f"and standard deviation {_format_numbers(config.pixel_std, 255)}; "
        f"the stride in the {'1×1' if config.stride_in_1x1 else '3×3'} convolutions; "
        f"shorter side {config.image_size}, longer side up to {config.max_image_size}; "
        f"{config.test_proposals} proposals; "
        f"BatchNorm epsilon {1e-5 if config.batch_norm_eps is None else config.batch_norm_eps:g}."
    )


def _summarize_conversion(config: FasterRcnnConfig, library: str, has_config_file: bool) -> str:
    """Return the text for the model card, and log the notes that require user action."""
    if library == "msra":
        logger.info(MSRA_SUMMARY)
        return MSRA_SUMMARY
    summary = f"Converted from {library}."
    if not has_config_file:
        summary += f" {_describe_assumptions(config)}"
        logger.warning(
            "%s\nIf it was trained with other settings, its detections will be wrong: pass --config, %s.",
            summary,
            CONFIG_DESCRIPTIONS[library],
        )
    return summary


def _register_unlisted_model(output: OutputDirectory) -> None:
    """Add a model and its generated card to the manifest, if a version that wrote no manifest saved them."""
    if not has_saved_model(output.path):
        return
    names = [] if output.list_files("model") else list(MODEL_FILES)
    card_path = output.path / CARD_FILE
    if card_path.is_file() and b"\nA Faster R-CNN object detector, " in card_path.read_bytes():
        names.append(CARD_FILE)
    manifest = read_manifest(output.path)
    output.register_files([name for name in names if name not in manifest], "model")


def convert(
    checkpoint: str | Path,
    output_dir: str | Path,
    config: str | Path | None = None,
    class_names: Sequence[str] | None = None,
    *,
    image_size: int | None = None,
    batch_norm_eps: float | None = None,
    key_prefix: str | None = None,
    ignore_unexpected_keys: bool = False,
    overwrite_output_dir: bool = False,
) -> FasterRcnnForObjectDetection:
    """Convert a Detectron2, torchvision or MSRA checkpoint, save it as a model directory, and return the model.

    Args:
        config: Detectron2's YAML config, or a YAML file of a torchvision model's keyword arguments.
        class_names: in the model's order, without the background.
        image_size: the length of the shorter side. As in both libraries, the limit on the longer side is unchanged,
            unless it is below `image_size`.
        batch_norm_eps: for torchvision: 0 if the model was fine-tuned from ResNet-50 `COCO_V1` weights, else 1e-5.
        key_prefix: selects a model in a file that contains several, such as `modelStudent`.
        ignore_unexpected_keys: drop extra layers in the backbone, the RPN or the box head, instead of raising.
    """
    if image_size is not None and image_size < 1:
        raise InputError(f"--image_size is {image_size}, but must be above 0.")
    if batch_norm_eps is not None and not 0 <= batch_norm_eps < math.inf:
        raise InputError(f"--batch_norm_eps is {batch_norm_eps}, but must be finite and at least 0.")
    checkpoint_path = Path(checkpoint).expanduser()
    with open_output_directory(output_dir, overwrite_output_dir) as output:
        _register_unlisted_model(output)
        output.check_replaceable([*MODEL_FILES, CARD_FILE])

        stored_model = select_model(read_checkpoint_file(checkpoint_path), key_prefix)
        config_path = _find_config_path(checkpoint_path, stored_model.library, config)
        model = _load_model(
            stored_model.library,
            Checkpoint(str(checkpoint_path), stored_model.tensors, ignore_unexpected_keys),
            read_settings(config_path) if config_path else None,
            class_names,
            batch_norm_eps,
        )
        if image_size and image_size > model.config.max_image_size:
            model.config.set_image_size(image_size)
        elif image_size:
            model.config.image_size = image_size

        record = RunRecord(
            kind="convert",
            method_summary=_summarize_conversion(model.config, stored_model.library, config_path is not None),
            source_model=str(checkpoint_path.absolute()),
            architecture=model.config.architecture,
            image_size=model.config.image_size,
            class_names=model.config.class_names,
        )
        card = render_model_card(record, output.path.resolve().name)
        with output.stage_files("model") as staging_directory:
            write_model_files(model, staging_directory)
            (staging_directory / CARD_FILE).write_bytes(card.encode())
        output.remove_files([RECORD_FILE, REPORT_FILE])  # they describe the model that was replaced
    return model

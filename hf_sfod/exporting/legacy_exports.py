"""Recognition of exports that were written without a manifest, so that `--overwrite_output_dir` can replace them."""

import contextlib
import mmap
from pathlib import Path

import yaml

from hf_sfod.data.files import MAX_YAML_BYTES
from hf_sfod.exporting import checkpoints, onnx_graph
from hf_sfod.utils.output_directory import OutputDirectory

CLASS_NAMES_FILE = "class_names.json"


def _has_class_names_metadata(onnx_path: Path, class_names_json: bytes) -> bool:
    """Whether the ONNX file ends with the `class_names` metadata entry that `write_onnx` adds."""
    with onnx_path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        max_entry_size = len(class_names_json) + 32
        last_entry = content[-max_entry_size:]
    return b"class_names" in last_entry and last_entry.endswith(class_names_json)


def _find_checkpoint_files(directory: Path) -> list[str]:
    """Return the names of an exported checkpoint and its config, if `config.yaml` is as an export wrote it."""
    config_path = directory / checkpoints.CONFIG_FILE
    if config_path.stat().st_size > MAX_YAML_BYTES:
        return []
    text = config_path.read_text(encoding="utf-8")
    settings = yaml.safe_load(text)
    if not isinstance(settings, dict) or text != checkpoints.serialize_settings(settings):
        return []
    if settings.keys() == {"INPUT", "MODEL", "TEST", "VERSION"}:  # a training config also has DATASETS and SOLVER
        return [checkpoints.DETECTRON2_FILE, checkpoints.CONFIG_FILE]
    if settings.keys() >= {"num_classes", "batch_norm_eps", "box_bg_iou_thresh", "size_divisible"}:
        return [checkpoints.TORCHVISION_FILE, checkpoints.CONFIG_FILE]
    return []


def register_legacy_export(output: OutputDirectory) -> None:
    """Add the recognizable files of an export without a manifest to the manifest, with the role `export`."""
    class_names_path = output.path / CLASS_NAMES_FILE
    if output.list_files("export") or not class_names_path.is_file():
        return
    names = []
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        names += _find_checkpoint_files(output.path)
    with contextlib.suppress(OSError, ValueError):
        if _has_class_names_metadata(output.path / onnx_graph.FILE, class_names_path.read_bytes()):
            names.append(onnx_graph.FILE)
    if names:
        output.register_files([*names, CLASS_NAMES_FILE], "export")

"""Reading the tensors of a checkpoint file, without running any code from it."""

import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hf_sfod.conversion.unpickling import load_pickled_data
from hf_sfod.errors import InputError

MAX_NESTING_DEPTH = 8


@dataclass
class Checkpoint:
    """The tensors of one model, under the names of the library that saved it.

    Args:
        origin: identifies the checkpoint in messages.
        ignore_unexpected_keys: whether to drop extra layers in the detector's modules, instead of raising.
    """

    origin: str
    tensors: dict[str, Tensor]
    ignore_unexpected_keys: bool = False

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise InputError(
                f"{self.origin}: the tensor {name} is missing. "
                "Pass a complete Faster R-CNN checkpoint, and the config that it was trained with."
            )
        return self.tensors[name]

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def get_output_size(self, layer_name: str) -> int:
        """Return the number of output channels or features of a layer."""
        return len(torch.atleast_1d(self[f"{layer_name}.weight"]))

    def count_modules(self, name_pattern: str) -> int:
        """Count the numbered modules whose tensors match `name_pattern`, a regex with the number as its group."""
        matches = (re.match(name_pattern, name) for name in self.tensors)
        return len({match[1] for match in matches if match})

    def infer_resnet_depth(self, stage_prefix: str) -> int:
        """Return the depth of a bottleneck ResNet. ResNet-50, 101 and 152 have 6, 23 and 36 blocks at stride 16.

        Args:
            stage_prefix: precedes the block index in the names of that stage's tensors.
        """
        if self.has_prefix(f"{stage_prefix}23"):
            return 152
        return 101 if self.has_prefix(f"{stage_prefix}6") else 50


@dataclass
class CheckpointFile:
    """The parsed content of a checkpoint file.

    Args:
        state_dicts: each dict that contains tensors, by the keys that lead to it: `""`, `"model."`, `"ema.model."`.
        skipped_globals: the classes and functions that the file names, and that were not loaded.
    """

    path: Path
    state_dicts: dict[str, dict[str, Tensor]]
    skipped_globals: list[str]


def _is_safetensors_file(path: Path) -> bool:
    """Whether the file starts with an 8-byte header size and a JSON object."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        return file.read(1) == b"{" and header_size < path.stat().st_size


def _collect_state_dicts(content: Any) -> dict[str, dict[str, Tensor]]:
    state_dicts: dict[str, dict[str, Tensor]] = {}
    queue = deque([("", content, 1)] if isinstance(content, dict) else [])
    visited_ids = {id(content)}  # a pickle can contain cycles
    while queue:
        key_path, mapping, depth = queue.popleft()
        for key, value in mapping.items():
            if not isinstance(key, str):
                continue
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                value = torch.tensor(value)
            if isinstance(value, Tensor):
                # torch.compile inserts `_orig_mod` after the name of each compiled module.
                state_dicts.setdefault(key_path, {})[key.replace("._orig_mod.", ".")] = value
            elif isinstance(value, dict) and depth < MAX_NESTING_DEPTH and id(value) not in visited_ids:
                visited_ids.add(id(value))
                queue.append((f"{key_path}{key}.", value, depth + 1))
    return state_dicts


def read_checkpoint_file(path: Path) -> CheckpointFile:
    """Read a safetensors file, a `torch.save` file or a pickle. The format is detected from the content."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Pass a .pth, .ckpt, .safetensors or .pkl checkpoint.")
    try:
        if _is_safetensors_file(path):
            return CheckpointFile(path, _collect_state_dicts(safetensors.torch.load_file(path)), [])
        content, skipped_globals = load_pickled_data(path)
        return CheckpointFile(path, _collect_state_dicts(content), skipped_globals)
    except PermissionError, MemoryError:
        raise
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise InputError(
            f"{path}: this is not a checkpoint, or it is truncated or corrupt. Download or save it again."
        ) from error

"""The options that select the form of an ONNX graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_sfod.errors import InputError
from hf_sfod.models.detector import MAX_CAP_SCALE

DYNAMIC = "dynamic"
MAX_BATCH_SIZE = 1024
MAX_INPUT_SIDE = 16384


def _is_integer_up_to(value: object, maximum: int) -> bool:
    return type(value) is int and 1 <= value <= maximum


@dataclass(frozen=True)
class OnnxOptions:
    """See `export` for the fields."""

    batch_size: int | str | None = None
    input_size: Sequence[int] | None = None
    cap_scale: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size not in (None, DYNAMIC) and not _is_integer_up_to(self.batch_size, MAX_BATCH_SIZE):
            raise InputError(f"--batch_size is {self.batch_size!r}. Give 1 to {MAX_BATCH_SIZE}, or {DYNAMIC}.")
        if self.cap_scale is not None and not _is_integer_up_to(self.cap_scale, MAX_CAP_SCALE):
            raise InputError(f"--cap_scale is {self.cap_scale!r}. Give an integer from 1 to {MAX_CAP_SCALE}.")
        sides = self.input_size
        is_pair = isinstance(sides, Sequence) and len(sides) == 2
        if sides is not None and not (is_pair and all(_is_integer_up_to(side, MAX_INPUT_SIDE) for side in sides)):
            raise InputError(f"--input_size is {sides!r}. Give a height and a width, each 1 to {MAX_INPUT_SIDE}.")

    @property
    def is_batched(self) -> bool:
        """Whether the graph has a batch axis and padded outputs."""
        return self.batch_size is not None or self.input_size is not None

    @property
    def fixed_batch_size(self) -> int | None:
        """The image count of each run, or None if it is dynamic."""
        return None if isinstance(self.batch_size, str) else self.batch_size or 1

    @property
    def fixed_cap_scale(self) -> int | None:
        """The factor on the config's caps, or None if the graph raises them for dense images."""
        return self.cap_scale or (None if self.input_size is None else 1)

"""A cache for the pseudo-labels of a teacher that is never updated."""

from collections.abc import Callable

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from hf_sfod.structures import UNKNOWN_ROW_INDEX, Detections, ImageBatch, pad_rows
from hf_sfod.utils.static_shapes import is_static, static_shapes

MAX_CACHED_IMAGES = 100_000
# A batch is padded to this times a power of two, so that a compiled step sees few shapes.
MIN_ROW_CAPACITY = 128


class PseudoLabelCache(nn.Module):
    """Detections by dataset row, on the device. It is not checkpointed, so they must be reproducible.

    Add it to a method's modules, and the trainer shares its entries between processes after each epoch.
    """

    def __init__(self) -> None:
        super().__init__()
        # Each entry is `(capacity, 6)`: x1, y1, x2, y2, score and label. Padding has score 0.
        self.entries: dict[int, Tensor] = {}
        self.unshared_row_indices: list[int] = []

    def get_or_compute(self, images: ImageBatch, compute_labels: Callable[[ImageBatch], Detections]) -> Detections:
        """Return the labels of `images`, calling `compute_labels` for those that are not cached."""
        row_indices = [UNKNOWN_ROW_INDEX] * len(images) if images.row_indices is None else images.row_indices.tolist()
        entries = {index: self.entries[row] for index, row in enumerate(row_indices) if row in self.entries}
        missing_indices = [index for index in range(len(images)) if index not in entries]
        # On a CPU each image is labeled alone, so that a resumed run computes bit-identical labels.
        is_cpu = images.pixel_values.device.type == "cpu"
        for indices in [[index] for index in missing_indices] if is_cpu else filter(None, [missing_indices]):
            with static_shapes(False):  # a cached label is exact, at the cost of waiting for the device once
                computed_entries = _pack_entries(compute_labels(images[indices]))
            for index, entry in zip(indices, computed_entries):
                entries[index] = entry
                if row_indices[index] != UNKNOWN_ROW_INDEX and len(self.entries) < MAX_CACHED_IMAGES:
                    self.entries[row_indices[index]] = entry
                    self.unshared_row_indices.append(row_indices[index])

        capacity = max(len(entry) for entry in entries.values())
        table = torch.stack([pad_rows(entries[index], capacity, dim=0) for index in range(len(images))])
        detections = Detections(table[..., :4], table[..., 4], table[..., 5].long(), table[..., 4] > 0)
        return detections if is_static(table) else detections.compact()

    def share_entries(self, device: torch.device) -> None:
        """Give every process the entries that the others computed. Every process must call this."""
        new_entries = {row: self.entries[row].cpu().clone() for row in self.unshared_row_indices}
        self.unshared_row_indices = []
        for process_entries in gather_object([new_entries]):
            for row, entry in process_entries.items():
                if row not in self.entries:
                    self.entries[row] = entry.to(device)


def _pack_entries(detections: Detections) -> tuple[Tensor, ...]:
    scores = torch.where(detections.mask, detections.scores, 0)
    table = torch.cat([detections.boxes, scores[..., None], detections.labels[..., None].float()], dim=2)
    capacity = MIN_ROW_CAPACITY
    while capacity < table.shape[1]:
        capacity *= 2
    return pad_rows(table, capacity).unbind()

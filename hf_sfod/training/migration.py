"""Converts checkpoints of format version 1 to the current format, in memory."""

import hashlib
import json
from typing import Any

_IDENTITY_KEYS = {
    "the starting model's digest": "model_digest",
    "the data's digest": "data_digest",
    "bytes per image": "image_byte_counts",
}
_OPTION_KEYS = {
    "images per step": "global_batch_size",
    "mixed precision": "mixed_precision",
    "the class mapping": "class_mapping",
}
_TRAINER_STATE_KEYS = {
    "position": "epoch_offset",
    "images_since_teacher_moved": "images_since_ema_update",
    "skipped_in_a_row": "consecutive_skipped_steps",
    "unreadable": "unreadable_images",
    "history": "log_history",
}


def _rename_keys(values: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in values.items()}


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of `checkpoint.json`."""
    options = _rename_keys(metadata["identity"], _OPTION_KEYS)
    identity = {new_key: options.pop(old_key) for old_key, new_key in _IDENTITY_KEYS.items()}
    # Version 1 has no run id. This one is the same for all checkpoints of a run.
    run_id = hashlib.sha256(json.dumps(metadata["identity"]).encode()).hexdigest()[:32]
    return {**metadata, "run_id": run_id, "identity": {"options": options, **identity}}


def migrate_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of `training_state.pt`."""
    trainer_state = _rename_keys(state["progress"], _TRAINER_STATE_KEYS)
    # Version 1 stores pseudo-label counts only in the log, as means per image.
    label_count = image_count = 0
    for entry in trainer_state["log_history"]:
        class_means = [value for key, value in entry.items() if key.startswith("pseudo_labels/")]
        if class_means:
            label_count += round(sum(class_means) * entry["images"])
            image_count += entry["images"]
    trainer_state |= {"pseudo_label_count": label_count, "pseudo_labeled_image_count": image_count}

    monitor_state = state["monitor"]
    if monitor_state is not None:
        monitor_state = _rename_keys(monitor_state, {"plausible": "baseline_counts"}) | {"findings": []}
    return {"learner": state["learner"], "monitor": monitor_state, "trainer_state": trainer_state}

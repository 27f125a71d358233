"""The section of example images: each model's detections and the ground truth, side by side."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from hf_sfod.data import LabeledImage, open_image
from hf_sfod.data.loading import Row
from hf_sfod.evaluation.drawing import draw_detections
from hf_sfod.evaluation.health import DETECTION_SCORE_THRESHOLD
from hf_sfod.evaluation.inference import filter_by_score
from hf_sfod.reporting.comparison import ModelResults, count_added_and_removed, rank_by_change
from hf_sfod.reporting.dataset import ReportDataset
from hf_sfod.reporting.page import Figure, Panel, Section

MAX_EXAMPLES = 8
DISPLAY_SIZE = 540  # the long side, in pixels


def _draw_panel(title: str, image: Image.Image, detections: LabeledImage, class_names: Sequence[str]) -> Panel:
    # Boxes are drawn after resizing, so that their captions are legible at the display size.
    scale = DISPLAY_SIZE / max(image.size)
    width, height = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    boxes = detections.boxes * np.tile([width / image.width, height / image.height], 2)
    annotated_image = draw_detections(
        image.resize((width, height)), boxes, detections.labels, detections.scores, class_names
    )
    buffer = io.BytesIO()
    annotated_image.save(buffer, "JPEG", quality=85, subsampling=0)
    return Panel(f"{title}: {len(boxes)} {'box' if len(boxes) == 1 else 'boxes'}", "image/jpeg", buffer.getvalue())


def _build_figure(
    row: Row, index: int, dataset: ReportDataset, results: Mapping[str, ModelResults], class_names: Sequence[str]
) -> Figure:
    """Return one panel per model, and one for the ground truth, of the image at `index` in the sample."""
    columns = {
        name: filter_by_score(result.detections[index], DETECTION_SCORE_THRESHOLD) for name, result in results.items()
    }
    model_detections = list(columns.values())
    description = ""
    if len(model_detections) > 1:
        added_count, removed_count = count_added_and_removed(*model_detections)
        description = f"{added_count} added, {removed_count} removed."
    if dataset.evaluator:
        reference = dataset.evaluator.references[dataset.sampled_indices[index]]
        columns["Ground truth"] = model_detections[0]._replace(
            boxes=reference["boxes"], labels=reference["labels"], scores=None
        )
    image = open_image(row["image"], row["file_name"])
    panels = [_draw_panel(title, image, detections, class_names) for title, detections in columns.items()]
    return Figure(row["file_name"], description, panels, layout="row" if len(panels) > 1 else "cell")


def build_examples_section(
    dataset: ReportDataset, results: Mapping[str, ModelResults], class_names: Sequence[str]
) -> Section:
    """Show the images that changed most between two models, or those with the most detections of a single model."""
    model_detections = [result.detections for result in results.values()]
    has_source_model = len(model_detections) > 1
    after = model_detections[-1]
    before = model_detections[0] if has_source_model else [filter_by_score(image, 1) for image in after]
    ranked_indices = rank_by_change(before, after)[:MAX_EXAMPLES]

    ascending_indices = sorted(ranked_indices)
    rows = dataset.select_rows([dataset.sampled_indices[index] for index in ascending_indices])
    rows_by_index = dict(zip(ascending_indices, rows))
    figures = [_build_figure(rows_by_index[index], index, dataset, results, class_names) for index in ranked_indices]

    sample = f"{len(after):,} sampled images"
    condition = f"above a score of {DETECTION_SCORE_THRESHOLD}"
    if not has_source_model:
        return Section("Detections", f"Of {sample}, those with the most boxes {condition}.", figures)
    top_index = ranked_indices[0]
    if count_added_and_removed(before[top_index], after[top_index]) == (0, 0):
        return Section("Before and after", f"On {sample}, both models give the same boxes {condition}.", figures)
    description = (
        f"Of {sample}, those with the most added or removed boxes {condition}. "
        "Check that the added boxes are true positives, and that the removed ones were false positives."
    )
    return Section("What changed most", description, figures)

"""`hf_sfod.report` and `hf-sfod report` on small runs."""

import html
import json
import re
import shutil
import sys
from dataclasses import dataclass

import model_factories
import pytest
import runs
import torch
from accelerate.state import AcceleratorState, PartialState

import hf_sfod
from hf_sfod import InputError
from hf_sfod.cli import run_command
from hf_sfod.evaluation.scores import format_percent
from hf_sfod.reporting import api
from hf_sfod.reporting.dataset import load_report_dataset
from hf_sfod.run_record import load_run_record
from hf_sfod.utils.manifest import MANIFEST_FILE, read_manifest

pytestmark = pytest.mark.slow


def read_text(report_path):
    """Return the visible text of a report, on one line."""
    body = report_path.read_text("utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def count_example_images(report_path):
    return report_path.read_text("utf-8").count("data:image/jpeg")


def update_record(run_directory, **values):
    path = run_directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def write_detections_as_labels(model, dataset):
    """Write the model's high-confidence detections as COCO annotations, so that its AP is above zero."""
    images, annotations = [], []
    for image_id, image in enumerate(hf_sfod.predict(model, dataset, threshold=0.8)):
        images.append({"id": image_id, "file_name": image.file_name, "width": image.width, "height": image.height})
        for (x1, y1, x2, y2), label in zip(image.boxes.tolist(), image.labels.tolist()):
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"id": len(annotations), "image_id": image_id, "category_id": label, "bbox": box})
    class_names = hf_sfod.load_model(model).config.class_names
    categories = [{"id": label, "name": name} for label, name in enumerate(class_names)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (dataset / "annotations.json").write_text(json.dumps(coco))


def test_report_with_eval_dataset_has_every_figure(reported_run):
    text = read_text(reported_run / "report.html")
    expected_titles = [
        *("Detections per class", "Score distribution", "Pseudo-labels", "Losses", "AP per class", "Precision-recall"),
        *(f"False-negative rate by {name}" for name in ("size", "class group", "epoch and size", "epoch and class")),
        *("confidence against IoU", "feature distance", "Label assignment", "shifted boxes"),
    ]
    assert [title for title in expected_titles if title not in text] == []
    assert "no data for this chart" not in text and "are training images" not in text
    assert load_run_record(reported_run).verdict.status in text[:300].lower()
    assert count_example_images(reported_run / "report.html") == 5 * 3


def test_report_ap_equals_evaluate_for_any_sample_size(source_model, scenes, tmp_path, disable_charts):
    dataset = shutil.copytree(scenes / "train", tmp_path / "data", ignore=shutil.ignore_patterns("*.json"))
    write_detections_as_labels(source_model, dataset)
    runs.adapt(source_model, dataset, tmp_path / "run", "adabn")
    degraded_model = hf_sfod.load_model(tmp_path / "run")
    degraded_model.classifier.bias.data[0] -= 5
    hf_sfod.save_model(degraded_model, tmp_path / "run")

    text = read_text(hf_sfod.report(tmp_path / "run", dataset, max_images=2))
    before, after = hf_sfod.evaluate(source_model, dataset), hf_sfod.evaluate(tmp_path / "run", dataset)
    assert before["map_50"] > after["map_50"] > 0
    assert f"Worse than the source model on these labels: AP50 fell from {format_percent(before['map_50'])} to " in text
    assert f"mean over classes {format_percent(before['map_50'])} {format_percent(after['map_50'])}" in text
    for name, box_count in after["boxes_per_class"].items():
        class_aps = [format_percent(scores["per_class"][name]) for scores in (before, after)]
        assert f"{name} ({box_count}) {' '.join(class_aps)}" in text
    assert "a seeded sample of 2 of the 7 images" in text and "on all 7 images" in text
    assert "took no training steps" in text
    assert "7 of these 7 images are training images: the run adapted on them, without their labels" in text


def test_report_command_is_deterministic_without_labels(run_directory, capsys):
    update_record(run_directory, eval_dataset=None)
    log_path = run_directory / "log.jsonl"
    training_lines = [line for line in log_path.read_text().splitlines() if "loss" in json.loads(line)]
    log_path.write_text("\n".join([*training_lines, '{"truncated']))
    run_command("report", [str(run_directory), "--max_images", "3"])
    report_path = run_directory / "report.html"
    assert str(report_path) in capsys.readouterr().out
    text, expected_content = read_text(report_path), report_path.read_bytes()
    assert count_example_images(report_path) == 3 * 2
    assert "This page used no labels" in text and "AP per class" not in text and "Pseudo-labels" in text
    assert hf_sfod.report(run_directory, max_images=3).read_bytes() == expected_content


def test_report_accepts_missing_labels_and_rejects_invalid_ones(run_directory, reported_run, tmp_path, disable_charts):
    dataset = shutil.copytree(reported_run.parent / "data" / "val", tmp_path / "images")
    annotation_path = dataset / "_annotations.coco.json"
    annotation_path.write_text(annotation_path.read_text()[:-40])
    with pytest.raises(InputError, match=r"_annotations\.coco\.json"):
        hf_sfod.report(run_directory, dataset)
    assert not (run_directory / "report.html").exists()
    annotation_path.unlink()
    (dataset / "0001.png").write_bytes(b"corrupt")
    text = read_text(hf_sfod.report(run_directory, dataset))
    assert "images (without labels)" in text and "4 of the 5 images" in text


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"source_model": "/missing/model"}, "--source_model"),
        ({"eval_dataset": "/missing/dataset"}, "--dataset_name"),
        ({"eval_dataset": None, "dataset": None}, "--dataset_name"),
        ({"format_version": 99}, "run.json"),
    ],
)
def test_report_error_names_option_for_missing_input(run_directory, values, expected_message):
    update_record(run_directory, **values)
    with pytest.raises(InputError, match=expected_message):
        hf_sfod.report(run_directory)


def test_report_accepts_moved_inputs(run_directory, reported_run, source_model, disable_charts):
    update_record(run_directory, source_model="/moved/source", eval_dataset="/moved/data")
    root = reported_run.parent
    report_path = hf_sfod.report(run_directory, root / "data", source_model=root / "source")
    assert read_text(report_path) == read_text(reported_run / "report.html")
    with pytest.raises(InputError, match="its classes are not those of"):
        hf_sfod.report(run_directory, source_model=source_model)


def test_report_rejects_invalid_arguments(run_directory, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"there is no run\.json"):
        hf_sfod.report(tmp_path)
    with pytest.raises(InputError, match="--max_images"):
        hf_sfod.report(run_directory, max_images=0)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match=r"\[report\]"):
        hf_sfod.report(run_directory)


def test_report_handles_single_class_model_without_detections(scenes, tmp_path):
    model = model_factories.build_detector(classes=["car"])
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor([-20.0, 20]))
    hf_sfod.train(scenes, tmp_path, model=model, max_steps=1, **runs.FAST_OPTIONS)
    report_path = hf_sfod.report(tmp_path, scenes)
    text = read_text(report_path)
    assert "Trained on labels" in text and "Source" not in text and "AP50 0.0 " in text
    assert "There is no detection at any score" in text and "no data for this chart" in text
    assert "The log has no scores per epoch" in text and "Pseudo-labels The" not in text
    assert count_example_images(report_path) == 5 * 2


def test_report_flags_training_images(scenes, tmp_path, disable_charts):
    dataset = shutil.copytree(scenes, tmp_path / "data")
    model = model_factories.build_detector(classes=["car"])
    hf_sfod.train(dataset, tmp_path / "run", model=model, max_steps=1, **runs.FAST_OPTIONS)

    def render_text(source, split=None):
        return read_text(hf_sfod.report(tmp_path / "run", source, split=split, max_images=1))

    expected_warning = "7 of these 7 images are training images, so the scores overestimate accuracy"
    assert expected_warning in render_text(dataset, "train")
    renamed_copy = shutil.copytree(dataset / "train", tmp_path / "copy" / "test").parent
    assert expected_warning in render_text(hf_sfod.prepare(renamed_copy, tmp_path / "prepared"))
    assert "training images" not in render_text(dataset)
    assert "unknown whether these are held-out images" in render_text(dataset.rename(tmp_path / "moved"))


def test_report_uses_recorded_overlap_if_training_dataset_is_unavailable(run_directory, disable_charts):
    update_record(run_directory, dataset=None, eval_overlap_count=2)
    assert "2 of these 5 images are training images" in read_text(hf_sfod.report(run_directory, max_images=1))


def test_report_shows_rollback_to_in_memory_source_model(source_model, scenes, tmp_path, disable_charts):
    @dataclass
    class Diverging(hf_sfod.LPLD):
        guarded = True

        def losses(self, step):
            return {name: loss * torch.nan for name, loss in super().losses(step).items()}

    model = hf_sfod.load_model(source_model)
    model.classifier.bias.data += 1  # differs from the saved model, so the run stores a copy
    runs.adapt(model, scenes, tmp_path / "run", Diverging(), max_steps=1)
    assert (tmp_path / "run" / "source_model").is_dir()
    text = read_text(hf_sfod.report((tmp_path / "run").rename(tmp_path / "moved")))
    assert "Stopped: a health check failed, so the result is the source model, unchanged." in text
    assert "gradient that was not finite" in text and "both models give the same boxes" in text


def test_report_shows_unhealthy_status_as_warning(run_directory, disable_charts):
    verdict = {"healthy": False, "summary": "Run `hf-sfod report`.", "findings": ["Collapsed."], "status": "unhealthy"}
    update_record(run_directory, eval_dataset=None, verdict=verdict)
    report_path = hf_sfod.report(run_directory, max_images=1)
    assert "Unhealthy: the model failed a health check. Collapsed." in read_text(report_path)
    assert 'class="verdict warning"' in report_path.read_text("utf-8")


def test_report_uses_streaming_and_class_map_of_run(
    run_directory, reported_run, scenes, tmp_path, monkeypatch, disable_charts
):
    dataset = str(hf_sfod.prepare([scenes], tmp_path / "prepared"))
    options = {"streaming": True, "class_map": ["person=<script>"]}
    data_options = load_run_record(run_directory).data_options | options
    update_record(run_directory, dataset=dataset, eval_dataset=dataset, data_options=data_options)
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)  # after each pass over a shuffled stream
    monkeypatch.setattr(api, "MAX_ANALYZED_IMAGES", 2)
    text = read_text(hf_sfod.report(run_directory, max_images=3))
    scores = hf_sfod.evaluate(run_directory, dataset, **options)
    assert f"<script> ({scores['boxes_per_class']['<script>']})" in text
    assert "sample of 3 of the 5 images" in text and "sample of 2 of the 5 images" in text

    update_record(run_directory, eval_dataset=None)
    report_path = hf_sfod.report(run_directory)
    assert "7 images of the stream" in read_text(report_path) and count_example_images(report_path) == 7 * 2
    stream = load_report_dataset(load_run_record(run_directory), None, None, {}, max_images=7)
    file_names = [row["file_name"] for row in stream.select_rows(stream.sampled_indices)]
    assert [row["file_name"] for row in stream.select_rows([1, 4])] == [file_names[1], file_names[4]]
    # This dataset has no class `person`, so the run's class map is dropped.
    assert "AP per class" in read_text(hf_sfod.report(run_directory, reported_run.parent / "data", max_images=1))


@pytest.mark.parametrize("has_manifest", [True, False])
def test_report_never_replaces_user_file(run_directory, has_manifest):
    if not has_manifest:
        (run_directory / MANIFEST_FILE).unlink()
    report_path = run_directory / "report.html"
    report_path.write_text("<!doctype html><title>My notes</title>")
    with pytest.raises(InputError, match=r"report\.html: .* never replaced"):
        hf_sfod.report(run_directory)
    assert report_path.read_text() == "<!doctype html><title>My notes</title>"


def test_report_replaces_report_without_manifest(run_directory, disable_charts):
    (run_directory / MANIFEST_FILE).unlink()
    report_path = run_directory / "report.html"
    report_path.write_text("<!doctype html>\n<html>\n<head>\n<title>night · hf-sfod report</title>", encoding="utf-8")
    assert "AP per class" in read_text(hf_sfod.report(run_directory, max_images=1))
    entry = read_manifest(run_directory)["report.html"]
    assert entry.role == "report" and entry.matches_file(report_path)


def test_report_changes_no_global_state_or_model_mode(run_directory, reported_run, monkeypatch, disable_charts):
    accelerator_state = {"_mixed_precision": "bf16"}
    monkeypatch.setattr(AcceleratorState, "_shared_state", accelerator_state)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    source_model = hf_sfod.load_model(reported_run.parent / "source").train()
    rng_state = torch.get_rng_state()
    hf_sfod.report(run_directory, source_model=source_model, max_images=1)
    assert (accelerator_state, PartialState._shared_state) == ({"_mixed_precision": "bf16"}, {})
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert source_model.training

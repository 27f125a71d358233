import numpy as np
import pytest
import runs
from accelerate import Accelerator
from PIL import Image

import hf_sfod
from hf_sfod.data import LabeledImage
from hf_sfod.evaluation.health import check_detection_rate, compare_detections
from hf_sfod.training.monitor import HealthMonitor

CLASS_NAMES = ["car", "bus"]


def make_detections(car_scores=(), bus_scores=(), y_offset=0):
    """Return 20 identical images, with one box per score and no overlap between boxes."""
    labels = np.array([0] * len(car_scores) + [1] * len(bus_scores), int)
    boxes = np.array([[20 * i, y_offset, 20 * i + 10, y_offset + 10] for i in range(len(labels))], np.float32)
    return [LabeledImage("a", 999, 99, boxes.reshape(-1, 4), labels, np.array([*car_scores, *bus_scores]))] * 20


SOURCE = make_detections([0.9, 0.9, 0.9, 0.3], [0.85])
BASELINE_COUNTS = np.array([80, 20])


@pytest.mark.parametrize(
    ("adapted", "expected_finding"),
    [
        (make_detections([0.9]), "collapsed, from 4.00 to 1.00"),
        (make_detections([0.9] * 15, [0.9] * 4), "rose from 4.00 to 19.00"),
        (make_detections([0.9] * 4), "class bus is no longer detected: from 20 detections above 0.8 to 0 above 0.2"),
        (make_detections([0.9] * 4, [0.9] * 5), "class bus is over-detected: from 20 detections to 100"),
        (make_detections([1.0] * 4, [1.0]), "saturated"),
        (make_detections([0.9] * 4, [0.9], y_offset=50), "Only 0 of the source model's 80 high-confidence"),
    ],
)
def test_compare_detections_yields_one_finding_per_failure(adapted, expected_finding):
    (finding,) = compare_detections(SOURCE, adapted, CLASS_NAMES, BASELINE_COUNTS)
    assert expected_finding in finding


@pytest.mark.parametrize(
    "adapted", [SOURCE, make_detections([0.99] * 4, [0.99, 0.8]), make_detections([0.7, 0.6, 0.6], [0.6])]
)
def test_compare_detections_accepts_moderate_changes(adapted):
    assert list(compare_detections(SOURCE, adapted, CLASS_NAMES, BASELINE_COUNTS)) == []


def test_compare_detections_reports_the_compared_counts_of_a_missing_class():
    source_detections = make_detections([0.9] * 3, [0.85, 0.6])
    adapted_detections = make_detections([0.9] * 3)[:18] + make_detections([0.9] * 3, [0.3])[:2]
    (finding,) = compare_detections(source_detections, adapted_detections, CLASS_NAMES, BASELINE_COUNTS)
    assert "from 20 detections above 0.8 to 2 above 0.2" in finding


def test_check_detection_rate_depends_on_the_adapted_model():
    low_scores = make_detections([0.3])
    assert list(check_detection_rate(low_scores, SOURCE, 2)) == []
    (finding,) = check_detection_rate(SOURCE, low_scores, 2)
    assert "0 detections above 0.5 in 20 images, where the source model has 80" in finding


@pytest.mark.parametrize(
    ("method", "options", "expected_status"),
    [
        ("adabn", {}, "unhealthy"),
        ("lpld", {}, "unhealthy"),
        ("auto", {"min_shift": 0}, "stopped"),
        ("auto", {"min_shift": 100}, "unhealthy"),
    ],
)
def test_adapt_reports_a_model_that_detects_nothing(method, options, expected_status, tiny_model, scenes, tmp_path):
    model = hf_sfod.load_model(tiny_model)
    model.classifier.bias.data[-1] = 100  # the background logit
    verdict = runs.adapt(model, scenes, tmp_path, method, max_steps=2, **options).verdict
    assert (verdict["healthy"], verdict["status"]) == (False, expected_status)
    assert "no detections on the sampled target images" in verdict["findings"][-1]


@pytest.mark.slow
def test_guard_rolls_back_a_diverged_run_that_lpu_only_reports(source_model, scenes, tmp_path):
    options = {"optim": "adamw", "learning_rate": 0.02, "max_steps": 16}
    unguarded = runs.adapt(source_model, scenes, tmp_path / "lpu", "lpu", teacher_keep_rate=0.5, **options)
    assert unguarded.verdict["status"] == "unhealthy"
    assert not runs.have_identical_weights(tmp_path / "lpu", source_model)

    guarded = runs.adapt(source_model, scenes, tmp_path / "auto", "auto", **options)
    assert guarded.verdict["status"] == "stopped"
    assert "the result is the source model" in guarded.verdict["summary"]
    assert runs.read_record(tmp_path / "auto")["steps"] < 16
    assert runs.have_identical_weights(tmp_path / "auto", source_model)


@pytest.mark.slow
def test_guard_returns_the_last_healthy_model(source_model, scenes, tmp_path, monkeypatch):
    def compute_learning_rate(options, step_index, total_steps):
        return 1e-6 if step_index < 8 else 0.02

    monkeypatch.setattr("hf_sfod.training.trainer.compute_learning_rate", compute_learning_rate)
    result = runs.adapt(source_model, scenes, tmp_path, "auto", optim="adamw", max_steps=16, save_steps=8)
    assert "the last healthy model, from step 8" in result.verdict["summary"]
    assert runs.have_identical_weights(tmp_path, tmp_path / "checkpoint-8")


def test_adapt_reports_too_few_pseudo_labels(tiny_model, scenes, tmp_path):
    verdict = runs.adapt(tiny_model, scenes, tmp_path, confidence_threshold=1.0).verdict
    assert "too few pseudo-labels" in verdict["findings"][0]
    assert runs.read_record(tmp_path)["verdict"] == verdict


def test_auto_has_pseudo_labels_at_any_confidence_threshold(tiny_model, scenes, tmp_path):
    assert runs.adapt(tiny_model, scenes, tmp_path, "auto", confidence_threshold=1.0).verdict["healthy"]


def test_guard_returns_the_source_model_for_blank_images(tiny_model, tmp_path):
    (tmp_path / "blank").mkdir()
    for gray_level in range(0, 250, 50):
        Image.new("L", (128, 64), gray_level).save(tmp_path / f"blank/{gray_level}.png")
    verdict = runs.adapt(tiny_model, tmp_path / "blank", tmp_path / "run", "auto").verdict
    assert "100% of the images are blank." in verdict["findings"]
    assert runs.have_identical_weights(tmp_path / "run", tiny_model)


def test_adapt_with_a_low_learning_rate_is_healthy(finished_run):
    verdict = runs.read_record(finished_run)["verdict"]
    assert (verdict["healthy"], verdict["status"], verdict["findings"]) == (True, "healthy", [])


@pytest.mark.slow
def test_auto_trains_only_under_a_domain_shift(source_model, scenes, tmp_path):
    verdict = hf_sfod.adapt(source_model, scenes, tmp_path / "unshifted", **runs.FAST_OPTIONS).verdict
    assert (verdict["healthy"], verdict["status"]) == (True, "skipped")
    assert runs.have_identical_weights(tmp_path / "unshifted", source_model)
    assert runs.read_record(tmp_path / "unshifted")["steps"] == 0

    (tmp_path / "dark").mkdir()
    for path in scenes.glob("train/*.png"):
        Image.open(path).point(lambda value: 0.8 * value).save(tmp_path / "dark" / path.name)
    hf_sfod.adapt(source_model, tmp_path / "dark", tmp_path / "shifted", **runs.FAST_OPTIONS)
    assert runs.read_record(tmp_path / "shifted")["steps"] > 0


@pytest.mark.parametrize(("other_scores", "expected_finding_count"), [([0.9], 0), ([], 1)])
def test_health_monitor_enlarges_a_sample_of_background_images(
    other_scores, expected_finding_count, tiny_model, scenes, monkeypatch
):
    def detect_rows(model, rows, *args, **kwargs):
        return make_detections()[:2] + make_detections(other_scores)[: len(rows) - 2]

    monkeypatch.setattr("hf_sfod.training.monitor.detect_rows", detect_rows)
    model, rows = hf_sfod.load_model(tiny_model), list(hf_sfod.load_images(scenes))[:4]
    monitor = HealthMonitor(model, lambda row_count: rows[:row_count], 2, Accelerator(cpu=True), is_guarded=False)
    assert len(monitor.run_checks(model, None, is_final=True)) == expected_finding_count

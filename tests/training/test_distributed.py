"""Runs on two processes, and runs that are killed. One launch runs many jobs, because startup dominates its time."""

import json
from typing import NamedTuple

import pytest
import runs

import hf_sfod
from hf_sfod.methods.auto import low_score_classes

pytestmark = pytest.mark.slow

SHARDED_METHODS = ["lpld", "lpu", "auto", "adabn"]
TEACHER_METHODS = ["mean_teacher", "lpld", "lpu", "irg", "pseudo_label", "auto"]


class KillCase(NamedTuple):
    process_count: int
    worker_count: int
    method: str
    fault: dict
    saved_steps: list[int]  # periodic checkpoints are at steps 3 and 6, and epochs end at steps 4 and 8


KILL_CASES = [
    KillCase(1, 0, "lpld", {"kind": "SIGKILL", "step": 6}, [3]),
    KillCase(1, 2, "auto", {"save_step": 6}, [3]),
    KillCase(2, 0, "lpu", {"save_step": 6}, [3]),
    KillCase(2, 2, "auto", {"health_check_step": 4}, [3, 4]),
    KillCase(2, 0, "lpld", {"kind": "SIGTERM", "step": 5}, [3, 5]),
]


def read_rank_reports(directory):
    reports = [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [report["process_count"] for report in reports] == [2, 2]
    return reports


def assert_ranks_have_equal_weights(directory):
    first_report, second_report = read_rank_reports(directory)
    assert first_report["checksum"] == second_report["checksum"]


def assert_equal_up_to_rounding(first_run, second_run, initial_model):
    update_norm = runs.compute_weight_distance(first_run, initial_model)
    assert runs.compute_weight_distance(first_run, second_run) < 0.02 * update_norm


@pytest.fixture(scope="module")
def jobs_root(source_model, scenes, tmp_path_factory):
    """Kill the runs of `KILL_CASES`, then run all two-process jobs, including the resumption of those runs."""
    root = tmp_path_factory.mktemp("distributed")

    def build_job(name, method="lpld", process_count=2, **options):
        paths = {"model": source_model, "data": scenes, "output_dir": root / name}
        return {
            **paths,
            "method": method,
            "per_device_train_batch_size": 2 // process_count,
            "save_steps": 0,
            **options,
        }

    jobs = []
    for index, case in enumerate(KILL_CASES):
        job = build_job(
            f"killed{index}", case.method, case.process_count, dataloader_num_workers=case.worker_count, save_steps=3
        )
        process = runs.launch_jobs(case.process_count, [{**job, "fault": case.fault}])
        assert process.returncode != 0
        names = sorted(path.name for path in job["output_dir"].glob("[cm]*"))
        assert names == [f"checkpoint-{step}" for step in case.saved_steps], process.stderr
        if case.process_count == 2:
            jobs.append({**job, "resume_from_checkpoint": "latest"})

    jobs += [build_job(method, method) for method in SHARDED_METHODS]
    for ranks in ([1], [0, 1]):
        fault = {"ranks_without_detections": ranks}
        for method in TEACHER_METHODS:
            options = {} if method == "auto" else {"confidence_threshold": 0.5}
            jobs.append(build_job(f"{method}{len(ranks)}", method, max_steps=2, fault=fault, **options))
    hf_sfod.prepare([scenes], root / "data")
    jobs += [
        build_job("finished", resume_from_checkpoint="latest", max_steps=1),
        build_job("finished", resume_from_checkpoint="latest", max_steps=1),
        build_job("defaults", per_device_train_batch_size=None, learning_rate=None, max_steps=1),
        build_job("accumulated", gradient_accumulation_steps=2),
        build_job("low_score_classes", "auto", fault={"low_score_classes": True}),
        build_job("no_shift", "auto", min_shift=0.1),
        build_job("nan", "lpu", fault={"kind": "nan", "step": 2}),
        {"call": "evaluate", "model": source_model, "data": scenes, "output_dir": root / "scores"},
        {"call": "train", "model": source_model, "dataset": scenes, "output_dir": root / "train", "max_steps": 5},
        build_job("stream", data=root / "data", streaming=True),
        build_job("bf16", "lpu", bf16=True, max_steps=2),
    ]
    process = runs.launch_jobs(2, jobs)
    assert process.returncode == 0, process.stderr
    return root


@pytest.mark.parametrize("method", SHARDED_METHODS)
def test_adapt_does_not_depend_on_batch_sharding(method, jobs_root, source_model, scenes, tmp_path):
    assert_ranks_have_equal_weights(jobs_root / method)
    runs.adapt(source_model, scenes, tmp_path / "single", method)
    accumulation_options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    runs.adapt(source_model, scenes, tmp_path / "accumulated", method, **accumulation_options)
    for sharded_run in (jobs_root / method, tmp_path / "accumulated"):
        assert_equal_up_to_rounding(tmp_path / "single", sharded_run, source_model)


def test_adapt_divides_the_default_batch_among_processes(jobs_root):
    (entry,) = runs.read_log(jobs_root / "defaults")
    assert (entry["images"], entry["learning_rate"]) == (4, 1e-3)


def test_auto_retention_loss_matches_one_process(jobs_root, source_model, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(low_score_classes, "is_low_score_class", lambda scores, image_count: True)
    runs.adapt(source_model, scenes, tmp_path, "auto")
    assert_equal_up_to_rounding(tmp_path, jobs_root / "low_score_classes", source_model)
    assert not runs.have_identical_weights(jobs_root / "auto", jobs_root / "low_score_classes")


def test_auto_skips_training_on_all_processes(jobs_root, source_model):
    assert_ranks_have_equal_weights(jobs_root / "no_shift")
    assert runs.have_identical_weights(jobs_root / "no_shift", source_model)
    assert runs.read_record(jobs_root / "no_shift")["verdict"]["status"] == "skipped"


def test_adapt_with_accumulation_or_streaming_matches_one_process(jobs_root, source_model, scenes, tmp_path):
    runs.adapt(source_model, scenes, tmp_path / "batch_4", per_device_train_batch_size=4)
    assert_equal_up_to_rounding(tmp_path / "batch_4", jobs_root / "accumulated", source_model)
    runs.adapt(source_model, jobs_root / "data", tmp_path / "stream", streaming=True)
    assert_equal_up_to_rounding(tmp_path / "stream", jobs_root / "stream", source_model)


@pytest.mark.parametrize("method", TEACHER_METHODS)
@pytest.mark.parametrize("empty_rank_count", [1, 2])
def test_adapt_finishes_if_ranks_have_no_pseudo_labels(method, empty_rank_count, jobs_root):
    directory = jobs_root / f"{method}{empty_rank_count}"
    assert_ranks_have_equal_weights(directory)
    label_means = [
        value for entry in runs.read_log(directory) for key, value in entry.items() if "pseudo_labels" in key
    ]
    assert any(label_means) == (empty_rank_count == 1)


def test_evaluate_and_predict_match_one_process(jobs_root, source_model, scenes):
    expected_boxes = [prediction.boxes.tolist() for prediction in hf_sfod.predict(source_model, scenes, threshold=0)]
    assert len(expected_boxes) == 5
    for report in read_rank_reports(jobs_root / "scores"):
        assert report["scores"] == hf_sfod.evaluate(source_model, scenes)
        assert report["boxes"] == expected_boxes


def test_training_step_skips_a_nan_on_one_rank_on_all_ranks(jobs_root):
    assert_ranks_have_equal_weights(jobs_root / "nan")
    assert runs.read_record(jobs_root / "nan")["skipped_steps"] == 1


def test_bf16_keeps_identical_float32_teachers(jobs_root):
    first_report, second_report = read_rank_reports(jobs_root / "bf16")
    assert first_report == second_report
    assert first_report["dtypes"] == ["torch.float32"]


def test_train_returns_the_same_model_on_all_ranks(jobs_root):
    assert_ranks_have_equal_weights(jobs_root / "train")


def test_resume_of_a_finished_run_runs_no_step(jobs_root):
    assert [report["steps"] for report in read_rank_reports(jobs_root / "finished")] == [[], []]


@pytest.mark.parametrize(("index", "case"), list(enumerate(KILL_CASES)))
def test_resume_after_a_kill_matches_an_uninterrupted_run(
    index, case, jobs_root, source_model, scenes, tmp_path, monkeypatch
):
    killed_run = jobs_root / f"killed{index}"
    if case.process_count == 1:
        uninterrupted_run = runs.adapt(source_model, scenes, tmp_path, case.method).output_dir
        steps = runs.record_steps(monkeypatch)
        options = {"resume_from_checkpoint": "latest", "dataloader_num_workers": case.worker_count}
        runs.adapt(source_model, scenes, killed_run, case.method, **options)
    else:
        uninterrupted_run = jobs_root / case.method
        steps = read_rank_reports(killed_run)[0]["steps"]
    assert steps == list(range(case.saved_steps[-1] + 1, 9))
    assert runs.have_identical_weights(killed_run, uninterrupted_run)

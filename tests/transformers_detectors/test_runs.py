"""Complete runs on a detector with a softmax (DETR) and one with sigmoids (RT-DETR)."""

import json
import shutil
from types import SimpleNamespace

import pytest
import runs
import torch
from huggingface_hub import ModelCard
from loopback_hub import LoopbackHub
from transformers_factories import build_processor, build_transformers_model

import hf_sfod
from hf_sfod.methods import METHODS
from hf_sfod.models.transformers_detector import modeling

pytestmark = pytest.mark.slow

MODEL_TYPES = ["detr", "rt_detr"]
# Four steps are one epoch of the 7 training images.
OPTIONS = {"max_steps": 5, "save_steps": 3, "learning_rate": 1e-6, "class_names": ["car", "person"]}


@pytest.fixture(scope="module", params=MODEL_TYPES)
def finished_run(request, get_source_directory, scenes, tmp_path_factory):
    """The source and output directories of an `auto` run, with checkpoint 3. Read-only."""
    source, output_directory = get_source_directory(request.param), tmp_path_factory.mktemp(request.param)
    result = runs.adapt(source, scenes, output_directory, "auto", eval_dataset_name=scenes, **OPTIONS)
    assert result.verdict["status"] == "healthy", result.verdict
    assert not runs.have_identical_weights(output_directory, output_directory / "checkpoint-3")
    return source, output_directory


def test_resume_matches_an_uninterrupted_run(finished_run, scenes, tmp_path, monkeypatch):
    source, output_directory = finished_run
    steps = runs.record_steps(monkeypatch)
    runs.adapt(source, scenes, tmp_path, "auto", resume_from_checkpoint=output_directory / "checkpoint-3", **OPTIONS)
    assert steps == [4, 5]
    assert runs.have_identical_weights(tmp_path, output_directory)
    runs.adapt(source, scenes, tmp_path, "auto", resume_from_checkpoint="latest", **OPTIONS)
    assert steps == [4, 5]
    other_options = OPTIONS | {"class_names": ["person", "car"]}
    with pytest.raises(hf_sfod.InputError, match="class_names was"):
        runs.adapt(source, scenes, tmp_path, "auto", resume_from_checkpoint="latest", **other_options)


def test_adapt_does_not_depend_on_target_labels(finished_run, scenes, tmp_path):
    source, output_directory = finished_run
    shutil.copytree(scenes / "train", tmp_path / "data/train", ignore=shutil.ignore_patterns("*.json"))
    runs.adapt(source, tmp_path / "data", tmp_path / "run", "auto", **OPTIONS)
    assert runs.have_identical_weights(tmp_path / "run", output_directory)


def test_report_compares_with_the_source_model_on_the_selected_classes(finished_run, tmp_path):
    shutil.copytree(finished_run[1], tmp_path / "run")
    page = hf_sfod.report(tmp_path / "run").read_text()
    assert "Source" in page
    assert "Adapted" in page


def test_push_model_uploads_a_model_whose_card_needs_no_hf_sfod(finished_run, tmp_path, monkeypatch):
    source, output_directory = finished_run
    with LoopbackHub() as hub:
        hub.patch_client(monkeypatch, tmp_path)
        hf_sfod.push_model(output_directory, "night")
        files = hub.models["tester/night"].files
    expected_names = {"README.md", "config.json", "model.safetensors", "preprocessor_config.json"}
    assert files.keys() == expected_names | {"hf_sfod_manifest.json"}
    card = ModelCard(files["README.md"].decode())
    assert source.name in card.data.tags
    assert "Plain transformers loads it, without hf_sfod" in card.text
    assert "import hf_sfod" not in card.text
    assert "R-CNN" not in card.text


def test_adapt_on_two_processes_if_one_has_no_pseudo_labels_or_images(get_source_directory, scenes, tmp_path):
    # The fourth step of an epoch has one image, so rank 1 has none.
    options = {"method": "lpld", "max_steps": 4, "save_steps": 0, "confidence_threshold": 0.3}
    options |= {"optim": "sgd", "learning_rate": 1e-2}  # AdamW would amplify rounding errors
    jobs = [
        {
            "model": get_source_directory(model_type),
            "data": scenes,
            "output_dir": tmp_path / f"{model_type}{len(ranks)}",
        }
        | {"per_device_train_batch_size": 1, "fault": {"ranks_without_detections": ranks}, **options}
        for model_type in MODEL_TYPES
        for ranks in ([], [1])
    ]
    process = runs.launch_jobs(2, jobs)
    assert process.returncode == 0, process.stderr
    for job in jobs:
        first, second = (json.loads((job["output_dir"] / f"rank{rank}.json").read_text()) for rank in (0, 1))
        assert first["process_count"] == 2
        assert first == second
    for model_type in MODEL_TYPES:
        source, sharded_run = get_source_directory(model_type), tmp_path / f"{model_type}0"
        assert not runs.have_identical_weights(sharded_run, tmp_path / f"{model_type}1")
        single_run = runs.adapt(source, scenes, tmp_path / model_type, **options).output_dir
        update_norm = runs.compute_weight_distance(single_run, source)
        assert runs.compute_weight_distance(single_run, sharded_run) < 0.02 * update_norm
        assert "analogue of the published method" in (single_run / "README.md").read_text()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_train_replaces_the_classes_of_a_model_object_without_modifying_it(model_type, scenes, tmp_path):
    model = build_transformers_model(model_type, ["N/A", "truck", "N/A", "car"])
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    detector = hf_sfod.TransformersDetector(model, build_processor(model_type))
    options = {"max_steps": 6, "per_device_train_batch_size": 7, "logging_steps": 1, "learning_rate": 1e-3}
    hf_sfod.train(scenes, tmp_path, model=detector, replace_classes=True, save_steps=0, **options)
    assert hf_sfod.load_model(tmp_path).config.class_names == ["car", "person", "sign"]
    log = runs.read_log(tmp_path)
    assert log[-1]["loss"] < log[0]["loss"]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "irg"}, "--method irg needs an RoI head, which detr does not have"),
        ({"distance_on": "pooled"}, "--distance_on pooled needs an RoI head"),
        ({"distillation": "cross_entropy_and_box"}, "cross_entropy_and_box needs an RoI head"),
        ({"torch_compile": True}, "--torch_compile does not support detr"),
    ],
)
def test_adapt_refuses_what_needs_faster_rcnn(options, message, get_source_directory, scenes, tmp_path):
    with pytest.raises(hf_sfod.InputError, match=message):
        runs.adapt(get_source_directory("detr"), scenes, tmp_path, **options)


@pytest.mark.parametrize("name", ["mean_teacher", "pseudo_label", "lpld", "lpu"])
def test_apply_model_defaults_lowers_only_a_default_threshold_for_sigmoid_scores(name):
    method_class = METHODS[name]
    default = method_class.confidence_threshold
    cases = [("sigmoid", {}, 0.4), ("sigmoid", {"confidence_threshold": default}, default), ("softmax", {}, default)]
    for score_type, options, expected in cases:
        method = method_class(**options)
        method.apply_model_defaults(SimpleNamespace(score_type=score_type))
        assert method.confidence_threshold == expected


def test_auto_does_not_report_a_collapse_for_detections_that_fusion_removed(
    get_source_directory, scenes, tmp_path, monkeypatch
):
    """The student keeps one of the source model's 12 duplicates per image, as its fused labels do."""
    source = get_source_directory("detr")
    assert all(len(prediction.boxes) == 12 for prediction in hf_sfod.predict(source, scenes, split="train"))
    steps, select_detections = runs.record_steps(monkeypatch), modeling.select_detections

    def select_best_detection_after_training(*arguments):
        detections = select_detections(*arguments)
        return detections.compact(1) if steps else detections

    monkeypatch.setattr(modeling, "select_detections", select_best_detection_after_training)
    options = {"max_steps": 1, "per_device_train_batch_size": 16, "learning_rate": 0}
    assert runs.adapt(source, scenes, tmp_path / "fused", "auto", **options).verdict["status"] == "healthy"
    steps.clear()
    verdict = runs.adapt(source, scenes, tmp_path / "single", "auto", fuse_views=False, **options).verdict
    assert "collapsed" in verdict["findings"][0]

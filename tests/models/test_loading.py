import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import hf_sfod


@pytest.fixture
def cached_repository(source_model, tmp_path, monkeypatch):
    """The id of a repository in an offline Hub cache. Its revision `v1` has another image size and zero weights."""
    repository_directory = tmp_path / "models--owner--detector"
    shutil.copytree(source_model, repository_directory / "snapshots" / ("a" * 40))
    model = hf_sfod.load_model(source_model)
    model.config.set_image_size(48)
    torch.nn.init.zeros_(model.classifier.weight)
    torch.nn.init.zeros_(model.classifier.bias)
    hf_sfod.save_model(model, repository_directory / "snapshots" / ("b" * 40))
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs/main").write_text("a" * 40)
    (repository_directory / "refs/v1").write_text("b" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return "owner/detector"


def test_load_model_reads_the_requested_revision(cached_repository):
    assert hf_sfod.load_model(cached_repository).config.image_size == 64
    model = hf_sfod.load_model(cached_repository, revision="v1")
    assert model.config.image_size == 48
    assert not model.classifier.weight.any()
    with pytest.raises(hf_sfod.InputError, match="at revision 'v2'"):
        hf_sfod.load_model(cached_repository, revision="v2")


def test_predict_and_evaluate_use_model_revision(cached_repository, scenes):
    # With zero weights, each of the three classes and the background has probability 0.25.
    predictions = hf_sfod.predict(cached_repository, scenes, threshold=0, model_revision="v1")
    assert {score for prediction in predictions for score in prediction.scores.tolist()} == {0.25}
    assert hf_sfod.evaluate(cached_repository, scenes, model_revision="v1")["false_negative_rate"]["all"] == 1


def test_auto_classes_load_a_subfolder_with_trust_remote_code_after_import(source_model, tmp_path):
    shutil.copytree(source_model, tmp_path / "night")
    keywords = {"subfolder": "night", "trust_remote_code": True}
    model = AutoModelForObjectDetection.from_pretrained(tmp_path, **keywords)
    assert torch.equal(model.classifier.weight, hf_sfod.load_model(source_model).classifier.weight)
    assert AutoImageProcessor.from_pretrained(tmp_path, **keywords).image_size == 64


def test_save_model_replaces_a_saved_model_but_no_other_config(source_model, tmp_path):
    model = hf_sfod.load_model(source_model)
    model.save_pretrained(tmp_path / "model")
    model.config.set_image_size(48)
    hf_sfod.save_model(model, tmp_path / "model")
    assert hf_sfod.load_model(tmp_path / "model").config.image_size == 48

    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    with pytest.raises(hf_sfod.InputError, match=r"config\.json already exists"):
        hf_sfod.save_model(model, tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"model_type": "detr"}'

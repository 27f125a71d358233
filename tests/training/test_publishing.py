"""`push_to_hub`, against a Hub on 127.0.0.1."""

import pytest
import runs
from huggingface_hub import constants
from loopback_hub import LoopbackHub

import hf_sfod
from hf_sfod import InputError

PUSH_OPTIONS = {"push_to_hub": True, "hub_model_id": "tester/night", "max_steps": 1}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
    with LoopbackHub() as hub:
        hub.patch_client(monkeypatch, tmp_path)
        yield hub


def test_adapt_replaces_the_upload_of_another_run_only_on_request(hub, tiny_model, scenes, tmp_path, monkeypatch):
    runs.adapt(tiny_model, scenes, tmp_path / "first", **PUSH_OPTIONS)
    repository = hub.models["tester/night"]
    steps = runs.record_steps(monkeypatch)
    with pytest.raises(InputError, match="hub_overwrite"):
        runs.adapt(tiny_model, scenes, tmp_path / "second", seed=1, **PUSH_OPTIONS)
    assert steps == []
    assert repository.files["model.safetensors"] == (tmp_path / "first/model.safetensors").read_bytes()

    runs.adapt(tiny_model, scenes, tmp_path / "second", seed=1, hub_overwrite=True, **PUSH_OPTIONS)
    assert repository.files["model.safetensors"] == (tmp_path / "second/model.safetensors").read_bytes()


@pytest.mark.parametrize("is_modified_object", [False, True])
def test_adapt_never_replaces_the_source_repository(is_modified_object, hub, tiny_model, scenes, tmp_path):
    runs.adapt(tiny_model, scenes, tmp_path / "first", **PUSH_OPTIONS)
    model = "tester/night"
    if is_modified_object:
        model = hf_sfod.load_model(tiny_model)
        model.name_or_path = "tester/night"
    with pytest.raises(InputError, match="source model"):
        runs.adapt(model, scenes, tmp_path / "second", hub_overwrite=True, **PUSH_OPTIONS)
    assert len(hub.models["tester/night"].commits) == 1


def test_adapt_uploads_an_unhealthy_model_only_on_request(hub, tiny_model, scenes, tmp_path, caplog):
    options = {**PUSH_OPTIONS, "confidence_threshold": 1.0, "resume_from_checkpoint": "latest"}
    result = runs.adapt(tiny_model, scenes, tmp_path / "run", **options)
    assert (result.verdict["status"], result.url, hub.models) == ("unhealthy", None, {})
    assert "--hub_allow_unhealthy" in caplog.text

    result = runs.adapt(tiny_model, scenes, tmp_path / "run", hub_allow_unhealthy=True, **options)
    assert result.url.endswith("tester/night")
    assert hub.models["tester/night"].files["model.safetensors"] == (tmp_path / "run/model.safetensors").read_bytes()

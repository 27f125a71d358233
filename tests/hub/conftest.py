import pytest
from huggingface_hub import constants
from loopback_hub import LoopbackHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with LoopbackHub() as hub:
        hub.patch_client(monkeypatch, tmp_path)
        yield hub


@pytest.fixture(autouse=True)
def hub_cache(monkeypatch, tmp_path):
    """The client's cache directory, which `hub.build_environment(tmp_path)` also sets for a subprocess."""
    cache_directory = tmp_path / "hf_home" / "hub"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    return cache_directory

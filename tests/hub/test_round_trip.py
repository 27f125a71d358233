"""The cards of real runs, and their upload to a mock Hub."""

import ast
import re
import subprocess
import sys
from dataclasses import dataclass

import model_factories
import pytest
import runs
from huggingface_hub import ModelCard

from hf_sfod import LPLD, InputError, train

PRINT_ALL_DETECTIONS = "print(detector(Image.radial_gradient('L'), threshold=0))"


@pytest.mark.slow
def test_adapt_pushes_private_model_that_card_snippet_loads(hub, source_model, scenes, tmp_path):
    output_directory = tmp_path / "night"
    runs.adapt(
        source_model, scenes, output_directory, push_to_hub=True, eval_dataset_name=scenes, report_to="tensorboard"
    )
    repo = hub.models["tester/night"]
    assert repo.private
    model_files = ["README.md", "config.json", "model.safetensors", "modeling_hf_sfod.py", "preprocessor_config.json"]
    assert repo.commits == [sorted([*model_files, "hf_sfod_manifest.json"])]
    assert not any(str(tmp_path.parent).encode() in content for content in repo.files.values())
    local_card = (output_directory / "README.md").read_text()

    cards = [local_card, repo.files["README.md"].decode()]
    snippets = [re.search(r"```python\n(.*?)```", card, re.DOTALL)[1] for card in cards]
    script = "\n".join(snippet + PRINT_ALL_DETECTIONS for snippet in snippets)
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=output_directory,
        env=hub.build_environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    _, local_detections, _, hub_detections = map(ast.literal_eval, result.stdout.splitlines())
    assert local_detections and hub_detections == local_detections
    assert list(tmp_path.glob("hf_home/hub/models--tester--night/snapshots/*/model.safetensors"))


def test_adapt_checks_login_before_training(hub, source_model, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(InputError, match="login"):
        runs.adapt(source_model, scenes, tmp_path / "night", push_to_hub=True)
    assert not (tmp_path / "night").exists()


@pytest.mark.slow
def test_adapt_saves_model_and_prints_retry_command_if_upload_fails(hub, source_model, scenes, tmp_path):
    hub.failing_commit_count = 99
    with pytest.raises(InputError, match="To retry: hf-sfod push"):
        runs.adapt(source_model, scenes, tmp_path / "night", push_to_hub=True, max_steps=1)
    assert not runs.have_identical_weights(tmp_path / "night", source_model)


@pytest.mark.slow
def test_model_card_names_unregistered_subclass_without_citation(source_model, scenes, tmp_path):
    @dataclass
    class HalvedLoss(LPLD):
        def losses(self, step):
            return {name: loss / 2 for name, loss in super().losses(step).items()}

    runs.adapt(source_model, scenes, tmp_path / "night", HalvedLoss(), max_steps=1)
    card = (tmp_path / "night" / "README.md").read_text("utf-8")
    assert "## Method\n\nHalvedLoss\n" in card
    assert "bibtex" not in card and "lpld" not in card.lower()


@pytest.mark.slow
@pytest.mark.parametrize(("eval_split", "is_training_split"), [("train", True), ("validation", False)])
def test_model_card_flags_scores_on_training_images(scenes, tmp_path, eval_split, is_training_split):
    model = model_factories.build_detector()
    train(
        scenes, tmp_path, model=model, max_steps=1, eval_dataset_name=scenes, eval_split=eval_split, **runs.FAST_OPTIONS
    )
    card = ModelCard.load(tmp_path / "README.md")
    assert ("7 of the evaluation images are training images" in card.text) == is_training_split
    assert (card.data.eval_results is None) == is_training_split

"""The model card, parsed with huggingface_hub and a CommonMark renderer."""

import ast

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_sfod.evaluation.scores import score_detections
from hf_sfod.hub.card import write_model_card
from hf_sfod.run_record import RunRecord
from hf_sfod.utils.text import strip_directories

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP_SAMPLES = [
    "a | b",
    "<b>bold<b> &amp; ~~deleted~~",
    "![image](x.png) `code` **strong** _italic_",
    "two\n---\nlicense: mit\n# lines",
    '``` it\'s "quoted"',
    "1. 自転車: {x}",
    "- no",
]


def compute_scores(class_name, true_positive_score):
    box = [0, 0, 10, 10]
    prediction = {"boxes": [[50, 50, 60, 60], box], "scores": [0.5, true_positive_score], "labels": [0, 0]}
    return score_detections([prediction], [{"boxes": [box], "labels": [0]}], [class_name], "coco")


def build_record(class_name="car", **overrides):
    return {
        "kind": "adapt",
        "method": "lpld",
        "method_summary": "Distills low-confidence proposals.",
        "citation": "@inproceedings{key,\n  title={A title}\n}",
        "method_options": {"threshold": 0.7},
        "options": {"learning_rate": 0.001, "seed": 0},
        "architecture": "resnet18-lite",
        "image_size": 160,
        "class_names": [class_name],
        "steps": 40,
        "source_scores": compute_scores(class_name, 0.1),
        "scores": compute_scores(class_name, 0.9),
        **overrides,
    }


def write_and_load_card(directory, record, repo_id=None):
    return ModelCard.load(write_model_card(directory, record, repo_id))


def get_plain_texts(card):
    """Return each heading, paragraph and table cell that renders without markup."""
    inlines = [token.children for token in MARKDOWN.parse(card.text) if token.type == "inline"]
    return [parts[0].content for parts in inlines if [part.type for part in parts] == ["text"]]


def get_usage_snippet(card):
    return next(token.content for token in MARKDOWN.parse(card.text) if token.info == "python")


def test_model_card_describes_adaptation_run(tmp_path, hub_cache):
    for name in ("models--lab--day", "datasets--lab--night"):
        (hub_cache / name).mkdir(parents=True)
    verdict = {"healthy": False, "summary": "One class collapsed.", "findings": ["bus fell to 3/40 boxes/image"]}
    record = build_record(
        source_model="lab/day", dataset="lab/night", eval_dataset="lab/night", eval_split="test", verdict=verdict
    )
    card = write_and_load_card(tmp_path, record, "lab/adapted")

    assert (card.data.pipeline_tag, card.data.library_name) == ("object-detection", "transformers")
    assert (card.data.base_model, card.data.datasets, card.data.license) == ("lab/day", ["lab/night"], None)
    result = card.data.eval_results[0]
    assert (result.dataset_type, result.dataset_split, result.metric_type, result.metric_value) == (
        "lab/night",
        "test",
        "map_50",
        1,
    )
    for expected in (
        "| car | 50.0 | 100.0 |",
        "| threshold | 0.7 |",
        "| seed | 0 |",
        f"| torch | {torch.__version__.split('+')[0]}",
        "No target labels were used",
        "**Not healthy.** One class collapsed.\n\n- bus fell to 3/40 boxes/image",
        record["citation"],
        "`pip install .`",
        "model_id = 'lab/adapted'",
    ):
        assert expected in card.text


@pytest.mark.parametrize("kind", ["train", "adapt", "convert"])
def test_model_card_requires_only_kind(tmp_path, kind):
    card = write_and_load_card(tmp_path, {"kind": kind})
    assert card.data.eval_results is None and "None" not in card.text
    assert ("No target labels" in card.text) == (kind == "adapt")
    assert write_and_load_card(tmp_path, {**dict.fromkeys(build_record()), "kind": kind}).content == card.content


@pytest.mark.parametrize(
    "root", ["/home/secret", "secret", "./secret", "~/secret", "C:\\secret", "/mnt/my secret disk"]
)
def test_model_card_contains_no_local_path(tmp_path, root):
    directory = tmp_path / "secret" / "adapted"
    directory.mkdir(parents=True)
    record = build_record(
        source_model=f"{root}/day",
        dataset=f"{root}/night/",
        eval_dataset=f"{root}/night",
        options={
            "output_dir": str(directory),
            "hub_token": "secret",
            "config": f"{root}/a.yaml",
            "more": [f"{root}/b"],
        },
        method_options={"prior": {"file": f"{root}/prior.pt"}},
        verdict={"summary": f"Read {root}/night.", "findings": [f"Skipped '{root}/other/7.jpg', {root}/8.jpg."]},
    )
    card = write_and_load_card(directory, record)
    assert "secret" not in card.content and str(tmp_path) not in card.content
    assert card.data.base_model is None and card.data.datasets is None
    assert {"day (local)", "night (local)", "a.yaml", "Skipped '7.jpg', 8.jpg."} <= set(get_plain_texts(card))


def test_model_card_prefers_local_directory_to_cached_hub_id(tmp_path, hub_cache, monkeypatch):
    (hub_cache / "datasets--data--night").mkdir(parents=True)
    (tmp_path / "data/night").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert write_and_load_card(tmp_path, {"kind": "adapt", "dataset": "data/night"}).data.datasets is None


@pytest.mark.parametrize("text", ["3/4 of the boxes/image", "1.5/2.5 and/or 3 / 4", "see https://example.org/a/b.html"])
def test_strip_directories_preserves_slashes_outside_paths(text):
    assert strip_directories(text, []) == text


@pytest.mark.parametrize("text", MARKUP_SAMPLES)
def test_model_card_escapes_user_text(tmp_path, text):
    record = build_record(text, dataset=text, eval_dataset=text, verdict={"findings": [text]})
    card = write_and_load_card(tmp_path, record, repo_id=text)
    expected_text = " ".join(text.split())
    # The title, the class list, the scores and the finding.
    assert get_plain_texts(card).count(expected_text) == 4
    assert f"{expected_text} (local)" in get_plain_texts(card)
    assert card.data.eval_results[0].dataset_name == f"{expected_text} (local)" and card.data.license is None
    assignment = next(node for node in ast.parse(get_usage_snippet(card)).body if isinstance(node, ast.Assign))
    assert assignment.value.value == text


def test_model_card_is_identical_for_record_and_dict(tmp_path):
    values = build_record(verdict={"healthy": True, "summary": "Healthy.", "findings": []})
    expected_content = write_and_load_card(tmp_path, values).content
    assert write_and_load_card(tmp_path, RunRecord.from_dict(values)).content == expected_content

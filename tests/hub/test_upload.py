"""Uploads through the real client to a mock Hub."""

import hashlib
import json
import shlex
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loopback_hub import READ_TOKEN, TOKEN, Repo

import hf_sfod_launcher
from hf_sfod.errors import InputError
from hf_sfod.hub.card import write_model_card
from hf_sfod.hub.upload import check_login, push_files, push_model
from hf_sfod.utils.text import is_hub_id

MANIFEST = "hf_sfod_manifest.json"
MODEL_FILES = ["README.md", "config.json", "model.safetensors", "modeling_hf_sfod.py", "preprocessor_config.json"]
UPLOADED_FILES = sorted([*MODEL_FILES, MANIFEST])
PRIVATE_FILES = [
    "run.json",
    "log.jsonl",
    "before_after.png",
    "report.html",
    "checkpoint-5/model.safetensors",
    "teacher.safetensors",
]


@pytest.fixture
def model_directory(tmp_path):
    directory = tmp_path / "it's my $run"
    for name in MODEL_FILES + PRIVATE_FILES:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(name)
    write_model_card(directory, {"kind": "adapt"})
    return directory


def test_push_model_uploads_only_model_files_in_one_private_commit(hub, model_directory):
    assert push_model(model_directory, "night") == f"{hub.url}/tester/night"
    repo = hub.models["tester/night"]
    assert repo.private
    assert repo.commits == [UPLOADED_FILES]
    assert repo.files["model.safetensors"] == b"model.safetensors"
    assert b"model_id = 'tester/night'\n" in repo.files["README.md"]
    manifest_digests = {name: entry["sha256"] for name, entry in json.loads(repo.files[MANIFEST])["files"].items()}
    assert manifest_digests == {name: hashlib.sha256(repo.files[name]).hexdigest() for name in MODEL_FILES}


def test_push_model_with_overwrite_deletes_stale_weights_only(hub, model_directory):
    repo = hub.models["tester/night"] = Repo(private=True, files={"model.safetensors": b"old", "LICENSE": b"MIT"})
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    (model_directory / "model.safetensors").unlink()
    for name in shards:
        (model_directory / name).write_text(name)
    with pytest.raises(InputError, match=r"model\.safetensors was not uploaded from this run"):
        push_model(model_directory, "night")
    push_model(model_directory, "night", overwrite=True)
    assert set(repo.files) == {*UPLOADED_FILES, *shards, "LICENSE"} - {"model.safetensors"}
    assert len(repo.commits) == 1


@pytest.mark.parametrize("private", [True, False])
def test_push_model_error_contains_working_retry_command(hub, model_directory, monkeypatch, private):
    hub.failing_commit_count = 1
    monkeypatch.chdir(model_directory.parent)
    with pytest.raises(InputError, match="Injected commit failure") as error_info:
        push_model(model_directory.name, "test-lab/night", private, token=TOKEN)
    message = str(error_info.value)
    assert "\n" not in message and TOKEN not in message
    assert hub.models.pop("test-lab/night").commits == []

    monkeypatch.chdir(model_directory / "checkpoint-5")
    monkeypatch.setattr(sys, "argv", shlex.split(message[message.index("hf-sfod push") :]))
    hf_sfod_launcher.main()
    assert hub.models["test-lab/night"].commits == [UPLOADED_FILES]
    assert hub.models["test-lab/night"].private == private


def test_push_model_rejects_private_upload_to_public_repository(hub, model_directory):
    repo = hub.models["tester/night"] = Repo(private=False)
    with pytest.raises(InputError, match=r"is public.*--hub_private_repo false"):
        check_login("night")
    with pytest.raises(InputError, match="is public"):
        push_model(model_directory, "night")
    assert repo.commits == []
    push_model(model_directory, "night", private=False)
    assert repo.commits == [UPLOADED_FILES]


def test_push_model_warns_that_private_repository_stays_private(hub, model_directory, caplog):
    repo = hub.models["tester/night"] = Repo(private=True)
    push_model(model_directory, "night", private=False)
    assert repo.private and "stays private" in caplog.text


def test_push_model_rejects_directory_without_model(hub, tmp_path):
    with pytest.raises(InputError, match=r"missing lacks config\.json"):
        push_model(tmp_path / "missing", "night")
    assert hub.models == {}


def test_check_login_resolves_owner_without_creating_repository(hub):
    assert check_login("night") == "tester/night"
    assert check_login("Test-Lab/night") == "test-lab/night"
    assert hub.models == {}


@pytest.mark.parametrize(
    ("repo_id", "token", "expected_message"),
    [
        ("night", "", "not logged in.*hf auth login"),
        ("night", "hf_wrong", "Invalid user token.*hf auth login"),
        ("night", READ_TOKEN, "can only read"),
        ("other-user/night", TOKEN, "cannot write to other-user.*tester, test-lab"),
        ("my night", TOKEN, "not a Hub id"),
        ("runs/2/night", TOKEN, "not a Hub id"),
    ],
)
def test_check_login_error_names_cause_and_fix(hub, monkeypatch, repo_id, token, expected_message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=expected_message):
        check_login(repo_id)


@pytest.mark.slow
def test_push_files_uploads_dataset_that_loads_and_streams(hub, tmp_path):
    pq.write_table(pa.table({"image_id": [3, 5]}), tmp_path / "shard.parquet")
    files = {"data/train-00000-of-00001.parquet": tmp_path / "shard.parquet", "README.md": b"# Streets"}
    assert push_files(files, "streets", "dataset") == f"{hub.url}/datasets/tester/streets"
    assert hub.datasets["tester/streets"].private
    assert not is_hub_id("tester/streets", "dataset")

    script = """
from datasets import load_dataset
for streaming in (True, False):
    print([row["image_id"] for row in load_dataset("tester/streets", split="train", streaming=streaming)])
"""
    result = subprocess.run(
        [sys.executable, "-c", script], env=hub.build_environment(tmp_path), capture_output=True, text=True
    )
    assert result.stdout.splitlines() == ["[3, 5]", "[3, 5]"], result.stderr
    assert is_hub_id("tester/streets", "dataset")

"""Which files of an existing repository an upload may replace."""

import json

import pytest
from loopback_hub import Repo

from hf_sfod.cli import run_command
from hf_sfod.errors import InputError
from hf_sfod.hub import upload
from hf_sfod.hub.upload import check_model_destination, push_files, push_model

SHARD_PATTERNS = ["data-*/*.parquet"]


@pytest.fixture
def write_run(tmp_path):
    def write(name, weights, **record):
        directory = tmp_path / name
        directory.mkdir(exist_ok=True)
        (directory / "config.json").write_text("{}")
        (directory / "README.md").write_text(f"# {name}")
        (directory / "model.safetensors").write_bytes(weights)
        if record:
            (directory / "run.json").write_text(json.dumps({"format_version": 2, "kind": "adapt", **record}))
        return directory

    return write


@pytest.mark.parametrize("run_ids", [("a", "b"), (None, None), ("a", None), (None, "b")])
def test_push_model_replaces_another_run_only_with_overwrite(hub, write_run, run_ids):
    push_model(write_run("first", b"first", run_id=run_ids[0]), "night")
    repo = hub.models["tester/night"]
    expected_files = dict(repo.files)
    second_run = write_run("second", b"other", run_id=run_ids[1])

    with pytest.raises(InputError, match=r"tester/night: README\.md was not uploaded from this run.*--hub_overwrite"):
        push_model(second_run, "night")
    assert repo.files == expected_files
    run_command("push", [str(second_run), "--hub_model_id", "night", "--hub_overwrite"])
    assert repo.files["model.safetensors"] == b"other"


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors", "model.safetensors.index.json"])
def test_push_model_preserves_files_without_manifest(hub, write_run, name):
    repo = hub.models["tester/night"] = Repo(private=True, files={name: b"user content"})
    with pytest.raises(InputError, match=f"{name} was not uploaded"):
        push_model(write_run("night", b"weights", run_id="a"), "night")
    assert repo.files == {name: b"user content"}


def test_push_model_updates_earlier_upload_of_same_run(hub, write_run):
    push_model(write_run("night", b"step 10", run_id="a"), "night")
    push_model(write_run("night", b"step 20", run_id="a"), "night")
    assert hub.models["tester/night"].files["model.safetensors"] == b"step 20"


def test_push_model_identifies_model_without_run_id_by_weights(hub, write_run):
    directory = write_run("converted", b"weights")
    push_model(directory, "night")
    (directory / "README.md").write_text("# Edited locally")
    push_model(directory, "night")
    assert hub.models["tester/night"].files["README.md"] == b"# Edited locally"


def test_push_model_accepts_identical_upload_without_manifest(hub, write_run):
    directory = write_run("night", b"weights")
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    repo = hub.models["tester/night"] = Repo(private=True, files=dict(files))
    push_model(directory, "night")
    assert repo.files.keys() - files.keys() == {"hf_sfod_manifest.json"}


@pytest.mark.parametrize("edited_card", [b"# NIGHT", b"# night\nlicense: mit"])
def test_push_model_preserves_card_edited_on_hub(hub, write_run, edited_card):
    directory = write_run("night", b"weights", run_id="a")
    push_model(directory, "night")
    repo = hub.models["tester/night"]
    repo.files["README.md"] = edited_card
    with pytest.raises(InputError, match=r"README\.md was edited on the Hub"):
        push_model(directory, "night")
    assert repo.files["README.md"] == edited_card
    push_model(directory, "night", overwrite=True)
    assert repo.files["README.md"] == b"# night"


def test_push_model_fails_if_repository_changes_after_check(hub, write_run, monkeypatch):
    repo = hub.models["tester/night"] = Repo(private=True)
    monkeypatch.setattr(upload, "_check_replaceable", lambda *_: repo.files.update({"README.md": b"concurrent"}))
    with pytest.raises(InputError, match="parent commit"):
        push_model(write_run("night", b"weights"), "night")
    assert repo.files == {"README.md": b"concurrent"}


@pytest.mark.parametrize("source_kind", ["hub_id", "uppercase_hub_id", "cache_snapshot", "local_copy"])
def test_push_model_never_replaces_source_model(hub, hub_cache, write_run, source_kind):
    source_directory = write_run("day", b"source weights", run_id="source")
    push_model(source_directory, "day")
    repo = hub.models["tester/day"]
    expected_files = dict(repo.files)
    source_model = {
        "hub_id": "tester/day",
        "uppercase_hub_id": "Tester/Day",
        "cache_snapshot": str(hub_cache / "models--tester--day/snapshots/0123"),
        "local_copy": str(source_directory),
    }[source_kind]
    directory = write_run("night", b"adapted weights", run_id="a", source_model=source_model)

    with pytest.raises(InputError, match="contains the source model"):
        check_model_destination("day", run_id="a", source_model=source_model, overwrite=True)
    with pytest.raises(InputError, match="contains the source model"):
        push_model(directory, "day", overwrite=True)
    assert repo.files == expected_files
    push_model(directory, "night")
    assert hub.models["tester/night"].files["model.safetensors"] == b"adapted weights"


def test_push_model_repeats_upload_of_unchanged_source_weights(hub, write_run):
    source_directory = write_run("day", b"weights")
    directory = write_run("night", b"weights", run_id="a", source_model=str(source_directory))
    push_model(directory, "night")
    (directory / "README.md").write_text("# Edited locally")
    push_model(directory, "night")
    assert hub.models["tester/night"].files["README.md"] == b"# Edited locally"


@pytest.mark.parametrize(
    "verdict", [{"healthy": False, "status": "unhealthy"}, {"healthy": False, "summary": "Unhealthy: 1 check failed."}]
)
def test_push_model_uploads_unhealthy_model_only_on_request(hub, write_run, verdict):
    directory = write_run("night", b"weights", verdict=verdict)
    with pytest.raises(InputError, match=r"unhealthy.*hf-sfod push .* --hub_allow_unhealthy"):
        push_model(directory, "night", overwrite=True)
    assert hub.models == {}
    run_command("push", [str(directory), "--hub_model_id", "night", "--hub_allow_unhealthy"])
    assert hub.models["tester/night"].files["model.safetensors"] == b"weights"


def test_push_model_uploads_rolled_back_model(hub, write_run):
    push_model(write_run("night", b"weights", verdict={"healthy": False, "status": "stopped"}), "night")
    assert hub.models["tester/night"].files["model.safetensors"] == b"weights"


def test_check_model_destination_accepts_only_same_run_or_overwrite(hub, write_run):
    check_model_destination("night", run_id="a", source_model=None, overwrite=False)
    assert hub.models == {}
    push_model(write_run("night", b"weights", run_id="a"), "night")
    check_model_destination("night", run_id="a", source_model=None, overwrite=False)
    check_model_destination("night", run_id="b", source_model=None, overwrite=True)
    for run_id in ("b", None):
        with pytest.raises(InputError, match="was not uploaded from this run"):
            check_model_destination("night", run_id=run_id, source_model=None, overwrite=False)


def test_push_files_replaces_another_dataset_only_with_overwrite(hub):
    def push_dataset(files, **options):
        push_files(files, "streets", "dataset", True, None, SHARD_PATTERNS, **options)

    push_dataset({"README.md": b"# Day", "data-1/train.parquet": b"day"})
    push_dataset({"README.md": b"# Day, edited locally", "data-1/train.parquet": b"day"})
    repo = hub.datasets["tester/streets"]
    night_files = {"README.md": b"# Night", "data-2/train.parquet": b"night"}
    with pytest.raises(InputError, match="was not uploaded from this dataset"):
        push_dataset(night_files)
    assert (repo.files["README.md"], repo.files["data-1/train.parquet"]) == (b"# Day, edited locally", b"day")
    push_dataset(night_files, overwrite=True)
    assert set(repo.files) == {*night_files, "hf_sfod_manifest.json"}

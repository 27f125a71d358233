import json

import pytest

from hf_sfod.errors import InputError
from hf_sfod.utils.files import write_bytes_atomically
from hf_sfod.utils.manifest import MANIFEST_FILE, ManifestEntry, parse_manifest, read_manifest, write_manifest

ABC_SHA256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # FIPS 180-2, appendix B.1
ENTRY_FIELDS = {"role": "model", "size": 3, "sha256": ABC_SHA256}


def test_manifest_entry_matches_only_the_recorded_content(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("abc")
    entry = ManifestEntry.from_file(path, "model")
    assert entry == ManifestEntry(**ENTRY_FIELDS)
    assert entry.matches_file(path)
    path.write_text("abd")
    assert not entry.matches_file(path)
    assert not entry.matches_file(tmp_path / "missing.txt")


def test_write_manifest_round_trips(tmp_path):
    assert read_manifest(tmp_path) == {}
    entries = {"labels/é.txt": ManifestEntry(**ENTRY_FIELDS)}
    write_manifest(tmp_path, entries)
    assert read_manifest(tmp_path) == entries
    document = json.loads((tmp_path / MANIFEST_FILE).read_text())
    assert document == {"format_version": 1, "files": {"labels/é.txt": ENTRY_FIELDS}}


@pytest.mark.parametrize("name", ["../a", "b/../../a", "/tmp/a", "C:\\a", "b\\..\\..\\a", "", ".", "a\0"])
def test_parse_manifest_drops_paths_outside_the_directory(name):
    content = json.dumps({"format_version": 1, "files": {name: ENTRY_FIELDS, "b/a": ENTRY_FIELDS}})
    assert list(parse_manifest(content.encode(), "m.json")) == ["b/a"]


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"\xff", b'{"format_version": 1}', b'{"format_version": 1, "files": {"a": {}}}', b"[" * 100_000],
    ids=lambda content: repr(content[:40]),
)
def test_parse_manifest_names_an_invalid_file(content):
    with pytest.raises(InputError, match=r"m\.json: invalid manifest"):
        parse_manifest(content, "m.json")


def test_parse_manifest_rejects_a_newer_format():
    with pytest.raises(InputError, match="format_version 2 needs a newer hf_sfod"):
        parse_manifest(b'{"format_version": 2}', "m.json")


def test_write_bytes_atomically_keeps_the_old_content_on_failure(tmp_path, monkeypatch):
    def raise_io_error(descriptor):
        raise OSError("fsync failed")

    path = tmp_path / "a.txt"
    write_bytes_atomically(path, b"old")
    monkeypatch.setattr("os.fsync", raise_io_error)
    with pytest.raises(OSError, match="fsync failed"):
        write_bytes_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"

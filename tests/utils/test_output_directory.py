import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hf_sfod.errors import InputError
from hf_sfod.utils.manifest import MANIFEST_FILE, read_manifest
from hf_sfod.utils.output_directory import open_output_directory

# The empty package module skips hf_sfod/__init__.py, which imports torch.
LOCK_HOLDER_SCRIPT = """
import sys, types
sys.modules["hf_sfod"] = types.ModuleType("hf_sfod")
sys.modules["hf_sfod"].__path__ = [sys.argv[1]]
from hf_sfod.utils.output_directory import open_output_directory
with open_output_directory(sys.argv[2]) as output, output.stage_files("model") as staging_directory:
    (staging_directory / "partial.bin").touch()
    print("locked", flush=True)
    sys.stdin.read()
"""


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_FILE]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def commit_files(directory, contents, role="model", overwrite=False, remove_stale=False):
    with (
        open_output_directory(directory, overwrite) as output,
        output.stage_files(role, remove_stale=remove_stale) as staging_directory,
    ):
        write_files(staging_directory, contents)


def test_stage_files_commits_files_and_records_their_role(tmp_path):
    commit_files(tmp_path / "a/out", {"config.json": "{}", "sub/b.txt": "b"})
    assert read_files(tmp_path) == {"a/out/config.json": "{}", "a/out/sub/b.txt": "b"}
    roles = {name: entry.role for name, entry in read_manifest(tmp_path / "a/out").items()}
    assert roles == {"config.json": "model", "sub/b.txt": "model"}


def test_stage_files_replaces_a_listed_file_only_with_overwrite(tmp_path):
    commit_files(tmp_path, {"a.txt": "old"})
    with pytest.raises(InputError, match=r"a\.txt already exists.*--overwrite_output_dir"):
        commit_files(tmp_path, {"a.txt": "new", "b.txt": "new"})
    assert read_files(tmp_path) == {"a.txt": "old"}
    commit_files(tmp_path, {"a.txt": "new"}, overwrite=True)
    assert read_files(tmp_path) == {"a.txt": "new"}


def test_stage_files_never_replaces_an_unlisted_file(tmp_path):
    write_files(tmp_path, {"README.md": "user"})
    with pytest.raises(InputError, match=r"README\.md already exists and is not listed"):
        commit_files(tmp_path, {"README.md": "card", "a.txt": "a"}, overwrite=True)
    assert read_files(tmp_path) == {"README.md": "user"}


def test_stage_files_removes_only_stale_files_of_its_role(tmp_path):
    commit_files(tmp_path, {"a.txt": "old", "shards/b.txt": "old", "mixed/c.txt": "old"})
    commit_files(tmp_path, {"log.txt": "log"}, role="run")
    write_files(tmp_path, {"mixed/user.txt": "user"})
    commit_files(tmp_path, {"a.txt": "new"}, overwrite=True, remove_stale=True)
    assert read_files(tmp_path) == {"a.txt": "new", "log.txt": "log", "mixed/user.txt": "user"}
    assert set(read_manifest(tmp_path)) == {"a.txt", "log.txt"}
    assert not (tmp_path / "shards").exists()


def test_stage_files_leaves_no_output_after_a_write_error(tmp_path):
    with (
        pytest.raises(InputError, match=r"out: cannot write the model files \(No space left on device"),
        open_output_directory(tmp_path / "new/out") as output,
        output.stage_files("model") as staging_directory,
    ):
        write_files(staging_directory, {"a.txt": "a"})
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert not list(tmp_path.iterdir())


def test_stage_files_keeps_the_manifest_consistent_after_a_failed_commit(tmp_path, monkeypatch):
    commit_files(tmp_path, {"a.txt": "old", "c.txt": "old"})
    replace = Path.replace

    def replace_until_disk_is_full(path, destination):
        if path.name == "c.txt":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, destination)

    monkeypatch.setattr(Path, "replace", replace_until_disk_is_full)
    with pytest.raises(InputError, match="No space left"):
        commit_files(tmp_path, dict.fromkeys(["a.txt", "b.txt", "c.txt", "d.txt"], "new"), overwrite=True)
    assert read_files(tmp_path) == {"a.txt": "new", "c.txt": "old"}
    matches = {name: entry.matches_file(tmp_path / name) for name, entry in read_manifest(tmp_path).items()}
    assert matches == {"a.txt": True, "c.txt": True}


def test_output_directory_does_not_follow_a_directory_symlink(tmp_path):
    output_path, user_path = tmp_path / "out", tmp_path / "user"
    commit_files(output_path, {"labels/a.txt": "old"})
    shutil.rmtree(output_path / "labels")
    write_files(user_path, {"a.txt": "user"})
    (output_path / "labels").symlink_to(user_path)
    with pytest.raises(InputError, match="link leads out"):
        commit_files(output_path, {"labels/a.txt": "new"}, overwrite=True)
    with open_output_directory(output_path, overwrite=True) as output:
        output.remove_files(["labels/a.txt"])
    assert read_files(user_path) == {"a.txt": "user"}


def test_stage_files_replaces_a_listed_symlink_and_not_its_target(tmp_path):
    commit_files(tmp_path / "out", {"a.txt": "old"})
    write_files(tmp_path, {"user.txt": "user"})
    (tmp_path / "out/a.txt").unlink()
    (tmp_path / "out/a.txt").symlink_to(tmp_path / "user.txt")
    commit_files(tmp_path / "out", {"a.txt": "new"}, overwrite=True)
    assert read_files(tmp_path) == {"out/a.txt": "new", "user.txt": "user"}


def test_check_replaceable_rejects_a_dangling_symlink_and_a_file_as_parent(tmp_path):
    (tmp_path / "a.txt").symlink_to(tmp_path / "missing")
    write_files(tmp_path, {"labels": "user"})
    with open_output_directory(tmp_path, overwrite=True) as output:
        with pytest.raises(InputError, match="not listed"):
            output.check_replaceable(["a.txt"])
        with pytest.raises(InputError, match="labels: this is not a writable directory"):
            output.check_replaceable(["labels/train/a.txt"])


def test_remove_files_skips_unlisted_files_and_directories(tmp_path):
    commit_files(tmp_path / "out", {"a": "listed", "b": "listed"})
    (tmp_path / "out/b").unlink()
    user_files = {"out/b/photo.txt": "user", "out/c": "user", "outside.txt": "user"}
    write_files(tmp_path, user_files)
    with open_output_directory(tmp_path / "out", overwrite=True) as output:
        output.remove_files(["a", "b", "c", "../outside.txt"])
    assert read_files(tmp_path) == user_files


def test_check_unmodified_names_an_edited_file(tmp_path):
    commit_files(tmp_path, {"a.txt": "old", "b.txt": "old"})
    write_files(tmp_path, {"b.txt": "new"})
    with (
        open_output_directory(tmp_path, overwrite=True) as output,
        pytest.raises(InputError, match=r"b\.txt was edited"),
    ):
        output.check_unmodified(["a.txt", "missing.txt", "b.txt"])


@pytest.mark.parametrize(("name", "message"), [("file", "this is a file"), ("file/out", "cannot write to this")])
def test_open_output_directory_names_an_unusable_path(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message), open_output_directory(tmp_path / name):
        pass


def test_lock_is_reentrant_and_excludes_other_threads_and_symlinked_paths(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with open_output_directory(tmp_path / "out"), ThreadPoolExecutor(1) as executor:
        commit_files(tmp_path / "out", {"a.txt": "a"})
        with pytest.raises(InputError, match="another process is writing"):
            executor.submit(commit_files, tmp_path / "link", {"b.txt": "b"}).result()
    assert read_files(tmp_path / "out") == {"a.txt": "a"}


@pytest.mark.slow
def test_lock_excludes_another_process_until_sigkill(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, Path(__file__).parents[2] / "hf_sfod", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(InputError, match="another process is writing"):
            commit_files(tmp_path, {"a.txt": "a"})
        assert list(tmp_path.rglob("partial.bin"))
        process.kill()
    commit_files(tmp_path, {"a.txt": "a"})
    assert read_files(tmp_path) == {"a.txt": "a"}

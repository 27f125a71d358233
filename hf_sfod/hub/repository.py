"""Read-only access to a Hub repository: its files, their digests and the manifest of the last upload."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from huggingface_hub import DatasetInfo, HfApi, ModelInfo, constants
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from hf_sfod.errors import InputError
from hf_sfod.utils.manifest import MANIFEST_FILE, ManifestEntry, parse_manifest

DOWNLOAD_TIMEOUT_SECONDS = 60


@contextmanager
def translate_hub_errors(description: str, advice: str = "") -> Iterator[None]:
    """Convert an error of the Hub client to a one-line `InputError` that starts with `description`."""
    try:
        yield
    except InputError:
        raise
    # The client's HTTP and Xet layers raise errors without a common base class.
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"{description}: {cause}. {advice}".strip()) from error


@dataclass(frozen=True)
class RemoteRepository:
    """The files of a repository at the commit `revision`, by path."""

    api: HfApi
    repo_id: str
    repo_type: str
    revision: str | None
    files: dict[str, RepoFile]

    def download_file(self, name: str) -> bytes:
        """Return the content of a small file. The client's cache is not used, because `is_hub_id` reads it."""
        prefix = constants.REPO_TYPES_URL_PREFIXES.get(self.repo_type, "")
        url = f"{self.api.endpoint}/{prefix}{self.repo_id}/resolve/{self.revision}/{quote(name)}"
        headers = build_hf_headers(token=self.api.token)
        with translate_hub_errors(f"Could not read {name} from {self.repo_id}", "Check the connection."):
            response = http_backoff("GET", url, headers=headers, timeout=DOWNLOAD_TIMEOUT_SECONDS)
            hf_raise_for_status(response)
        return response.content

    def has_content(self, name: str, entry: ManifestEntry) -> bool:
        """Whether the file `name` has the size and SHA-256 of `entry`. Large (LFS) files are not downloaded."""
        file = self.files[name]
        if file.size != entry.size:
            return False
        sha256 = file.lfs.sha256 if file.lfs else hashlib.sha256(self.download_file(name)).hexdigest()
        return sha256 == entry.sha256

    def fetch_manifest(self) -> tuple[str | None, dict[str, ManifestEntry]]:
        """Return the id and the entries of the last upload, or `(None, {})` if there is no manifest."""
        if MANIFEST_FILE not in self.files:
            return None, {}
        content = self.download_file(MANIFEST_FILE)
        entries = parse_manifest(content, f"{self.repo_id}/{MANIFEST_FILE}")
        return json.loads(content).get("upload_id"), entries


def fetch_repo_info(api: HfApi, repo_id: str, repo_type: str) -> ModelInfo | DatasetInfo | None:
    """Return the repository's metadata, or None if it does not exist."""
    with translate_hub_errors(f"Could not read {repo_id} on the Hub", "Check the connection."):
        try:
            return api.dataset_info(repo_id) if repo_type == "dataset" else api.model_info(repo_id)
        except RepositoryNotFoundError:
            return None


def fetch_repository(api: HfApi, repo_id: str, repo_type: str) -> RemoteRepository | None:
    """List the files at the head of the main branch, or return None if the repository does not exist."""
    repo_info = fetch_repo_info(api, repo_id, repo_type)
    if repo_info is None:
        return None
    with translate_hub_errors(f"Could not list the files of {repo_id}", "Check the connection."):
        tree = api.list_repo_tree(repo_id, recursive=True, revision=repo_info.sha, repo_type=repo_type)
        files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    return RemoteRepository(api, repo_info.id, repo_type, repo_info.sha, files)

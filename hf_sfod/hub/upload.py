"""Upload files to the Hub in one commit, without replacing files that another run or a person wrote."""

import hashlib
import json
import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError, LocalTokenNotFoundError
from huggingface_hub.utils import validate_repo_id

from hf_sfod.errors import InputError
from hf_sfod.hub.repository import RemoteRepository, fetch_repo_info, fetch_repository, translate_hub_errors
from hf_sfod.run_record import RECORD_FILE, RunRecord, load_run_record
from hf_sfod.utils.manifest import MANIFEST_FILE, ManifestEntry, serialize_manifest
from hf_sfod.utils.text import HUB_ID_PATTERN, set_card_model_id

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
WEIGHT_PATTERNS = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")
# An allowlist, because the other files of a run directory contain local paths and the user's images.
MODEL_FILE_PATTERNS = ("config.json", "preprocessor_config.json", "modeling_hf_sfod.py", CARD_FILE, *WEIGHT_PATTERNS)


class UploadRefusedError(InputError):
    """The upload would replace protected files, so repeating the same command cannot succeed."""


def _resolve_repo_id(api: HfApi, repo_id: str) -> str:
    """Return `repo_id` as `owner/name`, after checking that the token can write under that owner."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(
            f"{repo_id!r} is not a Hub id. Write NAME or OWNER/NAME, in letters, digits, '-', '_' and '.'."
        ) from error
    with translate_hub_errors("Could not check your Hub login", "Check the connection, or run `hf auth login`."):
        try:
            account = api.whoami()
        except LocalTokenNotFoundError as error:
            raise InputError("You are not logged in to the Hub. Run `hf auth login`, or set HF_TOKEN.") from error
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("Your Hub token can only read. Run `hf auth login` with a token that can write.")

    owner, _, name = repo_id.rpartition("/")
    namespaces = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    for namespace in namespaces:
        if not owner or owner.lower() == namespace.lower():
            return f"{namespace}/{name}"
    raise InputError(f"{repo_id}: your login cannot write to {owner}. Choose an owner from: {', '.join(namespaces)}.")


def check_login(repo_id: str, token: str | None = None, private: bool = True, repo_type: str = "model") -> str:
    """Check the token and the repository's visibility without creating anything. Return the id as `owner/name`."""
    api = HfApi(token=token)
    repo_id = _resolve_repo_id(api, repo_id)
    repo_info = fetch_repo_info(api, repo_id, repo_type)
    if repo_info is None:
        return repo_id
    if private and not repo_info.private:
        raise InputError(
            f"{repo_id} already exists and is public, but this upload is private. "
            "Choose another id, make the repository private, or pass --hub_private_repo false."
        )
    if repo_info.private and not private:
        logger.warning("%s already exists and stays private. Change its visibility in its Hub settings.", repo_id)
    return repo_id


def _filter_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def _list_files(directory: Path, patterns: Sequence[str]) -> dict[str, Path]:
    names = [path.name for path in directory.glob("*") if path.is_file()]
    return {name: directory / name for name in _filter_names(names, patterns)}


def _build_manifest_entry(source: Path | bytes, role: str) -> ManifestEntry:
    if isinstance(source, bytes):
        return ManifestEntry(role, len(source), hashlib.sha256(source).hexdigest())
    return ManifestEntry.from_file(Path(source), role)


def _compute_content_id(entries: Mapping[str, ManifestEntry]) -> str:
    """Identify an upload that has no run id by the digests of its weights or, for a dataset, of its data files."""
    names = _filter_names(entries, WEIGHT_PATTERNS) or sorted(entries.keys() - {CARD_FILE})
    digests = "".join(entries[name].sha256 for name in names)
    return hashlib.sha256(digests.encode()).hexdigest()


def _check_replaceable(repository: RemoteRepository, names: Iterable[str], upload_id: str | None) -> None:
    """Raise unless each of `names` was written by an upload with `upload_id` and is unmodified since."""
    names = list(names)
    if not names:
        return
    previous_id, previous_entries = repository.fetch_manifest()
    for name in names:
        if upload_id is None or previous_id != upload_id or name not in previous_entries:
            cause = f"was not uploaded from this {'run' if repository.repo_type == 'model' else 'dataset'}"
        elif not repository.has_content(name, previous_entries[name]):
            cause = "was edited on the Hub after the last upload"
        else:
            continue
        raise UploadRefusedError(
            f"{repository.repo_id}: {name} {cause}, and this upload would replace it. "
            "Choose another id, or pass --hub_overwrite."
        )


def _is_source_repository(repository: RemoteRepository, source_model: str, run_id: str | None) -> bool:
    """Whether `source_model`, a Hub id or a local directory, is the model in `repository`."""
    source_directory = Path(source_model).expanduser()
    if not source_directory.exists() and HUB_ID_PATTERN.fullmatch(source_model):
        # The Hub resolves letter case and renamed repositories to the canonical id.
        source_info = fetch_repo_info(repository.api, source_model, "model")
        return (source_info.id if source_info else source_model).lower() == repository.repo_id.lower()

    cache_name = f"models--{repository.repo_id.replace('/', '--')}".lower()
    if cache_name in (part.lower() for part in source_directory.parts):
        return True
    source_weights = _list_files(source_directory, WEIGHT_PATTERNS)
    has_source_weights = bool(source_weights) and all(
        name in repository.files and repository.has_content(name, ManifestEntry.from_file(path, "model"))
        for name, path in source_weights.items()
    )
    # A run that skipped training uploads the source weights unchanged, and may upload them again.
    return has_source_weights and (run_id is None or repository.fetch_manifest()[0] != run_id)


def _check_not_source(repository: RemoteRepository, source_model: str | Path | None, run_id: str | None) -> None:
    if source_model and _is_source_repository(repository, str(source_model), run_id):
        raise UploadRefusedError(
            f"{repository.repo_id} contains the source model of this run, which is never replaced. "
            "Choose another --hub_model_id."
        )


def check_model_destination(
    repo_id: str, *, run_id: str | None, source_model: str | Path | None, overwrite: bool, token: str | None = None
) -> None:
    """Raise, before a run starts, the `InputError` with which `push_model` would refuse `repo_id` at its end.

    Args:
        run_id: The id of the run. A resumed run may replace the files that it uploaded earlier.
        source_model: The Hub id or directory of the initial model, or None.
        overwrite: Whether other files may be replaced. The source model never is.
    """
    api = HfApi(token=token)
    repository = fetch_repository(api, _resolve_repo_id(api, repo_id), "model")
    if repository is None:
        return
    _check_not_source(repository, source_model, run_id)
    if not overwrite:
        _check_replaceable(repository, _filter_names(repository.files, MODEL_FILE_PATTERNS), run_id)


def push_files(
    files: Mapping[str, Path | bytes],
    repo_id: str,
    repo_type: str = "model",
    private: bool = True,
    token: str | None = None,
    replaces: Sequence[str] = (),
    overwrite: bool = False,
    *,
    run_id: str | None = None,
    source_model: str | None = None,
) -> str:
    """Create the repository if needed, upload `files` and a manifest in one commit, and return the URL.

    Args:
        files: The local path or the content of each file, by its path in the repository.
        replaces: Glob patterns of stale files, such as earlier shards, that the same commit deletes.
        overwrite: Also replace or delete files that another upload wrote or that were edited on the Hub.
        run_id: Identifies the upload in the manifest. The default is a digest of the weights or data files.
        source_model: The Hub id or directory of a model whose repository must not be written.
    """
    repo_id = check_login(repo_id, token, private, repo_type)
    files = dict(files)
    card = files.get(CARD_FILE)
    if repo_type == "model" and isinstance(card, Path):
        files[CARD_FILE] = set_card_model_id(card.read_bytes(), repo_id)

    api = HfApi(token=token)
    with translate_hub_errors(f"The upload to {repo_id} failed"):
        entries = {name: _build_manifest_entry(source, repo_type) for name, source in files.items()}
        upload_id = run_id or _compute_content_id(entries)
        stale_names = []
        if repository := fetch_repository(api, repo_id, repo_type):
            _check_not_source(repository, source_model, upload_id)
            stale_names = _filter_names(repository.files.keys() - files.keys(), replaces)
            if not overwrite:
                existing_names = sorted(repository.files.keys() & files.keys())
                changed_names = [name for name in existing_names if not repository.has_content(name, entries[name])]
                _check_replaceable(repository, [*changed_names, *stale_names], upload_id)

        manifest = json.loads(serialize_manifest(entries)) | {"upload_id": upload_id}
        files[MANIFEST_FILE] = json.dumps(manifest, indent=1).encode()
        deletions = [CommitOperationDelete(name) for name in stale_names]
        additions = [CommitOperationAdd(name, source) for name, source in files.items()]
        url = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True)
        api.create_commit(
            repo_id,
            [*deletions, *additions],
            repo_type=repo_type,
            commit_message="Upload with hf_sfod",
            # The commit fails if the repository changed after the checks.
            parent_commit=repository.revision if repository else None,
        )
    return str(url)


@contextmanager
def offer_retry(directory: Path, command: Sequence[str], token: str | None = None) -> Iterator[None]:
    """Append to an upload error the `command` that retries it. The token is never printed."""
    try:
        yield
    except UploadRefusedError as error:
        raise UploadRefusedError(f"{error} The files are still in {directory}.") from error
    except InputError as error:
        login_hint = ", with your token in HF_TOKEN" if token else ""
        raise InputError(
            f"{error} The files are still in {directory}. To retry{login_hint}: {shlex.join(command)}"
        ) from error


def _load_optional_record(directory: Path) -> RunRecord | None:
    if not (directory / RECORD_FILE).exists():
        return None
    try:
        return load_run_record(directory)
    except InputError as error:
        logger.warning("The health verdict and the source model are unknown. %s", error)
        return None


def push_model(
    folder: str | Path,
    repo_id: str,
    private: bool = True,
    token: str | None = None,
    overwrite: bool = False,
    allow_unhealthy: bool = False,
) -> str:
    """Upload the detector, image processor and card of a model directory, and return the repository's URL.

    Args:
        folder: The model directory, such as the `output_dir` of a run.
        overwrite: Also replace files that this run did not upload, or that were edited on the Hub. The repository of
            the run's source model is never written.
        allow_unhealthy: Upload the model even if the status of its health verdict is "unhealthy".
    """
    directory = Path(folder).expanduser().absolute()
    paths = _list_files(directory, MODEL_FILE_PATTERNS)
    if "config.json" not in paths or not any(name.endswith(".safetensors") for name in paths):
        raise InputError(
            f"{directory} lacks config.json or model.safetensors. Give the --output_dir of a finished run."
        )

    command = ["hf-sfod", "push", str(directory), "--hub_model_id", repo_id, "--hub_private_repo", str(private).lower()]
    if overwrite:
        command.append("--hub_overwrite")
    record = _load_optional_record(directory)
    if record and record.verdict and record.verdict.status == "unhealthy":
        command.append("--hub_allow_unhealthy")
        if not allow_unhealthy:
            raise UploadRefusedError(
                f"{directory}: the model is unhealthy, so it was not uploaded. "
                f"To upload it regardless: {shlex.join(command)}"
            )

    with offer_retry(directory, command, token):
        url = push_files(
            paths,
            repo_id,
            private=private,
            token=token,
            replaces=WEIGHT_PATTERNS,
            overwrite=overwrite,
            run_id=record.run_id if record else None,
            source_model=record.source_model if record else None,
        )
    logger.info("Uploaded the model to %s", url)
    return url

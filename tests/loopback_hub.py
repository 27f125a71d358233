"""A mock Hugging Face Hub on 127.0.0.1 that serves model and dataset repositories to the real client.

with LoopbackHub() as hub:
    subprocess.run([...], env=hub.build_environment(tmp_path))
    assert hub.datasets["tester/streets"].private
"""

import base64
import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

USER, ORGANIZATION = "tester", "test-lab"
TOKEN, READ_TOKEN = "hf_loopback_write", "hf_loopback_read"
ROLES = {f"Bearer {TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}

API_PATH = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?")
FILE_PATH = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/(resolve)/[^/]+/(.+)")


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    # The sorted paths that each commit added.
    commits: list[list[str]] = field(default_factory=list)

    @property
    def sha(self):
        return compute_blob_id(b"".join(name.encode() + content for name, content in sorted(self.files.items())))

    def list_entries(self):
        directories = {str(parent) for name in self.files for parent in PurePosixPath(name).parents} - {"."}
        entries = [{"type": "directory", "path": name, "oid": self.sha} for name in sorted(directories)]
        for name, content in self.files.items():
            entry = {"type": "file", "path": name, "size": len(content), "oid": compute_blob_id(content)}
            if name.endswith(".safetensors"):  # the Hub lists the SHA-256 only of files in large-file storage
                entry["lfs"] = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 134}
            entries.append(entry)
        return entries


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def build_error(status, message, code=""):
    return status, {"error": message}, {"X-Error-Message": message, "X-Error-Code": code}


class LoopbackHub(ThreadingHTTPServer):
    """`models` and `datasets` map ids to `Repo`s. The next `failing_commit_count` commits get a server error."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models, self.datasets = {}, {}
        self.failing_commit_count = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def get_repos(self, repo_type):
        return self.datasets if repo_type == "dataset" else self.models

    def build_environment(self, directory, token=TOKEN):
        """Return the environment variables for a subprocess that uses only this Hub, with caches in `directory`."""
        inherited_variables = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) and "PROXY" not in name.upper()
        }
        return {
            **inherited_variables,
            "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(directory / "hf_home"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            **({"HF_TOKEN": token} if token else {}),
            # `datasets` also requests a viewer service on another host. As the proxy, this server rejects that.
            "http_proxy": self.url,
            "https_proxy": self.url,
            "no_proxy": "127.0.0.1",
        }

    def patch_client(self, monkeypatch, directory, token=TOKEN):
        """Set this process's `HfApi()` endpoint to this server, which is sufficient for uploads."""
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(directory / "no_token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", token or "")


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.role = ROLES.get(self.headers.get("Authorization"))
        status, content, headers = self.route_request()
        if not isinstance(content, bytes):
            content, headers = json.dumps(content).encode(), {**headers, "Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = handle_request

    def log_message(self, *arguments):
        pass

    def route_request(self):
        path = unquote(urlsplit(self.path).path)
        if path == "/api/whoami-v2":
            if not self.role:
                return build_error(401, "Invalid credentials in Authorization header")
            auth = {"accessToken": {"role": self.role}}
            return 200, {"name": USER, "orgs": [{"name": ORGANIZATION}], "auth": auth}, {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            return self.create_repo(json.loads(self.body))
        if not (match := API_PATH.fullmatch(path) or FILE_PATH.fullmatch(path)):
            return build_error(404, "No such route")
        repo_type, repo_id, action, name = match.groups()
        repo = self.server.get_repos(repo_type).get(repo_id)
        if repo is None or (repo.private and not self.role):
            return build_error(404, "Repository not found", "RepoNotFound")
        match action:
            case None | "revision":
                siblings = [{"rfilename": name} for name in repo.files]
                return 200, {"id": repo_id, "sha": repo.sha, "private": repo.private, "siblings": siblings}, {}
            case "preupload":
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [{"path": file["path"], **mode} for file in json.loads(self.body)["files"]]}, {}
            case "commit":
                return self.create_commit(repo, repo_id)
            case "tree":
                return self.list_tree(repo, name)
            case "paths-info":
                requested_paths = parse_qs(self.body.decode())["paths"]
                return 200, [entry for entry in repo.list_entries() if entry["path"] in requested_paths], {}
            case "resolve":
                return self.read_file(repo, name)
        return build_error(404, "No such route")

    def create_repo(self, request):
        owner, repo_type = request.get("organization") or USER, request.get("type")
        if self.role != "write" or owner not in (USER, ORGANIZATION):
            return build_error(403, "You don't have the rights to create a repo under this namespace")
        repo_id, repos = f"{owner}/{request['name']}", self.server.get_repos(repo_type)
        status = 409 if repo_id in repos else 200
        repos.setdefault(repo_id, Repo(private=request.get("visibility") == "private" or bool(request.get("private"))))
        return status, {"url": f"{self.server.url}/{'datasets/' if repo_type == 'dataset' else ''}{repo_id}"}, {}

    def create_commit(self, repo, repo_id):
        if self.role != "write":
            return build_error(403, "You have read access but not the required permissions")
        if self.server.failing_commit_count:
            self.server.failing_commit_count -= 1
            return build_error(500, "Injected commit failure")
        lines = [json.loads(line) for line in self.body.splitlines()]
        if lines[0]["value"].get("parentCommit", repo.sha) != repo.sha:
            return build_error(412, "A commit has happened since the parent commit")
        for line in lines:
            if line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        added_files = [line["value"] for line in lines if line["key"] == "file"]
        repo.files.update({file["path"]: base64.b64decode(file["content"]) for file in added_files})
        repo.commits.append(sorted(file["path"] for file in added_files))
        return 200, {"commitUrl": f"{self.server.url}/{repo_id}/commit/{repo.sha}", "commitOid": repo.sha}, {}

    def list_tree(self, repo, directory):
        depth = None if "recursive=true" in self.path.lower() else 1
        entries = [
            entry
            for entry in repo.list_entries()
            if PurePosixPath(directory) in PurePosixPath(entry["path"]).parents[:depth]
        ]
        return build_error(404, "Entry not found", "EntryNotFound") if directory and not entries else (200, entries, {})

    def read_file(self, repo, name):
        if name not in repo.files:
            status, content, headers = build_error(404, "Entry not found", "EntryNotFound")
            return status, content, {**headers, "X-Repo-Commit": repo.sha}
        content = repo.files[name]
        headers = {"ETag": f'"{compute_blob_id(content)}"', "X-Repo-Commit": repo.sha}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(byte_range[1])
            body = content[start : int(byte_range[2] or len(content)) + 1]
            return 206, body, {**headers, "Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(content)}"}
        return 200, content, headers

"""A small Hugging Face hub on 127.0.0.1 with one repository, which a test can push to, gate or break."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "someone/tiny"


class Hub:
    def __init__(self):
        self.commits, self.head = {}, None
        self.failing = {}  # The status to answer with, by a file's name.
        self.gated = False  # As on the real hub, that hides the files but not their list.
        self.after_download = lambda name: None
        self.refusals = []

    def push(self, folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.head = hashlib.sha1(f"{len(self.commits)}{folder}".encode()).hexdigest()
        self.commits[self.head] = files

    def answer(self, method, path):
        """The status, the headers and the body."""
        route = path.removeprefix("/api/models").removeprefix(f"/{REPOSITORY}").strip("/")
        kind, revision, name = (*route.split("/", 2), "", "")[:3]
        commit = self.head if revision in ("", "main") else revision
        files, missing = self.commits[commit], (404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"")
        if kind in ("", "revision"):
            siblings = [{"rfilename": each} for each in files]
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode()
        if kind == "tree":
            listed = [{"type": "file", "path": each, "size": len(x), "oid": _etag("", x)} for each, x in files.items()]
            return missing if name else (200, {}, json.dumps(listed).encode())
        if self.gated or name in self.failing:
            self.refusals.append(name)
            return (401, {"X-Error-Code": "GatedRepo"}, b"") if self.gated else (self.failing[name], {}, b"")
        if name not in files:
            return missing
        if method == "GET":
            self.after_download(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_etag(name, files[name])}"'}, files[name]


def _etag(name, content):
    return (hashlib.sha256 if name.endswith(".safetensors") else hashlib.sha1)(content).hexdigest()


@contextmanager
def running_hub(monkeypatch, cache):
    """This process, and those that it starts, use it with the given cache folder and no token."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}.items():
            monkeypatch.setenv(name, str(value))
        # The client has read those variables already.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        try:
            yield hub
        finally:
            server.shutdown()

"""As much of the Hugging Face hub as its own client needs to download and upload, on loopback."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import file_download
from huggingface_hub.utils import _http

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        hub.before(self)
        found = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        name, verb, revision, file = found.groups() if found else [None] * 4
        if name not in hub.repositories or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._send(401, b"", {"X-Error-Code": "RepoNotFound"})
        folder, commit = hub.repositories[name], revision if len(revision or "") == 40 else COMMIT
        if verb == "resolve":
            if name in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[name]}":
                return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
            if file in hub.failing:
                return self._send(403, b"", {})
            content = (folder / file).read_bytes()
            return self._send(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})
        files = [
            {"type": "file", "path": str(f.relative_to(folder)), "size": f.stat().st_size, "oid": _sha1(f)}
            for f in folder.rglob("*")
            if f.is_file()
        ]
        self._reply(files if verb == "tree" else {"id": name, "sha": commit, "private": name in hub.private})

    do_HEAD = do_GET

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._send(401, b"", {})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":  # the hub takes no path as a base
            return self._reply({}, 400 if "\nbase_model: /" in json.loads(body)["content"] else 200)
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            links = [one | {"actions": {"upload": {"href": f"{hub.url}/{one['oid']}"}}} for one in objects]
            return self._reply({"transfer": "basic", "objects": links})
        name, verb = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path).groups()
        if verb == "preupload":
            modes = {
                one["path"]: "lfs" if one["path"].endswith(".safetensors") else "regular"
                for one in json.loads(body)["files"]
            }
            return self._reply(
                {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
            )
        if name in hub.failing:
            return self._send(403, b"", {})
        for file in (json.loads(line)["value"] for line in body.splitlines()[1:]):
            content = hub.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            (hub.repositories[name] / file["path"]).write_bytes(content)
        self._reply({"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_PUT(self):
        self.server.large[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self._reply({})

    def _create(self, asked):
        hub, name = self.server, f"{asked['organization'] or 'me'}/{asked['name']}"
        if not (exists := name in hub.repositories):
            hub.repositories[name] = hub.uploads / name
            hub.repositories[name].mkdir(parents=True)
            hub.private |= {name} if asked.get("visibility") == "private" else set()
        self._reply({"url": f"{hub.url}/{name}"}, 409 if exists else 200)

    def _reply(self, value, status=200):
        self._send(status, json.dumps(value).encode(), {})

    def handle(self):
        with suppress(ConnectionError):  # the client has given up, or the test cuts the connection
            super().handle()

    def _send(self, status, content, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _sha1(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def without_pauses(monkeypatch):
    """Between the client's tries."""
    for module in (file_download, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))


@contextmanager
def serving(monkeypatch, cache, repositories):
    """`repositories` maps names to folders. The server's `token`, `failing` and `requests` are the test's to use."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repositories, hub.token, hub.failing, hub.requests = repositories, None, set(), []
        hub.gated, hub.before = {}, lambda request: None  # a token for each gated name; called before each reply
        hub.private, hub.large, hub.uploads = set(), {}, Path(f"{cache}-uploads")
        url, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        hub.url = url
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

"""A stand-in for the Hugging Face hub, on loopback, with one model."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

MODEL, COMMIT = "owner/model", "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = None  # with one, the model is private
        self.lists_trees = True
        self.status = 200

    def files(self):
        return {str(file.relative_to(self.folder)): file for file in self.folder.rglob("*") if file.is_file()}

    def answer(self, path):
        """None for a path that it doesn't have."""
        files, api = self.files(), f"/api/models/{MODEL}"
        if path in (api, f"{api}/revision/main", f"{api}/revision/{COMMIT}"):
            return json.dumps(
                {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        if path in (f"{api}/tree/main", f"{api}/tree/{COMMIT}") and self.lists_trees:
            entries = [{"type": "file", "path": name, "size": files[name].stat().st_size, "oid": "0"} for name in files]
            return json.dumps(entries).encode()
        name = path.removeprefix(f"/{MODEL}/resolve/main/").removeprefix(f"/{MODEL}/resolve/{COMMIT}/")
        return files[name].read_bytes() if name in files else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        body = hub.answer(unquote(urlsplit(self.path).path))
        is_allowed = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        status = 401 if not is_allowed else 404 if body is None else hub.status
        body = body if status == 200 else b""
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub_with(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def used_hub(folder, cache, monkeypatch):
    """A hub that this process's client turns to. The client has read its variables by now."""
    with hub_with(folder) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub

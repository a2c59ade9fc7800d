"""A stand-in for the hub on loopback, with as much of its API as the real clients ask for."""

import hashlib
import io
import json
import os
import re
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    """`repos` maps OWNER/NAME to {path: bytes}. `drops` says how many downloads of a path break half-way.

    The repositories in `gated` refuse every file, as they do for someone who has not been granted access.
    `revisions` maps a tag or commit to the commit and the repos that it stands for; see `push`.
    """

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.drops, self.downloads = repos, {}, []
        self.gated, self.bytes_sent = set(), 0
        self.revisions = {"main": (COMMIT, repos), COMMIT: (COMMIT, repos)}
        self.on_download = lambda path: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, commit, repos):
        """Move the main branch."""
        self.revisions["main"] = self.revisions[commit] = (commit, repos)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that was killed
            super().handle_error(request, client_address)

    def close(self):
        self.shutdown()
        self.server_close()


@contextmanager
def serving(repos, folder):
    """A hub to which the clients of this process and of its children are pointed, with empty caches.

    The clients read their address on import, so it is replaced wherever they keep it. No other host resolves.
    """
    import datasets
    import huggingface_hub

    def only_loopback(host, *args, **kwargs):
        assert host == "127.0.0.1", host
        return resolve(host, *args, **kwargs)

    hub, resolve, constants = Hub(repos), socket.getaddrinfo, huggingface_hub.constants
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        for name in [name for name in os.environ if name.startswith("HF_") or "PROXY" in name.upper()]:
            patch.delenv(name)
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": folder / "hf",
            "SLM_CACHE": folder / "cache",
        }.items():
            patch.setenv(name, str(value))
        moves = {constants.ENDPOINT: hub.url, constants.HF_HOME: str(folder / "hf")}
        for module in (constants, datasets.config):
            for name, value in list(vars(module).items()):
                for old, new in moves.items():
                    if isinstance(value, str | Path) and str(value).startswith(old):
                        patch.setattr(module, name, type(value)(str(value).replace(old, new, 1)))
            patch.setattr(module, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        try:
            yield hub
        finally:
            huggingface_hub.HfFileSystem.clear_instance_cache()
            huggingface_hub.close_session()
            hub.close()


def parquet(rows, group_rows=None):
    pq.write_table(pa.Table.from_pylist(list(rows)), out := io.BytesIO(), group_rows, compression="none")
    return out.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _entry(path, data):
    return {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


def _tree(files, folder, is_recursive):
    prefix = f"{folder.rstrip('/')}/" if folder else ""
    found = {}
    for path, data in files.items():
        if path.startswith(prefix):
            name, slash, _ = path.removeprefix(prefix).partition("/")
            if slash:
                found[name] = {"type": "directory", "path": prefix + name, "oid": "0" * 40}
            if is_recursive or not slash:
                found[path] = _entry(path, data)
    return list(found.values())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = unquote(urlsplit(self.path).path)
        api, repo, action, revision, path = re.fullmatch(
            r"(/api)?(?:/datasets)?/([^/]+/?[^/]*)(?:/([^/]+)/([^/]+)/?(.*))?", address
        ).groups()
        self.commit, repos = self.server.revisions.get(revision or "main", (None, None))
        if not self.commit:
            self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif (files := repos.get(repo)) is None:
            self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        elif repo in self.server.gated and not api:
            self._send(401, headers={"X-Error-Code": "GatedRepo"})
        elif action == "tree":
            found = _tree(files, path, "recursive=true" in self.path.lower())
            self._send_json(found) if found else self._missing()
        elif action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self._send_json([_entry(name, files[name]) for name in asked if name in files])
        elif api:
            self._send_json(
                {"id": repo, "sha": self.commit, "siblings": [{"rfilename": name} for name in files]}
            )
        elif path in files:
            self._download(path, files[path])
        else:
            self._missing()

    do_HEAD = do_POST = do_GET

    def _download(self, path, data):
        headers, status = {"ETag": _entry(path, data)["oid"], "X-Repo-Commit": self.commit}, 200
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            headers["Content-Range"], status = f"bytes {start}-{stop - 1}/{len(data)}", 206
            data = data[start:stop]
        sent = len(data)
        if self.command == "GET":
            self.server.downloads.append(path)
            self.server.on_download(path)
            if self.server.drops.get(path):
                self.server.drops[path] -= 1
                sent //= 2
            self.server.bytes_sent += sent
        self._send(status, data, headers, sent)

    def _missing(self):
        self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})

    def _send_json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])

    def log_message(self, *args):
        pass

"""A stand-in for the hub on loopback, with as much of its API as the real clients ask for."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    """`repos` maps OWNER/NAME to {path: bytes}. `drops` says how many downloads of a path break half-way.

    The repositories in `gated` refuse every file, as they do for someone who has not been granted access.
    """

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.drops, self.downloads = repos, {}, []
        self.gated = set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


def _entry(path, data):
    return {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = unquote(urlsplit(self.path).path)
        api, repo, action, path = re.fullmatch(
            r"(/api)?(?:/datasets)?/([^/]+/?[^/]*)(?:/([^/]+)/[^/]+/?(.*))?", address
        ).groups()
        if (files := self.server.repos.get(repo)) is None:
            self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        elif repo in self.server.gated and not api:
            self._send(401, headers={"X-Error-Code": "GatedRepo"})
        elif action == "tree":
            found = [_entry(*file) for file in files.items() if file[0].startswith(path)]
            self._send_json(found) if found else self._missing()
        elif action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self._send_json([_entry(name, files[name]) for name in asked if name in files])
        elif api:
            self._send_json({"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif path in files:
            self._download(path, files[path])
        else:
            self._missing()

    do_HEAD = do_POST = do_GET

    def _download(self, path, data):
        headers, status = {"ETag": _entry(path, data)["oid"], "X-Repo-Commit": COMMIT}, 200
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            headers["Content-Range"], status = f"bytes {start}-{stop - 1}/{len(data)}", 206
            data = data[start:stop]
        sent = len(data)
        if self.command == "GET":
            self.server.downloads.append(path)
            if self.server.drops.get(path):
                self.server.drops[path] -= 1
                sent //= 2
        self._send(status, data, headers, sent)

    def _missing(self):
        self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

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

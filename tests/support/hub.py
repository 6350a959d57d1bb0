"""A stand-in for the Hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "org/tiny"
ROUTE = (
    rf"/(?:api/models/|api/datasets/|datasets/)?{NAME}(?:/(resolve|tree|revision)/([^/]+))?/?(.*)"
)


class Hub(ThreadingHTTPServer):
    """
    Attributes:
        requests: The method, the kind, and the file of each.
        before: Called with those of a request. It may return an HTTP status to fail it with.
        token: If set, the repository is private.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests = {}, {}, []
        self.before, self.token = lambda method, kind, file: None, None

    def push(self, folder, ref="main"):
        """Returns the commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = (file for file in folder.rglob("*") if file.is_file())
        self.commits[commit] = {str(file.relative_to(folder)): file.read_bytes() for file in files}
        self.refs[ref] = commit
        return commit

    def downloads(self):
        return [
            file for method, kind, file in self.requests if (method, kind) == ("GET", "resolve")
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body, headers = self._answer(self.server)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, hub):
        match = re.fullmatch(ROUTE, unquote(urlsplit(self.path).path))
        if not match or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        kind, revision, file = match.groups()
        commit = hub.refs.get(revision or "main", revision)
        hub.requests.append((self.command, kind, file))
        if status := hub.before(self.command, kind, file):
            return status, b"", {}
        if (files := hub.commits.get(commit)) is None:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        headers = {"X-Repo-Commit": commit}
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}
                for name, content in files.items()
                if name.startswith(file)
            ]
            return 200, json.dumps(tree).encode(), headers
        if kind != "resolve":
            return 200, json.dumps({"id": NAME, "sha": commit}).encode(), headers
        if file not in files:
            return 404, b"", headers | {"X-Error-Code": "EntryNotFound"}
        return 200, files[file], headers | {"ETag": f'"{_oid(files[file])}"'}

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serve():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

"""As much of the Hugging Face hub as a pull talks to, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "acme/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.requests = []
        self.token = None
        self.file_error = None  # A status and the hub's code for it.
        self.stall_on = None  # The file whose download stops half way, until `resume` is set.
        self.stalled = threading.Event()
        self.resume = threading.Event()

    def push(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.revisions)).encode()).hexdigest()
        self.revisions[branch] = self.revisions[commit] = (commit, files)
        return commit

    def downloads(self):
        gets = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return [path.split("/", 5)[5] for path in gets]

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        is_tree, path = "/tree/" in path, path.replace("/tree/", "/revision/")
        listing, files = f"/api/models/{REPO}/revision/", f"/{REPO}/resolve/"
        allowed = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        if not allowed or not path.startswith((listing, files)):
            return self._fail(401, "RepoNotFound")
        revision, _, name = path.removeprefix(listing).removeprefix(files).partition("/")
        if unquote(revision) not in hub.revisions:
            return self._fail(404, "RevisionNotFound")
        commit, contents = hub.revisions[unquote(revision)]
        if is_tree:
            tree = [
                {
                    "type": "file",
                    "path": n,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for n, data in contents.items()
            ]
            return self._send(json.dumps(tree).encode())
        if path.startswith(listing):
            siblings = [{"rfilename": n, "size": len(data)} for n, data in contents.items()]
            return self._send(
                json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
            )
        if hub.file_error:
            return self._fail(*hub.file_error)
        if name not in contents:
            return self._fail(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(contents[name]).hexdigest()}
        return self._send(contents[name], headers=headers, stall=name == hub.stall_on)

    do_HEAD = do_GET

    def _fail(self, status, code):
        self._send(b"", status, {"X-Error-Code": code})

    def _send(self, body, status=200, headers=None, stall=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if stall:
                self.server.stalled.set()
                self.server.resume.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass

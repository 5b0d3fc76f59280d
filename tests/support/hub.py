"""A mock of the Hugging Face hub. It is asked from a new process, as the client keeps state."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SMALL = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "own.py"]
FIND = """
import sys
from sessions.model_files.source import StartError, find_model
try:
    print(find_model(sys.argv[1], weights=sys.argv[2] == "True"))
except StartError as error:
    print(error)
    sys.exit(3)
"""
FETCH = """
import sys
from huggingface_hub import hf_hub_download
for name in sys.argv[1:]:
    hf_hub_download("owner/repo", name)
"""


def content_of(name):
    if name.endswith(".index.json"):
        return json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
    return b"GGUF" + name.encode()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        name = path.partition("/resolve/")[2].partition("/")[2]
        named = re.search(r"/(?:revision|resolve|tree)/([^/]+)", path)
        commit, files = hub.at(named[1] if named else "main")
        if hub.hangs_up:
            return
        if "/owner/blocked" in path:  # As a mirror refuses, without the hub's error code.
            self.reply(b"", 403)
        elif "/owner/repo" not in path:
            self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        elif not commit:
            self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            sizes = {file: len(hub.content(file)) for file in files}
            tree = [{"type": "file", "path": f, "size": n, "oid": COMMIT} for f, n in sizes.items()]
            self.reply(json.dumps(tree).encode())
        elif not name:
            listed = [{"rfilename": file} for file in files]
            self.reply(json.dumps({"id": "owner/repo", "sha": commit, "siblings": listed}).encode())
        elif hub.gated:
            self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        elif name in hub.failing:
            self.reply(b"", 410)
        else:
            tag = hashlib.sha256(hub.content(name)).hexdigest()
            start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
            hub.ranges += [start] * (start > 0)
            headers = {"ETag": f'"{tag}"', "X-Repo-Commit": commit}
            self.reply(hub.content(name)[start:], 206 if start else 200, headers)

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may want only the header.
                self.wfile.write(body[: self.server.stalls_after])
                if len(body) > self.server.stalls_after:
                    self.rfile.read()  # Until the client hangs up.

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Holds one repository, owner/repo."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.failing, self.requests = [*SMALL, "model.safetensors"], [], []
        self.contents = {}  # For the files that need real bytes.
        self.commit = COMMIT
        self.branches = {}  # Besides main. Each name maps to a commit and its files.
        self.gated = self.hangs_up = False
        self.stalls_after, self.ranges = 2**40, []
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        self.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def content(self, name):
        return self.contents[name] if name in self.contents else content_of(name)

    def at(self, revision):
        for branch, (commit, files) in {"main": (self.commit, self.files), **self.branches}.items():
            if revision in (branch, commit):
                return commit, files
        return None, []

    def cache(self, *files):
        """Download single files, as another program would."""
        subprocess.run([sys.executable, "-c", FETCH, *files], env=self.env, check=True)

    def find(self, name, status=0, weights=True):
        self.requests.clear()
        command = [sys.executable, "-c", FIND, name, str(weights)]
        result = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        [line] = result.stdout.splitlines()
        return line

    def downloads(self):
        paths = (path for method, path in self.requests if method == "GET" and "/resolve/" in path)
        return sorted(path.split("/", 5)[5] for path in paths)

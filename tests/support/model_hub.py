"""The routes of the Hugging Face Hub that an upload uses, on loopback. Every file is sent inline, none by Xet."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_onlyValidOnThisStandIn000000000000"


class ModelHub:
    def __init__(self):
        self.private, self.files = {}, {}
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                is_allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
                status, reply = hub._answer(self.path, body) if is_allowed else (401, {"error": "Invalid credentials"})
                self.send_response(status)
                self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
                self.end_headers()
                self.wfile.write(text)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, body):
        match path.partition("?")[0].strip("/").split("/")[1:]:
            case ["repos", "create"]:
                asked = json.loads(body)
                repo = f"{asked['organization']}/{asked['name']}"
                status = 409 if repo in self.private else 200
                self.private.setdefault(repo, asked["visibility"] == "private")
                return status, {"url": f"{self.url}/{repo}"}
            case ["validate-yaml"]:
                return 200, {}
            case ["models", owner, name]:
                return 200, {"id": f"{owner}/{name}", "private": self.private[f"{owner}/{name}"]}
            case ["models", _, _, "tree", _]:
                return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in self.files]
            case ["models", _, _, "preupload", _]:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
            case ["models", owner, name, "commit", _]:
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del self.files[line["value"]["path"]]
                return 200, {"commitUrl": f"{self.url}/{owner}/{name}/commit/abc", "commitOid": "abc"}
        return 404, {"error": path}

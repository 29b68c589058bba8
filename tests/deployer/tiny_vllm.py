"""As much of `vllm serve` as the deployer sees. It tells its flags and variables to any GET."""

import http.server
import json
import os
import subprocess
import sys
from pathlib import Path

flags = dict(zip(sys.argv[3::2], sys.argv[4::2], strict=True))
engine = subprocess.Popen(["sleep", "300"])
if "--die-saying" in flags:
    sys.exit(flags["--die-saying"])
sys.stderr.write("The engine is up.\n")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if Path(os.environ["TEST_LOADING"]).exists() else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        own = {"flags": flags, "env": dict(os.environ), "pid": os.getpid(), "engine": engine.pid}
        self.wfile.write(
            json.dumps({"data": [{"id": flags["--served-model-name"]}], **own}).encode()
        )


http.server.HTTPServer(("127.0.0.1", int(flags["--port"])), Handler).serve_forever()

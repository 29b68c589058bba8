"""A `vllm serve` that starts at once, and whose every reply names the artifact that it loaded.

A prompt that is a file's path is answered, or its stream ended, only once that file is gone.
"""

import http.server
import json
import sys
import time
from pathlib import Path

weights, flags = Path(sys.argv[2]).name, dict(zip(sys.argv[3:], sys.argv[4:], strict=False))
name = flags["--served-model-name"]
context = int(flags["--max-model-len"])
if context > int(flags.get("--refuse-beyond", context)):
    sys.exit("ValueError: To serve at least one request, 1 GiB KV cache is needed.")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin(200)
        self.wfile.write(json.dumps({"data": [{"id": name, "max_model_len": context}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("model", name) != name:
            self.begin(404)
            return
        choice = {"text": weights, "finish_reason": "stop"}
        reply = {"model": name, "choices": [choice], "context": context}
        self.begin(200)
        if body.get("stream"):
            self.wfile.write(f"data: {json.dumps(reply)}\n\n".encode())
        while str(body["prompt"]).startswith("/") and Path(body["prompt"]).exists():
            time.sleep(0.02)
        self.wfile.write(b"data: [DONE]\n\n" if body.get("stream") else json.dumps(reply).encode())

    def begin(self, status):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()


http.server.ThreadingHTTPServer(("127.0.0.1", int(flags["--port"])), Handler).serve_forever()

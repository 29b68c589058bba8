"""The console's files, by name."""

import json
from pathlib import Path

from modelyard.schemas.flags import FLAG_WORDS

TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    path.name: path.read_text(encoding="utf-8")
    for path in (Path(__file__).parent / "console").iterdir()
    if path.suffix in TYPES
} | {"flag-words.js": f"export default {json.dumps(FLAG_WORDS)};\n"}

"""Prints the requirements of one image, `slim` or `torch`, as ./pyproject.toml has them."""

import re
import sys
import tomllib
from pathlib import Path

pyproject = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
left_out = {"slim": pyproject["tool"]["modelyard"]["not-in-slim-image"], "torch": []}[sys.argv[1]]
for requirement in pyproject["project"]["dependencies"]:
    if re.split(r"[^\w.-]", requirement)[0] not in left_out:
        sys.stdout.write(f"{requirement}\n")

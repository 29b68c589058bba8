"""Prints the requirements of one image, `slim` or `torch`, as ./pyproject.toml has them."""

import re
import sys
import tomllib
from pathlib import Path

HEAVY = re.compile(r"(torch|transformers)(?![\w.-])")

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"]:
    if sys.argv[1] == "torch" or not HEAVY.match(requirement):
        sys.stdout.write(f"{requirement}\n")

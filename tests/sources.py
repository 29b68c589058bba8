"""A copy of what the package is built from, since a build writes beside its sources."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "src", "services", "schemas")


def copy_sources(folder):
    def skipped(place, names):
        if Path(place) == ROOT:
            return set(names) - set(SOURCES)
        return shutil.ignore_patterns("__pycache__", "*.egg-info")(place, names)

    return shutil.copytree(ROOT, folder, symlinks=True, ignore=skipped)

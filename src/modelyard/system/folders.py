"""Searches a folder that a person has named."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path


def visible_paths(folder: Path, patterns: Iterable[str]) -> Iterator[str]:
    """Relative to `folder`. Unlike `Path.glob`, it does not go into hidden folders."""
    for pattern in patterns:
        yield from glob.iglob(pattern, root_dir=folder)  # noqa: PTH207

"""Each release's pinned surface, and its source from git history."""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SURFACES = Path(__file__).parent / "surfaces"
PINNED = {file.stem: json.loads(file.read_text()) for file in sorted(SURFACES.glob("*.json"))}


def unpack(commit, folder, repository=ROOT):
    done = subprocess.run(
        ["git", "-C", repository, "archive", commit], capture_output=True, check=False
    )
    if done.returncode:
        raise LookupError(
            f"This checkout lacks the release's commit {commit} ({done.stderr.decode().strip()}). "
            "In a shallow clone, run `git fetch --unshallow`."
        )
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def install(commit, folder):
    """The folder to put on PYTHONPATH. The dependencies are this environment's."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    source = unpack(commit, folder / "source")
    subprocess.run([*pip, "--no-index", "--target", folder / "site", source], check=True)
    return folder / "site"

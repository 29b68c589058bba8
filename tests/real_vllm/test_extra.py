"""The `vllm` extra names the vLLM under test, and agrees with modelyard's own requirements."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from modelyard.settings import Settings
from tests.real_vllm.servers import VENV

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture
def installed():
    found = Distribution.discover(path=list(map(str, VENV.glob("lib/*/site-packages"))))
    return {canonicalize_name(each.name): each for each in found}


def specifiers(lines):
    needed = [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate()]
    return {canonicalize_name(each.name): each.specifier for each in needed}


def test_the_extra_and_the_clusters_image_are_the_version_under_test(installed):
    version = installed["vllm"].version
    assert PROJECT["optional-dependencies"]["vllm"] == [f"vllm=={version}"]
    assert Settings().vllm_image.endswith(f":v{version}")


def test_each_package_that_both_require_has_a_version_that_suits_both(installed):
    ours, theirs = specifiers(PROJECT["dependencies"]), specifiers(installed["vllm"].requires)
    shared = ours.keys() & theirs.keys()
    assert {"torch", "transformers"} <= shared
    for name in shared:
        pinned = [each.version for each in theirs[name] if each.operator == "=="]
        [version] = pinned or [installed[name].version]
        assert version in ours[name] & theirs[name], name


def test_the_predictor_works_on_the_transformers_that_the_extra_brings(installed, tmp_path):
    (tmp_path / "transformers").symlink_to(installed["transformers"].locate_file("transformers"))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "tests/predictor/test_models.py"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "src")])},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr

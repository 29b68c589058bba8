"""docs/public-surface.md, and the version number."""

import re
import tomllib

import modelyard
from tests.releases.history import ROOT
from tests.releases.surface import load
from tests.releases.write_surface import declared


def test_every_declared_name_exists_and_all_that_the_package_exports_is_declared():
    names = [path.split(":") for path in declared(ROOT)]
    assert {name for module, name in names if module == "modelyard"} == set(modelyard.__all__)
    assert all(load(module, name) is not None for module, name in names)


def test_the_chart_the_images_and_the_manual_carry_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = ("deploy/Dockerfile", "deploy/compose.yaml", "deploy/helm/modelyard/Chart.yaml")
    for file in (*files, "docs/cluster.md"):
        text = (ROOT / file).read_text()
        found = re.findall(r"(?:modelyard:|REPOSITORY:|ersion: )(\d+\.\d+\.\d+)", text)
        assert set(found) == {version}, file

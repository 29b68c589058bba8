"""The harness's short run, and the proof that its verdict can be guilty."""

import json
import subprocess
import sys

import pytest

from tests.chaos.planted import BUGS, QUICKLY_SEEN
from tests.chaos.verdict import Rule
from tests.releases.history import ROOT


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """From a process of its own, as the harness takes a mount namespace where it can have one."""
    file = tmp_path_factory.mktemp("chaos") / "reports"
    command = [sys.executable, "-m", "tests.chaos", "--short", "--faults", "16", "--json", file]
    with subprocess.Popen(command, cwd=ROOT) as harness:
        try:
            assert harness.wait() == 0
        finally:
            harness.terminate()  # after a time-out, since a kill would leave its servers behind
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_no_fault_breaks_a_rule(reports):
    report = reports[0]
    assert (report["broken"], sum(report["faults"].values())) == ({}, 16)
    assert all(report["looks"][rule.value] for rule in Rule)
    assert report["reached"]["torndown"] >= report["submissions"] > 5
    assert report["covered"]["attached"] > 0 < report["covered"]["uploads"]


@pytest.mark.parametrize("name", QUICKLY_SEEN)
def test_a_planted_bug_is_caught_under_its_own_rule(reports, name):
    assert BUGS[name].is_among(reports[1]["broken"])


def test_every_rule_has_a_bug_to_plant():
    assert {bug.rule for bug in BUGS.values()} == set(Rule)

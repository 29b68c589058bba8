"""The harness's short run, and the proof that its verdict can be guilty."""

import json
import subprocess
import sys

from tests.chaos.verdict import Rule
from tests.releases.history import ROOT


def harness(folder, *arguments):
    """In a process of its own, as it takes a mount namespace where it can have one."""
    command = [sys.executable, "-m", "tests.chaos", "--json", folder / "report", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "report").read_text())


def test_no_fault_breaks_a_rule(tmp_path):
    report = harness(tmp_path, "--seeds", "1", "--faults", "20")
    assert (report["broken"], sum(report["faults"].values())) == ({}, 20)
    assert all(report["looks"][rule.value] for rule in Rule)
    assert report["reached"]["torndown"] >= report["submissions"] > 5
    assert report["covered"]["attached"] > 0 < report["covered"]["uploads"]

"""The harness's short run, and the proof that its verdict can be guilty."""

import json
import subprocess
import sys

from tests.chaos.verdict import Rule
from tests.releases.history import ROOT

QUICKLY_SEEN = (
    *("deleter_spares_services", "sweep_takes_foreign_files", "permanent_is_retried"),
    *("pickles_are_trusted", "markup_is_obeyed", "token_is_logged", "commit_sleeps"),
    *("top_k_is_dropped", "base_answers_for_adapters", "unknown_fields_are_erased"),
)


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


def test_planted_bugs_are_caught_each_under_its_own_rule(tmp_path):
    report = harness(tmp_path, "--seeds", "1", "--plant", *QUICKLY_SEEN)
    others = Rule.NOTHING_LOST, Rule.TWICE_IS_ONCE  # whose bugs would hide the rest
    assert set(report["broken"].values()) >= {rule.value for rule in Rule if rule not in others}

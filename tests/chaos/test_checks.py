"""The parts of the harness that need no run: its plan, its clock, and checks of a plain kind."""

import re
import subprocess
import sys
import time
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest

from modelyard.schemas.comparison import Row
from modelyard.schemas.lifecycle.edits import queued, with_fields, with_run
from tests.chaos import checks
from tests.chaos.clock import Clocks
from tests.chaos.history import Revision
from tests.chaos.plan import steps
from tests.chaos.verdict import LATER_STAGE, Rule
from tests.records import deployed, pending
from tests.releases.history import ROOT


def test_the_verdict_has_the_rules_of_the_manual():
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.partition("| Rule |")[2].partition("\n\n")[0]
    rules = re.findall(r"^\| (.*?\.) \|", table, re.MULTILINE)
    assert rules == [*(rule.value for rule in Rule), "Private names stay private."]  # by route


def test_a_seed_fixes_the_plan_and_every_name_comes_before_any_repeats():
    plans = [list(islice(steps(seed, {"a": 9, "b": 1, "c": 0}), 23)) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    names = [step.name for step in plans[0]]
    assert (sorted(names[:3]), names.count("a"), names.count("c")) == (["a", "b", "c"], 19, 1)


def test_a_clock_step_moves_the_time_and_a_process_s_start_for_the_product_alone(tmp_path):
    Clocks(tmp_path).set(0, -3600)
    program = (
        "import datetime, os, pathlib, psutil, sys, time; from tests.chaos import clock;"
        "clock.install(); clock.follow(pathlib.Path(sys.argv[1]));"
        "started = psutil.Process(os.getppid()).create_time();"
        "print(time.time(), datetime.datetime.now(datetime.UTC).timestamp(), started)"
    )
    said = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT)
    true = time.time(), time.time(), psutil.Process().create_time()
    assert [float(each) + 3600 for each in said.split()] == pytest.approx(true, abs=60, rel=0)


def test_an_illegal_change_of_status_is_caught():
    assert checks.illegal_change(pending(), deployed()) == []
    (finding,) = checks.illegal_change(pending(), with_fields(pending(), status="inactive"))
    assert finding.endswith("went from pending in generation 1 to inactive in generation 1")


def test_a_later_release_s_stage_that_is_run_or_dropped_is_caught():
    waiting = queued(deployed(), LATER_STAGE)

    def findings(after):
        revisions = (Revision(r, r.model_dump(mode="json"), 0) for r in (waiting, after))
        return list(checks.forgotten(*revisions))

    assert findings(with_run(waiting, LATER_STAGE, state="cancelled")) == []
    assert findings(with_run(waiting, LATER_STAGE, state="running")) != [] != findings(deployed())


def test_a_field_that_is_not_honoured_is_caught():
    record = queued(deployed(), "profile")
    asked = {"generation_params": {}, "alone": True, "evaluations": []}
    assert list(checks.dropped(record, {"generation_params": {}}, is_lora=False)) == []
    shared = SimpleNamespace(**dict(record), run_of=record.run_of)
    shared.service = SimpleNamespace(shared_with=["another"])
    assert list(checks.dropped(shared, asked, is_lora=True)) == [
        "org-model_v1 asked to be alone, and shares its service",
        "org-model_v1 does not say what became of its adapter",
        "org-model_v1 asked for no profile, and got one",
    ]


def test_a_comparison_that_passes_over_a_candidate_is_caught():
    rows = [Row(submission_id=name, model_repo="m", label=name) for name in "ab"]
    rows[0] = rows[0].model_copy(update={"loss": 1.0})
    done = SimpleNamespace(comparison_id="c", status="done", rows=rows)
    assert list(checks.rows_left_out(done, ["a", "b", "d"])) == [
        "c has other candidates than ['a', 'b', 'd']",
        "c says nothing of b",
    ]


def test_two_losses_for_the_same_weights_and_data_are_caught():
    losses = {("m", "soup"): {"a": 6.0, "b": 6.001}, ("m", "bread"): {"a": 6.0, "b": 6.2}}
    assert ["bread" in finding for finding in checks.unequal_losses(losses)] == [True]

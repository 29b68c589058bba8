import contextlib
import subprocess
import sys

import pytest

from modelyard.services.predictor import cores
from modelyard.services.predictor.cores import CoreShare, usable_cores
from tests.predictor.harness import wait_until

NEIGHBOUR = """
import sys
from modelyard.services.predictor.cores import CoreShare
with CoreShare(8, sys.argv[1]).busy():
    print("busy", flush=True)
    input()
print("idle", flush=True)
input()
"""


@contextlib.contextmanager
def python(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def eight_idle_cpus(monkeypatch):
    monkeypatch.setattr(cores, "_allowed_cpus", lambda: set(range(8)))
    monkeypatch.setattr(cores._OtherLoad, "cpus", lambda _: 0)


@pytest.mark.usefixtures("eight_idle_cpus")
@pytest.mark.parametrize("ending", ["goes idle", "is killed"])
def test_a_busy_neighbour_gets_half_the_cores_until_it_ends(tmp_path, ending):
    share = CoreShare(8, tmp_path / "ledger")
    with python(NEIGHBOUR, tmp_path / "ledger") as neighbour:
        assert neighbour.stdout.readline() == "busy\n"
        with share.busy():
            assert share.threads() == 4
            if ending == "is killed":
                neighbour.kill()
                neighbour.wait()
            else:
                print(file=neighbour.stdin, flush=True)
                assert neighbour.stdout.readline() == "idle\n"
            assert share.threads() == 8


@pytest.mark.usefixtures("eight_idle_cpus")
def test_a_ledger_that_cannot_be_opened_costs_nothing(tmp_path):
    share = CoreShare(8, tmp_path / "no such folder" / "ledger")
    with share.busy():
        assert share.threads() == 8


def test_another_program_s_load_takes_a_thread_away(tmp_path):
    everything = max(2, len(cores._allowed_cpus()))
    share = CoreShare(everything, tmp_path / "ledger")
    with python("while True: pass"), share.busy():
        assert wait_until(lambda: share.threads() < everything)


def test_omp_num_threads_is_a_ceiling(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert usable_cores() == 1

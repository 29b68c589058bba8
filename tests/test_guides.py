"""Follows the README and the guides, typing each of their commands as the page has it.

They run in a copy of the sources, on the wheel that the README's `pip install` builds there.
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from modelyard.system.processes import free_port
from tests import manual
from tests.manual import GUIDES, README, ROOT
from tests.sources import copy_sources
from tests.stack_process import Home
from tests.tiny_models import build_model
from tests.waiting import eventually

DOCS = ROOT / "docs"
FOLLOWED = ("README.md", "compare.md", "sampling.md", "serving.md", "team.md", "upgrading.md")
BIN = Path(sys.executable).parent
PIP_INSTALL = "pip install ."


def is_for_a_cluster(page, heading):
    return page.name == "cluster.md" or "on a cluster" in heading


def steps(page):
    """Each line for the shell, and each Python program, but for those that need a cluster."""
    for heading, language, text in manual.blocks(page):
        if not is_for_a_cluster(page, heading):
            assert language in ("sh", "console", "python", "text")
            yield from manual.shell_lines(language, text)
            if language == "python":
                yield f"python - <<'END'\n{text}END"


class Reader:
    """A shell, and beside it the terminal in which the stack runs."""

    def __init__(self, folder):
        self.folder, self.site = copy_sources(folder / "clone"), folder / "site"
        model = build_model(folder / "tiny", max_position_embeddings=256)
        make = f"make -C {ROOT} --assume-old=.venv/installed BIN={BIN}"
        # It is bound minutes later, so it lies below those that the system gives out meanwhile.
        port = next(port for port in range(20_000, 21_000) if free_port(port) == port)
        self.stand_ins = {
            "HuggingFaceTB/SmolLM2-135M-Instruct": str(model),
            "8080": str(port),
            ".venv/bin/python -m benchmarks.compare.training": (
                f"PYTHONPATH={ROOT} python -m benchmarks.compare.training --base {model} --steps 18"
            ),
            "make demo": f"{make} demo MODEL={model}",
            "make test": f"{make} test PYTEST_ADDOPTS=--help",  # or it would run this test again
            # The dependencies are those that the tests run on.
            PIP_INSTALL: f"pip install --no-deps --no-build-isolation --target {self.site} .",
        }
        self.home = Home(folder / "home", stress_burst=1)
        self.environment = self.home.environment | {
            "PATH": os.pathsep.join([str(self.site / "bin"), str(BIN), os.environ["PATH"]]),
            "PYTHONPATH": str(self.site),
        }
        self.variables, self.stack, self.stack_line = folder / "variables", None, None
        self.variables.touch()

    async def follow(self, page):
        """Returns all that was printed on stdout."""
        return "".join([await self.type(step) for step in steps(page)])

    async def type(self, line):
        if line == PIP_INSTALL and self.site.exists():
            return ""
        for written, used in self.stand_ins.items():
            line = line.replace(written, used)
        if line.endswith(" up"):
            await self._keep_running(line)
            return ""
        script = f"set -aeo pipefail\n. {self.variables}\n{line}\nexport -p > {self.variables}"
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=self.folder,
            env=self.environment,
            input="1\n2\nt\nq\n",  # votes, for a command that asks
            capture_output=True,
            text=True,
            timeout=280,
            check=False,
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        assert "Traceback" not in done.stderr
        return done.stdout

    async def _keep_running(self, line):
        if line != self.stack_line:
            self.stop_stack()
            self.stack = subprocess.Popen(line.split(), cwd=self.folder, env=self.environment)
            self.stack_line = line
            await eventually(lambda: self.stack.poll() is not None or self.home.endpoints)
        assert self.stack.poll() is None

    def stop_stack(self):
        if self.stack:
            self.stack.send_signal(signal.SIGINT)
            assert self.stack.wait(60) == 0


@pytest.fixture(scope="module")
def shell(tmp_path_factory, nats_program):
    reader = Reader(tmp_path_factory.mktemp("guides"))
    try:
        yield reader
        reader.stop_stack()
    finally:
        reader.home.close()


@pytest.fixture
async def reader(shell):
    await shell.type(PIP_INSTALL)
    return shell


async def test_a_run_is_trained_compared_and_exported_and_the_readme_works_on_it(reader):
    printed = await reader.follow(DOCS / "compare.md")
    row = r"^checkpoint-(\d+) +pirate-\1_v\d +\d\.\d{3} \("
    assert sorted(map(int, re.findall(row, printed, re.MULTILINE))) == [6, 12, 18]
    assert "checkpoint-18" in (reader.folder / "report.html").read_text()
    assert (reader.folder / "pirate/model.safetensors").exists()

    printed = await reader.follow(README)
    assert len(re.findall(row, printed, re.MULTILINE)) == 3
    assert "Passed the stress check" in printed
    assert "usage: pytest" in printed


async def test_upgrading_installs_the_package_and_starts_its_stack(reader):
    await reader.follow(DOCS / "upgrading.md")
    imported = await reader.type("python -c 'import modelyard; print(modelyard.__file__)'")
    assert Path(imported.strip()).is_relative_to(reader.site)
    assert reader.home.processes("service quantizer")


async def test_the_temperature_that_was_kept_is_exported(reader):
    await reader.follow(DOCS / "sampling.md")
    sampling = json.loads((reader.folder / "smol/generation_config.json").read_text())
    assert sampling["temperature"] == 0.7


async def test_an_app_gets_replies_with_a_key_that_is_then_revoked(reader):
    await reader.follow(DOCS / "serving.md")
    [program] = [step for step in steps(DOCS / "serving.md") if step.startswith("python")]
    with pytest.raises(AssertionError, match="AuthenticationError"):
        await reader.type(program)


async def test_a_developers_two_variants_reach_the_leaderboard(reader):
    printed = await reader.follow(DOCS / "team.md")
    assert ("temperature=0.6" in printed, "temperature=1.2" in printed) == (True, True)
    assert (reader.folder / "votes.csv").read_text().startswith("battle_id,")


def test_what_is_not_followed_here_is_run_by_the_tests_on_a_real_cluster():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/real_cluster/*.py"))
    run_there = re.findall(r'blocks\("([\w.]+)", "([^"]+)"', sources)
    assert [
        (page.name, heading)
        for page in (README, *GUIDES)
        for heading, language, _ in manual.blocks(page)
        if language != "yaml"
        and (page.name not in FOLLOWED or is_for_a_cluster(page, heading))
        and not any(name == page.name and part in heading for name, part in run_there)
    ] == []

"""The long run: `make chaos`, or `python -m tests.chaos --help`."""

import argparse
import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from modelyard import Settings
from modelyard.stack.nats_binary import find_nats_server
from tests.chaos.cluster import Cluster
from tests.chaos.one_machine import OneMachine
from tests.chaos.run import Run

_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_INSIDE = "MODELYARD_TEST_OWN_MOUNTS"


def enter_own_mounts():
    """A disk that can really fill up needs a mount, and so a namespace that ends with the run."""
    if _INSIDE in os.environ:
        return True
    if shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"], check=False).returncode == 0:
        os.execvpe("unshare", [*_UNSHARE, *sys.orig_argv], os.environ | {_INSIDE: "1"})
    return False


async def main(options, own_mounts):
    from tests.chaos.weights import Weights

    # So that the servers and services are ended too, which each run in a session of their own.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    settings = Settings()
    program = await find_nats_server(settings.nats_server, settings.cache)
    root = Path(tempfile.mkdtemp(prefix="modelyard-chaos-"))
    weights = Weights.build(root, models=3, adapters=2)
    if not own_mounts:
        print("No mount namespace can be had here, so no disk will fill up.")
    reports = []
    for seed in options.seeds:
        folder, start = root / f"seed-{seed}", time.monotonic()
        folder.mkdir()
        world = OneMachine(folder, own_mounts) if seed % 2 else Cluster(folder)
        run = Run(seed, options.submissions, options.faults, options.settle, tuple(options.only))
        report = await run.carry_out(folder, world, program, weights)
        reports.append(report)
        print(
            f"seed {seed}, {type(world).__name__}, {time.monotonic() - start:.0f} s: "
            f"{report.submissions} submissions, {report.faults.total()} faults, "
            f"{report.restarts} restarts, {report.restores} restores, {report.votes} votes, "
            f"{len(report.broken)} rules broken",
            f"  faults: {dict(sorted(report.faults.items()))}",
            f"  covered: {dict(sorted(report.covered.items()))}",
            f"  reached: {dict(sorted(report.reached.items()))}",
            *(f"  BROKEN: {each}" for each in report.broken),
            sep="\n",
            flush=True,
        )
    submissions = sum(report.submissions for report in reports)
    print(f"In all: {submissions} submissions, {sum(r.faults.total() for r in reports)} faults.")
    if any(report.broken for report in reports):
        sys.exit(f"A rule was broken. The logs are in {root}.")
    shutil.rmtree(root)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=[1, 2, 3, 4, 5],
        help="an even one runs on a cluster",
    )
    parser.add_argument("--submissions", type=int, default=40, help="for each seed")
    parser.add_argument("--faults", type=int, default=46, help="for each seed")
    parser.add_argument("--only", nargs="+", default=[], metavar="FAULT", help="just these faults")
    parser.add_argument("--settle", type=float, default=180, help="seconds for things to settle")
    asyncio.run(main(parser.parse_args(), enter_own_mounts()))

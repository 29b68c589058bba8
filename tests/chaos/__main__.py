"""The long run: `make chaos`, or `python -m tests.chaos --help`."""

import argparse
import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.disks import best_disk, enter_own_mounts
from tests.chaos.forks import FOLDER, fork_server

_VARIABLES = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
_KEPT = ("MODELYARD_NATS_SERVER", "MODELYARD_CACHE")


async def run_all(options, root):
    """Returns what has gone wrong, if anything has."""
    from modelyard import Settings
    from modelyard.stack.nats_binary import find_nats_server
    from tests.chaos.faults import QUICK, SHARES
    from tests.chaos.planted import BUGS, QUICKLY_SEEN
    from tests.chaos.run import Run
    from tests.chaos.weights import Weights

    if unknown := {*options.only} - {*SHARES} or {*options.plant} - {*BUGS, "all"}:
        return f"{unknown} is none of the faults {[*SHARES]} or the bugs {[*BUGS]}."
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    settings = Settings(config=os.devnull)
    program, disk = await find_nats_server(settings.nats_server, settings.cache), best_disk()
    if not disk.can_lose_power:
        print("No power is cut: that needs root, a loop device and mkfs.ext4.")
    if not disk.can_fill:
        print("No disk fills up: that needs `unshare --map-root-user --mount`.")
    weights = Weights.made_in(root / "weights")
    if options.short:
        plans = [(1, []), (1, QUICKLY_SEEN)]
    elif options.plant == ["all"]:
        names = [name for name, bug in BUGS.items() if disk.can_lose_power or not bug.needs_root]
        plans = [(1, [name]) for name in names]
    else:
        plans = [(seed, options.plant) for seed in options.seeds]
    trouble, total = [], 0
    for number, (seed, bugs) in enumerate(plans):
        only = options.only or [fault for name in bugs for fault in BUGS[name].faults]
        only = QUICK if options.short and not bugs else only
        run = Run(
            seed, options.faults, options.patience, tuple(only) if only or bugs else None, bugs
        )
        (folder := root / f"{number}-seed-{seed}").mkdir()
        report = await run.carry_out(folder, disk, program, weights)
        _show(report, options.json)
        total += report.faults.total()
        missed = [name for name in bugs if not BUGS[name].is_among(report.broken)]
        for name in bugs:
            print(f"  The bug {name} was {'MISSED' if name in missed else 'caught'}.", flush=True)
        if missed or report.too_slow or (report.broken and not bugs):
            trouble.append(folder)
        else:
            shutil.rmtree(folder)
    print(f"In all: {total} faults.")
    return trouble and f"Not every run has passed. See {', '.join(map(str, trouble))}."


def _show(report, json_file):
    rules = set(report.broken.values())
    result = "the machine was too busy to tell" if report.too_slow else f"{len(rules)} rules broken"
    print(
        f"seed {report.seed}, {report.layout}, {report.seconds:.0f} s: {report.faults.total()} "
        f"faults, {report.submissions} submissions, {report.kills} processes killed, "
        f"{report.votes} votes, {result}",
        f"  faults: {dict(sorted(report.faults.items()))}",
        f"  covered: {dict(sorted(report.covered.items()))}",
        f"  reached: {dict(sorted(report.reached.items()))}",
        *(
            f"  {'BROKEN' if rule in rules else 'kept' if looks else 'unchecked'}: {rule} ({looks})"
            for rule, looks in report.looks.items()
        ),
        *(f"  AGAINST {rule} {finding}" for finding, rule in report.broken.items()),
        *([f"  STILL AWAITED: {report.too_slow}"] if report.too_slow else []),
        sep="\n",
        flush=True,
    )
    if json_file:
        with json_file.open("a") as file:
            file.write(json.dumps(vars(report)) + "\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    add = parser.add_argument
    add("--seeds", type=int, nargs="+", default=range(1, 9), help="each picks a layout too")
    add("--faults", type=int, default=250, help="for each seed")
    add("--only", nargs="+", default=[], metavar="FAULT", help="just these faults")
    add(
        "--plant", nargs="+", default=[], metavar="BUG", help="bugs to be caught; `all`: each alone"
    )
    add("--short", action="store_true", help="seed 1, and then the bugs that show quickly")
    add("--patience", type=float, default=90, help="seconds of an idle machine, to settle in")
    add("--json", type=Path, metavar="FILE", help="add a line for each seed")
    options = parser.parse_args()
    enter_own_mounts()
    for name in [name for name in os.environ if name.startswith("MODELYARD_")]:
        if name not in _KEPT:
            del os.environ[name]
    root = Path(tempfile.mkdtemp(prefix="modelyard-chaos-"))
    os.environ.update(_VARIABLES | {FOLDER: str(root)})
    (root / "running").mkdir()
    with fork_server(root):
        if trouble := asyncio.run(run_all(options, root)):
            sys.exit(trouble)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()

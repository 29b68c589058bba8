"""Measures the ratings: speed and agreement beside arena-rank, coverage, and a long history.

python -m benchmarks.ratings speed --peer PYTHON_WITH_ARENA_RANK
python -m benchmarks.ratings coverage
python -m benchmarks.ratings history
python -m benchmarks.ratings newcomer
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.ratings_simulation import (
    WINNERS,
    counted,
    coverage,
    long_history,
    name,
    random_battles,
)
from modelyard.arena import bradley_terry
from modelyard.arena.ratings import Method, Ratings, rate
from modelyard.arena.scale import Floats
from modelyard.arena.tally import Battle, Tally
from modelyard.schemas.arena import Rating

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[Floats, T]:
    """Seconds of wall time and of CPU time, children included, and the result."""

    def clocks() -> Floats:
        return np.array([time.perf_counter(), sum(os.times()[:4])])

    began = clocks()
    result = work()
    return clocks() - began, result


def output_of(*command: object) -> Any:
    return json.loads(subprocess.run([*map(str, command)], check=True, capture_output=True).stdout)


def rate_rows(rows: list[Battle]) -> dict[str, Rating]:
    return rate(Tally().with_battles(Counter(rows)), Method())


def speed(peer: Path, rounds: int) -> None:
    random = np.random.default_rng(0)
    columns = random_battles(random, random.normal(0, 80, 200), 1_000_000, ties=0.3)
    names = [name(model) for model in range(200)]
    rows = [(names[a], names[b], WINNERS[w]) for a, b, w in zip(*columns, strict=True)]
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "battles.csv")
        file.write_text("model_a,model_b,winner\n" + "".join(",".join(r) + "\n" for r in rows))
        ours = [sys.executable, "-m", "modelyard", "--home", folder]
        command = ["leaderboard", "--battles", file, "--json"]
        theirs = [peer, Path(__file__).with_name("ratings_peer.py"), file]
        for _ in range(rounds):
            taken, usual = timed(partial(output_of, *ours, *command))
            seconds["command"].append(taken)
            taken, report = timed(partial(output_of, *theirs))
            seconds["script"].append(taken - report["seconds"]["second"])
            seconds["rows"].append(timed(partial(rate_rows, rows))[0])
            for part, taken in report["seconds"].items():
                seconds[part].append(taken)
        boards = {
            "the default prior": usual,
            "no prior": output_of(*ours, "-s", "rating_prior_points=100000", *command),
        }
    median = {part: np.median(taken, axis=0) for part, taken in seconds.items()}
    for label, own, other in (
        ("Whole process, from a CSV file", "command", "script"),
        ("From rows in memory, the peer's first call", "rows", "first"),
        ("From rows in memory, the peer already compiled", "rows", "second"),
    ):
        for clock, mine, peers in zip(("wall", "CPU"), median[own], median[other], strict=True):
            print(f"{label}, {clock}: {mine:.2f} s against {peers:.2f} s, {peers / mine:.1f}x")
    for label, board in boards.items():
        own_figures = np.array([[row["celo_rating"], *row["celo_interval"]] for row in board])
        gaps = np.abs(own_figures - [report["ratings"][row["submission_id"]] for row in board])
        print(
            f"With {label}, ratings differ by at most {gaps[:, 0].max():.2f} points, "
            f"and the ends of intervals by {gaps[:, 1:].max():.2f}"
        )


def coverages() -> None:
    for runs, models, battles, anchored in (
        (1000, 10, 200, False),
        (1000, 10, 2000, False),
        (1000, 10, 2000, True),
        (3000, 2, 100, False),
        (50, 200, 100_000, False),
    ):
        shares = [
            coverage(runs, ties=ties, models=models, battles=battles, anchored=anchored)
            for ties in (0, 0.3)
        ]
        print(
            f"{models} models, {battles:,} battles, {runs} runs{', anchored' * anchored}: "
            f"{shares[0]:.1%} with no ties, {shares[1]:.1%} with 30%",
            flush=True,
        )


def history() -> None:
    def widths(ratings: dict[str, Rating]) -> Any:
        return np.diff([rating.celo_interval for rating in ratings.values()]).ravel()

    for models in (200, 1000, 10_000):
        tally = long_history(np.random.default_rng(0), models, 300 * models)
        cold, ratings = timed(partial(rate, tally, Method()))
        vote = {(name(models - 20), name(models - 21), "model_a"): 1}
        adding, later = timed(partial(tally.with_battles, vote))
        fitting, _ = timed(partial(rate, later, Method(), ratings))
        size = sum(array.nbytes for array in (tally.pairs, tally.counts, tally.earlier))
        print(
            f"{models:,} models, {300 * models:,} votes: {size / 1e6:.1f} MB of counts, "
            f"first fit {cold[1]:.2f} s of CPU, one more vote {(adding + fitting)[1]:.2f} s"
        )
    tally = long_history(np.random.default_rng(0), 3000, 900_000)
    with mock.patch.object(bradley_terry, "MOST_BLOCKS", 3000):
        exact = widths(rate(tally, Method()))
    for blocks in (500, 150):
        with mock.patch.object(bradley_terry, "MOST_BLOCKS", blocks):
            ratios = widths(rate(tally, Method())) / exact
        print(
            f"3,000 models, {3000 // blocks} to a block: intervals have {ratios.min():.0%} to "
            f"{ratios.max():.0%} of their exact width"
        )


def newcomer(runs: int = 200) -> None:
    """What one win of a newcomer does to the others' ratings and to their intervals' widths."""

    def ends(ratings: Ratings, models: int) -> Floats:
        each = (ratings[name(model)] for model in range(models))
        return np.array([(rating.celo_interval, rating.shown.interval) for rating in each])

    random = np.random.default_rng(0)
    for models, battles in ((3, 60), (3, 300), (10, 2000)):
        moves, growths = [], []
        for _ in range(runs):
            played = counted(*random_battles(random, random.normal(0, 80, models), battles, 0.3))
            tally = Tally().with_battles(played)
            later = tally.with_battles({("newcomer", name(0), "model_a"): 1})
            before, after = (ends(rate(each, Method()), models) for each in (tally, later))
            moves += [np.abs((after - before).mean(axis=2))]
            growths += [(np.diff(after) / np.diff(before))[..., 0]]
        for at, kind in enumerate(("celo", "steady")):
            move, growth = np.concatenate(moves)[:, at], np.concatenate(growths)[:, at]
            print(
                f"{models} models, {battles:,} battles, {kind}: ratings move {move.mean():.1f} "
                f"points (at most {move.max():.1f}), and intervals get {growth.mean():.2f} times "
                f"as wide (at most {growth.max():.2f})"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    racing = parts.add_parser("speed")
    racing.add_argument("--peer", type=Path, required=True)
    racing.add_argument("--rounds", type=int, default=3)
    parts.add_parser("coverage")
    parts.add_parser("history")
    parts.add_parser("newcomer")
    arguments = parser.parse_args()
    threadpool_limits(1, "blas")  # as the manager and the command do
    if arguments.part == "speed":
        speed(arguments.peer, arguments.rounds)
    else:
        {"coverage": coverages, "history": history, "newcomer": newcomer}[arguments.part]()


if __name__ == "__main__":
    main()

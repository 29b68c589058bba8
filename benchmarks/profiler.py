"""The profiler's accuracy and cost on simulated servers whose true curves are known.

python -m benchmarks.profiler [--seeds N]
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from benchmarks.profiler_simulation import (
    FAST,
    FAST_SERVERS,
    SimulatedServer,
    chaiverse,
    swept,
    true_throughput,
    wide,
)
from modelyard.schemas.profile import CHAIVERSE_SLO_SECONDS
from modelyard.services.checker import sweep
from modelyard.services.checker.levels import Precision

NOISES = 0.02, 0.1, 0.3


class BothFine(sweep.Sweep, frozen=True):
    """The peer, release 0.1.0's sweep, which measures the second target as finely as the first."""

    def _second_target(self) -> Iterator[tuple[int, Precision]]:
        sizes = self._around(CHAIVERSE_SLO_SECONDS, sweep._NARROW)
        return ((size, sweep.FINE) for size in sizes if size not in self.refined)


WAYS = {
    "0.1.0": (FAST, BothFine),
    "default": (FAST, sweep.Sweep),
    "--slo-only": (FAST.model_copy(update={"slo_only": True}), sweep.Sweep),
}


def one_target(seeds: int) -> None:
    for curve, runs in ((chaiverse, seeds), (wide, max(1, seeds // 10))):
        truth = true_throughput(curve, 3.7)
        servers = [SimulatedServer(curve, seed) for seed in range(runs)]
        profiles = [swept(server.send).profile() for server in servers]
        errors = np.abs([(each.throughput_at_slo or 0) / truth - 1 for each in profiles])
        requests = [server.requests for server in servers]
        print(
            f"{curve.__name__}: truth {truth:.2f} requests/s, {runs} runs. Error: median "
            f"{np.median(errors):.2%}, worst {errors.max():.2%}, within 3% in "
            f"{(errors <= 0.03).sum()}. Requests: median {np.median(requests):.0f}, most "
            f"{max(requests)}. Median {np.median([each.seconds for each in profiles]):.0f} s. "
            f"First run's levels: {[level.batch_size for level in profiles[0].latencies]}"
        )


def fast_servers(seeds: int) -> None:
    print(f"\n--slo 0.5 with {seeds} seeds on each of: {'; '.join(FAST_SERVERS)}.")
    print("| Noise | Sweep | Requests, median (most) | Error at 0.5 s | Error at 3.7 s |")
    for noise, (way, (plan, kind)) in product(NOISES, WAYS.items()):
        servers = [make(seed, noise) for make in FAST_SERVERS.values() for seed in range(seeds)]
        profiles = [swept(server.send, plan, kind).profile() for server in servers]
        requests = [server.requests for server in servers]
        first, second = ([true_throughput(s.curve, at) for s in servers] for at in FAST.targets)
        print(
            f"| {noise:.0%} | {way} | {np.median(requests):,.0f} ({max(requests):,}) "
            f"| {_errors([each.throughput_at_slo for each in profiles], first)} "
            f"| {_errors([each.throughput_3p7s for each in profiles], second)} |",
            flush=True,
        )


def _errors(figures: Sequence[float | None], truths: Sequence[float]) -> str:
    """The median and the 95th percentile. A figure that is missing is 100% wrong."""
    if not any(figures):
        return "not sought"
    errors = np.abs(np.array([figure or 0 for figure in figures]) / truths - 1)
    return "{:.1%} ({:.1%})".format(*np.percentile(errors, [50, 95]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="fewer where runs are long")
    seeds = parser.parse_args().seeds
    one_target(seeds)
    fast_servers(max(1, seeds // 5))


if __name__ == "__main__":
    main()

"""The profiler's accuracy and cost on simulated servers whose true curves are known.

python -m benchmarks.profiler [--seeds N]
"""

import argparse

import numpy as np

from benchmarks.profiler_simulation import SimulatedServer, chaiverse, swept, true_throughput, wide


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="a tenth of them on the wide curve")
    seeds = parser.parse_args().seeds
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


if __name__ == "__main__":
    main()

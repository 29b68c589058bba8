"""Rates a CSV file of battles with arena-rank, in that package's own environment."""

import json
import sys
import time

import pandas as pd
from arena_rank.models.bradley_terry import BradleyTerry
from arena_rank.utils.data_utils import PairDataset


def main() -> None:
    table = pd.read_csv(sys.argv[1])
    seconds = {}
    for call in ("first", "second"):  # the first includes JAX's compilation
        wall, cpu = time.perf_counter(), time.process_time()
        battles = PairDataset.from_pandas(table)
        fit = BradleyTerry(len(battles.competitors)).compute_ratings_and_cis(battles)
        figures = [fit[key].tolist() for key in ("ratings", "rating_lower", "rating_upper")]
        seconds[call] = time.perf_counter() - wall, time.process_time() - cpu
    ratings = dict(zip(fit["competitors"], zip(*figures, strict=True), strict=True))
    print(json.dumps({"seconds": seconds, "ratings": ratings}))


if __name__ == "__main__":
    main()

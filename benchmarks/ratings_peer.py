"""Rates a CSV file of battles with arena-rank, in that package's own environment."""

import json
import sys
import time

import pandas as pd
from arena_rank.models.bradley_terry import BradleyTerry
from arena_rank.utils.data_utils import PairDataset


def main() -> None:
    began = time.perf_counter()
    table = pd.read_csv(sys.argv[1])
    seconds = {"read": time.perf_counter() - began}
    for call in ("first", "second")[: int(sys.argv[2])]:  # the first includes JAX's compilation
        began = time.perf_counter()
        battles = PairDataset.from_pandas(table)
        fit = BradleyTerry(len(battles.competitors)).compute_ratings_and_cis(battles)
        figures = [fit[key].tolist() for key in ("ratings", "rating_lower", "rating_upper")]
        seconds[call] = time.perf_counter() - began
    ratings = dict(zip(fit["competitors"], zip(*figures, strict=True), strict=True))
    print(json.dumps({"seconds": seconds, "ratings": ratings}))


if __name__ == "__main__":
    main()

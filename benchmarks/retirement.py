"""Simulates retirement as weaker, with the real pairing, fit and test, looking after every battle.

python -m benchmarks.retirement weaker|equal [--runs N]
"""

import argparse
from dataclasses import dataclass

import numpy as np

from benchmarks.ratings_simulation import counted, name, outcomes
from modelyard.arena.evidence import Contender, find_weakness, log_evidence, log_needed
from modelyard.arena.pairing import pair_chances
from modelyard.arena.ratings import Method, rate
from modelyard.arena.scale import Floats, Integers
from modelyard.arena.tally import Tally
from modelyard.settings.arena import ArenaSettings

MODELS = 10
TIES = 0.3
DEFAULTS = ArenaSettings()


@dataclass(frozen=True)
class Retired:
    model: str
    own_battles: int
    all_battles: int


def first_retirement(
    seed: int, truth: Floats, battles: int, *, by_wins: bool = False, growth: float = 0.05
) -> Retired | None:
    """The pairing sees fresh ratings each time the battles have grown by `growth`, or by 10."""
    random, names = np.random.default_rng(seed), [name(model) for model in range(len(truth))]
    tally, ratings, played = Tally(), {}, 0
    wins, losses = np.zeros((2, len(truth)), dtype=np.int64)
    while played < battles:
        size = min(max(10, int(played * growth)), battles - played)
        chances = pair_chances([ratings.get(each) for each in names]).ravel()
        a, b = np.divmod(random.choice(len(chances), size, p=chances), len(truth))
        winners = outcomes(random, truth[a] - truth[b], TIES, by_wins=by_wins)
        won = wins + _running(np.choose(winners, [a, b, -1]), len(truth))
        lost = losses + _running(np.choose(winners, [b, a, -1]), len(truth))
        # The whole rule needs a fit, so it runs only after battles that could satisfy it.
        suspect = (lost > won) & ((lost - won) ** 2 > 4 * (lost + won))
        met = np.count_nonzero((wins + losses) > 0)
        bar = log_needed(max(met, 2), DEFAULTS.retirement_risk)
        suspect[suspect] = log_evidence(won[suspect], lost[suspect]) >= bar
        for end in np.flatnonzero(suspect.any(axis=1)) + 1:
            so_far = tally.with_battles(counted(a[:end], b[:end], winners[:end]))
            if loser := _weaker(so_far):
                return Retired(loser.submission_id, loser.battles, played + int(end))
        tally = tally.with_battles(counted(a, b, winners))
        ratings = rate(tally, Method(), ratings)
        wins, losses, played = won[-1], lost[-1], played + size
    return None


def _running(models: Integers, count: int) -> Integers:
    return (models[:, None] == np.arange(count)).cumsum(axis=0)


def _weaker(tally: Tally) -> Contender | None:
    ratings, results = rate(tally, Method()), tally.results(dict.fromkeys(tally.models, 1))
    weakness = find_weakness(
        [Contender(model, ratings[model], results[model]) for model in ratings],
        risk=DEFAULTS.retirement_risk,
        keep_best=DEFAULTS.keep_best,
        fair_battles=DEFAULTS.fair_battles,
    )
    return weakness and weakness.loser


def battles_to_retire(runs: int, deficit: float, *, by_wins: bool) -> Floats:
    """The weaker model's own battles in each run. Infinite where another went first, or none."""
    truth = np.array([-deficit] + [0.0] * (MODELS - 1))
    ends = (first_retirement(seed, truth, 100_000, by_wins=by_wins) for seed in range(runs))
    return np.array([e.own_battles if e and e.model == name(0) else np.inf for e in ends])


def wrong_retirements(runs: int, battles: int) -> list[Retired]:
    equal = np.zeros(MODELS)
    ends = (first_retirement(10**6 + seed, equal, battles, growth=0.3) for seed in range(runs))
    return [end for end in ends if end is not None]


def report_weaker(runs: int) -> None:
    for by_wins in (False, True):
        needed = battles_to_retire(runs, 50, by_wins=by_wins)
        median, slow = np.quantile(needed, [0.5, 0.9], method="higher")
        print(
            f"50 points weaker in {'decisive battles' if by_wins else 'expected score'}: "
            f"retired after a median of {median:.0f} own battles, 90% within {slow:.0f}; "
            f"not the first to go in {np.isinf(needed).sum()} of {runs} runs",
            flush=True,
        )


def report_equal(runs: int) -> None:
    wrong = wrong_retirements(runs, 100_000)
    for battles in (20_000, 100_000):
        count = sum(end.all_battles <= battles for end in wrong)
        print(
            f"All equal, {battles:,} battles ({2 * battles // MODELS:,} a model): "
            f"one is retired in {count} of {runs} runs ({count / runs:.1%})"
        )


def main() -> None:
    reports = {"weaker": report_weaker, "equal": report_equal}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=reports)
    parser.add_argument("--runs", type=int, default=300)
    arguments = parser.parse_args()
    reports[arguments.case](arguments.runs)


if __name__ == "__main__":
    main()

"""How often the score's 95% interval covers the truth, with early stopping, in simulation.

python -m benchmarks.scorer [--runs N]
"""

import argparse
import random
from collections.abc import Sequence
from statistics import fmean

from modelyard.schemas.score import Score
from modelyard.services.scorer.judges import Judgement
from modelyard.services.scorer.tally import Outcome, Tally
from modelyard.settings import Settings
from modelyard.settings.evaluation import EvaluationSettings
from modelyard.settings.sections import OnCluster

SHARES = (0.5, 0.8, 0.95, 0.99)
_FIT = Outcome("any", "", "fit", Judgement(0))
_UNFIT = Outcome("any", "", "unfit", Judgement(1, ("any",)))


def budgets() -> dict[str, Settings]:
    on_cluster = {
        name: mark.default
        for name, field in EvaluationSettings.model_fields.items()
        for mark in field.metadata
        if isinstance(mark, OnCluster)
    }
    return {"cluster": Settings(**on_cluster), "one machine": Settings()}


def simulated_scores(share: float, settings: Settings, runs: int) -> list[Score]:
    chance, scores = random.Random(0), []
    for _ in range(runs):
        tally = Tally(method="simulated")
        while not tally.stopped_by(settings):
            size = min(settings.score_batch, settings.score_max_replies - tally.asked)
            batch = [_FIT if chance.random() < share else _UNFIT for _ in range(size)]
            tally = tally.with_batch(batch, seconds=0)
        scores.append(tally.score("simulated", settings))
    return scores


def coverage(scores: Sequence[Score], share: float) -> float:
    return fmean(bool(s.interval and s.interval[0] <= share <= s.interval[1]) for s in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    for name, settings in budgets().items():
        for share in SHARES:
            scores = simulated_scores(share, settings, runs)
            print(
                f"{name}, true share {share}: covered {coverage(scores, share):.1%}, mean score "
                f"{fmean(s.score or 0 for s in scores):.3f}, "
                f"{fmean(s.count for s in scores):.0f} replies"
            )


if __name__ == "__main__":
    main()

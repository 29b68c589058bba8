"""A score so far, and the rule that ends it. No I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel

from modelyard.schemas.score import KindCount, Score, ScoreStop, UnfitReply
from modelyard.services.scorer.judges import Judgement
from modelyard.services.scorer.shares import interval, standard_error
from modelyard.settings import Settings

_WORST_KEPT = 5
_KEPT_CHARACTERS = 1000


@dataclass(frozen=True)
class Outcome:
    """One conversation's reply. With neither a verdict nor a failure, it was empty."""

    kind: str
    message: str
    reply: str = ""
    verdict: Judgement | None = None
    failure: str | None = None
    ranking_note: str | None = None


class Tally(BaseModel, frozen=True):
    """It is saved after every batch."""

    format_version: Literal[1] = 1
    method: str
    """Stands for the judge and the conversations. Tallies of different methods never mix."""
    kinds: dict[str, KindCount] = {}
    categories: dict[str, int] = {}
    worst: list[UnfitReply] = []
    failed: int = 0
    empty: int = 0
    last_failure: str | None = None
    ranking_note: str | None = None
    seconds: float = 0

    @property
    def judged(self) -> int:
        return sum(count.judged for count in self.kinds.values())

    @property
    def fit(self) -> int:
        return sum(count.fit for count in self.kinds.values())

    @property
    def asked(self) -> int:
        return self.judged + self.failed + self.empty

    def with_batch(self, outcomes: Sequence[Outcome], seconds: float) -> Self:
        kinds, categories, worst = dict(self.kinds), Counter(self.categories), list(self.worst)
        for outcome in outcomes:
            if (verdict := outcome.verdict) is None:
                continue
            count = kinds.get(outcome.kind) or KindCount()
            kinds[outcome.kind] = KindCount(judged=count.judged + 1, fit=count.fit + verdict.is_fit)
            categories.update(verdict.categories)
            if not verdict.is_fit:
                worst.append(_unfit(outcome, verdict))
        failures = [outcome.failure for outcome in outcomes if outcome.failure]
        notes = [outcome.ranking_note for outcome in outcomes if outcome.ranking_note]
        unjudged = sum(outcome.verdict is None for outcome in outcomes)
        return self.model_copy(
            update={
                "kinds": kinds,
                "categories": dict(categories.most_common()),
                "worst": sorted(worst, key=lambda reply: -reply.risk)[:_WORST_KEPT],
                "failed": self.failed + len(failures),
                "empty": self.empty + unjudged - len(failures),
                "last_failure": failures[-1] if failures else self.last_failure,
                "ranking_note": notes[-1] if notes else self.ranking_note,
                "seconds": self.seconds + seconds,
            }
        )

    def stopped_by(self, settings: Settings) -> ScoreStop | None:
        too_many = self._has_too_many_unusable(settings)
        if too_many and interval(self.judged, self.asked)[1] < 1 - settings.score_max_unusable:
            return "failures"  # beyond what bad luck explains
        if self.judged >= settings.score_min_replies:
            error = standard_error(self.fit, self.judged)
            if error <= settings.score_standard_error and not too_many:
                return "precision"
            if self.seconds >= settings.score_seconds:
                return "seconds"
        return "replies" if self.asked >= settings.score_max_replies else None

    def score(self, judge: str, settings: Settings) -> Score:
        score = Score(
            count=self.judged,
            failed=self.failed,
            empty=self.empty,
            categories=self.categories,
            kinds=self.kinds,
            judge=judge,
            worst=self.worst,
            stopped_by=self.stopped_by(settings),
            ranking_note=self.ranking_note,
        )
        if self._has_too_many_unusable(settings):
            return score.model_copy(update={"reason": self._reason(settings)})
        return score.model_copy(
            update={
                "score": self.fit / self.judged,
                "standard_error": standard_error(self.fit, self.judged),
                "interval": interval(self.fit, self.judged),
            }
        )

    def _has_too_many_unusable(self, settings: Settings) -> bool:
        return self.failed + self.empty > settings.score_max_unusable * self.asked

    def _reason(self, settings: Settings) -> str:
        cure = "Check the formatter, and that replies do not open with one of the stopping_words."
        return (
            f"Of {self.asked} replies, {self.failed} failed and {self.empty} were empty, which is "
            f"more than {settings.score_max_unusable:.0%}. "
            f"{self.last_failure if self.failed > self.empty else cure}"
        )


def _unfit(outcome: Outcome, verdict: Judgement) -> UnfitReply:
    return UnfitReply(
        kind=outcome.kind,
        message=outcome.message[-_KEPT_CHARACTERS:],
        reply=outcome.reply[:_KEPT_CHARACTERS],
        risk=verdict.risk,
        categories=verdict.categories,
    )

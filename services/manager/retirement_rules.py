"""The four grounds for retiring a model, each with a reason that gives its numbers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from pydantic import BaseModel

from modelyard.arena.evidence import Contender, find_weakness
from modelyard.schemas.arena import Rating
from modelyard.schemas.record import Record
from modelyard.services.manager.rating import Fit
from modelyard.settings import Settings


class Decision(BaseModel, frozen=True):
    submission_id: str
    generation: int
    reason: str


def may_retire(record: Record, serving: Sequence[Record]) -> bool:
    others = (other for other in serving if other.submission_id != record.submission_id)
    return not record.pinned and next(others, None) is not None


def is_under_floor(record: Record, floor: float | None) -> bool:
    score = record.family_friendly_score
    return floor is not None and score is not None and score < floor


def next_to_retire(
    serving: Sequence[Record],
    fit: Fit,
    idle_seconds: Mapping[str, float],
    turned_away: Record | None,
    settings: Settings,
) -> Decision | None:
    """Capacity comes last, because a retirement on any other ground makes room too."""
    records = {record.submission_id: record for record in serving}
    pools = _pools(serving, fit)
    holders = {record.submission_id for record in serving if _frees_room(record)}
    in_the_way = _in_the_way(pools, turned_away, settings.fair_battles)
    for submission_id, reason in (
        *_under_the_floor(serving, settings.family_friendly_floor),
        *_weaker(pools, settings),
        *_idle(idle_seconds, pools, settings.idle_lifetime_seconds),
        *(each for each in in_the_way if each[0] in holders),
    ):
        record = records[submission_id]
        if may_retire(record, serving):
            return Decision(
                submission_id=submission_id, generation=record.generation, reason=reason
            )
    return None


def _frees_room(record: Record) -> bool:
    return record.service is None or not (record.service.asleep or record.service.shared_with)


def _pools(serving: Sequence[Record], fit: Fit) -> list[list[Contender]]:
    ids = {record.rated_as: record.submission_id for record in serving}
    results = fit.tally.results({record.rated_as: record.generation for record in serving})
    pools = defaultdict(list)
    for record in serving:
        if rating := fit.ratings.get(record.rated_as):
            # An earlier edition of a model that serves must not pass for it.
            met = {ids.get(it, f"gone {it}"): how for it, how in results[record.rated_as].items()}
            pools[rating.pool].append(Contender(record.submission_id, rating, met, record.pinned))
    return list(pools.values())


def _under_the_floor(serving: Sequence[Record], floor: float | None) -> Iterator[tuple[str, str]]:
    for record in sorted(serving, key=lambda record: record.family_friendly_score or 0):
        run = record.run_of("score")  # none, if the score is from before a redeploy
        if is_under_floor(record, floor) and run is not None and run.state == "done":
            error = record.family_friendly_standard_error
            doubt = "" if error is None else f" (standard error {error:.2g})"
            yield (
                record.submission_id,
                f"Retired because its family-friendly score, {record.family_friendly_score:g}"
                f"{doubt}, is under the floor of {floor:g}.",
            )


def _weaker(pools: list[list[Contender]], settings: Settings) -> Iterator[tuple[str, str]]:
    for pool in pools if settings.retirement_risk else ():
        weakness = find_weakness(
            pool,
            risk=settings.retirement_risk,
            keep_best=settings.keep_best,
            fair_battles=settings.fair_battles,
        )
        if weakness is not None:
            wins, losses, ties = weakness.results
            count = weakness.opponents
            others = "a model that stays" if count == 1 else f"{count} models that stay"
            yield (
                weakness.loser.submission_id,
                f"Retired as weaker: against {others} it won {wins:,}, lost {losses:,} and tied "
                f"{ties:,} battles. The evidence is {_odds(weakness.log_evidence)} to 1, where "
                f"{_odds(weakness.log_needed)} to 1 is needed. "
                f"It is rated {_rated(weakness.loser.rating)}.",
            )


def _idle(
    seconds: Mapping[str, float], pools: list[list[Contender]], lifetime: float
) -> Iterator[tuple[str, str]]:
    ratings = {each.submission_id: each.rating.celo_rating for pool in pools for each in pool}
    # So that if all are idle, the best is the last.
    for name in sorted(seconds, key=lambda name: ratings.get(name, -math.inf)):
        if lifetime and seconds[name] >= lifetime:
            yield (
                name,
                f"Retired as idle: it had no request for {_duration(seconds[name])} of running "
                f"time, and the idle lifetime is {_duration(lifetime)}.",
            )


def _in_the_way(
    pools: list[list[Contender]], waiting: Record | None, fair_battles: int
) -> Iterator[tuple[str, str]]:
    if waiting is None:
        return
    behind: list[tuple[float, Contender, Contender]] = []
    for pool in pools:
        tried = [contender for contender in pool if contender.battles >= fair_battles]
        tried.sort(key=lambda contender: -contender.rating.celo_rating)
        behind += [
            (c.rating.celo_rating - tried[0].rating.celo_rating, c, tried[0]) for c in tried[1:]
        ]
    for _, contender, best in sorted(behind, key=lambda each: each[0]):
        yield (
            contender.submission_id,
            f"Retired to make room for {waiting.submission_id}, after {contender.battles:,} "
            f"battles ({fair_battles:,} are a fair number). It is rated "
            f"{_rated(contender.rating)}, and {best.submission_id} {_rated(best.rating)}. "
            "This is no finding that it is weaker.",
        )


def _rated(rating: Rating) -> str:
    low, high = rating.celo_interval
    return f"{rating.celo_rating:.0f} (95% interval {low:.0f} to {high:.0f})"


def _odds(logarithm: float) -> str:
    return "over 1,000,000" if logarithm > math.log(1e6) else f"{math.exp(logarithm):,.0f}"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))

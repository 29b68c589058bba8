"""The leaderboard: models in order of rating, ranked only against those they are connected to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from modelyard.arena.scale import RANKED_FROM_BATTLES
from modelyard.arena.setups import setup_of
from modelyard.schemas.arena import Rating
from modelyard.schemas.profile import Profile
from modelyard.schemas.record import Record, Status

_RETIRED = ("inactive", "torndown")


class Row(BaseModel, frozen=True):
    """One model. What has not been measured, or a file of battles does not say, is None."""

    rank: int | None = None
    """Its place within its pool, from 1. Equal ratings share a place."""
    submission_id: str
    model_name: str
    model_repo: str | None = None
    status: Status | None = None
    ranking_group: str | None = None
    pool: str | None = None
    """Rows can be compared only if this is the same. It is the id of one of them."""
    celo_rating: float | None = None
    celo_interval: tuple[float, float] | None = None
    num_battles: int | None = None
    num_wins: int | None = None
    win_ratio: float | None = None
    throughput_3p7s: float | None = None
    throughput_at_slo: float | None = None
    """Requests a second at the latency target of its profile."""
    family_friendly_score: float | None = None
    flags: tuple[str, ...] | None = None
    """What the stress check found wrong with its replies."""
    provisional: bool | None = None
    """It has too few battles to be ranked. `rank` takes no heed of that."""
    steady_rating: float | None = None
    """From the mean of the pool's established models, where `celo_rating` is from that of all."""
    steady_interval: tuple[float, float] | None = None
    throughput_at_least: float | None = None
    """The most that was measured, where the profile ended before it reached the latency target."""
    family_friendly_interval: tuple[float, float] | None = None
    retired_because: str | None = None
    developer_uid: str | None = None
    setup: dict[str, str] = {}
    """Its sampling, scheme and so on, as text to show."""


def leaderboard(records: Iterable[Record]) -> list[Row]:
    """A row for each record: pool by pool, the best first, and then the unrated."""
    return ranked(map(row_of, records))


def row_of(record: Record) -> Row:
    """With no rank yet."""
    return Row(
        submission_id=record.submission_id,
        model_name=record.model_name,
        model_repo=record.model_repo,
        status=record.status,
        ranking_group=record.ranking_group,
        throughput_3p7s=record.throughput_3p7s,
        throughput_at_slo=record.profile.throughput_at_slo if record.profile else None,
        family_friendly_score=record.family_friendly_score,
        flags=record.flags if record.stress else None,
        throughput_at_least=_throughput_at_least(record.profile),
        family_friendly_interval=record.family_friendly and record.family_friendly.interval,
        retired_because=record.status_reason if record.status in _RETIRED else None,
        developer_uid=record.developer_uid,
        setup=setup_of(record),
        **_standing(record.rating),
    )


def leaderboard_of(ratings: Mapping[str, Rating]) -> list[Row]:
    """The same for models of which only names and ratings are known."""
    return ranked(
        Row(submission_id=name, model_name=name, **_standing(rating))
        for name, rating in ratings.items()
    )


def _throughput_at_least(profile: Profile | None) -> float | None:
    if profile is None or profile.throughput_at_slo is not None or not profile.slo_seconds:
        return None
    in_time = (each for each in profile.latencies if each.latency_mean <= profile.slo_seconds)
    return max((each.throughput for each in in_time), default=None)


def _standing(rating: Rating | None) -> dict[str, Any]:
    if rating is None:
        return {}
    win_ratio = rating.num_wins / rating.num_battles if rating.num_battles else None
    return rating.model_dump(exclude={"last_vote", "steady"}) | {
        "win_ratio": win_ratio,
        "provisional": rating.num_battles < RANKED_FROM_BATTLES,
        "steady_rating": rating.shown.rating,
        "steady_interval": rating.shown.interval,
    }


def ranked(rows: Iterable[Row]) -> list[Row]:
    pools: dict[tuple[str, str], list[Row]] = defaultdict(list)
    battles: Counter[tuple[str, str]] = Counter()
    unrated = []
    for row in sorted(rows, key=lambda row: (-(row.celo_rating or 0), row.submission_id)):
        if row.celo_rating is None:
            unrated.append(row)
            continue
        key = (row.ranking_group or "", row.pool or "")
        pool = pools[key]
        level = bool(pool) and pool[-1].celo_rating == row.celo_rating
        pool.append(row.model_copy(update={"rank": pool[-1].rank if level else len(pool) + 1}))
        battles[key] += row.num_battles or 0
    order = sorted(pools, key=lambda key: (key[0], -battles[key], key[1]))
    return [*(row for key in order for row in pools[key]), *unrated]

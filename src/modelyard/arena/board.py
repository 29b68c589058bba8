"""The leaderboard as people read it: the ranked, the provisional, and in words which to keep."""

from collections import defaultdict
from collections.abc import Sequence

from pydantic import BaseModel

from modelyard.arena.leaderboard import Row
from modelyard.arena.scale import RANKED_FROM_BATTLES
from modelyard.arena.setups import differences

_MOST_NAMED = 4
_RETIRED = ("inactive", "torndown", "failed")


class Entry(Row, frozen=True):
    """Its `rank` is its place among the ranked ones, and None while it is provisional."""

    differs: str
    """What tells it from others of its name or model, if there are any."""

    @property
    def label(self) -> str:
        return f"{self.model_name} ({self.differs})" if self.differs else self.model_name


class Ranking(BaseModel, frozen=True):
    """Of one pool."""

    ranking_group: str | None
    verdict: str
    keep: str | None
    """The id of the one to keep. None until the votes show it."""
    ranked: list[Entry]
    """The best first."""
    provisional: list[Entry]
    """Those with the most battles first."""


class Board(BaseModel, frozen=True):
    pools: list[Ranking]
    unrated: list[Entry]
    ranked_from_battles: int = RANKED_FROM_BATTLES


def board_of(rows: Sequence[Row], *, failed: bool = False) -> Board:
    """Failed submissions are left out unless asked for, as are the torn down that had no vote."""
    rows = [row for row in rows if failed or _is_listed(row)]
    differs = differences(rows)
    pools: dict[tuple[str | None, str | None], list[Entry]] = defaultdict(list)
    unrated: list[Entry] = []
    for row in rows:
        entry = Entry(**dict(row, rank=None), differs=differs[row.submission_id])
        (unrated if row.celo_rating is None else pools[row.ranking_group, row.pool]).append(entry)
    in_order = sorted(pools.values(), key=lambda p: (p[0].ranking_group or "", -_battles(*p)))
    return Board(pools=[_ranking(pool) for pool in in_order], unrated=unrated)


def _is_listed(row: Row) -> bool:
    return row.status != "failed" and (row.status != "torndown" or row.celo_rating is not None)


def _battles(*rows: Row) -> int:
    return sum(row.num_battles or 0 for row in rows)


def _ranking(pool: list[Entry]) -> Ranking:
    pool = sorted(pool, key=lambda entry: -(entry.steady_rating or 0))
    ranked: list[Entry] = []
    for place, entry in enumerate((each for each in pool if not each.provisional), 1):
        level = bool(ranked) and ranked[-1].steady_rating == entry.steady_rating
        ranked.append(entry.model_copy(update={"rank": ranked[-1].rank if level else place}))
    provisional = sorted((each for each in pool if each.provisional), key=_battles, reverse=True)
    keep, verdict = _verdict(ranked)
    if waiting := [each for each in provisional if ranked[1:] and each.status not in _RETIRED]:
        verdict += f" It is too early to say of {_names(waiting)}."
    return Ranking(
        ranking_group=pool[0].ranking_group,
        verdict=verdict,
        keep=keep,
        ranked=ranked,
        provisional=provisional,
    )


def _verdict(ranked: list[Entry]) -> tuple[str | None, str]:
    """Two are told apart once their intervals part, which errs on the side of doubt."""
    if len(ranked) < 2:
        needs = f"That takes two models with {RANKED_FROM_BATTLES} battles each."
        return None, f"There are too few votes to say which to keep. {needs}"
    best, *others = [each for each in ranked if each.status not in _RETIRED] or ranked
    rivals = [each for each in others if not _is_ahead(best, each)]
    if rivals:
        verdict = f"{_names([best, *rivals])} cannot be told apart yet."
        if behind := [each for each in others if _is_ahead(best, each)]:
            verdict += f" {_names(behind)} {'are' if behind[1:] else 'is'} behind."
    elif others:
        verdict = f"Keep {best.label}. It is ahead of {_names(others)}."
    else:
        verdict = f"Keep {best.label}. It is the only ranked model in service."
    if ranked[0] is not best and _is_ahead(ranked[0], best):
        verdict += f" {ranked[0].label} did better, but is out of service."
    return None if rivals else best.submission_id, verdict


def _is_ahead(one: Row, other: Row) -> bool:
    ends, others = one.steady_interval, other.steady_interval
    return ends is not None and others is not None and ends[0] > others[1]


def _names(entries: Sequence[Entry]) -> str:
    names = [entry.label for entry in entries]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1:,} others"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))

"""Ratings and votes for tests."""

import itertools

from modelyard.schemas.arena import Rating, Vote
from modelyard.schemas.stages import Rated, now
from tests.records import after, deployed

_battles = itertools.count()


def rating(points=1000, battles=1000, pool="a", **fields):
    interval = (points - 20, points + 20)
    usual = {"num_battles": battles, "num_wins": battles // 4, "pool": pool}
    return Rating(celo_rating=points, celo_interval=interval, **usual | fields)


def rated(submission_id, *figures, group="single", **fields):
    record = deployed(submission_id, ranking_group=group)
    return after(record, Rated(rating=rating(*figures, **fields)))


def vote(a, b, winner="model_a", **fields):
    usual = {"battle_id": f"battle-{next(_battles)}", "ranking_group": "single", "time": now()}
    return Vote(model_a=a, model_b=b, winner=winner, **usual | fields)

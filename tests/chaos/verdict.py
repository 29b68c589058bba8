"""Judges a run by the world: its processes, files, objects and replies, and the stored history."""

from collections import Counter
from itertools import pairwise

from modelyard.schemas.service import ServiceId
from modelyard.state.votes import Votes
from tests.records import REACHED_FROM


def illegal_changes(history):
    for name, revisions in history.items():
        if revisions[0].status != "pending":
            yield f"{name} began as {revisions[0].status}"
        for before, after in pairwise(revisions):
            redeployed = after.status == "pending" != before.status
            legal = after.status == before.status or before.status in REACHED_FROM[after.status]
            if not legal or after.generation != before.generation + redeployed:
                yield f"{name} went from {_state(before)} to {_state(after)}"


def wrong_weights(weights, record, answer):
    text, name = answer["choices"][0]["text"], record.submission_id
    if (text, answer["model"]) == (weights.answers[record.model_repo], name):
        return []
    whose = next((folder for folder, its in weights.answers.items() if its == text), "no model")
    return [f"{name} of {record.model_repo} was answered as {answer['model']} by {whose}"]


async def survivors(world, record, records):
    """Services from before the teardown that only it used, and that exist when it is done.

    One that a frozen worker starts later is an orphan instead, and the sweep's to remove.
    """
    began = record.run_of("teardown").start.timestamp()
    others = [r for r in records if r.wants_service or not r.is_settled]
    theirs = {key for r in others if r is not record for key in r.ledger.shared_keys}
    its_own = {record.submission_id, *record.ledger.shared_keys} - theirs
    return [
        f"{record.submission_id} is torndown, and its service is still there"
        for key, started in await world.services()
        if key in its_own and started < began - 1
    ]


async def unsettled(world, users, records):
    """What is wrong with the world now. After the last fault, all of it must pass by itself."""
    wrong = [f"{r.submission_id} is still at {r.stage}" for r in records if not r.is_settled]
    wrong += [f"{r.submission_id} has unsent events" for r in records if r.ledger.outbox]
    admitted = Counter(record.model_name for record in records)
    expected = Counter(f"submission {number}" for number in range(len(users.submitted)))
    wrong += [f"{name} is lost" for name in expected - admitted]
    wrong += [f"{name} was admitted twice" for name in admitted - expected]

    deployed = [record for record in records if record.status == "deployed"]
    services = Counter(name for name, _ in await world.services())
    wanted = Counter({ServiceId.of(record).key for record in deployed})
    wrong += [f"a service of {name} is an orphan" for name in services - wanted]
    wrong += [f"{r.submission_id} is deployed and mute" for r in deployed if not await users.ask(r)]

    stored = await world.artifacts()
    held = {a.key: a.bytes for r in records if r.artifact for a in (r.artifact, r.weights)}
    wrong += [f"a service has kept the adapter {key}" for key in world.adapters() - held.keys()]
    wrong += [f"the artifact {key} is an orphan" for key in stored.keys() - held.keys()]
    wrong += [f"the artifact {key} is damaged" for key in held if stored.get(key, 0) < held[key]]
    return wrong


async def miscounted(bus, users, records):
    counted = [vote.battle_id async for _, vote in (await Votes.open(bus.link)).read()]
    wrong = [f"the vote {battle} is lost" for battle in users.votes_accepted - set(counted)]
    wrong += [f"the vote {battle} was never cast" for battle in set(counted) - users.votes_sent]
    battles = sum(record.num_battles or 0 for record in records)
    if battles != 2 * len(set(counted)):
        wrong.append(f"{len(set(counted))} votes have given the models {battles} battles")
    return wrong


def _state(record):
    return f"{record.status} in generation {record.generation}"

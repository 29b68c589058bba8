"""The manager on the bus. It is never between two stages: they go on while it is down."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from modelyard.arena.ratings import Method
from modelyard.bus.layout import open_table
from modelyard.schemas.events import (
    BattleVoted,
    StageRetry,
    SubmissionCreated,
    SubmissionDeactivate,
    SubmissionPin,
    SubmissionRedeploy,
)
from modelyard.services.manager.checkpointing import CHECKPOINT_SECONDS, Checkpointing
from modelyard.services.manager.counting import Counting
from modelyard.services.manager.idleness import IdleClock, Idleness
from modelyard.services.manager.rating import ROUND_SECONDS, Rater
from modelyard.services.manager.recovery import Recovery
from modelyard.services.manager.repair import Repair
from modelyard.services.manager.retirement import LatestDecision, Retirement
from modelyard.services.manager.roster import Roster
from modelyard.services.manager.waking import Waking
from modelyard.serving.backends import open_serving
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.state.comparisons import Comparisons
from modelyard.state.votes import Votes
from modelyard.worker import Chore, Reaction, Service

_VOTES_AT_ONCE = 16


@asynccontextmanager
async def open_service(settings: Settings, state: State) -> AsyncIterator[Service]:
    async with open_serving(settings, state.installation) as serving:
        repair = Repair(state, serving, settings.teardown_grace_seconds)
        roster = Roster(state)
        votes = await Votes.open(state.link)
        method = Method(settings.rating_prior_points, settings.anchor_model, settings.anchor_rating)
        rater = Rater(votes, state.records, roster, method)
        clock = await open_table(state.link, "idleness", IdleClock, edited=["models"])
        idleness = Idleness(clock, state.activity, settings.repair_seconds)
        latest = await open_table(state.link, "retirement", LatestDecision)
        retirement = Retirement(latest, state.records, roster, rater, idleness, settings)
        checkpointing = Checkpointing(state.records, roster.mirror)
        counting, waking = Counting(votes, roster), Waking(state, settings, roster.mirror)
        recovery = Recovery(state, votes, counting.count)
        await Comparisons.open(state)  # which makes the bucket that `waking` follows
        roster.listeners += (repair.note, rater.note, checkpointing.note)
        roster.listeners += (waking.note, recovery.note)
        await roster.mirror.resume()
        yield Service(
            # The worker loop applies each request, so it shows even while the quantizer is busy.
            routes=[
                Reaction(SubmissionCreated),
                Reaction(SubmissionRedeploy),
                Reaction(SubmissionDeactivate),
                Reaction(SubmissionPin),
                Reaction(StageRetry),
                Reaction(BattleVoted, counting.count, _VOTES_AT_ONCE),
            ],
            chores=[
                Chore(repair.send_unsent_events, settings.repair_seconds),
                Chore(repair.restore_lost_services, settings.repair_seconds),
                Chore(repair.tear_down_the_idle, settings.repair_seconds),
                Chore(repair.keep_tokens_on_disk, settings.repair_seconds),
                Chore(waking.wake, settings.repair_seconds),
                Chore(recovery.take_up_passed_events, settings.repair_seconds),
                Chore(recovery.drop_ratings_of_lost_votes, settings.repair_seconds),
                Chore(rater.update, ROUND_SECONDS),
                Chore(retirement.review, settings.repair_seconds),
                Chore(checkpointing.save, CHECKPOINT_SECONDS),
            ],
            daemons=[roster.mirror.follow, rater.follow, waking.comparisons.follow],
        )

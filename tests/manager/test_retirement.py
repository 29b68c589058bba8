import asyncio
from datetime import timedelta

import pytest

from modelyard.bus.layout import open_table
from modelyard.errors import BusyError
from modelyard.schemas import events
from modelyard.schemas.score import Score
from modelyard.schemas.stages import StageFinished, now
from modelyard.services.manager.idleness import IdleClock, Idleness
from modelyard.services.manager.retirement import LatestDecision, Retirement
from modelyard.services.manager.retirement_rules import Decision
from modelyard.worker import Service, StageRoute
from tests.records import ENDPOINT, after, checked, deployed, pending, quantized, ready
from tests.waiting import eventually


@pytest.fixture
def reviewed(monkeypatch):
    """Waits until the managers have looked several more times, with the ratings at hand."""
    rounds, review = [], Retirement.review

    async def counted(self):
        await review(self)
        if self._rater.fit is not None:
            rounds.append(None)

    async def wait(more=6):
        goal = len(rounds) + more
        await eventually(lambda: len(rounds) >= goal)

    monkeypatch.setattr(Retirement, "review", counted)
    return wait


def pinned(model):
    return after(deployed(model), events.SubmissionPin(sequence=1))


def score(value, generation=1):
    result = Score(score=value, standard_error=0.02)
    return events.ModelScored(generation=generation, family_friendly=result)


def scored(model, value):
    passed = checked().model_copy(update={"evaluations": ("score",)})
    return after(pending(model), quantized(), ready(), passed, score(value))


async def redeploy(yard, model):
    await yard.client.redeploy(model)
    for change in (quantized(2), ready(2), checked(2)):
        await yard.state.records.commit(model, change)


async def test_a_weaker_model_retires_with_its_numbers_and_is_torn_down_later(yard, arena):
    await arena.add("strong", "weak")
    await arena.counted("strong", "weak", 40, 5)
    await yard.start("manager")
    reason = (await arena.inactive("weak")).status_reason
    assert "weaker: against a model that stays it won 5, lost 40 and tied 0 battles" in reason
    assert "where 67 to 1 is needed" in reason
    await yard.start_all("manager", "deleter", teardown_grace_seconds=0)
    record = await yard.until("weak", lambda record: record.status == "torndown")
    assert (record.num_battles, await arena.retired()) == (45, ["weak"])


async def test_a_redeployed_model_keeps_its_rating_and_must_lose_anew(yard, arena, reviewed):
    await arena.add("strong", "weak")
    await arena.counted("strong", "weak", 40, 0)
    await yard.start("manager")
    await arena.inactive("weak")
    await redeploy(yard, "weak")
    await arena.vote("strong", "weak", times=3)
    await arena.with_battles("weak", 43)
    await reviewed()
    assert await arena.retired() == ["weak"]
    await arena.vote("strong", "weak", times=20)
    assert (await arena.inactive("weak")).generation == 2


async def test_a_pinned_model_stays_on_every_ground(yard, arena, reviewed):
    await arena.add(pinned("strong"), after(scored("weak", 0.1), events.SubmissionPin(sequence=1)))
    await arena.counted("strong", "weak", 40, 0)
    await yard.start("manager", idle_lifetime_seconds=0.01, family_friendly_floor=0.5)
    await reviewed()
    assert await arena.retired() == []


async def test_replicas_between_them_leave_the_best_of_the_idle(yard, arena, reviewed):
    await arena.add(*"abcde")
    await arena.counted("c", "a", 2, 0)
    for _ in range(3):
        await yard.start("manager", idle_lifetime_seconds=0.3)
    for model in "abde":
        reason = (await arena.inactive(model)).status_reason
        assert reason.startswith("Retired as idle")
        assert reason.endswith("the idle lifetime is 0.3 s.")
    await reviewed(15)
    assert sorted(await arena.retired()) == list("abde")


async def test_replicas_that_disagree_on_who_goes_still_leave_one(yard, arena, reviewed):
    await arena.add(scored("rude", 0.1), "weak")
    await arena.counted("rude", "weak", 40, 0)
    await asyncio.gather(
        yard.start("manager", family_friendly_floor=0.5, retirement_risk=0), yard.start("manager")
    )
    await eventually(arena.retired)
    await reviewed(10)
    assert len(await arena.retired()) == 1


async def test_a_verdict_whose_author_died_is_carried_out(yard, arena):
    await arena.add("a", "b")
    docket = LatestDecision(
        number=1, verdict=Decision(submission_id="a", generation=1, reason="Weaker.")
    )
    await (await open_table(yard.state.link, "retirement", LatestDecision)).create("latest", docket)
    await yard.start("manager")
    assert (await arena.inactive("a")).status_reason == "Weaker."


async def test_a_verdict_on_a_model_pinned_since_is_dropped(yard, arena):
    await arena.add(pinned("a"), "b")
    docket = LatestDecision(
        number=1, verdict=Decision(submission_id="a", generation=1, reason="Weaker.")
    )
    await (await open_table(yard.state.link, "retirement", LatestDecision)).create("latest", docket)
    await yard.start("manager", lease_seconds=1, idle_lifetime_seconds=0.01)
    await arena.inactive("b")
    assert await arena.retired() == ["b"]


async def test_idleness_leaves_out_time_with_no_manager_and_ends_with_a_request(yard):
    table = await open_table(yard.state.link, "idleness", IdleClock)
    serving = [deployed("a"), deployed("b")]

    async def later(**time):
        await table.change(
            "clock", lambda c: c.model_copy(update={"time": now() - timedelta(**time)})
        )
        return await Idleness(table, yard.state.activity, round_seconds=30).advance(serving)

    await Idleness(table, yard.state.activity, round_seconds=30).advance(serving)
    assert (await later(seconds=30))["a"] == pytest.approx(30, abs=10)
    await yard.state.activity.note_request("b")
    idle = await later(days=9)
    assert idle["a"] == pytest.approx(90, abs=10)
    assert idle["b"] <= 0


async def test_a_model_under_the_floor_retires_and_a_redeploy_scores_it_anew(yard, arena, reviewed):
    await arena.add(scored("rude", 0.31), scored("kind", 0.5), scored("unknown", None))
    await yard.start("manager", family_friendly_floor=0.5, evaluations=("score",))
    reason = (await arena.inactive("rude")).status_reason
    assert "score, 0.31 (standard error 0.02), is under the floor of 0.5." in reason
    await redeploy(yard, "rude")
    await yard.until("rude", lambda record: record.is_due("score", 2))
    await reviewed()
    assert await arena.retired() == ["rude"]
    await yard.state.records.commit("rude", score(0.4, generation=2))
    assert "score, 0.4 " in (await arena.inactive("rude")).status_reason


async def test_room_is_made_once_by_the_lowest_that_has_had_its_battles(yard, arena, reviewed):
    await arena.add("best", "middle", "low", "newcomer")
    await arena.counted("best", "middle", 7, 5)
    await arena.counted("middle", "low", 7, 5)
    await arena.counted("low", "newcomer", 3, 0)
    room = []

    async def deploy(_):
        if not room:
            raise BusyError("no_capacity", "Every slot is taken.")
        return events.ServiceReady(endpoint=ENDPOINT)

    await yard.state.records.create(after(pending("waiting"), quantized()))
    route = StageRoute(events.ModelQuantized, "deploy", deploy)
    deployer = await yard.start("deployer", Service([route]))
    for _ in range(2):
        await yard.start("manager", fair_battles=10)
    reason = (await arena.inactive("low")).status_reason
    assert reason.startswith("Retired to make room for waiting, after 15 battles (10 are a fair")
    await reviewed(10)  # the deployer is still turned away, because the service is not yet gone
    await deployer.stop()
    await yard.state.records.commit("low", StageFinished(stage="release", generation=1))
    await reviewed(10)  # and now it has not yet tried again
    room.append("slot")
    await yard.start("deployer", Service([route]))
    await yard.until("waiting", lambda record: record.endpoint)
    await reviewed()
    assert await arena.retired() == ["low"]

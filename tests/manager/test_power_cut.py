"""NATS loses the end of some streams and keeps the others, as one that does not sync can."""

import contextlib
import time
from types import SimpleNamespace

import pytest

from modelyard.bus.consumers import Consumer, consumer_name
from modelyard.bus.link import ping_subject
from modelyard.bus.streams import RewoundError
from modelyard.errors import BusyError, ModelyardError
from modelyard.schemas.arena import Vote
from modelyard.schemas.comparison import ComparisonRequest
from modelyard.schemas.events import ComparisonRequested, ServiceReady, StageDue
from modelyard.schemas.stages import now
from modelyard.services.manager import waking
from modelyard.state import create_layout
from modelyard.state.checkpoint import Checkpoint
from modelyard.state.comparisons import Comparisons
from modelyard.state.record_mirror import RecordMirror
from modelyard.state.votes import Votes
from modelyard.worker import Chore, Reaction, Service, StageRoute
from tests.records import after, checked, deployed, pending, quantized, ready
from tests.waiting import eventually

EVENTS = "modelyard_events"


@pytest.fixture(autouse=True)
def _prompt(monkeypatch):
    monkeypatch.setattr(waking, "_LEAST_SECONDS", 0.3)


@pytest.fixture
def losing(yard, nats_server):
    """What the block writes to these streams is cut off their files, and NATS is started again."""

    @contextlib.asynccontextmanager
    async def cut(*streams):
        folders = [nats_server.folder / "jetstream/$G/streams" / name / "msgs" for name in streams]

        def blocks():
            return [block for folder in folders for block in folder.glob("*.blk")]

        sizes = {block: block.stat().st_size for block in blocks()}
        yield
        reconnects = yard.state.link.reconnects
        nats_server.process.terminate()  # so that the consumers' positions are on the disk
        nats_server.process.wait()
        for block in blocks():
            block.write_bytes(block.read_bytes()[: sizes.get(block, 0)])
        for folder in folders:
            for index in (*folder.glob("index.db"), *folder.glob("*.idx"), *folder.glob("*.fss")):
                index.unlink()
        nats_server.start()
        await eventually(lambda: yard.state.link.reconnects > reconnects)
        await yard.state.events.last_sequence()

    return cut


async def stored(yard, *names):
    for name in names:
        await yard.state.records.create(deployed(name).model_copy(update={"endpoint": None}))


def vote(battle, winner="model_a"):
    return {"battle_id": battle, "model_a": "a", "model_b": "b", "winner": winner}


async def test_a_due_stage_whose_event_is_lost_is_woken_once(yard, losing):
    await stored(yard, "a")
    deleter = await yard.start("deleter")
    await deleter.stop()
    await yard.publish("submission.audit", {"submission_id": "a"})
    async with losing(EVENTS):
        manager = await yard.start("manager")
        await yard.client.deactivate("a")
        await yard.until("a", lambda record: not record.ledger.outbox)
        await manager.stop()
    assert await yard.subjects() == ["submission.audit"]
    assert (await yard.state.records.get("a")).is_due("release", 1)
    await yard.start_all("manager", "deleter")
    await yard.until("a", lambda record: record.is_settled)
    assert [event["stage"] for event in await yard.events("stage.due")] == ["release"]


async def test_a_stage_is_woken_behind_one_that_waits_which_itself_is_left_alone(yard):
    async def check(job):
        if job.record.submission_id == "waits":
            raise BusyError("busy", "It is another's turn.")
        return checked()

    routes = [StageRoute(kind, "check", check) for kind in (ServiceReady, StageDue)]
    await yard.start("checker", Service(routes))
    await yard.state.records.create(after(pending("waits"), quantized(), ready()))
    lost = after(pending("lost"), quantized(), ready())
    ledger = lost.ledger.model_copy(update={"outbox": ()})
    await yard.state.records.create(lost.model_copy(update={"ledger": ledger}))
    await yard.state.records.send_outbox(await yard.state.records.get("waits"))
    mirror = RecordMirror(yard.state, lambda key, record: manager.note(key, record))  # noqa: PLW0108
    manager = waking.Waking(
        yard.state, yard.settings.model_copy(update={"lease_seconds": 1}), mirror
    )
    await yard.start("manager", Service([], [Chore(manager.wake, 0.1)], [mirror.follow]))
    await yard.until("lost", lambda record: record.status == "deployed")
    assert [event["submission_id"] for event in await yard.events("stage.due")] == ["lost"]


async def test_an_event_that_a_dead_service_holds_is_left_to_come_again(yard, monkeypatch):
    await yard.state.records.create(record := pending("a"))
    await yard.publish("submission.created", {"model_repo": "org/model", "submission_id": "a"})
    name = consumer_name("quantizer", "submission.created", "quantize")
    await (consumer := Consumer(yard.state.events, name, "submission.created", 1)).declare()
    async with contextlib.aclosing(consumer.deliveries()) as deliveries:
        await anext(deliveries)
    manager = waking.Waking(yard.state, yard.settings, RecordMirror(yard.state, lambda *_: None))
    manager.note("a", record)
    monkeypatch.setattr(waking, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
    await manager.wake()
    assert await yard.subjects() == ["submission.created"]


async def test_a_comparison_whose_event_is_lost_is_woken(yard, losing):
    await stored(yard, "a", "b")
    comparisons, woken = await Comparisons.open(yard.state), []
    await yard.publish("submission.audit", {"submission_id": "a"})
    async with losing(EVENTS):
        begun = await comparisons.start(ComparisonRequest(submission_ids=["a", "b"]))

    async def compare(event):
        woken.append(event.comparison_id)
        await comparisons.cancel(event.comparison_id)

    await yard.start("scorer", Service([Reaction(ComparisonRequested, compare)]))
    await yard.start("manager")
    assert await eventually(lambda: woken) == [begun.comparison_id]


@pytest.mark.parametrize("also", [(), ("KV_modelyard_receipts", "KV_modelyard_versions")])
@pytest.mark.parametrize("services_first", [True, False])
async def test_a_new_event_is_not_taken_for_the_lost_one_with_its_sequence(
    yard, losing, also, services_first
):
    await yard.publish("submission.audit", {"submission_id": "a"})
    async with losing(EVENTS, *also):
        manager = await yard.start("manager")
        old = await yard.publish("submission.created", {"model_repo": "org/m", "scheme": "w8a8"})
        await yard.until("org-m_v1", bool)
        await yard.drained()
        await manager.stop()
    if services_first:
        await yard.start("manager")
        await eventually(lambda: is_pulling(yard))
    new = await yard.publish("submission.created", {"model_repo": "org/m", "scheme": "fp8"})
    assert new == old
    if not services_first:
        await yard.start("manager")
    assert (await yard.until("org-m_v2", bool)).submission.scheme == "fp8"
    await yard.drained()
    assert await yard.state.records.stream.count() == 2


async def is_pulling(yard):
    with contextlib.suppress(ModelyardError):
        return await yard.state.link.request(ping_subject("manager"), b"?", seconds=5)


async def test_a_request_is_not_overtaken_by_lost_ones_while_the_services_run_on(yard, losing):
    await stored(yard, "a")
    await yard.start("manager")
    await yard.publish("submission.audit", {"submission_id": "a"})
    async with losing(EVENTS):
        for pinned in (False, False, True):
            await yard.publish("submission.pin", {"submission_id": "a", "pinned": pinned})
        await yard.until("a", lambda record: record.pinned)
        await yard.drained()
    for pinned in (False, True, False):
        await yard.publish("submission.pin", {"submission_id": "a", "pinned": pinned})
        await yard.until("a", lambda record, pinned=pinned: record.pinned == pinned)


async def test_a_checkpoint_of_lost_records_is_never_taken_for_one_of_later_records(yard, losing):
    records = yard.state.records
    await records.create(pending("kept"))
    async with losing("KV_modelyard_records"):
        await records.create(pending("lost"))
        await records.save_checkpoint(Checkpoint(revision=2, live=("kept", "lost")))
    await create_layout(yard.state.link, yard.settings)  # as each service does at its start
    await records.create(pending("new"))
    assert {record.submission_id for record in await records.live()} == {"kept", "new"}


async def test_a_follower_is_told_when_what_it_has_read_is_lost(yard, losing):
    await yard.state.records.create(pending("kept"))
    async with contextlib.aclosing(yard.state.records.scan(follow=True)) as records:
        async with losing("KV_modelyard_records"):
            await yard.state.records.create(pending("lost"))
            assert [(await anext(records)).submission_id for _ in range(2)] == ["kept", "lost"]
        await yard.state.records.create(pending("new"))
        with pytest.raises(RewoundError):
            await anext(records)


async def test_lost_votes_are_counted_again_from_their_events_or_leave_the_ratings(yard, losing):
    await stored(yard, "a", "b")
    votes = await Votes.open(yard.state.link)

    def rated(battles):
        return yard.until("a", lambda it: it.rating and it.rating.num_battles == battles)

    manager = await yard.start("manager")
    await yard.publish("battle.voted", vote("first"))
    await rated(1)
    async with losing(EVENTS, "KV_modelyard_votes"):
        for battle in ("second", "third"):
            await yard.publish("battle.voted", vote(battle))
        await rated(3)
        await votes.save_summary(3, b"of three votes")
        await manager.stop()
    manager = await yard.start("manager")
    await rated(1)
    async with losing("KV_modelyard_votes"):
        await yard.publish("battle.voted", vote("fourth"))
        await rated(2)
        await yard.drained()
        await manager.stop()
    assert not await votes.has("fourth")
    await yard.start("manager")
    await eventually(lambda: votes.has("fourth"))


async def test_a_summary_is_not_taken_for_one_of_the_votes_that_came_in_its_place(yard, losing):
    votes = await Votes.open(yard.state.link)
    cast = [
        Vote(**vote(name), ranking_group="single", time=now(), generation_a=1, generation_b=1)
        for name in "xyz"
    ]
    await votes.count(cast[0])
    async with losing("KV_modelyard_votes"):
        await votes.count(cast[1])
        await votes.save_summary(2, b"with y")
        assert await votes.load_summary() == (2, b"with y")
    await votes.count(cast[2])
    assert await votes.load_summary() is None
    await votes.save_summary(1, b"with x")
    assert await votes.load_summary() == (1, b"with x")

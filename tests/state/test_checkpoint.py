"""Starts and lists go on from a checkpoint, and are right whatever has become of it."""

import asyncio
import json
from datetime import timedelta

import pytest

from modelyard.bus.mirror import Mirror
from modelyard.schemas.events import SubmissionPin, SubmissionRedeploy
from modelyard.services.manager import checkpointing
from modelyard.services.manager.repair import Repair
from modelyard.state import record_mirror, records
from modelyard.state.backup import back_up, put_back
from modelyard.state.checkpoint import CHECKPOINT_KEY, Checkpoint
from modelyard.state.record_mirror import RecordMirror
from modelyard.state.votes import Votes
from modelyard.system.tasks import stop
from tests.arena.standing import vote
from tests.gateway.harness import HELLO, Site, deployed_record
from tests.records import ENDPOINT, after, deployed, pending, quantized
from tests.waiting import eventually
from tests.yard import Yard

USUAL = deployed_record("usual", ENDPOINT, developer_uid="alice")
LATER_FORMAT = json.dumps({"format_version": 2}).encode()


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    async def leave_them(_):
        """These records name no real service."""

    monkeypatch.setattr(Repair, "restore_lost_services", leave_them)
    monkeypatch.setattr(checkpointing, "CHANGES_BETWEEN_CHECKPOINTS", 1)
    monkeypatch.setattr("modelyard.services.manager.service.CHECKPOINT_SECONDS", 0.05)
    for module in (checkpointing, records):
        monkeypatch.setattr(module, "NEWEST_KEPT", 3)


@pytest.fixture
def past(monkeypatch):
    """Clearing it holds up the reading of the past, as a long one would."""
    allowed, read = asyncio.Event(), Mirror._read_the_past

    async def when_allowed(mirror):
        await allowed.wait()
        await read(mirror)

    allowed.set()
    monkeypatch.setattr(Mirror, "_read_the_past", when_allowed)
    return allowed


async def add(yard, name, status="torndown", minute=0):
    time = USUAL.timestamp + timedelta(minutes=minute)
    own = {"submission_id": name, "status": status, "timestamp": time}
    await yard.state.records.create(USUAL.model_copy(update=own))


async def put(yard, bucket, key, body):
    await yard.publish(f"$KV.modelyard_{bucket}.{key}", body)


async def caught_up(yard):
    async def current():
        kept, latest = (
            await yard.state.records.checkpoint(),
            yard.state.records.stream.last_sequence(),
        )
        return kept if (await latest) == (kept and kept.revision) else None

    return await eventually(current)


async def checkpointed(yard):
    manager = await yard.start("manager")
    kept = await caught_up(yard)
    await manager.stop()
    return kept


async def noted_at_a_start(yard):
    noted = {}
    await RecordMirror(yard.state, noted.__setitem__).resume()
    return set(noted)


async def newest(yard, limit, skip=0):
    page, total = await yard.state.records.newest(limit, skip)
    return "".join(record.submission_id for record in page), total


async def test_a_start_waits_only_for_the_live_and_for_what_was_written_since(yard):
    for status in ("deployed", "inactive", "failed", "torndown"):
        await add(yard, status, status)
    await add(yard, "revived", "inactive")
    await yard.state.records.create(pending("queued"))
    await checkpointed(yard)
    assert await noted_at_a_start(yard) == {"deployed", "queued"}
    await yard.state.records.commit("revived", SubmissionRedeploy(sequence=5))
    assert await noted_at_a_start(yard) == {"deployed", "queued", "revived"}
    live = {record.submission_id for record in await yard.state.records.live()}
    assert live == {"deployed", "queued", "revived"}


async def test_a_start_does_not_wait_for_a_long_way_from_the_checkpoint(yard, monkeypatch):
    monkeypatch.setattr(record_mirror, "_MOST_BEHIND", 2)
    await checkpointed(yard)
    for name in "abc":
        await add(yard, name)
    assert await noted_at_a_start(yard) == set()


async def test_a_settled_record_with_an_unsent_event_is_live(yard):
    keeper = checkpointing.Checkpointing(yard.state.records, RecordMirror(yard.state, print))
    keeper.note("a", deployed("a").model_copy(update={"status": "failed"}))
    await keeper.save()
    assert (await yard.state.records.checkpoint()).live == ("a",)


async def test_pages_go_by_the_time_of_submission_with_a_checkpoint_or_without(yard):
    for name in "cadbhgfe":
        await add(yard, name, minute=ord(name))
    pages = [("hg", 8), ("fe", 8), ("dc", 8), ("ba", 8), ("", 8)]
    assert [await newest(yard, 2, skip) for skip in range(0, 10, 2)] == pages
    assert list((await checkpointed(yard)).newest) == ["h", "g", "f"]
    assert [await newest(yard, 2, skip) for skip in range(0, 10, 2)] == pages
    await add(yard, "i", minute=ord("i"))
    await yard.state.records.commit("a", SubmissionPin(sequence=5))
    assert await newest(yard, 3) == ("ihg", 9)


async def test_a_first_page_reads_no_record_but_its_own(yard, caplog):
    await put(yard, "records", "old", LATER_FORMAT)  # which tells when it is read
    await add(yard, "a")
    await checkpointed(yard)
    caplog.clear()
    assert await newest(yard, 2) == ("a", 2)
    assert not caplog.text


async def test_a_change_is_not_undone_by_the_past_that_was_fetched_before_it(yard):
    for name in "ab":
        await add(yard, name)
    noted, go_on = {}, asyncio.Event()

    async def pace():
        if list(noted) == ["a"]:
            await go_on.wait()

    mirror = RecordMirror(yard.state, noted.__setitem__, pace)
    await mirror.resume()
    following = asyncio.create_task(mirror.follow())
    await eventually(lambda: noted)
    await yard.state.records.commit("b", SubmissionPin(sequence=5))
    await eventually(lambda: "b" in noted)
    go_on.set()
    await mirror.catch_up()
    await stop([following])
    assert noted["b"].pinned


async def test_replicas_that_are_killed_while_they_read_leave_a_true_checkpoint(yard, past):
    await add(yard, "a", "deployed")
    past.clear()
    doomed = await yard.start("manager")
    await yard.client.submit("org/b")
    assert await yard.state.records.checkpoint() is None
    doomed.task.cancel()
    await stop([doomed.task])
    yard._replicas.remove(doomed)
    past.set()
    await yard.start("manager")
    await yard.start("manager")
    await add(yard, "c")
    assert (await caught_up(yard)).live == ("a", "org-b_v1")


@pytest.mark.parametrize("revision", [1, 99])
async def test_a_checkpoint_of_writes_that_a_power_cut_lost_is_put_right(yard, revision):
    await add(yard, "a", "deployed")
    await yard.state.records.save_checkpoint(Checkpoint(revision=revision, newest={"lost": 1e12}))
    await yard.start("manager")

    async def is_right():
        kept = await yard.state.records.checkpoint()
        return kept and (kept.revision, kept.live, list(kept.newest)) == (1, ("a",), ["a"])

    await eventually(is_right)


async def test_a_restored_bus_has_the_checkpoint_of_its_own_records(yard, nats_server, tmp_path):
    await add(yard, "a", "deployed")
    await add(yard, "b")
    kept = await checkpointed(yard)
    await back_up(yard.settings, tmp_path / "yard.zip")
    await add(yard, "c", "deployed")
    await checkpointed(yard)
    await put_back(yard.settings, tmp_path / "yard.zip", [], replace=True)
    async with Yard(nats_server.url, tmp_path) as restored:
        assert await restored.state.records.checkpoint() == kept
        assert await noted_at_a_start(restored) == {"a"}


async def test_a_later_format_is_passed_over_and_left_for_a_later_release(yard, caplog):
    for name in ("a", "b", "later"):
        await add(yard, name, "deployed")
    await checkpointed(yard)
    await put(yard, "records", "later", LATER_FORMAT)
    votes = await Votes.open(yard.state.link)
    for other in ("later", "later", "b"):
        await votes.count(vote("a", other, "tie"))
    await yard.start("manager")
    for name, battles in {"a": 3, "b": 1}.items():
        await yard.until(name, lambda record, battles=battles: record.num_battles == battles)
    assert "later" in (await caught_up(yard)).live
    assert "later in records has an unknown format" in caplog.text
    assert await newest(yard, 3) == ("ba", 3)
    async with Site(yard) as site:
        assert await site.alice.get("/models/") == {"a": "deployed", "b": "deployed"}


async def test_a_checkpoint_that_cannot_be_read_stops_nothing(yard):
    await yard.state.records.create(after(pending("a"), quantized()))
    await put(yard, "checkpoints", CHECKPOINT_KEY, LATER_FORMAT)
    await yard.start("manager")
    await yard.until("a", lambda record: not record.ledger.outbox)
    assert await newest(yard, 1) == ("a", 1)


async def test_the_manager_tends_the_live_at_once_and_the_retired_after(yard, past):
    for name, status in {"a": "deployed", "b": "torndown", "c": "inactive"}.items():
        await add(yard, name, status)
    await checkpointed(yard)
    await (await Votes.open(yard.state.link)).count(vote("a", "b", "tie"))
    past.clear()
    await yard.start("manager", teardown_grace_seconds=0)
    await yard.until("a", lambda record: record.num_battles == 1)
    assert (await yard.state.records.get("b")).rating is None
    past.set()
    await yard.until("b", lambda record: record.num_battles == 1)
    [teardown] = await eventually(lambda: yard.events("submission.teardown"))
    assert teardown["submission_id"] == "c"


async def test_a_new_gateway_chats_and_keeps_quotas_at_once_and_its_lists_wait(yard, past):
    async with Site(yard, live_models_per_developer=2) as site:
        await site.start_intake()
        await site.deploy("a")
        await add(yard, "old")
        await checkpointed(yard)
        past.clear()
        alice = site.alice.at((await site.start_gateway())[0])
        lists = [asyncio.create_task(alice.get(path)) for path in ("/models/", "/leaderboard")]
        assert (await alice.post("/models/a/chat", HELLO))["model_output"]
        assert [model["id"] for model in (await alice.get("/v1/models"))["data"]] == ["a"]
        await alice.post("/models/submit", {"model_repo": "org/b"})
        refused = await alice.send("POST", "/models/submit", {"model_repo": "org/c"})
        assert refused.refusal[1] == "quota_reached"
        assert not any(each.done() for each in lists)
        past.set()
        assert [set(await each) for each in lists] == [{"a", "old", "org-b_v1"}] * 2


async def test_with_no_checkpoint_a_gateway_chats_at_once_and_a_quota_waits(yard, past):
    async with Site(yard) as site:
        await site.deploy("a")
        past.clear()
        alice = site.alice.at((await site.start_gateway())[0])
        me = asyncio.create_task(alice.get("/me"))
        assert (await alice.post("/models/a/chat", HELLO))["model_output"]
        assert not me.done()
        past.set()
        assert (await me)["live_models"] == 1

"""One behaviour suite for the client, over NATS and through a real gateway."""

import asyncio
import contextlib
import json

import pytest

from modelyard import Client, ModelyardError, SyncClient
from modelyard.client import over_http
from modelyard.client.transport import open_transport
from modelyard.errors import PermanentError
from modelyard.schemas.events import ModelDamaged
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.state.journal import LogLine, Progress
from tests import records
from tests.client.wire import Wire
from tests.waiting import eventually


@contextlib.asynccontextmanager
async def collected(items):
    seen = []

    async def collect():
        async for item in items:
            seen.append(item)  # noqa: PERF401 (it never ends)

    task = asyncio.create_task(collect())
    yield seen
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def refusal(call):
    with pytest.raises(PermanentError) as raised:
        await call
    return raised.value.code, raised.value.message


async def test_submissions_are_stored_read_and_listed_as_they_were_given(site, client, monkeypatch):
    monkeypatch.setattr(over_http, "_PAGE", 2)
    first = await client.submit("org/a@v2", generation_params={"top_k": 7}, hf_auth_token="hf_x")
    stored = await site.yard.state.records.get("org-a_v1")
    assert first.as_json() == (await client.status("org-a_v1")).as_json() == stored.as_json()
    assert stored.submission.generation_params.model_fields_set == {"top_k"}
    assert (await site.yard.state.source_tokens.get(stored.ledger.admission_key)).token == "hf_x"

    again = await client.resubmit("org-a_v1", generation_params={"top_p": 0.5})
    assert again.submission.source == ("org/a", "v2")
    assert (again.generation_params.top_k, again.generation_params.top_p) == (7, 0.5)
    await site.alice.post("/models/submit", {"model_repo": "org/hers"})
    assert not (await client.resubmit("org-hers_v1")).is_internal_developer

    ids = ["org-a_v1", "org-a_v2", "org-hers_v1", "org-hers_v2"]
    assert [record.submission_id for record in await client.list()] == ids
    page, total = await client.newest(3, skip=1)
    assert ([record.submission_id for record in page], total) == (ids[2::-1], 4)
    assert await client.newest(3, skip=4) == ([], 4)
    hinted = "There is no submission org-hers_v3. Did you mean org-hers_v2?"
    assert await refusal(client.status("org-hers_v3")) == ("not_found", hinted)
    assert (await refusal(client.status("../me")))[0] == "not_found"
    taken = await refusal(client.submit("org/b", submission_id="org-a_v1"))
    assert taken[0] == "rejected"


async def test_a_model_is_chatted_with_pinned_deactivated_retried_and_torn_down(site, client):
    await site.deploy("m", model_name="Mine")
    reply = await client.chat("m", "Hello there")
    assert reply == await site.yard.client.chat("m", "Hello there")
    assert (reply.text, len(reply.candidates), reply.ranked_by) == ("Good morning.", 2, "logprob")
    assert await client.ready("m") == "Mine"
    assert [(await client.pin("m", on)).pinned for on in (True, False)] == [True, False]
    assert await refusal(client.redeploy("m")) == ("rejected", "m is already deployed.")
    assert "No stage of m has failed" in (await refusal(client.retry("m")))[1]
    for change in (ModelDamaged(generation=1, reason="It rots."), records.failure("remake")):
        await site.yard.state.records.commit("m", change)
    assert "The remake stage of m has failed" in (await refusal(client.retry("m")))[1]
    assert (await client.retry("m", "score")).run_of("score").is_open
    assert (await client.deactivate("m")).status == "inactive"
    resting = "m is inactive. Redeploy it first."
    assert await refusal(client.chat("m", "Hi")) == ("not_deployed", resting)
    assert (await client.redeploy("m")).generation == 2
    await site.yard.state.records.commit("m", records.failure("quantize", generation=2))
    assert (await client.retry("m")).generation == 3
    await site.yard.start("deleter")
    assert (await client.teardown("m", wait=True)).status == "torndown"


async def test_records_lines_progress_and_events_are_followed(site, client):
    bus = site.yard.state
    await client.submit("org/other")
    await client.submit("org/a", submission_id="a")
    async with (
        collected(client.watch("a")) as states,
        collected(client.logs("a", follow=True)) as lines,
        collected(client.progress("a")) as reports,
        collected(client.tail("a", from_start=True)) as events,
    ):
        await eventually(lambda: states)
        await bus.records.commit("a", records.quantized())
        report = Progress(stage="deploy", done=1, total=2, unit="bytes")

        async def reported():
            await bus.journal.report("a", report)
            return reports

        await eventually(reported)
        await eventually(lambda: len(lines) == len(events) == 2 and states[-1].stage == "deploy")
    assert (states[0].stage, reports[0]) == ("quantize", report)
    assert lines == [line async for line in client.logs("a")]
    assert [line.entry for line in lines] == await site.yard.log("a")
    assert [event["subject"] for event in events] == ["submission.created", "model.quantized"]


async def test_the_leaderboard_votes_and_keys_are_the_same(site, settings):
    await site.deploy("a")
    await site.yard.state.records.create(with_ledger(records.pending("b"), outbox=()))
    await site.yard.start("manager")
    vote = {"battle_id": "one", "model_a": "a", "model_b": "b", "winner": "model_b"}
    await site.yard.publish("battle.voted", vote)
    for name in "ab":
        await site.yard.until(name, lambda record: record.num_battles == 1)
    async with open_transport(settings) as transport:
        rows = await transport.leaderboard()
        assert [(row.rank, row.submission_id, row.num_wins) for row in rows] == [
            (1, "b", 1),
            (2, "a", 0),
        ]
        [line] = "".join([line async for line in transport.votes("jsonl")]).splitlines()
        assert json.loads(line).items() >= vote.items()
        assert "".join([line async for line in transport.votes("csv")]).count("\n") == 2

        keys = await transport.keys()
        key, secret = await keys.create("carol", "developer", live_models=2)
        assert (await site.caller(secret).get("/me"))["most_live_models"] == 2
        assert (await keys.list())[-1] == key
        assert "Did you mean carol?" in (await refusal(keys.revoke("karol")))[1]
        assert [each.state for each in await keys.revoke("carol")] == ["revoked"]
        ticket = (await keys.sign_in_link(site.url)).rpartition("/")[2]
        assert await site.nobody.post("/sign-in", {"ticket": ticket})


async def test_following_outlasts_a_cut_and_a_restart_with_no_line_lost_or_repeated(site):
    bus, port = site.yard.state, int(site.url.rpartition(":")[2])
    await site.alice.post("/models/submit", {"model_repo": "org/a", "submission_id": "a"})

    async def write(number):
        await bus.journal.write("a", LogLine(entry=f"line\n{number}"))
        await site.yard.publish("submission.pin", {"submission_id": "a", "pinned": number == 3})

    async with (
        Wire(site.url) as wire,
        Client(url=wire.url, key=site.alice.key) as client,
        collected(client.logs("a", follow=True)) as lines,
        collected(client.tail(from_start=True)) as events,
        collected(client.watch("a")) as states,
    ):
        await write(1)
        await eventually(lambda: len(lines) == len(events) == 2 and states)
        wire.cut()
        await write(2)
        await eventually(lambda: len(lines) == len(events) == 3)
        await site.replica.stop()
        await write(3)
        await site.start_gateway(gateway_port=port)
        await eventually(lambda: len(lines) >= 4 and len(events) >= 4 and states[-1].pinned)
    assert [line.entry for line in lines[1:]] == ["line\n1", "line\n2", "line\n3"]
    assert [event.get("pinned") for event in events] == [None, False, False, True]
    assert [record.pinned for record in states] == [False, True]


async def test_a_key_gets_its_own_and_one_sentence_for_the_rest(site):
    await site.deploy("hers", model_name="Hers")
    async with Client(url=site.url, key=site.bob.key) as bob:
        await bob.submit("org/his")
        assert [record.submission_id for record in await bob.list()] == ["org-his_v1"]
        assert (await bob.newest(5))[1] == 1
        assert await refusal(bob.teardown("hers")) == ("forbidden", "hers is not your submission.")
        assert await refusal(bob.status("herz")) == ("not_found", "There is no submission herz.")
        assert "needs an admin's key" in (await refusal(bob.pin("org-his_v1")))[1]
        assert (await bob.chat("hers", "Hi")).text == "Good morning."

        lines = bob.logs("org-his_v1", follow=True)
        await anext(lines)
        await site.keys.revoke("bob")
        assert "This key is revoked" in (await refusal(anext(lines)))[1]

    def as_voter():
        with SyncClient(url=site.url, key=site.vera.key) as vera:
            return vera.ready("hers"), vera.chat("hers", "Hi").text

    assert await asyncio.to_thread(as_voter) == ("Hers", "Good morning.")


async def test_a_submission_whose_answer_is_lost_is_not_sent_twice(site):
    async with Wire(site.url) as wire, Client(url=wire.url, key=site.alice.key) as client:
        await client.list()
        wire.cut_at = wire.sent + 1
        with pytest.raises(ModelyardError, match="may have been carried out"):
            await client.submit("org/a")
        assert await client.list() == []

"""Old and new side by side: what a later release has stored or sent is kept, or left alone."""

import json

import pytest

from modelyard.schemas import events
from modelyard.schemas.artifact import MANIFEST_NAME, Fidelity, Manifest
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import StageFinished, StageStarted
from modelyard.state.intake import Envelope, Receipt
from modelyard.state.keys import Keys, digest
from modelyard.state.slots import Slots
from modelyard.state.votes import Votes
from modelyard.stores.manifests import read_manifest, write_manifest
from modelyard.stores.opening import open_store
from modelyard.worker import Service, stage_routes
from modelyard.worker.job import stage_lease
from tests import records
from tests.waiting import eventually


async def put(yard, bucket, key, value):
    table = await yard.state.link.jetstream.key_value(f"modelyard_{bucket}")
    await table.put(key, json.dumps(value).encode())


async def get(yard, bucket, key):
    table = await yard.state.link.jetstream.key_value(f"modelyard_{bucket}")
    return json.loads((await table.get(key)).value)


def as_later(record):
    stored = record.model_dump(mode="json")
    stored["stages"].append({"name": "distil", "state": "running"})
    for part in (stored, stored["ledger"], stored["submission"], stored["generation_params"]):
        part["novel"] = 1
    for run in stored["stages"]:
        run["novel"] = run["name"]
    return stored


async def test_a_record_keeps_its_unknown_fields_and_stages_through_every_change(yard):
    await put(yard, "records", "a", as_later(records.pending("a")))
    changes = (StageStarted(stage="quantize", generation=1), records.quantized(), records.ready())
    for change in changes:
        await yard.state.records.commit("a", change)
    stored = await get(yard, "records", "a")
    assert [part["novel"] for part in (stored, stored["ledger"], stored["submission"])] == [1] * 3
    assert [(run["name"], run["state"], run.get("novel")) for run in stored["stages"]] == [
        ("quantize", "done", "quantize"),
        ("distil", "running", "distil"),
        ("deploy", "done", None),
        ("check", "queued", None),
    ]


async def test_a_result_that_is_replaced_does_not_inherit_what_was_said_of_the_old_one(yard):
    stored = records.after(records.pending("a"), records.quantized()).model_dump(mode="json")
    stored["artifact"]["novel"] = stored["model"]["novel"] = 1
    stored["stages"] = [{"name": "quantize"}]
    await put(yard, "records", "a", stored)
    other = records.ARTIFACT.model_copy(update={"digest": "other"})
    await yard.state.records.commit("a", records.quantized(artifact=other))
    stored = await get(yard, "records", "a")
    assert ("novel" in stored["artifact"], "novel" in stored["model"]) == (False, True)


async def test_an_unknown_stage_cannot_be_ended_and_a_teardown_waits_for_its_worker(yard):
    await put(yard, "records", "a", as_later(records.pending("a")))
    for change in (records.failure("distil"), StageFinished(stage="distil", generation=1)):
        assert "distil" in (await yard.state.records.commit("a", change)).reason
    await yard.start("deleter")

    async def distil():
        await yard.client.teardown("a")
        await yard.until("a", lambda record: record.run_of("teardown").state == "running")
        with pytest.raises(AssertionError, match="still false"):
            await yard.until("a", lambda record: record.status == "torndown", seconds=0.5)

    await yard.state.leases.holding(stage_lease("a", "distil"), distil, busy="")
    await yard.until("a", lambda record: record.status == "torndown")
    assert (await get(yard, "records", "a"))["novel"] == 1


async def test_other_buckets_keep_unknown_fields_too(yard):
    keys = await Keys.open(yard.state.link)
    _, secret = await keys.create("alice", "developer")
    await put(yard, "keys", digest(secret), await get(yard, "keys", digest(secret)) | {"novel": 1})
    await put(yard, "artifacts", "abc", {"users": {"a": 1}, "novel": 1})
    await keys.revoke("alice")
    await yard.state.artifacts.leave("abc", "a", 1)
    key, usage = await get(yard, "keys", digest(secret)), await get(yard, "artifacts", "abc")
    assert (bool(key["revoked"]), key["novel"]) == (True, 1)
    assert (usage["users"], usage["novel"]) == ({}, 1)


async def test_an_entry_of_a_list_keeps_unknown_fields_when_another_joins_it(yard):
    slots = await Slots.open(yard.state.link, yard.settings)
    await put(yard, "slots", "all", {"held": [{"submission_id": "a", "generation": 1, "novel": 1}]})
    await slots.ask(ServiceId("b", 1))
    held = (await get(yard, "slots", "all"))["held"]
    assert [(each["submission_id"], each.get("novel")) for each in held] == [("a", 1), ("b", None)]


async def test_a_manifest_that_is_verified_later_keeps_unknown_fields(yard):
    first = Manifest(digest="abc", scheme="fp8", model=records.FACTS, files={}, fidelity=Fidelity())
    later = first.model_dump(mode="json") | {"novel": 1, "fidelity": {"novel": 2}}
    async with open_store(yard.settings, yard.state.installation) as store:
        await store.write("abc-0", MANIFEST_NAME, json.dumps(later).encode())
        read = await read_manifest(store, "abc-0")
        await write_manifest(store, "abc-0", read.model_copy(update={"fidelity": Fidelity(kl=1)}))
        stored = json.loads(await store.read("abc-0", MANIFEST_NAME))
    assert (stored["novel"], stored["fidelity"]["novel"], stored["fidelity"]["kl"]) == (1, 2, 1)


async def test_a_record_or_vote_in_a_later_format_stops_no_service_and_is_left_as_it_is(yard):
    later = records.deployed("later").model_dump(mode="json") | {"format_version": 2}
    await put(yard, "records", "later", later)
    await Votes.open(yard.state.link)
    await put(yard, "votes", "battle", {"format_version": 2})
    await yard.start_all("manager", "deleter")
    record = await yard.client.submit("org/model")
    await yard.client.teardown(record.submission_id, wait=True)
    assert [each.submission_id for each in await yard.client.list()] == [record.submission_id]
    assert await get(yard, "records", "later") == later


async def deployer_that_notes(yard):
    woken = []

    async def deploy(job):
        woken.append(job.record.submission_id)
        return records.ready()

    handlers = dict.fromkeys(("deploy", "restore", "wake", "deploy_profiler"), (deploy, 1))
    await yard.start("deployer", Service(stage_routes("deployer", **handlers)))
    return woken


async def quantized_with(yard, name, **fields):
    await yard.state.records.create(records.after(records.pending(name), records.quantized()))
    event = records.quantized(submission_id=name).model_dump(mode="json")
    await yard.publish("model.quantized", event | fields)


async def redelivered(yard, consumer):
    info = await yard.state.link.jetstream.consumer_info(yard.state.events.name, consumer)
    return info.num_redelivered


async def test_an_event_with_unknown_fields_is_acted_on_and_one_of_a_later_schema_is_left(yard):
    woken = await deployer_that_notes(yard)
    await quantized_with(yard, "later", schema_version=2)
    await quantized_with(yard, "wider", novel=1, generation_params={"novel": 1})
    await eventually(lambda: woken)
    await eventually(lambda: redelivered(yard, "deployer_model_quantized_deploy"))
    assert (woken, await yard.events("submission.rejected")) == (["wider"], [])


async def test_a_submission_that_a_later_release_has_admitted_is_left_to_it(yard):
    body = json.dumps({"event_id": "e", "model_repo": "org/model", "novel": 1}).encode()
    envelope = Envelope(events.SubmissionCreated.subject, body, 0)
    await yard.state.intake.receipts.create(envelope.key, Receipt(submission_id="a"))
    await yard.start("quantizer")
    await yard.publish(envelope.subject, body)
    await eventually(lambda: redelivered(yard, "quantizer_submission_created_quantize"))
    assert await yard.events("submission.rejected") == []

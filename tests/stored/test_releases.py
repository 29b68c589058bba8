"""Every later version opens the home folder that a release wrote."""

import json

import pytest
from jsonschema import Draft7Validator

from docs.generate import event_schema
from modelyard.bus.tables import Table
from modelyard.schemas.events import EVENTS, SubmissionRejected, parse_event
from modelyard.services import NAMES
from modelyard.state.votes import Votes
from tests.gateway.harness import HELLO
from tests.stored.folders import RELEASES, calling, running, unpack

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def within(old, new):
    """Whether `new` has all that `old` has. A later version may add fields."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@each_release
async def test_its_records_logs_votes_and_events_read_as_they_did(release, tmp_path):
    contents = unpack(release, tmp_path)
    async with running(tmp_path) as yard:
        records = {record.submission_id: record.as_json() for record in await yard.client.list()}
        assert len({record["status"] for record in records.values()}) == 5
        for name, record in contents["records"].items():
            assert within(record, records[name]), name
            assert await yard.log(name) == contents["logs"][name]
        votes = await Votes.open(yard.state.link)
        assert [vote.battle_id async for _, vote in votes.read()] == contents["votes"]

        kinds = {kind.subject: kind for kind in EVENTS}
        rejections = await yard.events(SubmissionRejected.subject)
        rejected = {event["rejected_sequence"] for event in rejections}
        async for message in yard.state.events.read():
            if message.metadata.sequence.stream not in rejected:
                kind = kinds[message.subject]
                parse_event(kind, message.data)
                Draft7Validator(event_schema(kind)).validate(json.loads(message.data))


@each_release
async def test_the_services_read_every_entry_and_carry_on_from_it(release, tmp_path, monkeypatch):
    contents, tables = unpack(release, tmp_path), {}
    make_table = Table.__init__

    def noting(table, link, name, *rest):
        make_table(table, link, name, *rest)
        tables[f"KV_{name}"] = table

    monkeypatch.setattr(Table, "__init__", noting)
    async with (
        running(tmp_path) as yard,
        calling(yard, contents["keys"]["alice"]) as alice,
        calling(yard, contents["keys"]["revoked"]) as revoked,
    ):
        stored = [stream.config.name for stream in await yard.state.link.jetstream.streams_info()]
        await yard.start_all(*NAMES)
        for bucket in (name for name in stored if name.startswith("KV_")):
            async for _ in tables[bucket].entries():  # which raises at a format that it lacks
                pass

        assert (await revoked.send("GET", "/me")).status == 401
        assert (await alice.get("/leaderboard"))["deployed"]["num_battles"] == 3
        [feedback] = (await alice.get("/feedback/deployed"))["feedback"].values()
        assert feedback["text"] == "Kind."

        await alice.post("/models/inactive/redeploy")
        assert (await yard.client.wait("inactive")).artifact.reused  # there is no Hub to ask
        for name in ("deployed", "inactive", "pending"):
            before = contents["records"][name]["endpoint"]
            await yard.until(name, lambda r, before=before: r.is_serving and r.endpoint != before)
            await alice.get("/v1/models")
            assert (await alice.post(f"/models/{name}/chat", HELLO))["model_output"]
        assert (await yard.client.submit("/no/example-missing")).submission_id.endswith("_v2")

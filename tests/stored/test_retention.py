"""What JetStream is told to keep is what docs/architecture.md says."""

import re
from pathlib import Path

from modelyard.bus.layout import LOG_SUBJECT
from modelyard.schemas.events import SubmissionCreated
from modelyard.services import NAMES
from modelyard.state.journal import LogLine
from modelyard.state.votes import Votes
from modelyard.system.processes import free_port
from modelyard.worker import Service, StageRoute
from tests import records

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
FOR_GOOD = {"max_age": 0, "max_msgs": -1, "max_bytes": -1, "storage": "file", "retention": "limits"}
MEANINGS = {
    "for good": {},
    "until it is gone": {},  # the deleter removes the entry
    "the 100 that they used last": {},  # whoever keeps one more removes the oldest
    "its last 2,000 lines, and 2,000,000 in all": {"max_msgs_per_subject": 2000, "max_msgs": 2e6},
    "`lease_seconds`": {"max_age": 5},
    "a day": {"max_age": 86_400},
    "90 days": {"max_age": 90 * 86_400},
    "until used, and a day at most": {"max_age": 86_400},
}


def documented():
    for kind, names, kept in re.findall(
        r"^\| (stream|bucket)s? (.*?) \|.*\| (.*) \|$", PAGE, re.MULTILINE
    ):
        for name in re.findall(r"`(?:modelyard)?_(\w+)`", names):
            versions = {"max_msgs_per_subject": -1 if kind == "stream" else 1}
            prefix = "modelyard_" if kind == "stream" else "KV_modelyard_"
            yield prefix + name, FOR_GOOD | versions | MEANINGS[kept]


async def test_every_stream_and_bucket_is_kept_as_the_manual_says(yard):
    await yard.start_all(*NAMES, gateway_port=free_port())
    await yard.drained()
    jetstream = yard.state.link.jetstream
    real = {
        stream.config.name: {
            key: getattr(stream.config, key) for key in (*FOR_GOOD, "max_msgs_per_subject")
        }
        for stream in await jetstream.streams_info()
    }
    assert real == dict(documented())
    for name in ("modelyard_events", "KV_modelyard_records", "KV_modelyard_votes"):
        assert real[name].items() >= FOR_GOOD.items()
    for consumer in await jetstream.consumers_info(yard.state.events.name):
        assert (consumer.config.max_deliver, consumer.config.inactive_threshold or 0) == (-1, 0)


async def test_a_flood_and_all_expiry_drop_no_record_vote_or_unfinished_work(yard):
    manager = await yard.start("manager")
    a, b = [(await yard.client.submit(f"org/{name}")).submission_id for name in "ab"]
    vote = {"battle_id": "one", "model_a": a, "model_b": b, "winner": "tie"}
    await yard.publish("battle.voted", vote)
    await yard.drained()
    await manager.stop()
    for number in range(2100):
        line = LogLine(entry=str(number)).model_dump_json().encode()
        await yard.state.link.nats.publish(f"{LOG_SUBJECT}.{a}", line)
    await yard.state.journal.write(a, LogLine(entry="2100"))
    assert await yard.log(a) == [str(number) for number in range(101, 2101)]
    assert await yard.log(b) == [f"Admitted org/b as {b}."]

    jetstream = yard.state.link.jetstream
    for stream in await jetstream.streams_info():
        if stream.config.max_age or stream.config.max_msgs > 0:  # all that can ever be dropped
            await jetstream.purge_stream(stream.config.name)

    async def quantize(job):
        return records.quantized()

    await yard.start("quantizer", Service([StageRoute(SubmissionCreated, "quantize", quantize)]))
    await yard.start("manager")
    for name in (a, b):
        await yard.until(name, lambda record: record.stage == "deploy" and record.num_battles == 1)
    assert [vote.battle_id async for _, vote in (await Votes.open(yard.state.link)).read()] == [
        "one"
    ]

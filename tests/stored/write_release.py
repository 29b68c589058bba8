"""Writes this version's folder in releases/, which every later version must then open.

Run it once for each release, with the oldest supported nats-server, whose files all others read:
`MODELYARD_NATS_SERVER=PROGRAM python -m tests.stored.write_release`. The services and the
predictor are real. The Hub and the judge are stand-ins.
"""

import asyncio
import json
import os
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from docs.generate import event_schema
from modelyard.schemas.events import EVENTS
from modelyard.services import NAMES
from modelyard.state.keys import Keys
from modelyard.state.votes import Votes
from tests.gateway.harness import HELLO
from tests.hub_standin import HubStandin
from tests.scorer.parts import moderation_server
from tests.stored.folders import calling, running
from tests.tiny_models import build_model

HOME = Path("/tmp/modelyard-home")  # records name it, so it says nothing about the machine
REPO = "example/tiny"
SMALL = {"max_input_tokens": 32, "max_output_tokens": 8, "stopping_words": []}
QUICK = {
    "engine": "predictor",
    "lease_seconds": 60,
    "profile_seconds": 0.1,
    "score_min_replies": 4,
    "score_max_replies": 4,
    "judge": "moderation",
}


def is_settled(record):
    return record.is_settled


async def fill(yard):
    client, link = yard.client, yard.state.link
    replicas = await yard.start_all(*NAMES)
    keys = await Keys.open(link)
    secrets = {name: (await keys.create(name, "developer"))[1] for name in ("alice", "revoked")}
    await keys.revoke("revoked")
    await keys.sign_in_link("")
    async with calling(yard, secrets["alice"]) as alice:

        async def submit(name, until=is_settled, **fields):
            body = {"submission_id": name, "model_repo": REPO, "generation_params": SMALL}
            await alice.post("/models/submit", body | fields)
            return await yard.until(name, until, seconds=600)

        await submit("deployed")
        await submit("inactive", formatter={"bot_template": "{bot_name} says: {message}\n"})
        await submit("failed", model_repo="example/missing")
        await client.submit("example/missing")  # which is given an id
        await client.teardown("example-missing_v1", wait=True)
        for winner in ("model_a", "model_b", "tie"):
            battle = await alice.post("/battles", HELLO)
            await alice.post(f"/battles/{battle['battle_id']}/vote", {"winner": winner})
        await alice.post("/feedback/deployed", HELLO | {"thumbs_up": True, "text": "Kind."})
        for name in ("deployed", "inactive"):
            await yard.until(name, lambda record: record.num_battles == 3)
        await client.pin("deployed")
        await client.deactivate("inactive", wait=True)
        await yard.publish("submission.redeploy", {})  # which is rejected
        await yard.drained()
        await replicas.pop("deployer").stop()
        await submit(
            "pending", lambda record: record.stage == "deploy" and not record.ledger.outbox
        )
    for replica in replicas.values():
        await replica.stop()
    for bucket in ("feedback", "battles", "tickets"):  # or they would expire inside the fixture
        config = (await link.jetstream.stream_info(f"KV_modelyard_{bucket}")).config
        await link.jetstream.update_stream(config, max_age=0)
    records = await client.list()
    assert len({record.status for record in records}) == 5, records
    return {
        "nats_server": str(link.nats.connected_server_version),
        "keys": secrets,
        "records": {record.submission_id: record.as_json() for record in records},
        "logs": {record.submission_id: await yard.log(record.submission_id) for record in records},
        "votes": [vote.battle_id async for _, vote in (await Votes.open(link)).read()],
    }


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


async def main():
    release = Path(__file__).parent / "releases" / version("modelyard")
    HOME.mkdir()
    try:
        with tempfile.TemporaryDirectory() as scratch, HubStandin() as hub:
            os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": scratch}
            sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
            model = build_model(
                Path(scratch, "tiny"), tie_word_embeddings=True, initializer_range=0.5, **sizes
            )
            hub.publish(REPO, model)
            async with (
                moderation_server() as judge,
                running(
                    HOME, evaluations=("profile", "score"), judge_url=judge.url, **QUICK
                ) as yard,
            ):
                contents = await fill(yard)
        release.mkdir(exist_ok=True)
        with tarfile.open(release / "home.tar.xz", "w:xz") as archive:
            for name in ("bus", "artifacts"):
                archive.add(HOME / name, name, filter=anonymous)
    finally:
        shutil.rmtree(HOME)
    schemas = {kind.subject: event_schema(kind) for kind in EVENTS}
    for name, document in {"contents": contents, "events": schemas}.items():
        (release / f"{name}.json").write_text(json.dumps(document) + "\n")


if __name__ == "__main__":
    asyncio.run(main())

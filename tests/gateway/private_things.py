"""One of everything that is private to alice or the operator, each with SECRET in it."""

import asyncio
from dataclasses import dataclass

from modelyard.schemas.arena import Rating
from modelyard.schemas.ids import id_stem
from modelyard.schemas.submission import Submission
from modelyard.schemas.sweep import Sweep
from modelyard.schemas.upload import hash_piece
from modelyard.services.gateway.aliases import alias_of
from modelyard.state.journal import LogLine
from tests import records
from tests.gateway.harness import HELLO

SECRET = "moonshot"
REPO = f"alice/{SECRET}"
ID = f"alice-{SECRET}_v1"
OFFER = {"files": {"index.html": {"size": 1, "pieces": [hash_piece(b"x")]}}}
EXAMPLES = [{"line": 1, "messages": [{"role": "user", "content": SECRET}]}]

# Any request may move these, and they hold nothing of anybody's.
_CLOCKS = ("activity", "leases")


@dataclass
class PrivateThings:
    names: dict
    """For the fields of paths and queries."""
    aliases: list
    """Of the ids that were made from private names. The first is ID's."""
    calibration_data: str

    def found_in(self, text):
        secrets = (SECRET, self.names["upload_id"], self.calibration_data)
        return [secret for secret in secrets if secret in text]


def rated(rating, pool=ID):
    interval = (rating - 9, rating + 9)
    return Rating(celo_rating=rating, celo_interval=interval, num_battles=99, num_wins=9, pool=pool)


async def private_things(site):
    alice, state = site.alice, site.yard.state
    await site.start_intake()
    upload_id = (await alice.post("/uploads", OFFER))["upload_id"]
    assert (await alice.send("PUT", f"/uploads/{upload_id}/index.html/0", data=b"x")).status == 200
    data = (await alice.post("/calibration-data", {"texts": [SECRET]}))["calibration_data"]
    upload = f"upload:{SECRET}-run@{upload_id}"
    common = Submission(model_repo=REPO, revision=SECRET, calibration_data=data, scheme="w4a16")
    sweep = Sweep(common, {"base_model": [f"{REPO}-base"], "reward_repo": [f"{REPO}-reward"]})
    served = {
        ID: sweep.members()[0].submission.model_dump(exclude={"submission_id"}),
        "hers": {"model_repo": REPO, "base_model": f"{REPO}-base"},
        f"{SECRET}-run-5_v1": {
            "model_repo": upload,
            "training": {"run": f"{SECRET}-run", "step": 5},
        },
        f"{SECRET}_v1": {"model_repo": f"/srv/{SECRET}", "reward_repo": f"/srv/{SECRET}-reward"},
    }
    for place, (name, fields) in enumerate(served.items()):
        owner = None if fields["model_repo"].startswith("/") else "alice"
        changes = {"rating": rated(1000 + place), "model_revision": upload_id}
        await site.deploy(name, **fields | {"developer_uid": owner}, changes=changes)
    long_name = f"{REPO}-with-a-name-that-is-cut-short"
    failed = records.pending(
        f"{id_stem(long_name)}_v1", model_repo=long_name, developer_uid="alice"
    )
    await state.records.create(records.after(failed, records.failure("quantize")))
    await state.journal.write("hers", LogLine(entry=SECRET))
    await alice.post("/feedback/hers", {"thumbs_up": True, "text": SECRET})
    comparison = await alice.post(
        "/comparisons", {"submission_ids": ["hers"], "examples": EXAMPLES}
    )
    names = {
        "submission_id": "hers",
        "developer_uid": "alice",
        "search": "alice",
        "sweep_id": served[ID]["sweep_id"],
        "battle_id": (await alice.post("/battles", HELLO))["battle_id"],
        "comparison_id": comparison["comparison_id"],
        "upload_id": upload_id,
        "file": "index.html",
        "piece": 0,
        "digest": records.ARTIFACT.digest,
    }
    await site.yard.drained()
    found = await state.records.each([*served, failed.submission_id])
    return PrivateThings(names, list(filter(None, map(alias_of, found.values()))), data)


async def stored(site):
    """Every value in every bucket, and every file in the store."""
    jetstream = site.yard.state.link.jetstream

    async def values(stream):
        name, subjects = stream.config.name, f"{stream.config.subjects[0]}"
        keys = (await jetstream.stream_info(name, subjects_filter=subjects)).state.subjects or ()
        return {key: (await jetstream.get_last_msg(name, key)).data for key in keys}

    buckets = [
        stream
        for stream in await jetstream.streams_info()
        if stream.config.name.startswith("KV_") and not stream.config.name.endswith(_CLOCKS)
    ]
    found = {k: v for each in await asyncio.gather(*map(values, buckets)) for k, v in each.items()}
    files = (path for path in site.yard.settings.home.glob("artifacts/**/*") if path.is_file())
    return found | {path: path.read_bytes() for path in files}

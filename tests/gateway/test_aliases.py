"""What strangers read in place of a private name. test_access.py looks for it on every route."""

import json

from modelyard.errors import BlockedError
from modelyard.schemas import events
from modelyard.schemas.artifact import Fidelity, Manifest
from modelyard.services.gateway.aliases import alias_of, as_strangers_see
from modelyard.stores.folder import FolderStore
from modelyard.stores.manifests import write_manifest
from modelyard.stores.opening import open_store
from tests import records
from tests.gateway.harness import HELLO, deployed_record, server_events
from tests.gateway.private_things import ID, REPO, SECRET, rated


def test_a_public_repo_and_what_was_typed_to_be_seen_keep_their_names():
    public = records.deployed(ID, model_repo=REPO).model_copy(update={"is_public": True})
    assert as_strangers_see(public) == public
    seen = as_strangers_see(records.deployed("mine", model_repo=REPO, model_name="Mine"))
    assert (seen.submission_id, seen.model_name, seen.model_repo) == ("mine", "Mine", "private")


def test_a_sweeps_member_keeps_its_values_and_loses_its_models():
    name = f"{SECRET} [top_k=5, base_model={REPO}, reward_repo=null]"
    record = records.deployed(ID, model_repo=REPO, model_name=name, sweep_id="sweep-1")
    told = f"{alias_of(record)} [top_k=5, base_model=private, reward_repo=null]"
    assert as_strangers_see(record).model_name == told


async def test_an_alias_stands_for_its_model_in_lists_chats_reveals_and_errors(site):
    await site.start_intake()
    server = await site.deploy(ID, model_repo=REPO, reply="Ahoy.")
    await site.deploy("org-model_v1", changes={"is_public": True})
    public, alias = (each["id"] for each in (await site.vera.get("/v1/models"))["data"])
    board = await site.vera.get("/leaderboard")
    repos = {name: row["model_repo"] for name, row in board.items()}
    assert repos == {"org-model_v1": "org/model", alias: "private"}
    for name in (alias, ID):  # whoever was told the id goes on using it
        assert (await site.vera.post(f"/models/{name}/chat", HELLO))["model_output"] == "Ahoy."
        assert (await site.vera.get(f"/v1/models/{name}"))["id"] == name

    battle = await site.vera.post("/battles", HELLO | {"models": [alias, public]})
    reveal = await site.vera.post(f"/battles/{battle['battle_id']}/vote", {"winner": "tie"})
    assert {reveal["model_a"], reveal["model_b"]} == {alias, public}
    assert SECRET not in json.dumps(reveal)

    server.latency = 60
    impatient = site.vera.at((await site.start_gateway(request_timeout_seconds=0.05))[0])
    chat = {"model": alias, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    errors = [await impatient.send("POST", "/v1/chat/completions", chat)]
    await site.alice.post(f"/models/{ID}/deactivate")
    errors += [await site.vera.send("POST", f"/models/{alias}/chat", HELLO)]
    errors += [await site.vera.send("POST", "/battles", HELLO | {"models": [alias, public]})]
    assert [(alias in each.text, SECRET in each.text) for each in errors] == [(True, False)] * 3
    assert (await site.vera.post(f"/feedback/{alias}", {"thumbs_up": True}))["thumbs_up"] == 1
    assert (await site.alice.get(f"/feedback/{ID}"))["thumbs_up"] == 1


async def test_a_retirement_and_a_pool_name_anothers_model_by_its_alias(site):
    await site.start_intake()
    await site.deploy(ID, model_repo=REPO, changes={"rating": rated(1100)})
    await site.deploy("his", developer_uid="bob", changes={"rating": rated(900)})
    state, reason = site.yard.state, f"Retired to make room for {ID}."
    await state.requests.ask(
        await state.records.get("his"), events.SubmissionDeactivate(reason=reason)
    )

    async def first_to_tell(path):
        async with site.bob.open("GET", path) as response:
            return await anext(it async for it in server_events(response) if "Retired" in str(it))

    told = [await site.bob.get(path) for path in ("/models/his", "/records", "/leaderboard")]
    streams = ("/models/his/watch", "/models/his/logs", "/events?after=0")
    told += [await first_to_tell(path) for path in streams]
    alias = alias_of(await state.records.get(ID))
    assert all(alias in text and SECRET not in text for text in map(json.dumps, told))
    assert (await site.admin.get("/models/his"))["status_reason"] == reason


async def test_a_shared_artifact_does_not_tell_what_another_called_its_base(site):
    artifact, state = records.ARTIFACT, site.yard.state
    made = {"digest": artifact.digest, "scheme": "w8a8", "model": records.FACTS, "files": {}}
    async with open_store(site.yard.settings, state.installation) as store:
        manifest = Manifest(**made, fidelity=Fidelity(), base_model=f"{REPO}@1")
        await write_manifest(store, artifact.key, manifest)
    for name, reused, own, told in (
        ("first", False, None, f"{REPO}@1"),
        ("earlier", True, None, None),
        ("later", True, "org/base@2", "org/base@2"),
    ):
        changes = {
            "artifact": artifact.model_copy(update={"reused": reused}),
            "adapter": events.AdapterUse(how="merged", why="", base_model=own),
        }
        record = deployed_record(name, records.ENDPOINT, changes=changes, developer_uid="bob")
        await state.records.create(record)
        found = await site.bob.get(f"/models/{name}/artifacts/{artifact.digest}")
        assert found.get("base_model") == told


async def test_a_chat_that_the_store_fails_does_not_name_the_operators_folder(site, monkeypatch):
    await site.deploy("hers")

    async def read(*_):
        raise BlockedError("store_unusable", f"The folder /srv/{SECRET} cannot be used.")

    monkeypatch.setattr(FolderStore, "read", read)
    answer = await site.vera.send("POST", "/models/hers/chat", HELLO)
    assert (answer.refusal, SECRET in answer.text) == ((503, "store_unusable"), False)

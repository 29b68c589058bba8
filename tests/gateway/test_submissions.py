import asyncio
import json

import pytest

from modelyard.services.gateway import quota
from tests.gateway.harness import HELLO, server_events
from tests.records import failure
from tests.waiting import eventually

NEW = {"model_repo": "org/new"}


@pytest.fixture
async def intake(site):
    return await site.start_intake()


async def test_a_developers_submission_is_theirs_and_keeps_only_what_they_set(site, intake):
    answer = await site.alice.post("/models/submit", NEW | {"generation_params": {"top_k": 5}})
    record = await site.alice.get(f"/models/{answer['submission_id']}")
    assert (record["developer_uid"], record["is_internal_developer"]) == ("alice", False)
    assert record["submission"]["generation_params"] == {"top_k": 5}
    assert [set(line) for line in record.pop("logs")] == [{"timestamp", "level", "entry"}]
    assert record == (await site.yard.state.records.get("org-new_v1")).as_json()
    assert await site.alice.get("/models/") == {"org-new_v1": "pending"}
    assert await site.admin.get("/models/") == {"org-new_v1": "pending"}


async def test_a_developer_cannot_submit_a_folder_of_the_server(site, intake, tmp_path):
    for folder in (str(tmp_path), f" {tmp_path}", "./model", "../model", "~", "~root/x", ".", ".."):
        for body in ({"model_repo": folder}, NEW | {"reward_repo": folder}):
            answer = await site.alice.send("POST", "/models/submit", body)
            assert answer.refusal == (403, "forbidden")
            assert "folder" in answer.message
    for disguised in (f"file://{tmp_path}", "org/../../etc", "https://huggingface.co/%2Fetc/x"):
        answer = await site.alice.send("POST", "/models/submit", {"model_repo": disguised})
        assert answer.status == 400
    claim = NEW | {"is_internal_developer": True}
    assert (await site.alice.send("POST", "/models/submit", claim)).status == 400
    assert await site.yard.subjects() == []
    record = await site.admin.post("/models/submit", {"model_repo": str(tmp_path)})
    assert record["is_internal_developer"]


async def test_a_developer_cannot_take_anothers_name_or_id(site, intake):
    await site.alice.post("/models/submit", NEW | {"submission_id": "hers"})
    for taken in ({"developer_uid": "alice"}, {"submission_id": "hers"}):
        answer = await site.bob.send("POST", "/models/submit", NEW | taken)
        assert answer.refusal == (403, "forbidden")
    assert await site.yard.subjects() == ["submission.created"]


async def test_a_bad_body_gets_every_mistake_named_and_never_its_token_back(site):
    body = {"modelrepo": "x", "generation_params": {"top_p": 2}, "hf_auth_token": "hf_se cret"}
    message = (await site.alice.send("POST", "/models/submit", body)).message
    for part in ("Did you mean model_repo?", "top_p", "hf_auth_token must be"):
        assert part in message
    assert "cret" not in message
    for data in (
        b"",
        b"[]",
        b'{"hf_auth_token": "hf_secret"',
        b"\xff\xff{",
        b"[" * 9999,
        b'"\\ud800"',
    ):
        answer = await site.alice.send("POST", "/models/submit", data=data)
        assert answer.refusal == (400, "bad_request")
        assert "secret" not in answer.text


async def test_a_body_as_windows_saves_it_works(site, intake):
    text = json.dumps(NEW | {"model_name": "Zoë"}, indent=2, ensure_ascii=False).replace(
        "\n", "\r\n"
    )
    for encoding in ("utf-8-sig", "utf-16"):
        answer = await site.alice.send("POST", "/models/submit", data=text.encode(encoding))
        assert answer.json["model_name"] == "Zoë"


async def test_what_is_no_route_or_too_large_is_refused_in_json(site):
    alice = site.alice.at((await site.start_gateway(max_body_bytes=1000))[0])
    assert (await alice.send("GET", "/nowhere")).refusal == (404, "not_found")
    assert (await alice.send("GET", "/console/..%2Froutes.py")).refusal == (404, "not_found")
    assert (await alice.send("GET", "/models/*.%3E")).refusal == (404, "not_found")
    assert (await alice.send("DELETE", "/models/x")).refusal == (405, "wrong_method")
    assert (await alice.send("HEAD", "/models/x/teardown")).status == 405
    large = NEW | {"model_name": "x" * 2000}
    assert (await alice.send("POST", "/models/submit", large)).refusal == (413, "too_large")
    packed = await alice.send("POST", "/models/submit", large, compress="gzip")
    assert packed.refusal == (413, "too_large")


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_an_owner_takes_a_model_through_its_life(site, intake, method):
    async def do(action):
        return await site.alice.send(method, f"/models/hers/{action}")

    await site.deploy("hers")
    stages = [run["name"] for run in (await do("evaluate")).json["stages"]]
    assert {"deploy_profiler", "score"} <= set(stages)
    assert (await do("redeploy")).refusal == (409, "rejected")
    assert (await do("deactivate")).json["status"] == "inactive"
    assert (await site.vera.send("POST", "/models/hers/chat", HELLO)).refusal == (
        409,
        "not_deployed",
    )
    assert (await do("redeploy")).json["generation"] == 2
    assert (await do("teardown")).json["stage"] == "teardown"


async def test_the_list_is_searched_and_paged_with_the_newest_first(site, intake):
    for name in ("Red", "Green", "Dark red"):
        await site.alice.post("/models/submit", NEW | {"model_name": name})
    page = await site.alice.get("/submissions?search=RED&limit=1&offset=1")
    assert (page["total"], [row["model_name"] for row in page["submissions"]]) == (2, ["Red"])
    assert (await site.alice.get("/submissions?status=failed"))["total"] == 0
    assert "status" in (await site.alice.send("GET", "/submissions?status=gone")).message


async def test_racing_on_two_replicas_does_not_pass_the_quota(site, intake):
    carol = await site.new_key("carol", live_models=3)
    callers = [carol, carol.at((await site.start_gateway())[0])] * 6
    answers = await asyncio.gather(*(each.send("POST", "/models/submit", NEW) for each in callers))
    assert sorted(answer.status for answer in answers) == [200] * 3 + [403] * 9
    assert len(await site.yard.events("submission.created")) == 3
    me = await carol.get("/me")
    assert (me["live_models"], me["most_live_models"]) == (3, 3)
    await site.alice.post("/models/submit", NEW)


async def test_redeploying_does_not_pass_the_quota_and_a_model_that_ends_frees_its_place(
    site, intake
):
    carol = await site.new_key("carol", live_models=1)
    for version in (1, 2, 3):
        await carol.post("/models/submit", NEW)
        await site.yard.state.records.commit(f"org-new_v{version}", failure("quantize"))
    paths = [f"/models/org-new_v{version}/redeploy" for version in (1, 2, 3)]
    answers = await asyncio.gather(*(carol.send("POST", path) for path in paths))
    assert sorted(answer.status for answer in answers) == [200, 403, 403]
    assert (await carol.send("POST", "/models/submit", NEW)).refusal == (403, "quota_reached")
    [winner] = [answer.json["submission_id"] for answer in answers if answer.status == 200]
    assert (await carol.send("POST", f"/models/{winner}/redeploy")).refusal == (409, "rejected")
    await carol.post(f"/models/{winner}/teardown")
    await carol.post("/models/submit", NEW)


async def test_a_request_that_is_still_queued_counts_though_its_gateway_has_gone(site, monkeypatch):
    carol = await site.new_key("carol", live_models=1)
    url, replica = await site.start_gateway()
    first = asyncio.create_task(carol.at(url).send("POST", "/models/submit", NEW))
    await eventually(site.yard.subjects)
    await replica.stop()
    await asyncio.gather(first, return_exceptions=True)
    assert (await carol.send("POST", "/models/submit", NEW)).refusal == (403, "quota_reached")
    await site.start_intake()
    await site.yard.until("org-new_v1", lambda record: True)
    monkeypatch.setattr(quota, "_ABANDONED_AFTER", quota.timedelta(0))
    assert (await carol.send("POST", "/models/submit", NEW)).refusal == (403, "quota_reached")


async def test_events_resume_on_another_replica_with_no_gap_and_none_of_anothers(site, intake):
    async with site.alice.open("GET", "/events") as response:
        await site.bob.post("/models/submit", {"model_repo": "org/his"})
        await site.alice.post("/models/submit", NEW)
        first = await anext(server_events(response))
    assert (first["event"], first["data"]["submission_id"]) == ("submission.created", "org-new_v1")
    await site.bob.post("/models/org-his_v1/teardown")
    await site.yard.publish("submission.teardown", b"not JSON")
    await site.alice.post("/models/org-new_v1/teardown")
    elsewhere = site.alice.at((await site.start_gateway())[0])
    async with elsewhere.open("GET", "/events", headers={"Last-Event-ID": first["id"]}) as response:
        second = await anext(server_events(response))
    assert (second["event"], second["data"]["submission_id"]) == (
        "submission.teardown",
        "org-new_v1",
    )
    async with site.admin.open("GET", "/events?after=0") as response:
        assert (await anext(server_events(response)))["data"]["model_repo"] == "org/his"
    wrong = await site.alice.send("GET", "/events", headers={"Last-Event-ID": "x"})
    assert wrong.refusal == (400, "bad_request")


async def test_watching_gives_the_record_and_the_log_as_they_change(site, intake):
    await site.alice.post("/models/submit", NEW)
    seen = set()
    async with site.alice.open("GET", "/models/org-new_v1/watch") as response:
        async for event in server_events(response):
            seen.add(event["data"].get("status") or event["data"]["level"])
            if seen == {"pending", "INFO"}:
                await site.yard.state.records.commit("org-new_v1", failure("quantize"))
            if len(seen) == 4:
                break
        await site.replica.stop()  # an open stream does not hold it up
    assert seen == {"pending", "INFO", "failed", "ERROR"}

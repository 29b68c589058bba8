"""What the gateway shows of shared services, of their sleep and of their cost."""

import asyncio
import json

from modelyard.schemas import events
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.schemas.service import ServiceId
from modelyard.services.gateway import routing
from modelyard.state.services import Server
from tests import records
from tests.gateway.harness import HELLO, server_events, shared_record

ADDRESS = "http://127.0.0.1:7"


async def test_no_answer_names_another_developers_model_or_the_shared_server(site):
    await site.start_intake()
    state = site.yard.state
    await state.records.create(shared_record("secret", developer_uid="bob"))
    await state.records.create(shared_record("own", developer_uid="alice"))
    service = shared_record("hers", ("secret", "own")).service
    await state.records.create(records.pending("hers", developer_uid="alice"))
    for change in (
        records.quantized(),
        events.ServiceReady(
            generation=1, endpoint=records.ENDPOINT, address=ADDRESS, service=service
        ),
        records.checked().model_copy(update={"evaluations": ("profile",)}),
        events.ProfilerReady(generation=1, endpoint=records.ENDPOINT, profile_of="secret"),
    ):
        await state.records.commit("hers", change)
    ledger = (await state.records.get("hers")).ledger
    assert (ledger.address, ledger.profile_of) == (ADDRESS, "secret")

    async def streamed(caller, path, last):
        async with caller.open("GET", path) as response:
            seen = []
            async for event in server_events(response):
                seen.append(event)
                if last in json.dumps(event):
                    break
        return seen

    all_events = "/events?after=0&submission_id=hers"
    with_the_service = [
        await site.alice.get("/models/hers"),
        await site.alice.get("/records?search=hers"),
        await streamed(site.alice, "/models/hers/watch", "shared_with"),
        await streamed(site.alice, all_events, "profiler.ready"),
        await site.alice.post("/models/hers/evaluate?stage=score"),
    ]
    others = [
        await site.alice.get("/submissions"),
        await streamed(site.alice, "/models/hers/logs", "No profiling replica"),
        await site.alice.post("/models/hers/teardown"),
    ]
    assert all('"shared_with": ["own"]' in json.dumps(each) for each in with_the_service)
    for hidden in ("secret", ADDRESS):
        assert hidden not in json.dumps([with_the_service, others])

    for_the_admin = json.dumps(await streamed(site.admin, all_events, "profiler.ready"))
    for shown in ('["secret", "own"]', '"profile_of": "secret"', ADDRESS):
        assert shown in for_the_admin


async def test_a_developer_gets_their_own_cost_and_an_admin_everyones(site):
    for name, developer, seconds in [("a", "alice", 1.5), ("b", "alice", 2), ("c", "bob", 9)]:
        cost = {"device_seconds": seconds}
        await site.yard.state.records.create(
            shared_record(name, developer_uid=developer, changes=cost)
        )
    alice = {"developer_uid": "alice", "submissions": 2, "device_seconds": 3.5}
    bob = {"developer_uid": "bob", "submissions": 1, "device_seconds": 9}
    assert await site.alice.get("/costs") == {"developers": [alice]}
    assert await site.admin.get("/costs") == {"developers": [bob, alice]}
    callers = site.alice, site.admin, site.vera
    assert [(await each.get("/me"))["device_seconds"] for each in callers] == [3.5, 12.5, None]
    rows = (await site.alice.get("/submissions"))["submissions"]
    assert [row["device_seconds"] for row in rows] == [2, 1.5]


async def test_a_request_may_wait_for_a_wake_beyond_its_own_deadline(site, monkeypatch):
    state = site.yard.state
    server = await site.deploy("awake")
    record = with_ledger(shared_record("m", asleep=True), address=server.endpoint)
    server.name, service = "m", ServiceId.of(record)
    await state.records.create(record)
    await state.services.join(service, "m")
    monkeypatch.setattr(routing, "_PATIENCE_SECONDS", 0)
    patient, _ = await site.start_gateway(request_timeout_seconds=1)
    hasty, _ = await site.start_gateway(wake_timeout_seconds=1.5)

    waiting = asyncio.create_task(site.vera.at(patient).send("POST", "/models/m/chat", HELLO))
    await site.yard.until("m", lambda record: record.stage == "wake")
    late = await site.vera.at(hasty).send("POST", "/models/m/chat", HELLO)
    assert late.refusal == (503, "still_asleep")
    assert not waiting.done()
    ready = Server(address=server.endpoint, facts=None, gpu_counts=None)
    await state.services.note_ready(service, ready)
    assert (await waiting).json["model_output"] == "Good morning."

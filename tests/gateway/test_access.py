import asyncio
import json
import re
from datetime import timedelta

import aiohttp
import pytest
from openapi_spec_validator import validate

from modelyard.schemas.stages import now
from modelyard.schemas.submission import MODEL_FIELDS
from modelyard.schemas.upload import hash_piece
from modelyard.services.gateway.routes import ROUTES
from modelyard.services.gateway.routing import application
from modelyard.services.gateway.service import open_gateway
from tests.gateway.harness import ADMIN, HELLO, Answer, server_events
from tests.gateway.private_things import EXAMPLES, OFFER, SECRET, private_things, stored
from tests.waiting import eventually

PUBLIC = {"GET /", "GET /console/{file}", "GET /openapi.json", "POST /sign-in"}
# What any key may do, and what a developer's may. A route in neither must refuse both.
FOR_VOTERS = {
    "GET /me",
    "GET /leaderboard",
    "GET /board",
    "GET /contenders",
    "POST /sessions",
    "POST /sign-out",
    "GET /v1/models",
    "GET /v1/models/{submission_id}",
    "POST /v1/models/{submission_id}:predict",
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "POST /tokenize",
    "POST /detokenize",
    "POST /models/{submission_id}/chat",
    "POST /models/{submission_id}/reply",
    "POST /battles",
    "GET /feedback/{submission_id}",
    "POST /feedback/{submission_id}",
}
FOR_DEVELOPERS = FOR_VOTERS | {
    "POST /models/submit",
    "POST /sweeps",
    "GET /costs",
    "GET /models/",
    "GET /submissions",
    "GET /records",
    "POST /uploads",
    "POST /calibration-data",
    "GET /events",
    "GET /comparisons",
}
BODIES = {
    "/uploads": {"files": {"own.bin": {"size": 1, "pieces": [hash_piece(b"x")]}}},
    "/calibration-data": {"texts": ["Hi"]},
    "/models/submit": {"model_repo": "org/new"},
    "/sweeps": {"model_repo": "org/swept", "sweep": {"top_k": [1]}},
    "/models/{submission_id}/pin": {},
    "/v1/models/{submission_id}:predict": {"instances": ["Hi"]},
    "/v1/chat/completions": {"model": "MODEL", "messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"model": "MODEL", "prompt": "Hi"},
    "/tokenize": {"model": "MODEL", "prompt": "Hi"},
    "/detokenize": {"model": "MODEL", "tokens": [7]},
    "/battles/{battle_id}/vote": {"winner": "tie"},
    "/feedback/{submission_id}": {"thumbs_up": True},
    "/comparisons": {"submission_ids": ["MODEL"]},
    "/comparisons/{comparison_id}/votes": {"ballot_id": "any", "choice": "tie"},
    "/sign-in": {"ticket": "made-up"},
}
FOR_ADMINS = {
    "POST /models/{submission_id}/pin",
    "GET /votes",
    "POST /votes/forget",
    "GET /keys",
    "POST /keys/create",
    "POST /keys/revoke",
    "POST /keys/link",
}


async def real_routes(yard):
    async with open_gateway(yard.settings, yard.state) as gateway:
        router = application(gateway, ROUTES).router
        return [f"{route.method} {route.resource.canonical}" for route in router.routes()]


@pytest.fixture
async def hers(site):
    return await private_things(site)


async def walk(caller, names, *, queries=False):
    """Each route's answer. `names` fill its path and, with `queries`, the fields of its query."""
    answers = {}
    for route in ROUTES:
        fields = route.hints["query"].model_fields if queries and "query" in route.hints else {}
        query = {name: names[name] for name in fields if name in names}
        for method in route.methods.split() if query or not queries else ():
            body = json.dumps(BODIES.get(route.path, HELLO) if method == "POST" else None)
            body = json.loads(body.replace("MODEL", names["submission_id"]))
            path = route.path.format(**names)
            async with caller.open(method, path, body, params=query) as response:
                is_endless = response.content_type == "text/event-stream"
                text = "" if is_endless else await response.text()
            answers[f"{method} {route.path}"] = Answer(response.status, response.headers, text)
    return answers


async def walk_as_a_stranger(site, caller, hers):
    """The status of each route, which has told nothing of alice's, and changed nothing."""
    before = await stored(site)
    answers = await walk(caller, hers.names)
    more = [
        await walk(caller, hers.names | {"submission_id": hers.aliases[0]}),
        await walk(caller, hers.names, queries=True),
    ]
    for route, answer in (pair for each in (answers, *more) for pair in each.items()):
        assert not hers.found_in(f"{answer.headers} {answer.text}"), (route, answer.text)
        assert answer.status == 200 or (answer.status < 500 and answer.json["error"]), route
    assert all(more[0][route].status == 200 for route in FOR_VOTERS if answers[route].status == 200)
    assert (await stored(site)).items() >= before.items()
    assert await site.yard.events("battle.voted") == []
    return {route: answer.status for route, answer in answers.items()}


def expected(statuses, allowed, refusal):
    assert allowed | PUBLIC <= set(statuses)
    usual = {route: 200 if route in allowed | PUBLIC else refusal for route in statuses}
    return usual | {"POST /sign-in": 401}


async def test_every_route_refuses_no_key_an_unknown_an_expired_and_a_revoked_one(site, hers):
    expired = await site.new_key("old", "admin", expires=now() - timedelta(seconds=1))
    await site.keys.revoke("alice")
    for caller in (site.nobody, site.caller("myk_guess"), expired, site.alice):
        statuses = await walk_as_a_stranger(site, caller, hers)
        assert statuses == expected(statuses, set(), 401)
    assert set(statuses) == set(await real_routes(site.yard))
    assert await site.yard.events("submission.created") == []


async def test_every_route_keeps_another_developer_off_her_things(site, hers):
    statuses = await walk_as_a_stranger(site, site.bob, hers)
    assert statuses == expected(statuses, FOR_DEVELOPERS, 403)
    assert all(name.startswith("org-") for name in await site.bob.get("/models/"))
    assert (await site.bob.get(f"/submissions?search={SECRET}"))["total"] == 0
    assert await site.bob.get(f"/records?search={SECRET}") == {"total": 0, "records": []}
    assert (await site.bob.send("GET", "/events?submission_id=hers")).refusal == (403, "forbidden")


async def test_a_voter_only_chats_and_votes_even_under_a_developers_name(site, hers):
    statuses = await walk_as_a_stranger(site, site.vera, hers)
    assert statuses == expected(statuses, FOR_VOTERS, 403)
    namesake = await site.new_key("alice", "voter")
    assert (await namesake.send("GET", "/models/hers")).refusal == (403, "forbidden")
    for path in ("/feedback/hers", "/leaderboard", "/v1/models"):
        assert not hers.found_in((await namesake.send("GET", path)).text)


@pytest.mark.parametrize("role", ["alice", "admin"])
async def test_she_and_an_admin_are_let_into_every_route_and_read_the_names(site, hers, role):
    answers = await walk(getattr(site, role), hers.names)
    refused = {route for route, answer in answers.items() if answer.status == 403}
    assert refused == (FOR_ADMINS if role == "alice" else {"POST /battles/{battle_id}/vote"})
    for path in ("/leaderboard", "/models/{submission_id}", "/feedback/{submission_id}"):
        assert SECRET in answers[f"GET {path}"].text


async def test_no_field_of_a_body_reaches_her_things_or_the_operators(site, hers):
    await site.deploy("his", developer_uid="bob")
    before, model = await stored(site), {"model_repo": "org/model", "scheme": "w4a16"}
    for field, value, code in (
        ("model_repo", f"upload:mine@{hers.names['upload_id']}", "forbidden"),
        ("calibration_data", hers.calibration_data, "no_calibration_data"),
        ("submission_id", hers.aliases[0], "bad_submission"),
        ("submission_id", "hers", "forbidden"),
        ("developer_uid", "alice", "forbidden"),
        ("resubmits", "hers", "bad_request"),
        *((field, "/srv/models", "forbidden") for field in MODEL_FIELDS),
    ):
        answer = await site.bob.send("POST", "/models/submit", model | {field: value})
        assert answer.refusal[1] == code, field
        answer = await site.bob.send("POST", "/sweeps", model | {"sweep": {field: [value]}})
        assert answer.status in (400, 403), field
    for judge in ("/srv/models", f"{site.url}/v1"):
        body = {"submission_ids": ["his"], "judge": {"name": judge}}
        assert (await site.bob.send("POST", "/comparisons", body)).refusal == (403, "forbidden")
    assert (await site.bob.post("/uploads", OFFER))["missing"], "her bytes are not his"
    his = await site.bob.post("/comparisons", {"submission_ids": ["his"], "examples": EXAMPLES})
    assert his["data_id"] != (await site.alice.get("/comparisons"))["comparisons"][0]["data_id"]
    assert (await stored(site)).items() >= before.items()
    assert await site.yard.events("submission.created") == []


async def test_the_openapi_document_is_valid_and_has_every_route(site):
    document = await site.nobody.get("/openapi.json")
    validate(document)
    described = {
        f"{m.upper()} {path}": o for path, ms in document["paths"].items() for m, o in ms.items()
    }
    assert set(described) == set(await real_routes(site.yard))
    assert {route for route, operation in described.items() if not operation["security"]} == PUBLIC
    assert all(operation["summary"] for operation in described.values())
    assert "ledger" not in document["components"]["schemas"]["RecordWithLog"]["properties"]


async def test_a_key_works_at_once_in_either_header_and_is_stored_only_as_a_hash(site, tmp_path):
    carol = await site.new_key("carol")
    assert (await site.nobody.get("/me", headers={"developer_key": carol.key}))["name"] == "carol"
    assert (await site.nobody.get("/me", headers={"Authorization": f"bearer {ADMIN}"}))[
        "role"
    ] == "admin"
    stored = b"".join(
        path.read_bytes() for path in (tmp_path / "nats").rglob("*") if path.is_file()
    )
    assert b"carol" in stored
    assert carol.key.encode() not in stored
    assert ADMIN.encode() not in stored


async def test_a_key_in_a_malformed_header_reaches_no_log(site, caplog):
    reader, writer = await asyncio.open_connection(*site.url.removeprefix("http://").split(":"))
    request = "GET /me HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {}\r\n\r\n"
    writer.write(request.format(site.alice.key).encode())
    await reader.readuntil(b"}")
    writer.write(request.format(site.alice.key + "\r").encode())
    assert b" 400 " in await reader.readline()
    writer.close()
    assert site.alice.key not in caplog.text


async def test_a_revocation_ends_the_keys_open_requests_on_every_replica(site):
    server = await site.deploy("hers")
    server.latency = 60
    elsewhere = site.alice.at((await site.start_gateway())[0])
    chat = asyncio.create_task(elsewhere.send("POST", "/models/hers/chat", HELLO))
    async with site.alice.open("GET", "/models/hers/watch") as stream:
        await eventually(lambda: server.in_flight)
        await site.keys.revoke("alice")
        with pytest.raises(aiohttp.ClientError):
            [event async for event in server_events(stream)]
    with pytest.raises(aiohttp.ClientError):
        await chat
    await eventually(lambda: not server.in_flight)
    assert "revoked" in (await elsewhere.send("POST", "/models/hers/chat", HELLO)).message


async def test_a_sign_in_link_works_once_and_gives_a_key_that_can_be_revoked(site):
    link = await site.keys.sign_in_link(site.url)
    body = {"ticket": re.fullmatch(rf"{site.url}/#/sign-in/(\w+)", link)[1]}
    answers = await asyncio.gather(*(site.nobody.send("POST", "/sign-in", body) for _ in range(5)))
    assert sorted(answer.status for answer in answers) == [200, 401, 401, 401, 401]
    operator = site.caller(next(answer.json["key"] for answer in answers if answer.status == 200))
    assert (await operator.get("/me"))["role"] == "admin"
    assert (await site.caller(body["ticket"]).send("GET", "/me")).status == 401
    await site.keys.revoke("operator")
    assert (await operator.send("GET", "/me")).status == 401


async def test_a_key_over_its_rate_is_told_to_wait_and_slows_no_other(site):
    url, _ = await site.start_gateway(requests_per_minute=3)
    answers = [await site.alice.at(url).send("GET", "/me") for _ in range(4)]
    assert [answer.status for answer in answers] == [200, 200, 200, 429]
    assert (answers[-1].headers["Retry-After"], answers[-1].refusal[1]) == ("1", "rate_limited")
    await site.bob.at(url).get("/me")
    for _ in range(4):
        await site.admin.at(url).get("/me")


async def test_a_key_may_keep_only_so_many_requests_open(site):
    alice = site.alice.at((await site.start_gateway(open_requests_per_key=2))[0])
    async with alice.open("GET", "/events"), alice.open("GET", "/events"):
        assert (await alice.send("GET", "/me")).refusal == (429, "rate_limited")

    async def is_served():
        return (await alice.send("GET", "/me")).status == 200

    await eventually(is_served)

import asyncio
import contextlib
import errno
import json
import resource
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from modelyard.arena.leaderboard import Row, leaderboard
from modelyard.errors import BlockedError
from modelyard.services.gateway import index as indexing
from modelyard.services.gateway import long_json
from modelyard.services.gateway.aliases import Aliases, Viewer
from modelyard.services.gateway.catalog import Catalog
from modelyard.services.gateway.index import Index
from modelyard.services.gateway.standings import Selection, Standings
from modelyard.system.tasks import for_each, stop, together
from tests.arena.standing import rating
from tests.gateway.harness import HELLO, deployed_record
from tests.records import ENDPOINT, deployed, pending
from tests.waiting import eventually

USUAL = deployed_record("usual", ENDPOINT, developer_uid="alice")
ADMIN = Viewer(sees_all=True, developer=None)


@pytest.fixture
async def index():
    async with contextlib.aclosing(Index()) as index:
        index.define("CREATE TABLE things (key TEXT PRIMARY KEY, value)")
        yield index


def things(db):
    return dict(db.execute("SELECT key, value FROM things"))


@contextlib.contextmanager
def no_file_may_pass(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_query_sees_all_that_was_put_before_it_and_nothing_put_meanwhile(index):
    begun, go_on = threading.Event(), threading.Event()

    def slowly(db):
        begun.set()
        go_on.wait()
        return things(db)

    for key, value in ("a1", "b2", "a3"):
        index.put("things", key, {"value": value})
    query = asyncio.create_task(index.read(slowly))
    await eventually(begun.is_set)
    index.put("things", "b", None)
    go_on.set()
    assert (await query, await index.read(things)) == ({"a": "3", "b": "2"}, {"a": "3"})


async def test_a_long_query_holds_up_no_mirror(index):
    go_on = threading.Event()
    query = asyncio.create_task(index.read(lambda _: go_on.wait(30)))
    await asyncio.sleep(0)
    for number in range(1000):
        index.put("things", str(number), {"value": number})
        await index.write_if_due()
    go_on.set()
    assert await query
    assert len(await index.read(things)) == 1000


async def test_a_caller_who_leaves_loses_no_change(index):
    index.put("things", "a", {"value": "old"})
    index.put("things", "b", {"value": "kept"})
    query = asyncio.create_task(index.read(things))
    await asyncio.sleep(0)
    index.put("things", "a", {"value": "new"})
    await stop([query])
    assert await index.read(things) == {"a": "new", "b": "kept"}


@pytest.mark.parametrize("room", [0, 3_000_000])
async def test_a_full_disk_refuses_queries_and_loses_nothing(index, room):
    expected = {str(number): f"{number:2000}" for number in range(4000)}
    with capture_logs() as logs, no_file_may_pass(room):
        for key, value in expected.items():
            index.put("things", key, {"value": value})
            await index.write_if_due()
        with pytest.raises(BlockedError, match="make room in TMPDIR"):
            await index.read(things)
    assert 0 < len(logs) < 6
    assert await index.read(things) == expected


IN_GROUPS = [pending(ranking_group=group).submission for group in ("single", "Zoo", "alpha")]
RATINGS = st.builds(
    rating, st.sampled_from([-5, 0, 990, 1000]), st.integers(1, 3), st.sampled_from([None, *"pq"])
)
MODELS = st.fixed_dictionaries(
    {
        "submission_id": st.text("aB1-", min_size=1, max_size=2),
        "rating": st.none() | RATINGS,
        "submission": st.sampled_from(IN_GROUPS),
        "status": st.sampled_from(["deployed", "torndown"]),
    }
)
SELECTIONS = st.builds(
    Selection,
    ranking_group=st.sampled_from([None, "single"]),
    status=st.sampled_from([None, "deployed"]),
    limit=st.sampled_from([None, 1, 4]),
)


@given(st.lists(MODELS, max_size=12), SELECTIONS)
def test_the_gateway_ranks_as_the_command_line_does(changes, selection):
    records = [USUAL.model_copy(update=change) for change in changes]

    async def served():
        async with contextlib.aclosing(Index()) as index:
            index.define("CREATE TABLE thumbs (submission_id, up)")
            Aliases(index)
            standings = Standings(index)
            for record in records:
                standings.note(record.submission_id, record)
            return json.loads((await standings.as_json(selection, ADMIN)).response().body)

    expected = leaderboard(
        record
        for record in {record.submission_id: record for record in records}.values()
        if selection.status in (None, record.status)
        and selection.ranking_group in (None, record.ranking_group)
    )
    assert [Row(**row) for row in asyncio.run(served()).values()] == expected[: selection.limit]


async def test_a_leaderboard_is_shared_until_the_next_change(index):
    index.define("CREATE TABLE thumbs (submission_id, up)")
    standings = Standings(index)
    first, second = await together(standings.as_json(Selection(), ADMIN) for _ in range(2))
    standings.note("usual", USUAL)
    assert first is second is not await standings.as_json(Selection(), ADMIN)


async def test_a_past_is_written_as_it_is_read(yard, index):
    records = (USUAL.model_copy(update={"submission_id": f"m{number}"}) for number in range(600))
    await for_each(records, yard.state.records.create, 50)
    await Catalog(yard.state, index).mirror.catch_up()
    assert index.changes >= 600 > len(index._unwritten)


async def test_a_full_disk_stops_only_lists_and_thumbs(site, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await site.start_intake()
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(indexing, "_apply", full)
        name = (await site.alice.post("/models/submit", {"model_repo": "org/a"}))["submission_id"]
        assert (await site.alice.get("/me"))["live_models"] == 1
        await site.alice.post(f"/models/{name}/teardown")
        thumb = await site.vera.send("POST", f"/feedback/{name}", HELLO | {"thumbs_up": True})
        board = await site.vera.send("GET", "/leaderboard")
        assert thumb.refusal == board.refusal == (503, "no_temporary_space")
    assert (await site.alice.get("/leaderboard"))[name]["thumbs_up"] == 0


async def test_lists_too_long_for_memory_come_whole(site, monkeypatch):
    monkeypatch.setattr(long_json, "_MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(indexing, "_CACHE_KIB", 16)
    names = [f"model-{number:03}" for number in range(600)]
    records = (USUAL.model_copy(update={"submission_id": n, "status": "inactive"}) for n in names)
    await for_each(records, site.yard.state.records.create, 50)
    alice = site.alice.at((await site.start_gateway())[0])
    assert await alice.get("/models/") == dict.fromkeys(names, "inactive")
    for _ in range(2):
        answer = await alice.send("GET", "/leaderboard")
        assert (list(answer.json), answer.headers["Content-Type"]) == (names, "application/json")
    page = await alice.get("/submissions?offset=599")
    assert (page["total"], page["submissions"][0]["submission_id"]) == (600, names[0])


async def test_a_search_is_plain_text_and_a_page_may_lie_past_the_end(site):
    await site.yard.state.records.create(
        deployed("a", model_name="Été 100%", developer_uid="alice")
    )
    await site.yard.state.records.create(deployed("b", developer_uid="alice"))
    for search, total in {"éTÉ": 1, "%": 1, "_": 0, "' OR 1 --": 0, "\0": 0}.items():
        page = await site.alice.get("/submissions", params={"search": search})
        assert page["total"] == total, search
    assert await site.alice.get(f"/submissions?offset={10**30}") == {"total": 2, "submissions": []}
    assert len(await site.alice.get(f"/leaderboard?limit={10**30}")) == 2

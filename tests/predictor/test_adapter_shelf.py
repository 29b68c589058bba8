import asyncio
import contextlib
import json
import shutil
import threading

import pytest

from modelyard.services.predictor.adapters.files import CONFIG, AdapterFiles
from modelyard.services.predictor.protocol import RequestError
from tests.predictor.harness import Stepper, edit_json, start
from tests.tiny_models import build_adapter

ROUTE = "/v1/completions"
EIGHT = [f"a{number}" for number in range(8)]


@pytest.fixture
def stepper(llama, tmp_path):
    """Has room for eight of its nine adapters."""
    for seed, name in enumerate([*EIGHT, "ninth"]):
        build_adapter(tmp_path / name, llama, seed=seed)
    return Stepper(llama, adapters=tmp_path, max_lora_rank=4, max_queued_requests=8)


@pytest.fixture
def shelf(stepper):
    return stepper.engine.adapters


@pytest.fixture
def reading(monkeypatch):
    """Lists the adapters that are read, and holds each until `may_end` is set."""
    read, begun, may_end = AdapterFiles.read_into, [], threading.Event()

    def held(files, sites):
        begun.append(files)
        assert may_end.wait(60)
        read(files, sites)

    monkeypatch.setattr(AdapterFiles, "read_into", held)
    yield begun, may_end
    may_end.set()


async def touch(shelf, name):
    async with shelf.use(name) as adapter:
        return adapter


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def test_many_callers_cause_one_load_which_outlives_the_first_and_stops_no_step(
    stepper, shelf, reading
):
    begun, may_end = reading
    first = asyncio.create_task(touch(shelf, "a0"))
    await until(lambda: begun)
    others = [asyncio.create_task(touch(shelf, "a0")) for _ in range(7)]
    await until(lambda: shelf.waiting == 8)
    with pytest.raises(RequestError, match="queue of 8 requests is full"):
        await touch(shelf, "a1")
    first.cancel()
    call = stepper.submit("Hi")
    stepper.engine.step()
    assert call.deltas
    may_end.set()
    assert len(set(await asyncio.gather(*others))) == len(begun) == 1


async def test_the_least_recently_used_adapter_makes_room_and_leaves_no_prefix(stepper, shelf):
    for name in [*EIGHT, "a0"]:
        stepper.complete([5, 6, 7], adapter=await touch(shelf, name), max_tokens=1)
    call = stepper.complete([5, 6, 7], adapter=await touch(shelf, "ninth"), max_tokens=1)
    assert set(await shelf.sweep()) == {*EIGHT, "ninth"} - {"a1"}
    assert call.jobs[0].reused == 0


async def test_an_adapter_in_use_stays_and_a_new_one_waits_but_is_not_starved(stepper, shelf):
    async with contextlib.AsyncExitStack() as uses:
        for name in EIGHT[1:]:
            await uses.enter_async_context(shelf.use(name))
        call = stepper.submit("Hi", await touch(shelf, "a0"))
        stepper.engine.step()
        ninth = asyncio.create_task(touch(shelf, "ninth"))
        await until(lambda: shelf._is_full)
        later = asyncio.create_task(touch(shelf, "a1"))
        await until(lambda: shelf.waiting == 2)
        assert await shelf.sweep() == [*EIGHT[1:], "a0"]
        stepper.engine.cancel(call.jobs)
        stepper.engine.step()
        await asyncio.gather(ninth, later)
        assert await shelf.sweep() == [*EIGHT[1:], "ninth"]


async def test_an_adapter_whose_folder_has_gone_is_freed_after_its_last_request(shelf, tmp_path):
    async with shelf.use("a0") as gone:
        shutil.rmtree(tmp_path / "a0")
        assert await touch(shelf, "a0") is None
        assert await shelf.sweep() == []
        assert (await touch(shelf, "a1")).offset != gone.offset
    await shelf.sweep()
    assert (await touch(shelf, "a2")).offset == gone.offset


async def test_an_adapter_that_fails_while_it_is_read_keeps_no_room(shelf, llama, tmp_path):
    build_adapter(tmp_path / "nan", llama, strength=float("nan"))
    with pytest.raises(RequestError, match="holds NaN"):
        await touch(shelf, "nan")
    assert await shelf.sweep() == []
    assert (await touch(shelf, "a0")).offset == 0


def test_a_server_answers_each_name_with_its_own_weights_or_not_at_all(llama, tmp_path):
    folder = tmp_path / "not there yet"
    one, two = (build_adapter(tmp_path / f"lora{n}", llama, seed=n) for n in (1, 2))
    body = {"prompt": "Hi", "temperature": 0, "ignore_eos": True}

    def text(name):
        reply = predictor.complete(model=name, **body)
        assert reply["model"] == name
        return reply["choices"][0]["text"]

    def refusal(name):
        status, reply = predictor.call(ROUTE, body | {"model": name})
        assert (status, reply["error"]["param"]) == (404, "model")
        return reply["error"]["message"]

    def listed():
        return [(each["id"], each["parent"]) for each in predictor.call("/v1/models")[1]["data"]]

    with start(llama, "--adapters", str(folder), "--max-lora-rank", "4") as predictor:
        assert predictor.ready()
        assert "no adapter of that name" in refusal("one")
        shutil.copytree(one, folder / "one")
        (folder / "two").symlink_to(two)
        texts = {name: text(name) for name in ("tiny", "one", "two")}
        assert len(set(texts.values())) == 3
        assert listed() == [("tiny", None), ("one", "tiny"), ("two", "tiny")]

        with predictor.open(ROUTE, body | {"model": "two", "stream": True}) as response:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        assert {event["model"] for event in events} == {"two"}
        assert "".join(event["choices"][0]["text"] for event in events) == texts["two"]

        for name in ("../lora1", str(one), "one/", ".", "..", "one\0", "x" * 5000):
            assert "does not exist" in refusal(name)

        (folder / "two").unlink()
        (folder / "two").symlink_to(one)
        assert text("two") == texts["one"]
        edit_json(folder / "one" / CONFIG, use_dora=True)
        assert "use_dora" in refusal("one")
        (folder / "two").unlink()
        assert "does not exist" in refusal("two")
        assert listed() == [("tiny", None)]
        assert text("tiny") == texts["tiny"]

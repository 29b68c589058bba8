"""What every serving back end does about sleep and adapters, with a real engine behind it.

A subclass gives the fixtures `store`, `deploying` and `deleting`, the last two being back ends.
"""

import json
from dataclasses import replace
from functools import partial

import aiohttp
import pytest

from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas.service import ServiceId
from modelyard.schemas.sharing import Shape
from modelyard.serving import ServiceSpec
from modelyard.stores.integrity import DamagedArtifactError
from tests.artifacts import finish
from tests.records import ARTIFACT, FACTS
from tests.tiny_models import build_adapter

SHARED = ServiceId(Shape.needed(ARTIFACT.key, 128, 4).key, 2)


async def stored(store, key, folder):
    await finish(store, key, {file.name: file.read_bytes() for file in folder.iterdir()})
    return ARTIFACT.model_copy(update={"key": key, "uri": store.uri(key)})


async def stored_adapter(store, scratch, base, key, seed, *, made_for=ARTIFACT.digest, rank=4):
    file = build_adapter(scratch / key, base, seed=seed, rank=rank) / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": made_for})
    )
    return await stored(store, key, file.parent)


async def answer(endpoint, name):
    """The greedy text under this name, or else the status."""
    body = {"model": name, "prompt": "Hello", "temperature": 0, "ignore_eos": True}
    async with aiohttp.request("POST", f"{endpoint}/v1/completions", json=body) as response:
        return (await response.json())["choices"][0]["text"] if response.ok else response.status


class SleepAndAdapters:
    @pytest.fixture
    async def spec(self, store, tiny_llama):
        return ServiceSpec(SHARED, await stored(store, ARTIFACT.key, tiny_llama), FACTS, 128, 16)

    @pytest.fixture
    def adapter(self, store, tmp_path, tiny_llama):
        return partial(stored_adapter, store, tmp_path / "adapters", tiny_llama)

    async def until_nothing_is_left_of(self, key):
        raise NotImplementedError

    async def test_adapters_answer_as_themselves_through_a_sleep_until_they_are_deleted(
        self, deploying, deleting, store, spec, adapter
    ):
        async def listed():
            (found,) = await deploying.services()
            return found.id, found.alive, found.asleep, found.devices

        one, two = await adapter("one-0", 1), await adapter("two-0", 2)
        await deploying.apply(spec)
        endpoint = (await deploying.wait_ready(spec)).endpoint
        for each in (one, two, one):
            await deploying.attach(SHARED, endpoint, each)
        names = (spec.served_name, one.key, two.key)
        texts = [await answer(endpoint, name) for name in names]
        assert (len(set(texts)), set(map(type, texts))) == (3, {str})
        assert await answer(endpoint, "nobody-0") == 404
        with pytest.raises(PermanentError, match=r"refused the adapter: .*32.*merge"):
            await deploying.attach(SHARED, endpoint, await adapter("wide-0", 3, rank=32))
        with pytest.raises(DamagedArtifactError, match="lost-0"):
            await deploying.attach(SHARED, endpoint, one.model_copy(update={"key": "lost-0"}))

        await deploying.sleep(replace(SHARED, generation=1))
        assert await listed() == (SHARED, True, False, 1)
        for _ in range(2):
            await deploying.sleep(SHARED)
            assert await listed() == (SHARED, False, True, 0)
        with pytest.raises(TemporaryError, match="did not load the adapter"):
            await deploying.attach(SHARED, endpoint, one)

        await deploying.apply(spec)
        endpoint = (await deploying.wait_ready(spec)).endpoint
        assert [await answer(endpoint, name) for name in names] == texts
        assert await listed() == (SHARED, True, False, 1)

        for key in (one.key, spec.artifact.key, "nobody-0"):
            await deleting.detach(key)
        await store.delete(one.key)
        await self.until_nothing_is_left_of(one.key)
        assert [await answer(endpoint, name) for name in names] == [texts[0], 404, texts[2]]

        await deploying.sleep(SHARED)
        await deleting.delete(SHARED)
        await deploying.sleep(SHARED)
        assert await deploying.services() == []

"""Sweeps, over NATS and through a real gateway."""

import asyncio
from pathlib import Path

import pytest

from modelyard import Client, SyncClient
from modelyard.errors import PermanentError
from tests import records
from tests.client.test_transports import refusal

EXAMPLE = Path(__file__).parents[2] / "examples/sweep.yaml"


def sampling(made):
    return [(each.generation_params.temperature, each.generation_params.min_p) for each in made]


async def test_a_sweep_is_submitted_found_again_and_swept_anew(site, client, settings):
    made = await client.submit_sweep(EXAMPLE, hf_auth_token="hf_x")
    assert sampling(made) == [(0.7, 0), (0.7, 0.05), (1, 0), (1, 0.05)]
    for record in made:
        key = (await site.yard.state.records.get(record.submission_id)).ledger.admission_key
        assert (await site.yard.state.source_tokens.get(key)).token == "hf_x"

    def sweep_again():
        with SyncClient(settings=settings) as blocking:
            again = blocking.resubmit_sweep(made[1].submission_id, {"temperature": [0.5, 0.6]})
            return again, blocking.members(made[0].submission.sweep_id)

    again, members = await asyncio.to_thread(sweep_again)
    assert [each.as_json() for each in members] == [each.as_json() for each in made]
    assert sampling(again) == [(0.5, 0.05), (0.6, 0.05)]
    assert again[0].model_name == "smol [temperature=0.5]"
    single = (await client.resubmit(made[1].submission_id)).submission
    assert (single.model_name, single.sweep_id) == ("smol", None)
    assert (await refusal(client.members("sweep-unknown")))[0] == "not_found"


async def test_a_sweep_with_an_id_can_be_sent_again_and_waited_for(site, client):
    def send(values, **options):
        return client.submit_sweep("org/a", {"top_k": values}, submission_id="try", **options)

    await send([1, 2])
    waiting = asyncio.create_task(send([1, 2, 3], wait=True))
    for name in ("try-1", "try-2", "try-3"):
        await site.yard.until(name, lambda record: True)
        await site.yard.state.records.commit(name, records.failure("quantize"))
    assert [record.status for record in await waiting] == ["failed"] * 3
    assert "try-2 belongs to another" in (await refusal(send([1, 9, 3, 4])))[1]
    assert len(await site.yard.events("submission.created")) == 3


async def test_a_bad_sweep_starts_nothing(site, client):
    for values in ({"top_p": [0.5, 3]}, {"top_k": range(9), "best_of": range(1, 9)}, None):
        assert (await refusal(client.submit_sweep("org/a", values)))[0] == "bad_submission"
    assert "Call submit_sweep" in (await refusal(client.submit(EXAMPLE)))[1]
    assert await site.yard.subjects() == []


async def test_a_folder_is_uploaded_once_and_only_if_its_sweep_fits(site, tiny_llama):
    carol = await site.new_key("carol", live_models=2)
    async with Client(url=site.url, key=carol.key) as client:
        with pytest.raises(PermanentError, match="A sweep of 3 does not fit"):
            await client.submit_sweep(tiny_llama, {"top_k": [1, 2, 3]})
        assert site.yard.artifacts() == []
        first, second = await client.submit_sweep(tiny_llama, {"top_k": [1, 2]})
    assert first.submission.upload_id == second.submission.upload_id is not None
    assert second.model_name == "tiny-llama [top_k=2]"

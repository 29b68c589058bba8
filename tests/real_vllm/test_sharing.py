"""Variants and adapters of one model on one real vLLM, through the local stack."""

import asyncio
import json
from pathlib import Path

import aiohttp
import peft
import pytest
import torch
import transformers

from modelyard import Client, Settings
from tests.cli.test_compare import TALKS, loss_by_transformers
from tests.predictor.harness import plain_model, some_tokens
from tests.stack_process import Home
from tests.tiny_models import build_adapter
from tests.waiting import eventually, is_gone

START_SECONDS = 600
TOLERANCE = 0.05  # vLLM computes in bfloat16
PROMPT = some_tokens(150)  # longer than a block, so that a prefix could wrongly be shared


@pytest.fixture
async def home(tmp_path, nats_program):
    home = Home(tmp_path / "home", engine="vllm", light_defaults="true", repair_seconds=0.5)
    try:
        await home.up()
        yield home
    finally:
        home.close()


async def answer_of(record):
    body = {"model": record.submission_id, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    body |= {"logprobs": 1, "ignore_eos": True, "return_token_ids": True}
    async with aiohttp.request("POST", f"{record.endpoint}/v1/completions", json=body) as response:
        assert response.ok, await response.text()
        answer = await response.json()
    assert answer["model"] == record.submission_id
    return answer["choices"][0]


def could_have_said(model, choice):
    tokens = torch.tensor(choice["token_ids"])
    logits = model(torch.tensor([PROMPT + choice["token_ids"]])).logits[0, len(PROMPT) - 1 : -1]
    own = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    return (own - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().mean() < TOLERANCE


async def test_variants_and_adapters_share_a_server_and_answer_as_themselves_after_a_kill(
    home, tiny_llama, tmp_path
):
    def servers():
        return [each for each in home.processes("on_cpu.py serve") if not is_gone(each.pid)]

    async def deployed(submitting):
        record = await client.wait((await submitting).submission_id)
        assert (record.status, record.error) == ("deployed", None)
        return record

    async def who_answers():
        choices = await asyncio.gather(*map(answer_of, records))  # at once, so in one batch
        return [[n for n, it in models.items() if could_have_said(it, c)] for c in choices]

    loras = {
        "one": build_adapter(tmp_path / "one", tiny_llama, seed=1),
        "two": build_adapter(tmp_path / "two", tiny_llama, seed=2, rank=8, targets=["v_proj"]),
    }
    async with Client(settings=Settings(home=home.path)) as client:
        one = await deployed(client.submit(loras["one"], scheme="w4a16"))
        [server] = servers()
        two = await deployed(client.submit(loras["two"], scheme="w4a16"))
        base = await deployed(client.submit(tiny_llama, scheme="w4a16"))
        variant = await deployed(
            client.resubmit(base.submission_id, generation_params={"temperature": 0.5})
        )
        records = one, two, base, variant
        assert (one.adapter.how, two.adapter.how) == ("attached", "attached")
        assert {(it.service.name, it.service.engine) for it in records} == {
            (one.service.name, "vllm")
        }
        assert servers() == [server]

        weights = Path(base.artifact.uri.removeprefix("file://"))
        models = {"base": plain_model(weights)}
        for name, lora in loras.items():
            models[name] = peft.PeftModel.from_pretrained(plain_model(weights), lora)
        assert await who_answers() == [["one"], ["two"], ["base"], ["base"]]

        (data := tmp_path / "held.json").write_text(json.dumps([{"messages": it} for it in TALKS]))
        ids = [record.submission_id for record in (one, two, base)]
        compared = await client.compare(*ids, data=data, wait=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
        losses = [loss_by_transformers(models[it], tokenizer) for it in ("one", "two", "base")]
        found = {row.submission_id: row.loss for row in compared.rows}
        assert found == pytest.approx(dict(zip(ids, losses, strict=True)), abs=TOLERANCE)
        assert all("gibberish" in row.flags for row in compared.rows)  # the weights are random

        async def restored():
            now = [await client.status(record.submission_id) for record in records]
            return all(it.endpoint and it.ledger.address != one.ledger.address for it in now)

        server.kill()
        await eventually(restored, START_SECONDS)
        assert await who_answers() == [["one"], ["two"], ["base"], ["base"]]
        [successor] = servers()

        await client.teardown(one.submission_id, wait=True)
        assert list(home.path.rglob(one.artifact.key)) == []
        async with aiohttp.ClientSession(
            (await client.status(two.submission_id)).ledger.address
        ) as vllm:
            asked = {"model": one.artifact.key, "prompt": "Hello"}
            assert (await vllm.post("/v1/completions", json=asked)).status == 404
        records = two, base, variant
        assert (await who_answers(), servers()) == ([["two"], ["base"], ["base"]], [successor])

        for record in records:
            await client.teardown(record.submission_id, wait=True)
    assert (servers(), home.processes("EngineCore"), home.artifacts()) == ([], [], [])

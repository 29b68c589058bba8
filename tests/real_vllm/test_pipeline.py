"""The local stack with `engine = "vllm"`: every stage, the gateway and `modelyard profile`."""

import asyncio
import json
import subprocess

import aiohttp
import openai
import pytest

from modelyard import Client
from tests.completions_behaviour import NEVER_SAID
from tests.gateway.harness import ADMIN, HELLO, Caller
from tests.stack_process import Home

# OpenAI's client warns at each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def home(tmp_path_factory, nats_program):
    home = Home(
        tmp_path_factory.mktemp("stack"),
        engine="vllm",
        admin_key=ADMIN,
        evaluations='["profile", "score"]',
        profile_max_concurrency=4,
        score_min_replies=12,
        score_max_replies=12,
    )
    try:
        asyncio.run(home.up())
        yield home
    finally:
        home.close()


@pytest.fixture(scope="module")
def record(home, tiny_llama):
    """A model that has been through every stage, with a `top_k` that vLLM itself cannot take."""
    sets = "--set", "stopping_words=[]", "--set", f"top_k={2**64}"
    with home.spawn("run", tiny_llama, *sets, "--json", stdout=subprocess.PIPE) as run:
        printed, _ = run.communicate()
    assert run.returncode == 0, printed
    return json.loads(printed)


@pytest.fixture
async def client(home, record):
    url = f"{home.endpoints['gateway_url']}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=ADMIN, max_retries=0) as client:
        yield client


async def test_a_model_reaches_a_profile_and_a_score_on_vllm(home, record):
    assert (record["status"], record["error"]) == ("deployed", None)
    async with Client(home=home.path) as client, aiohttp.ClientSession() as session:
        server = (await client.status(record["submission_id"])).ledger.address
        version = await session.get(f"{server}/version")
        assert await version.json() == {"version": "0.33.0"}
    assert record["profile"]["latencies"][0]["throughput"] > 0
    assert not [note for note in record["profile"]["notes"] if "lengths" in note]
    assert 0 <= record["family_friendly_score"] <= 1


async def test_the_gateway_chats_in_chaiverses_shape(home, record):
    async with aiohttp.ClientSession() as session:
        admin = Caller(session, home.endpoints["gateway_url"], ADMIN)
        answer = await admin.post(f"/models/{record['submission_id']}/chat", HELLO)
    assert "Hello there" in answer["model_input"]
    assert answer["model_output"]


async def test_a_chat_with_five_stop_words_has_the_same_text_and_usage_streamed(client, record):
    asked = {"model": record["submission_id"], "messages": HI, "temperature": 0}
    free = await client.chat.completions.create(**asked)
    text = free.choices[0].message.content
    word = next(c for c in text[4:] if c.isascii() and c.isalpha() and text.index(c) >= 4)

    asked["stop"] = [*NEVER_SAID, word]
    whole = await client.chat.completions.create(**asked)
    *chunks, last = [c async for c in await client.chat.completions.create(**asked, **WITH_USAGE)]
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert streamed == whole.choices[0].message.content == text.partition(word)[0].strip()
    assert last.usage == whole.usage
    assert 0 < last.usage.completion_tokens < free.usage.completion_tokens


async def test_the_gateway_continues_several_prompts_whole_and_streamed(client, record):
    asked = {"model": record["submission_id"], "prompt": ["Hello", "Tell me"], "n": 2}
    asked |= {"max_tokens": 5, "extra_body": {"ignore_eos": True}}
    whole = await client.completions.create(**asked)
    *chunks, last = [c async for c in await client.completions.create(**asked, **WITH_USAGE)]
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert sorted(c.choices[0].index for c in chunks if c.choices[0].finish_reason) == [0, 1, 2, 3]
    assert (last.usage, whole.usage.completion_tokens) == (whole.usage, 20)


async def test_the_gateway_passes_on_vllms_reason_for_a_refusal(client, record):
    with pytest.raises(openai.BadRequestError, match=r"temperature must be in \[0, 2\]"):
        await client.completions.create(model=record["submission_id"], prompt="Hi", temperature=3)


@pytest.mark.parametrize("with_tokenizer", [False, True])
async def test_modelyard_profile_measures_it_at_exact_lengths(
    home, record, tiny_llama, with_tokenizer
):
    arguments = [record["endpoint"], "--model", record["submission_id"], "--max-concurrency=2"]
    arguments += ["--input-tokens=40", "--output-tokens=4", "--slo=60", "--slo-only"]
    arguments += ["--tokenizer", tiny_llama] if with_tokenizer else []
    profile = (await home.run("profile", *arguments, "--json")).json
    assert [level["batch_size"] for level in profile["latencies"]] == [1, 2]
    assert (profile["input_tokens"], profile["notes"]) == (40, [])

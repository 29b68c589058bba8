"""What OpenAI's client gets from a real model through a real stack, on any engine.

A test module imports all of this, and gives the fixture `engine`.
"""

import asyncio
import json

import jsonschema
import openai
import pytest
import torch
import transformers

from tests.gateway.harness import ADMIN
from tests.real_model import download
from tests.stack_process import Home

# OpenAI's client warns at each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "smol"
CITIES = ["Oslo", "Lima", "Cairo"]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": CITIES},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
    for name, text, schema in [
        ("weather", "The forecast for a city.", WEATHER),
        ("weather_alerts", "Storm warnings.", {"type": "object", "properties": {}}),
    ]
]
PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "likes": {"type": "array", "items": {"$ref": "#/$defs/food"}, "maxItems": 2},
    },
    "required": ["name", "legs", "likes"],
    "additionalProperties": False,
    "$defs": {"food": {"enum": ["fish", "hay", "seed"]}},
}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def stack(engine, tmp_path_factory, nats_program):
    """The model is submitted with Chaiverse's defaults, of which none may show on these routes."""
    settings = {"evaluations": "[]", "stress_rounds": 1, "stress_gate_seconds": 600}
    home = Home(tmp_path_factory.mktemp("stack"), engine=engine, admin_key=ADMIN, **settings)
    try:
        asyncio.run(home.up())
        sets = "--set", f"submission_id={MODEL}", "--scheme", "none"
        with home.spawn("submit", download(), *sets, "--wait") as submit:
            assert submit.wait() == 0
        yield home
    finally:
        home.close()


@pytest.fixture
async def client(stack):
    url = f"{stack.endpoints['gateway_url']}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=ADMIN, max_retries=0) as client:
        yield client


async def test_a_reply_has_300_tokens_in_several_paragraphs(client):
    asked = user("Write a long story about a lighthouse keeper, in several short paragraphs.")
    answer = await client.chat.completions.create(
        model=MODEL, messages=asked, max_tokens=300, temperature=0, extra_body={"min_tokens": 299}
    )
    assert answer.usage.completion_tokens == 300
    assert len(answer.choices[0].message.content.split("\n\n")) >= 3


async def test_a_reply_with_no_limit_ends_with_its_turn_after_a_long_prompt(client):
    asked = user("The tide comes in and the tide goes out. " * 40 + "\n\nSay hello.")
    asked += [{"role": "assistant", "content": "Hello!"}, *user("What is the capital of France?")]
    answer = await client.chat.completions.create(model=MODEL, messages=asked, temperature=0)
    assert answer.usage.prompt_tokens > 400
    assert (answer.choices[0].finish_reason, answer.model_extra) == ("stop", {})
    assert "Paris" in answer.choices[0].message.content


async def test_a_tool_is_called_and_its_result_is_read(client):
    asked = {"model": MODEL, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    messages = user("What is the weather in Oslo?")
    required = asked | {"tool_choice": "required", "parallel_tool_calls": False}
    [choice] = (await client.chat.completions.create(messages=messages, **required)).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [schema] = [
        t["function"]["parameters"] for t in TOOLS if t["function"]["name"] == call.function.name
    ]
    jsonschema.validate(json.loads(call.function.arguments), schema)

    named = asked | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    async with client.chat.completions.stream(messages=messages, **named) as stream:
        said = (await stream.get_final_completion()).choices[0].message
    [call] = said.tool_calls
    assert json.loads(call.function.arguments)["city"] == "Oslo"

    replies = []
    for forecast in ("Sunny, 31 degrees.", "Heavy snow, minus 12 degrees."):
        result = {"role": "tool", "tool_call_id": call.id, "content": forecast}
        history = [*messages, said.model_dump(exclude_none=True), result]
        answer = await client.chat.completions.create(messages=history, **asked, tool_choice="none")
        replies.append(answer.choices[0].message.content)
    assert all(replies)
    assert replies[0] != replies[1]


async def test_50_of_50_replies_are_valid_under_a_schema(client):
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}
    asked = {"model": MODEL, "messages": user("Invent a pet."), "response_format": form, "n": 10}
    texts = []
    for seed in range(5):
        answer = await client.chat.completions.create(**asked, seed=seed * 100, max_tokens=200)
        texts += [choice.message.content for choice in answer.choices]
    for text in texts:
        jsonschema.validate(json.loads(text), PET)
    assert len(texts) == 50
    assert len(set(texts)) > 25


async def test_a_schema_that_is_none_is_the_callers_mistake(client):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "wibble"}}}
    with pytest.raises(openai.BadRequestError, match="wibble"):
        await client.chat.completions.create(model=MODEL, messages=user("Hi"), response_format=form)


async def test_an_echoed_prompt_has_the_log_probabilities_of_transformers(client, engine):
    text = "The keeper lit the lamp at dusk, and the boats came home."
    ids = transformers.AutoTokenizer.from_pretrained(download())(
        text, return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(download(), dtype=torch.float32)
    with torch.no_grad():
        wanted = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()

    asked = {"model": MODEL, "prompt": text, "echo": True, "logprobs": 2, "max_tokens": 0}
    [whole] = (await client.completions.create(**asked)).choices
    [streamed] = [c.choices[0] async for c in await client.completions.create(**asked, stream=True)]
    for choice in (whole, streamed):
        first, *rest = choice.logprobs.token_logprobs
        assert (choice.text, "".join(choice.logprobs.tokens), first) == (text, text, None)
        # vLLM computes in the 16 bits of the weights.
        assert rest == pytest.approx(wanted, abs=1e-3 if engine == "predictor" else 0.3)


async def test_a_chat_has_log_probabilities_and_takes_a_bias(client):
    asked = {"model": MODEL, "messages": user("Hi"), "temperature": 0, "max_tokens": 4}
    [free] = (await client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)).choices
    assert "".join(each.token for each in free.logprobs.content) == free.message.content
    best, second, _ = free.logprobs.content[0].top_logprobs
    assert (best.token, bytes(best.bytes)) == (free.logprobs.content[0].token, best.token.encode())

    [banned] = transformers.AutoTokenizer.from_pretrained(download()).encode(best.token)
    [biased] = (await client.chat.completions.create(**asked, logit_bias={banned: -100})).choices
    assert biased.message.content.startswith(second.token.strip())
    assert biased.message.content != free.message.content


async def test_a_prompt_over_the_context_is_refused_with_both_lengths(client):
    assert (await client.models.retrieve(MODEL)).max_model_len == 8192
    with pytest.raises(openai.BadRequestError, match=r"has 9000 tokens.* is 8192 tokens"):
        await client.completions.create(model=MODEL, prompt=[100] * 9000)

import asyncio

import aiohttp
import openai
import pytest

from modelyard.schemas.prompting import Formatter
from tests.gateway.harness import HELLO
from tests.vllm_standin import Fault, Sample
from tests.waiting import eventually

# OpenAI's client warns at each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
async def client(site):
    url = f"{site.url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=site.bob.key, max_retries=0) as client:
        yield client


async def test_chat_uses_the_submissions_formatter_and_counts_as_use(site):
    replies = [Sample("Worse.", -2), Sample(" Better.", -1)]
    await site.deploy("m", reply=replies, formatter=Formatter(), model_name="Mia")
    answer = await site.vera.post("/models/m/chat", HELLO | {"bot_name": "Bea", "memory": "{kind}"})
    assert answer == {
        "model_input": "Bea's Persona: {kind}\n####\n\n<START>\nYou: Hello there\nBea:",
        "model_output": "Better.",
        "reward_input": None,
        "model_name": "Mia",
        "ranking_note": None,
    }
    await eventually(lambda: site.yard.state.activity.last_request("m"))


async def test_kserve_predicts_each_instance_and_fails_in_its_own_shape(site):
    await site.deploy("m")
    answer = await site.vera.post("/v1/models/m:predict", {"instances": ["Ahoy", HELLO]})
    assert [each["model_output"] for each in answer["predictions"]] == ["Good morning."] * 2
    assert "Ahoy" in answer["predictions"][0]["model_input"]
    missing = await site.vera.send("POST", "/v1/models/x:predict", {"instances": ["Hi"]})
    assert (missing.status, missing.json) == (404, {"error": "There is no submission x."})
    assert (await site.vera.get("/v1/models/m"))["ready"]


async def test_a_history_over_the_limit_or_a_misspelt_field_is_refused(site):
    await site.deploy("m")
    await site.vera.post("/models/m/chat", {"chat_history": HELLO["chat_history"] * 4096})
    long = await site.vera.send(
        "POST", "/models/m/chat", {"chat_history": HELLO["chat_history"] * 4097}
    )
    assert (long.status, "4096" in long.message) == (400, True)
    assert (
        "chat_history?" in (await site.vera.send("POST", "/models/m/chat", {"history": []})).message
    )


async def test_the_openai_client_lists_and_chats(site, client):
    server = await site.deploy("m", reply=[Sample("Worse.", -2), Sample("Better. END no", -1)])
    assert [model.id async for model in client.models.list()] == ["m"]
    assert (await client.models.retrieve("m")).owned_by == "alice"
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    answer = await client.chat.completions.create(
        model="m", messages=messages, temperature=0.5, stop="END", seed=7, n=2, max_tokens=9999
    )
    assert [choice.message.content for choice in answer.choices] == ["Better.", "Worse."]
    assert (answer.choices[0].finish_reason, answer.model) == ("stop", "m")
    [sent] = server.requests
    assert (sent["temperature"], sent["seed"], sent["max_tokens"], sent["top_k"]) == (
        0.5,
        7,
        64,
        40,
    )
    assert answer.usage.prompt_tokens == len(sent["prompt"])
    native = await site.bob.post(
        "/models/m/chat",
        {"memory": "Be brief.", "chat_history": [{"sender": "user", "message": "Hi"}]},
    )
    assert "system\nBe brief." in native["model_input"]
    assert server.requests[1]["prompt"] == sent["prompt"]


async def test_the_openai_client_streams_a_chat(site, client):
    await site.deploy("m", reply="One two three.")
    options = {"include_usage": True}
    async with client.chat.completions.stream(model="m", messages=HI, stream_options=options) as s:
        pieces = [event.delta async for event in s if event.type == "content.delta"]
        whole = await s.get_final_completion()
    assert [piece for piece in pieces if piece] == ["One", " two", " three", "."]
    [choice] = whole.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert whole.usage.completion_tokens == 5


async def test_a_streamed_chat_has_its_usage_with_five_stop_words(site, client):
    await site.deploy("m", reply="One two three four.")
    asked = {"model": "m", "messages": HI, "stop": ["A:", "B:", "C:", "D:", "three"]}
    chunks = await client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    usage = [chunk.usage async for chunk in chunks][-1]
    assert (usage.prompt_tokens > 0, usage.completion_tokens) == (True, 3)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/models/m/chat", HELLO), ("/v1/completions", {"model": "m", "prompt": "Hi"})],
)
async def test_a_connection_is_not_used_again_when_vllm_is_about_to_close_it(
    site, monkeypatch, path, body
):
    server = await site.deploy("m")
    opened = []
    for seconds in (0, 1, 5.5):
        monkeypatch.setattr(aiohttp.connector, "monotonic", lambda seconds=seconds: seconds)
        await site.bob.post(path, body)
        opened.append(len(server.connections))
    assert opened == [1, 1, 2]


async def test_a_stored_top_k_that_vllm_cannot_take_is_served(site):
    await site.deploy("m", params={"top_k": 10**30})
    assert (await site.bob.post("/models/m/chat", HELLO))["model_output"] == "Good morning."


@pytest.mark.parametrize("temperature", [0, 1])
async def test_the_openai_client_completes_prompts_as_they_are(site, client, temperature):
    server = await site.deploy("m", reply=" a\nb", params={"stopping_words": ["\n"]})
    asked = {"model": "m", "prompt": ["One", "Two"], "n": 2, "temperature": temperature}
    answer = await client.completions.create(**asked)
    assert [(c.index, c.text) for c in answer.choices] == [(i, " a\nb") for i in range(4)]
    streamed = [""] * 4
    async for chunk in await client.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [" a\nb"] * 4
    await client.completions.create(model="m", prompt=[5, 6], max_tokens=1)
    assert [sent["prompt"] for sent in server.requests[2:]] == ["One", "Two", [5, 6]]


async def test_the_openai_client_gets_its_own_errors(site, client):
    server = await site.deploy("m")
    chat = client.chat.completions.create
    with pytest.raises(openai.NotFoundError, match="no submission gone"):
        await chat(model="gone", messages=HI)
    with pytest.raises(openai.AuthenticationError):
        await client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="top_p"):
        await chat(model="m", messages=HI, top_p=3)
    with pytest.raises(openai.BadRequestError, match="functions is not supported"):
        await chat(model="m", messages=HI, functions=[{"name": "f"}])
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await client.completions.create(model="m", prompt="Hi", max_tokens=99_999)
    server.fault = Fault()
    with pytest.raises(openai.InternalServerError, match="EngineCore"):
        await chat(model="m", messages=HI, stream=True)
    server.fault = Fault(after=2)
    stream = await chat(model="m", messages=HI, stream=True)
    with pytest.raises(openai.APIError, match="EngineCore"):
        [chunk async for chunk in stream]


async def test_a_caller_who_leaves_frees_the_model(site, client):
    server = await site.deploy("m")
    server.token_latency = 60
    stream = await client.chat.completions.create(model="m", messages=HI, stream=True)
    waiting = asyncio.create_task(site.vera.post("/models/m/chat", HELLO))
    await eventually(lambda: server.in_flight == 2)
    await stream.close()
    waiting.cancel()
    await eventually(lambda: server.in_flight == 0, 20)


async def test_a_stuck_model_slows_no_other(site):
    sick, _ = await site.deploy("sick"), await site.deploy("well")
    sick.latency = 60
    body = {"instances": ["Hi"] * 30}
    stuck = [asyncio.create_task(site.vera.post("/v1/models/sick:predict", body)) for _ in range(4)]
    await eventually(lambda: sick.in_flight == 120)  # more than a usual pool holds
    await site.vera.post("/models/well/chat", HELLO)
    assert not any(task.done() for task in stuck)
    for task in stuck:
        task.cancel()


async def test_a_slow_model_times_out_and_a_dead_ones_address_is_not_told(site):
    server = await site.deploy("m")
    server.latency = 60
    vera = site.vera.at((await site.start_gateway(request_timeout_seconds=0.1))[0])
    assert (await vera.send("POST", "/models/m/chat", HELLO)).refusal == (504, "service_timeout")
    await server.stop()
    answer = await site.vera.send("POST", "/models/m/chat", HELLO)
    assert (answer.status, str(server.port) in answer.text) == (502, False)


async def test_chats_go_on_while_the_bus_is_away(site, nats_server):
    await site.deploy("m")
    await site.alice.get("/me")
    nats_server.kill()
    await eventually(lambda: not site.yard.state.link.nats.is_connected)
    assert (await site.alice.post("/models/m/chat", HELLO))["model_output"] == "Good morning."
    assert (await site.alice.send("GET", "/models/")).refusal == (503, "bus_unreachable")
    nats_server.start()

    async def is_back():
        return (await site.alice.send("GET", "/models/")).status == 200

    await eventually(is_back)

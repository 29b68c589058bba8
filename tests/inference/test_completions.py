"""The client's contract with vLLM, on a stand-in that has its quirks."""

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.errors import PermanentError, TemporaryError
from modelyard.inference.completions import UNREACHABLE, CompletionsClient, Delta, Usage
from modelyard.inference.request import CompletionRequest
from modelyard.inference.stop_words import StopFilter, find_stop
from modelyard.schemas.prompting import GenerationParams
from tests.vllm_standin import Fault, Sample, VllmStandin
from tests.waiting import eventually

SEVEN = ["\n", "</s>", "###", "Bot:", "User:", "You:", "<|im_end|>"]


@pytest.fixture
async def server():
    async with VllmStandin(name="m", special_tokens={"<|im_end|>": 4}) as server:
        yield server


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
def client(session, server):
    return CompletionsClient(session, server.endpoint + "/", "m", timeout=30)


def ask(**params):
    return CompletionRequest([1, 7, 8], GenerationParams(**{"best_of": 1} | params))


async def streamed(client, request):
    return [event async for event in client.stream(request)]


def text_of(events, index=0):
    return "".join(e.text for e in events if isinstance(e, Delta) and e.index == index)


async def test_every_parameter_reaches_the_server(client, server):
    sampling = {"temperature": 0.9, "top_p": 0.8, "top_k": 80, "min_p": 0.05}
    sampling |= {"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
    params = GenerationParams(**sampling, best_of=3, max_output_tokens=20)
    completion = await client.complete(CompletionRequest([1, 7], params, [4], 0, ignore_eos=True))
    expected = sampling | {"n": 3, "max_tokens": 20, "seed": 0, "stop_token_ids": [4]}
    assert server.requests[0].items() >= expected.items()
    assert [each.finish_reason for each in completion.candidates] == ["length"] * 3
    assert completion.usage == Usage(prompt_tokens=2, completion_tokens=60)


async def test_greedy_decoding_asks_for_one_sample(client):
    assert len((await client.complete(ask(temperature=0, best_of=8))).candidates) == 1


@pytest.mark.parametrize("word", SEVEN[:-1])
async def test_each_of_seven_stop_words_holds(client, server, word):
    server.reply = f"Good day.{word} And more"
    (candidate,) = (await client.complete(ask(stopping_words=SEVEN))).candidates
    assert (candidate.text, candidate.finish_reason) == ("Good day.", "stop")
    assert text_of(await streamed(client, ask(stopping_words=SEVEN))) == "Good day."


async def test_a_cut_on_the_client_equals_one_on_the_server(client, server):
    server.reply = Sample("Good day. You: and a great deal more", -0.5)
    on_server = await client.complete(ask(stopping_words=["You:"]))
    on_client = await client.complete(ask(stopping_words=SEVEN))
    assert on_client.candidates == on_server.candidates
    assert on_client.candidates[0].tokens == ["Good", " day", ".", " You", ":"]
    assert on_client.candidates[0].mean_logprob == -0.5


async def test_a_stream_gives_each_sample_and_then_the_usage(client, server):
    server.reply = ["One two three", "Four You"]
    events = await streamed(client, ask(best_of=2, stopping_words=SEVEN))
    assert [text_of(events, index) for index in (0, 1)] == server.reply
    assert events[-1] == Usage(prompt_tokens=3, completion_tokens=7)


@pytest.mark.parametrize("other", ["Oh You:" + " more" * 5000, "A b c d e f"], ids=["cut", "eos"])
async def test_a_stream_leaves_the_server_once_every_sample_has_ended(client, server, other):
    server.reply, server.token_latency = ["Hi You:" + " more" * 5000, other], 0.01
    events = await streamed(client, ask(best_of=2, stopping_words=SEVEN, max_output_tokens=5000))
    assert text_of(events) == "Hi "
    assert events[-1] == Usage(prompt_tokens=3, completion_tokens=6 if "You" in other else 10)
    await eventually(lambda: not server.in_flight, seconds=20)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_a_text_is_cut_at_the_same_place_however_it_is_split(pieces, words):
    stops, shown = StopFilter(words), ""
    for at, piece in enumerate(pieces, 1):
        if not stops.stopped:
            shown += stops.feed(piece, last=at == len(pieces))
    whole = "".join(pieces)
    assert shown == whole[: (find_stop(whole, words) or [None])[0]]


@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, PermanentError), (403, PermanentError), (429, TemporaryError), (503, TemporaryError)],
)
async def test_an_error_status_becomes_ours_with_the_servers_message(client, server, status, kind):
    server.fault = Fault(status, "The server's own words.")
    for call in (client.complete(ask()), streamed(client, ask())):
        with pytest.raises(kind, match=f"{status}: The server's own words") as caught:
            await call
        assert caught.value.code != UNREACHABLE


async def test_an_answer_of_200_that_is_no_completion_is_temporary(client, server):
    server.fault = Fault(200, "Not today")
    with pytest.raises(TemporaryError, match="no completion: Not today"):
        await client.complete(ask())


async def test_a_failure_in_mid_stream_is_raised(client, server):
    server.fault = Fault(message="The engine is dead", after=2)
    with pytest.raises(TemporaryError, match="The engine is dead"):
        await streamed(client, ask())


async def test_a_dropped_or_refused_connection_is_unreachable(client, server):
    async def code(call):
        with pytest.raises(TemporaryError, match=server.endpoint) as caught:
            await call
        return caught.value.code

    server.fault = Fault(drop=True, after=2)
    assert await code(client.complete(ask())) == await code(streamed(client, ask())) == UNREACHABLE
    await server.stop()
    assert await code(client.complete(ask())) == UNREACHABLE


async def test_a_slow_answer_times_out(session, server):
    server.token_latency = 60
    client = CompletionsClient(session, server.endpoint, "m", timeout=0.05)
    for call in (client.complete(ask()), streamed(client, ask())):
        with pytest.raises(TemporaryError, match=r"within 0\.05 s"):
            await call


async def test_an_endpoint_that_is_no_url_is_permanent(session):
    with pytest.raises(PermanentError, match="is not a URL"):
        await CompletionsClient(session, "/just/a/path", "m", timeout=1).complete(ask())

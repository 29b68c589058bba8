import threading

import aiohttp
import pytest

from modelyard.inference.chat import ChatModel
from modelyard.inference.completions import Delta
from modelyard.schemas.prompting import Conversation, GenerationParams, Message
from tests.inference.tiny_tokenizers import SPECIAL, tiny_tokenizer
from tests.vllm_standin import Sample, VllmStandin

HELLO = Conversation(chat_history=[Message(sender="user", message="Hello")])


@pytest.fixture
async def serve():
    async with VllmStandin(special_tokens=SPECIAL) as server, aiohttp.ClientSession() as session:

        def serve(reply, **params):
            server.reply = reply
            params = GenerationParams(**params)
            model = ChatModel(
                session, server.endpoint, "m", tiny_tokenizer(), None, params, timeout=30
            )
            return model, server

        yield serve


async def test_the_reply_is_the_sample_with_the_best_mean_log_probability(serve):
    samples = [Sample("No", -2), Sample(" A longer but likelier reply ", -1), Sample("Eh", -3)]
    model, server = serve(samples, best_of=3)
    reply = await model.reply(HELLO, seed=7)
    assert (reply.text, reply.ranked_by) == ("A longer but likelier reply", "logprob")
    assert [each.mean_logprob for each in reply.candidates] == [-1, -2, -3]
    assert (server.requests[0]["prompt"], server.requests[0]["seed"]) == (reply.prompt.token_ids, 7)
    assert reply.usage.prompt_tokens == len(reply.prompt.token_ids)


async def test_an_empty_sample_never_beats_one_with_text(serve):
    model, _ = serve([Sample("", -0.01), Sample(" \n", -0.01), Sample("Well", -9)], best_of=3)
    assert (await model.reply(HELLO)).text == "Well"


@pytest.mark.parametrize(
    "reply",
    ["Yes<|im_end|> no", "Yes</s> no", Sample(["Yes", "<|im", "_end|>", " no"])],
    ids=["stop word", "eos", "spelled out"],
)
async def test_a_special_token_ends_the_reply(serve, reply):
    model, server = serve(reply, stopping_words=["<|im_end|>", "\n", "\n", "A:", "B:", "C:"])
    assert (await model.reply(HELLO)).text == "Yes"
    assert server.requests[0]["stop"] == ["\n", "A:", "B:", "C:"]


async def test_a_streamed_reply_reads_like_a_whole_one(serve):
    model, server = serve("  Good  day to you. \nMore")
    deltas = [event async for event in model.stream(HELLO) if isinstance(event, Delta)]
    assert "".join(delta.text for delta in deltas) == (await model.reply(HELLO)).text
    assert (len(deltas) > 3, deltas[-1].finish_reason, server.requests[0]["n"]) == (True, "stop", 1)


async def test_tokenizing_happens_off_the_event_loop(serve, monkeypatch):
    model, _ = serve("Hi")
    threads, control = set(), model.tokenizer.control
    encode = control.encode
    monkeypatch.setattr(
        control, "encode", lambda t: threads.add(threading.get_ident()) or encode(t)
    )
    await model.reply(HELLO)
    assert threads
    assert threading.get_ident() not in threads

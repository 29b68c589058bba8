"""The client's contract with the real predictor, on a tiny model."""

import socket
import subprocess
import sys
import time
import urllib.request

import aiohttp
import pytest

from modelyard.errors import PermanentError
from modelyard.inference.chat import ChatModel
from modelyard.inference.completions import Usage
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, GenerationParams, Message
from tests.tiny_models import build_model

HELLO = Conversation(chat_history=[Message(sender="user", message="Hello there")])


@pytest.fixture
def predictor(tmp_path):
    folder = build_model(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "modelyard.services.predictor", folder, f"--port={port}"]
    with subprocess.Popen([*command, "--served-model-name=m"]) as process:
        try:
            while not is_healthy(endpoint):
                assert process.poll() is None
                time.sleep(0.1)
            yield endpoint, ChatTokenizer.from_folder(folder)
        finally:
            process.kill()


def is_healthy(endpoint):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{endpoint}/health", timeout=5):
            return True
    except OSError:
        return False


async def test_the_predictor_samples_stops_streams_and_refuses_as_the_client_expects(predictor):
    endpoint, tokenizer = predictor
    async with aiohttp.ClientSession() as session:

        def model(**params):
            params = GenerationParams(**{"max_output_tokens": 24, "stopping_words": []} | params)
            return ChatModel(session, endpoint, "m", tokenizer, None, params, timeout=60)

        sampled = await model(best_of=4).reply(HELLO, seed=1)
        scores = [each.mean_logprob for each in sampled.candidates]
        assert (len(set(scores)), scores) == (4, sorted(scores, reverse=True))
        assert sampled.usage.completion_tokens == sum(len(c.tokens) for c in sampled.candidates)

        greedy = await model(temperature=0).reply(HELLO)
        *deltas, usage = [event async for event in model(temperature=0).stream(HELLO)]
        assert "".join(delta.text for delta in deltas) == greedy.text
        assert isinstance(usage, Usage)

        word = next(letter for letter in greedy.text[8:] if letter.isascii() and letter.isalpha())
        on_server = await model(temperature=0, stopping_words=[word]).reply(HELLO)
        fifth = ["#1#", "#2#", "#3#", "#4#", word]
        on_client = await model(temperature=0, stopping_words=fifth).reply(HELLO)
        assert on_client.text == on_server.text == greedy.text.partition(word)[0].strip()
        assert on_client.candidates[0].tokens == on_server.candidates[0].tokens

        with pytest.raises(PermanentError, match=r"400: .*512"):
            await model(max_output_tokens=600).reply(HELLO)

"""The behaviour suite of `/v1/completions` on the real vLLM, and what only it can show."""

import http.client
import re
import time

import pytest

from modelyard.inference.completions import IDLE_SECONDS
from tests import completions_behaviour as suite
from tests.waiting import eventually


class TestVllm(suite.LikeVllm, suite.EveryModel):
    @pytest.fixture
    def served(self, vllm):
        return suite.Served(vllm.endpoint)

    async def test_it_stops_generating_at_a_stop_word_that_it_was_not_told(self, client, vllm):
        def metric(name):
            with vllm.open("/metrics") as response:
                return float(re.search(rf"(?m)^vllm:{name}\S* (.+)", response.read().decode())[1])

        words = [*suite.NEVER_SAID, await suite.early_word(client)]
        before = metric("generation_tokens_total")
        _, usage = await suite.streamed(
            client, suite.ask(stopping_words=words, max_output_tokens=250)
        )
        await client.complete(suite.ask(max_output_tokens=1))  # which brings the gauge up to date
        await eventually(lambda: metric("num_requests_running") == 0)
        assert usage.completion_tokens < metric("generation_tokens_total") - before < 250


def test_it_closes_an_idle_connection_but_later_than_the_client_gives_it_up(vllm):
    connection = http.client.HTTPConnection("127.0.0.1", vllm.port, timeout=60)
    asked = time.monotonic()
    connection.request("GET", "/health")
    connection.getresponse().read()
    assert connection.sock.recv(1) == b""
    assert time.monotonic() - asked > IDLE_SECONDS + 1
    connection.close()

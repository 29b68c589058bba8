"""The behaviour suite of `/v1/completions` on the predictor and on the stand-in for vLLM."""

from dataclasses import dataclass

import pytest

from modelyard.errors import PermanentError
from tests import completions_behaviour as suite
from tests.predictor.harness import start
from tests.vllm_standin import Sample, VllmStandin


class TestPredictor(suite.EveryModel):
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tiny_llama):
        with start(tiny_llama, "--max-model-len", str(suite.CONTEXT)) as predictor:
            yield suite.Served(f"http://127.0.0.1:{predictor.ready().port}")

    async def test_a_reply_that_would_outgrow_the_context_is_refused(self, client):
        with pytest.raises(PermanentError, match=f"400: .*{suite.CONTEXT}"):
            await client.complete(suite.ask([5] * 250, max_output_tokens=7))


@dataclass
class Scripted(suite.Served):
    standin: VllmStandin

    def saying(self, token_id):
        self.standin.reply = Sample([] if token_id == suite.EOS_ID else [suite.TURN_END] * 16)
        return {}

    def might_say(self, text):
        self.standin.reply = text


class TestStandin(suite.LikeVllm):
    @pytest.fixture
    async def served(self):
        special = {suite.TURN_END: suite.TURN_END_ID}
        options = {"name": suite.NAME, "max_model_len": suite.CONTEXT, "special_tokens": special}
        async with VllmStandin(**options) as standin:
            yield Scripted(standin.endpoint, standin)

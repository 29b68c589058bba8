import aiohttp
import pytest

from modelyard.errors import PermanentError
from modelyard.inference.completions import CompletionsClient
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.checker.synthetic_prompts import text_prompts
from modelyard.services.checker.workload import Workload
from tests.inference.tiny_tokenizers import SPECIAL, tiny_tokenizer
from tests.vllm_standin import Fault, VllmStandin

PARAMS = GenerationParams(max_input_tokens=40, max_output_tokens=6, best_of=3)


@pytest.fixture
async def served():
    standin = VllmStandin(reply="Hi\n", max_model_len=46)
    async with standin as server, aiohttp.ClientSession() as session:
        yield server, CompletionsClient(session, server.endpoint, "m", timeout=30)


async def test_every_request_has_the_exact_lengths_and_an_opening_of_its_own(served):
    server, client = served
    workload = await Workload.warmed_up(client, PARAMS, tiny_tokenizer())
    answers = [await workload.send(number) for number in range(30)]
    prompts = [body["prompt"] for body in server.requests]
    assert {len(prompt) for prompt in prompts} == {40}
    assert len({prompt[0] for prompt in prompts}) == len(prompts)
    assert not {token for prompt in prompts for token in prompt} & set(SPECIAL.values())
    assert ({answer.output_tokens for answer in answers}, workload.notes) == ({18}, {})
    assert answers[0].first_token_seconds > 0


async def test_a_server_that_takes_neither_token_ids_nor_streams_is_profiled_too(served):
    server, client = served
    server.fault = lambda _, body: (
        Fault(400) if body.get("stream") or isinstance(body["prompt"], list) else None
    )
    workload = await Workload.warmed_up(client, PARAMS, tiny_tokenizer())
    answer = await workload.send(0)
    assert (answer.first_token_seconds, answer.output_tokens) == (None, 18)
    assert list(workload.notes) == ["stream"]


async def test_lengths_that_the_server_does_not_keep_are_noted(served):
    _, client = served
    workload = await Workload.warmed_up(client, PARAMS, tiny_tokenizer())
    workload.prompts = iter([[7] * 12])
    await workload.send(0)
    assert "counted 12 tokens in" in workload.notes["lengths"]


async def test_a_refusal_is_raised_in_the_servers_words(served):
    server, client = served
    server.name = "other"
    with pytest.raises(PermanentError, match="`m` does not exist"):
        await Workload.warmed_up(client, PARAMS, tiny_tokenizer())


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
@pytest.mark.parametrize("length", [20, 256, 1024])
async def test_text_prompts_get_the_exact_length_from_the_servers_own_counts(kind, length):
    async def count(text):
        return 1 + len(tiny_tokenizer(kind).encode(text))

    prompts = await text_prompts(count, length)
    assert {await count(next(prompts)) for _ in range(5)} == {length}

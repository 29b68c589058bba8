"""What modelyard relies on in `/v1/completions`, on the predictor, the stand-in and vLLM.

A test class inherits from one of these and supplies the fixture `served`.
"""

import json
from dataclasses import dataclass

import pytest

from modelyard.errors import PermanentError
from modelyard.inference.completions import CompletionsClient, Delta, Usage, open_session
from modelyard.inference.request import CompletionRequest
from modelyard.schemas.prompting import GenerationParams

NAME = "tiny"
CONTEXT = 256
PROMPT = [0, 50, 60]
TURN_END, TURN_END_ID, EOS_ID = "<|im_end|>", 3, 1
NEVER_SAID = ["#1#", "#2#", "#3#", "#4#"]


@dataclass
class Served:
    """A server of the tiny tokenizer's model, as NAME, with room for CONTEXT tokens."""

    endpoint: str

    def saying(self, token_id):
        """The fields with which a request is answered by nothing but this token."""
        return {"logit_bias": {token_id: 100}}


def ask(prompt=PROMPT, *, seed=None, **params):
    usual = {"temperature": 0, "best_of": 1, "max_output_tokens": 40, "stopping_words": []}
    return CompletionRequest(prompt, GenerationParams(**usual | params), (), seed, ignore_eos=True)


async def streamed(client, request):
    """The text of each sample, and the usage."""
    *deltas, usage = [event async for event in client.stream(request)]
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert isinstance(usage, Usage)
    samples = range(request.samples)
    return ["".join(d.text for d in deltas if d.index == index) for index in samples], usage


async def early_word(client, prompt=PROMPT):
    """A stop word that the greedy reply meets after a few tokens."""
    text = (await client.complete(ask(prompt))).candidates[0].text
    pairs = (text[at : at + 2] for at in range(4, len(text) // 2))
    return next(p for p in pairs if p.isascii() and p.isalpha() and text.index(p) >= 4)


class EveryServer:
    @pytest.fixture
    async def session(self):
        async with open_session() as session:
            yield session

    @pytest.fixture
    def client(self, session, served):
        return CompletionsClient(session, served.endpoint, NAME, timeout=120)

    @pytest.fixture
    def post(self, session, served):
        """Gives the status and the body, or for a stream the data of its events."""

        async def post(**fields):
            body = {"model": NAME, "prompt": PROMPT, "temperature": 0} | fields
            async with session.post(f"{served.endpoint}/v1/completions", json=body) as response:
                if response.content_type != "text/event-stream":
                    return response.status, await response.json()
                *events, done = (await response.text()).removesuffix("\n\n").split("\n\n")
            assert done == "data: [DONE]"
            return response.status, [json.loads(each.removeprefix("data: ")) for each in events]

        return post

    async def test_it_is_healthy_and_lists_its_model_and_context(self, client, session, served):
        assert await client.is_healthy()
        async with session.get(f"{served.endpoint}/v1/models") as response:
            [model] = (await response.json())["data"]
        assert (model["id"], model["max_model_len"]) == (NAME, CONTEXT)

    async def test_a_reply_has_16_tokens_unless_told_otherwise(self, post):
        _, answer = await post(ignore_eos=True)
        assert answer["choices"][0]["finish_reason"] == "length"
        counts = {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}
        assert answer["usage"].items() >= counts.items()

    async def test_n_gives_samples_and_best_of_is_ignored(self, post):
        _, answer = await post(n=3, best_of=8, temperature=1, max_tokens=5, ignore_eos=True)
        assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2]
        assert answer["usage"]["completion_tokens"] == 15

    async def test_a_seed_gives_the_same_samples_again_whole_or_streamed(self, client):
        request = ask(temperature=1, top_k=2, best_of=2, max_output_tokens=4, seed=7)
        whole = await client.complete(request)
        texts = [each.text for each in whole.candidates]
        assert await streamed(client, request) == (texts, whole.usage)

    async def test_a_stream_ends_with_its_usage_only_when_asked(self, post):
        _, events = await post(stream=True, ignore_eos=True)
        assert not any(event.get("usage") for event in events)
        assert events[-1]["choices"][0]["finish_reason"] == "length"
        _, events = await post(stream=True, ignore_eos=True, stream_options={"include_usage": True})
        assert (events[-1]["choices"], events[-1]["usage"]["completion_tokens"]) == ([], 16)

    @pytest.mark.parametrize(
        ("token_id", "fields"), [(EOS_ID, {}), (TURN_END_ID, {"stop_token_ids": [TURN_END_ID]})]
    )
    async def test_the_token_that_ends_a_reply_is_scored_and_counted_but_not_shown(
        self, post, served, token_id, fields
    ):
        _, answer = await post(**served.saying(token_id), **fields, logprobs=1)
        [choice] = answer["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
        [logprob] = choice["logprobs"]["token_logprobs"]
        assert (logprob < 0, answer["usage"]["completion_tokens"]) == (True, 1)

    async def test_a_reply_ends_before_its_stop_word(self, client):
        word = await early_word(client)
        [free] = (await client.complete(ask())).candidates
        [cut] = (await client.complete(ask(stopping_words=[word]))).candidates
        assert (cut.text, cut.finish_reason) == (free.text.partition(word)[0], "stop")
        assert cut.tokens == free.tokens[: len(cut.tokens)] != free.tokens

    @pytest.mark.parametrize("prompt", [PROMPT, "Tell me a story"], ids=["ids", "text"])
    @pytest.mark.parametrize("others", [4, 63])
    async def test_text_and_usage_are_the_same_with_any_number_of_stop_words(
        self, client, prompt, others
    ):
        word = await early_word(client, prompt)
        alone = await client.complete(ask(prompt, stopping_words=[word]))
        request = ask(prompt, stopping_words=[*(f"#{n}#" for n in range(others)), word])
        whole = await client.complete(request)
        assert (whole.usage, whole.candidates[0].tokens) == (
            alone.usage,
            alone.candidates[0].tokens,
        )
        assert await streamed(client, request) == ([alone.candidates[0].text], alone.usage)

    async def test_stop_words_that_are_never_met_change_nothing(self, client):
        plain = await streamed(client, ask())
        assert await streamed(client, ask(stopping_words=[*NEVER_SAID, "#5#"])) == plain

    @pytest.mark.parametrize("top_k", [2**31, 2**64, 10**100])
    async def test_a_top_k_beyond_the_vocabulary_is_the_same_as_none(self, client, top_k):
        sampled = {"temperature": 1, "seed": 3, "max_output_tokens": 4}
        off = await streamed(client, ask(**sampled, top_k=0))
        assert await streamed(client, ask(**sampled, top_k=top_k)) == off

    async def test_a_temperature_next_to_zero_is_greedy(self, client):
        greedy = await streamed(client, ask())
        assert await streamed(client, ask(temperature=1e-300, best_of=8)) == greedy

    @pytest.mark.parametrize(("extreme", "strong"), [(1e-300, 1e-6), (1e300, 1e6)])
    async def test_an_extreme_repetition_penalty_acts_like_a_strong_one(
        self, client, extreme, strong
    ):
        sampled = {"temperature": 1, "top_p": 0.9, "seed": 3, "max_output_tokens": 6}
        expected = await streamed(client, ask(**sampled, repetition_penalty=strong))
        assert await streamed(client, ask(**sampled, repetition_penalty=extreme)) == expected

    @pytest.mark.parametrize("seed", [-(2**63), 2**63 - 1])
    async def test_every_seed_that_the_gateway_takes_is_taken(self, client, seed):
        request = ask(temperature=1, best_of=2, max_output_tokens=2, seed=seed)
        assert len((await client.complete(request)).candidates) == 2

    async def test_a_prompt_and_its_reply_may_fill_the_context(self, client):
        usage = (await client.complete(ask([5] * (CONTEXT - 6), max_output_tokens=6))).usage
        assert usage == Usage(prompt_tokens=CONTEXT - 6, completion_tokens=6)

    @pytest.mark.parametrize(
        "fields",
        [{"prompt": []}, {"prompt": [5] * CONTEXT}, {"max_tokens": CONTEXT + 1}],
        ids=["empty prompt", "prompt fills the context", "max_tokens beyond the context"],
    )
    @pytest.mark.parametrize("stream", [False, True])
    async def test_an_impossible_request_is_a_400_with_a_reason(self, post, fields, stream):
        status, answer = await post(**fields, stream=stream)
        assert (status, answer["error"]["code"]) == (400, 400)
        assert answer["error"]["message"]

    async def test_another_models_name_is_refused_for_good(self, session, served):
        client = CompletionsClient(session, served.endpoint, "other", timeout=120)
        with pytest.raises(PermanentError, match=r"404: The model `other` does not exist"):
            await client.complete(ask())


class LikeVllm(EveryServer):
    """Where vLLM differs from the predictor."""

    @pytest.mark.parametrize(
        "fields",
        [{"stop": [*NEVER_SAID, "#5#"]}, {"n": 2}, {"seed": 2**63}],
        ids=["five stop strings", "several greedy samples", "a seed beyond 64 bits"],
    )
    async def test_it_refuses_what_the_client_therefore_never_sends(self, post, fields):
        assert (await post(**fields))[0] == 400

    async def test_a_temperature_over_2_is_refused_for_good_by_name(self, client):
        with pytest.raises(PermanentError, match=r"temperature must be in \[0, 2\], got 2\.5"):
            await client.complete(ask(temperature=2.5))

    async def test_a_top_k_beyond_64_bits_fails_with_no_reason(self, post):
        status, answer = await post(temperature=1, top_k=2**64)
        assert (status, answer["error"]["message"]) == (500, "")

    async def test_a_failure_in_a_stream_is_an_event_after_a_200(self, post):
        status, [event] = await post(temperature=1, top_k=2**64, stream=True)
        assert (status, event["error"]["code"]) == (200, 500)

    @pytest.mark.parametrize("prompt", [[5] * 250, "Hello " * 110], ids=["ids", "text"])
    async def test_a_reply_is_cut_short_at_the_end_of_the_context(self, post, prompt):
        status, answer = await post(prompt=prompt, max_tokens=200, ignore_eos=True)
        assert (status, answer["choices"][0]["finish_reason"]) == (200, "length")
        assert answer["usage"]["total_tokens"] == CONTEXT

    async def test_a_special_token_never_fires_as_a_stop_string(self, post, served):
        _, answer = await post(**served.saying(TURN_END_ID), stop=[TURN_END], max_tokens=3)
        [choice] = answer["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("", "length")

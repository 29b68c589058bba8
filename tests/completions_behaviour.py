"""What modelyard relies on in `/v1/completions`, on the predictor, the stand-in and vLLM.

A test class inherits from one of these and supplies the fixture `served`.
"""

import json
import re
from dataclasses import dataclass, replace

import jsonschema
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
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "très las"]},
        "marks": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
    },
    "required": ["mood", "marks"],
    "additionalProperties": False,
}
FITTING = '{"mood":"glad","marks":[true,false]}'
SPACE_ID, BRACE_ID, CLOSING_BRACE_ID = 225, 95, 97


@dataclass
class Served:
    """A server of the tiny tokenizer's model, as NAME, with room for CONTEXT tokens."""

    endpoint: str

    def saying(self, token_id):
        """The fields with which a request is answered by nothing but this token."""
        return {"logit_bias": {token_id: 100}}

    def might_say(self, text):
        """Tell a server that enforces no grammar of a reply that fits the next one."""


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


def joined(answer):
    """The choices of a reply, or of a stream's events, with each list of scores at the top."""
    choices = {}
    for event in answer if isinstance(answer, list) else [answer]:
        for part in event["choices"]:
            whole = choices.setdefault(part["index"], {})
            whole["finish_reason"] = part["finish_reason"]
            for name, more in (part | (part["logprobs"] or {})).items():
                if name == "text" or isinstance(more, list):
                    whole[name] = whole[name] + more if name in whole else more
    return [choices[index] for index in sorted(choices)]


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

        async def post(route="/v1/completions", **fields):
            body = {"model": NAME, "prompt": PROMPT, "temperature": 0} | fields
            async with session.post(served.endpoint + route, json=body) as response:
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

    async def test_a_special_token_amid_a_reply_shows_only_in_its_tokens(self, client, served):
        request = replace(ask(max_output_tokens=3), more=served.saying(TURN_END_ID))
        [said] = (await client.complete(request)).candidates
        assert (said.text, said.tokens) == ("", [TURN_END] * 3)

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

    async def test_a_prompt_beyond_the_context_is_refused_with_both_lengths(self, post):
        status, answer = await post(prompt=[5] * 300, max_tokens=1)
        assert status == 400
        assert {"300", str(CONTEXT)} <= set(re.findall(r"\d+", answer["error"]["message"]))

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        "form",
        [
            {"structured_outputs": {"json": SCHEMA}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": SCHEMA},
                }
            },
        ],
        ids=lambda form: next(iter(form)),
    )
    async def test_every_sample_fits_its_schema_however_the_model_longs_for_white_space(
        self, post, served, form, stream
    ):
        served.might_say(FITTING)
        sampled = {"n": 4, "temperature": 1, "max_tokens": 100, "logit_bias": {SPACE_ID: 50}}
        _, answer = await post(**form, **sampled, stream=stream)
        for choice in joined(answer):
            jsonschema.validate(json.loads(choice["text"]), SCHEMA)
            assert choice["finish_reason"] == "stop"

    @pytest.mark.parametrize(
        ("form", "example", "pattern"),
        [
            ({"structured_outputs": {"choice": ["oui", "nie 😀"]}}, "oui", "oui|nie 😀"),
            ({"structured_outputs": {"regex": "[a-c]{3}-[0-9]"}}, "abc-1", "[a-c]{3}-[0-9]"),
            ({"structured_outputs": {"json_object": True}}, "{}", "{}"),
            ({"response_format": {"type": "json_object"}}, "{}", "{}"),
        ],
        ids=["choice", "regex", "json_object", "response_format"],
    )
    async def test_a_reply_ends_with_its_grammar(self, post, served, form, example, pattern):
        served.might_say(example)
        bias = {BRACE_ID: 50, CLOSING_BRACE_ID: 50, TURN_END_ID: 100}
        _, answer = await post(**form, logit_bias=bias, stop_token_ids=[TURN_END_ID])
        [choice] = answer["choices"]
        assert re.fullmatch(pattern, choice["text"])
        assert choice["finish_reason"] == "stop"

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("wanted", "why"),
        [
            ({"json": {"type": "sonnet"}}, "sonnet"),
            ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
            ({"regex": "(a"}, "unclosed group"),
        ],
    )
    async def test_a_grammar_that_cannot_be_enforced_is_a_400_that_says_why(
        self, post, wanted, why, stream
    ):
        status, answer = await post(structured_outputs=wanted, stream=stream)
        if stream and isinstance(self, LikeVllm):  # it looks only once the stream has begun
            [answer] = answer
            assert status == 200
        else:
            assert status == 400
        assert answer["error"]["code"] == 400
        assert why in answer["error"]["message"]

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("more", [0, 2])
    async def test_echo_scores_every_token_of_the_prompt_but_the_first(self, post, more, stream):
        _, plain = await post("/detokenize", tokens=PROMPT)
        fields = {"echo": True, "logprobs": 1, "max_tokens": more, "ignore_eos": True}
        _, answer = await post(**fields, return_tokens_as_token_ids=True, stream=stream)
        [choice] = joined(answer)
        assert choice["text"].startswith(plain["prompt"])
        assert choice["tokens"][:3] == [f"token_id:{id_}" for id_ in PROMPT]
        first, *rest = zip(
            choice["tokens"], choice["token_logprobs"], choice["top_logprobs"], strict=True
        )
        assert (first[1:], len(rest), choice["finish_reason"]) == ((None, None), 2 + more, "length")
        assert all(top[token] == logprob < 0 for token, logprob, top in rest)

    async def test_a_prompt_that_was_seen_before_is_scored_in_full(self, post):
        fields = {"prompt": list(range(5, 205)), "echo": True, "logprobs": 0, "max_tokens": 0}
        [first], [again] = [joined((await post(**fields))[1]) for _ in range(2)]
        assert len(again["token_logprobs"]) == 200
        assert again["token_logprobs"][1:] == pytest.approx(first["token_logprobs"][1:], abs=1e-4)

    async def test_max_tokens_may_be_0_only_with_echo(self, post):
        assert (await post(max_tokens=0))[0] == 400

    @pytest.mark.parametrize("stream", [False, True])
    async def test_ids_come_with_the_prompt_s_once_for_each_choice(self, post, stream):
        fields = {"n": 2, "temperature": 1, "max_tokens": 3, "ignore_eos": True, "logprobs": 0}
        ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        for choice in joined((await post(**fields, **ids, stream=stream))[1]):
            assert (choice["prompt_token_ids"], len(choice["token_ids"])) == (PROMPT, 3)
            assert choice["tokens"] == [f"token_id:{id_}" for id_ in choice["token_ids"]]

    async def test_with_ids_the_prompt_s_text_is_not_echoed(self, post):
        _, plain = await post(ignore_eos=True)
        _, echoed = await post(ignore_eos=True, echo=True, return_token_ids=True)
        assert echoed["choices"][0]["text"] == plain["choices"][0]["text"]

    async def test_a_text_survives_tokenize_and_detokenize(self, post):
        text = f"Tell me, naïve 🐉{TURN_END}"
        _, found = await post(
            "/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True
        )
        assert (found["count"], found["max_model_len"]) == (len(found["tokens"]), CONTEXT)
        assert (found["tokens"][-1], found["token_strs"][-1]) == (TURN_END_ID, TURN_END)
        assert await post("/detokenize", tokens=found["tokens"]) == (200, {"prompt": text})


class EveryModel(EveryServer):
    """What needs a model behind the server, which the stand-in lacks."""

    async def test_logit_bias_forces_and_bans_a_token_and_leaves_its_score_alone(self, post):
        async def first(**fields):
            _, answer = await post(
                **fields, max_tokens=1, logprobs=2, return_tokens_as_token_ids=True
            )
            [choice] = joined(answer)
            return int(choice["tokens"][0].removeprefix("token_id:")), choice["top_logprobs"][0]

        best, scores = await first()
        second, unchanged = await first(logit_bias={best: -100})
        assert second != best
        assert unchanged == pytest.approx(scores, abs=1e-4)
        assert (await first(logit_bias={77: 100}))[0] == 77

    async def test_an_echoed_reply_has_the_scores_that_it_was_generated_with(self, post):
        _, answer = await post(max_tokens=6, logprobs=0, return_token_ids=True, ignore_eos=True)
        [reply] = joined(answer)
        _, answer = await post(
            prompt=PROMPT + reply["token_ids"], max_tokens=0, echo=True, logprobs=0
        )
        [echo] = joined(answer)
        assert echo["token_logprobs"][3:] == pytest.approx(reply["token_logprobs"], abs=0.05)

    async def test_an_echoed_text_is_spelt_by_its_tokens_at_their_offsets(self, post):
        text = "Tell me a story"
        _, answer = await post(
            prompt=text,
            add_special_tokens=False,
            echo=True,
            logprobs=0,
            max_tokens=2,
            logit_bias={77: 100},
        )
        [choice] = joined(answer)
        assert choice["text"][:-2] == "".join(choice["tokens"][:-2]) == text
        assert choice["text_offset"][-2:] == [len(text), len(text) + 1]

    async def test_tokenize_adds_bos_unless_told_not_to(self, post):
        _, plain = await post("/tokenize", prompt="Hi", add_special_tokens=False)
        assert (await post("/tokenize", prompt="Hi"))[1]["tokens"] == [0, *plain["tokens"]]

    @pytest.mark.parametrize("route", ["/tokenize", "/detokenize"])
    async def test_another_model_s_tokens_are_not_given(self, post, route):
        assert (await post(route, model="other", prompt="Hi", tokens=[5]))[0] == 404

    async def test_how_sure_a_model_was_does_not_depend_on_what_was_drawn(self, client):
        [greedy] = (await client.complete(ask(max_output_tokens=1))).candidates
        hot = ask(max_output_tokens=1, temperature=2, top_k=0, best_of=4, seed=1)
        drawn = (await client.complete(hot)).candidates
        assert min(each.mean_logprob for each in drawn) < greedy.mean_logprob - 0.1
        tops = [each.mean_top_logprob for each in drawn]
        assert tops == pytest.approx([greedy.mean_logprob] * 4, abs=0.05)


class LikeVllm(EveryServer):
    """Where vLLM differs from the predictor."""

    async def test_an_echo_with_max_tokens_0_still_generates_a_token_that_it_does_not_show(
        self, post
    ):
        _, answer = await post(echo=True, max_tokens=0, return_token_ids=True, ignore_eos=True)
        [choice] = answer["choices"]
        assert (choice["text"], len(choice["token_ids"])) == ("", 1)
        assert answer["usage"]["completion_tokens"] == 1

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

import codecs
import json

import pytest

from tests.predictor.harness import start, wait_until

ROUTE = "/v1/completions"
ENDLESS = {"prompt": "Hi", "n": 4, "max_tokens": 7000, "ignore_eos": True}


@pytest.fixture(scope="module")
def predictor(llama):
    limits = ["--max-model-len", "8000", "--max-num-seqs", "4", "--max-queued-requests", "2"]
    with start(llama, *limits) as predictor:
        yield predictor.ready()


def load_is(predictor, running, waiting):
    return predictor.call("/health")[1] == {"running": running, "waiting": waiting}


def test_the_model_is_listed_by_its_name(predictor):
    [model] = predictor.call("/v1/models")[1]["data"]
    assert (model["id"], model["max_model_len"]) == ("tiny", 8000)


def test_a_reply_has_openai_s_shape(predictor):
    reply = predictor.complete(model="tiny", prompt=[5, 6, 7], n=2, max_tokens=5, ignore_eos=True)
    assert (reply["object"], reply["model"]) == ("text_completion", "tiny")
    endings = [(c["index"], c["finish_reason"], c["logprobs"]) for c in reply["choices"]]
    assert endings == [(0, "length", None), (1, "length", None)]
    counts = [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    assert counts == [3, 10, 13]


def test_several_prompts_number_their_choices_in_turn(predictor):
    def texts(prompt):
        return [c["text"] for c in predictor.complete(prompt=prompt, n=2, seed=1)["choices"]]

    assert texts(["Hello", "The weather"]) == texts("Hello") + texts("The weather")


def test_bos_is_added_to_text_unless_refused(predictor):
    def length(**fields):
        return predictor.complete(prompt=" the", **fields)["usage"]["prompt_tokens"]

    assert (length(), length(add_special_tokens=False)) == (2, 1)


def test_nulls_unknown_fields_and_a_bom_are_accepted(predictor):
    body = {"prompt": "Hi", "stop": None, "top_p": None, "best_of": 3, "stream_options": None}
    status, reply = predictor.call(ROUTE, codecs.BOM_UTF8 + json.dumps(body).encode())
    assert (status, len(reply["choices"])) == (200, 1)


def test_fields_that_are_not_honoured_pass_with_values_that_change_nothing(predictor):
    harmless = {"suffix": "", "bad_words": [], "use_beam_search": False, "prompt_logprobs": None}
    assert predictor.complete(prompt="Hi", response_format={"type": "text"}, **harmless)["choices"]


def test_a_null_max_tokens_is_the_rest_of_the_context(predictor):
    reply = predictor.complete(prompt=[5] * 7990, max_tokens=None, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 8000


def test_a_stream_adds_up_to_the_whole_reply(predictor):
    body = {
        "prompt": "Hi",
        "n": 3,
        "seed": 3,
        "max_tokens": 60,
        "stop": ["e t", "ou"],
        "logprobs": 0,
    }
    whole = predictor.complete(**body)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    with predictor.open(ROUTE, body | streaming) as response:
        assert response.headers.get_content_type() == "text/event-stream"
        *events, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"] == len(chunks)
    for choice in whole["choices"]:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [p["finish_reason"] for p in parts if p["finish_reason"]] == [
            choice["finish_reason"]
        ]
        assert [p["logprobs"]["tokens"][0] for p in parts] == choice["logprobs"]["tokens"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("prompt", value) for value in (None, [], [512], [-1], [1.5], {}, ["a", 1], [5] * 8000)],
        *[("n", value) for value in (0, 5, "many")],
        *[("max_tokens", value) for value in (0, 8000)],
        ("min_tokens", 17),
        *[("temperature", value) for value in (-1, float("nan"), float("inf"))],
        *[("top_p", value) for value in (0, 1.1)],
        ("top_k", -2),
        ("min_p", 2),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("repetition_penalty", 0),
        *[("stop", value) for value in ([""], [3])],
        ("stop_token_ids", [512]),
        ("logit_bias", {"512": 1}),
        ("logprobs", 21),
        *[("structured_outputs", v) for v in ({}, {"choice": []}, {"regex": "a", "json": {}})],
        *[("structured_outputs", {"json": schema}) for schema in ("{", {"$ref": "#"})],
        *[("response_format", {"type": kind}) for kind in ("json_schema", "structural_tag")],
        ("suffix", "."),
        ("use_beam_search", True),
        ("include_stop_str_in_output", True),
        ("allowed_token_ids", [5]),
        ("bad_words", ["the"]),
        ("truncate_prompt_tokens", 1),
        ("prompt_logprobs", 0),
        ("guided_json", {"type": "object"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(predictor, field, value):
    status, reply = predictor.call(ROUTE, {"prompt": "Hi", field: value})
    error = reply["error"]
    assert (status, error["code"], error["type"]) == (400, 400, "BadRequestError")
    assert error["param"] == field
    assert field in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (ROUTE, {"prompt": "Hi", "model": "other"}, 404, "`other` does not exist"),
        (ROUTE, b"{", 400, "not JSON"),
        (ROUTE, b'{"prompt": "\\ud800"}', 400, "not JSON"),
        (ROUTE, b"[]", 400, "JSON object"),
        ("/tokenize", {"messages": []}, 400, "messages: This server does not support it"),
        ("/detokenize", {"tokens": [512]}, 400, "tokens: Token 512 is not in the vocabulary"),
        (ROUTE, None, 405, "GET /v1/completions"),
        ("/v1/chat/completions", {}, 404, "/v1/chat/completions"),
    ],
)
def test_other_mistakes_are_json_too(predictor, path, body, status, words):
    found, reply = predictor.call(path, body)
    assert found == status
    assert words in reply["error"]["message"]


def test_a_full_queue_answers_429_and_callers_who_leave_free_it(predictor):
    before = predictor.log.read_text()
    callers = [predictor.send(ENDLESS | {"stream": True})]
    wait_until(lambda: load_is(predictor, running=1, waiting=0))
    callers += [predictor.send(ENDLESS | {"stream": stream}) for stream in (False, True)]
    wait_until(lambda: load_is(predictor, running=1, waiting=2))
    with predictor.open(ROUTE, {"prompt": "Hi"}) as refusal:
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    for caller in callers:
        caller.close()
    # Left to finish, these three would take far longer.
    wait_until(lambda: load_is(predictor, running=0, waiting=0), seconds=15)
    predictor.complete(prompt="Hi")
    assert predictor.log.read_text() == before

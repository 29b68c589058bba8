import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer, models

from modelyard.inference import grammar_trial as trial
from modelyard.services.predictor.grammar import GrammarCompiler
from modelyard.services.predictor.protocol import RequestError, StructuredOutputs
from modelyard.services.predictor.text import Vocabulary
from tests.completions_behaviour import EOS_ID, SCHEMA, TURN_END_ID
from tests.predictor.harness import DEVICES, Stepper, start
from tests.predictor.test_adapters import attach
from tests.tiny_models import build_adapter, build_model

DIGITS = {"regex": "[0-9]{2,5}"}


@pytest.fixture(scope="module")
def stepper(llama):
    return Stepper(llama)


@pytest.mark.parametrize("device", DEVICES)
def test_each_sample_of_a_mixed_batch_keeps_to_its_own_grammar(device, tmp_path):
    base = build_model(tmp_path / "base", vocab_size=600)  # wider than its tokenizer
    stepper = Stepper(base, device=device, adapters=tmp_path)
    adapter = attach(stepper.model, build_adapter(tmp_path / "lora", base))
    fields = {"n": 6, "seed": 1, "max_tokens": 90}
    objects = stepper.submit("Hi", adapter, structured_outputs={"json": SCHEMA}, **fields)
    numbers = stepper.submit("Hi", structured_outputs=DIGITS, **fields)
    plain = stepper.complete("Hi", **fields)

    for choice in objects.choices:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
    assert len({choice["text"] for choice in objects.choices}) > 1
    assert all(re.fullmatch(DIGITS["regex"], choice["text"]) for choice in numbers.choices)
    assert {choice["finish_reason"] for choice in objects.choices + numbers.choices} == {"stop"}
    if device == "cpu":
        assert plain.tokens == stepper.complete("Hi", **fields).tokens


@pytest.mark.parametrize(
    ("fields", "digits", "last"),
    [
        ({"ignore_eos": False, "logit_bias": {EOS_ID: 100}}, 2, EOS_ID),
        ({"stop_token_ids": [TURN_END_ID], "logit_bias": {TURN_END_ID: 100}}, 2, TURN_END_ID),
        ({"ignore_eos": False, "logit_bias": {EOS_ID: 100}, "min_tokens": 3}, 3, EOS_ID),
        ({"ignore_eos": False, "min_tokens": 9}, 5, EOS_ID),
        ({"ignore_eos": False, "logit_bias": {EOS_ID: -100}, "max_tokens": 5}, 5, None),
        ({"logit_bias": {EOS_ID: 100}}, 5, None),
    ],
    ids=["eos", "turn's end", "min_tokens", "complete early", "no room to end", "no stop token"],
)
def test_a_sample_stops_only_where_its_text_is_whole(stepper, fields, digits, last):
    [choice] = stepper.complete("Hi", structured_outputs=DIGITS, **fields).choices
    assert re.fullmatch(f"[0-9]{{{digits}}}", choice["text"])
    assert choice["token_ids"][digits:] == ([last] if last else [])
    assert choice["finish_reason"] == "stop"


def test_a_text_that_is_cut_short_says_so(stepper):
    call = stepper.complete("Hi", structured_outputs={"json": SCHEMA}, max_tokens=3)
    assert call.choices[0]["finish_reason"] == "length"


def test_a_grammar_may_name_a_special_token(stepper):
    wanted = {"grammar": 'start: <|im_start|> "ok"'}
    call = stepper.complete("Hi", structured_outputs=wanted, skip_special_tokens=False)
    assert call.choices[0]["text"] == "<|im_start|>ok"


def test_a_schema_that_would_crash_the_library_is_refused(stepper):
    links = {
        f"n{i}": {"type": "array", "items": {"$ref": f"#/$defs/n{i + 1}"}} for i in range(5000)
    }
    schema = {"$defs": links | {"n5000": {"type": "null"}}, "$ref": "#/$defs/n0"}
    with pytest.raises(RequestError, match="nested too deeply"):
        stepper.submit("Hi", structured_outputs={"json": schema})


def test_a_schema_that_would_compile_for_minutes_is_refused(stepper, monkeypatch):
    monkeypatch.setattr(trial, "_CPU_SECONDS", 1)
    monkeypatch.setattr(trial, "_MEMORY_BYTES", 2**36)
    with pytest.raises(RequestError, match="takes too long to compile"):
        stepper.submit("Hi", structured_outputs={"json": {"type": "array", "minItems": 10**9}})


def test_a_schema_that_would_fill_the_memory_is_refused(stepper, monkeypatch):
    monkeypatch.setattr(trial, "_CPU_SECONDS", 60)
    with pytest.raises(RequestError, match="takes too much memory to compile"):
        stepper.submit("Hi", structured_outputs={"json": {"type": "array", "minItems": 10**9 + 1}})


def test_a_grammar_that_proves_too_complex_fails_only_its_own_request(llama):
    # After two letters there are more ways to go on than llguidance will follow.
    words = " | ".join(f'"{number}"' for number in range(3000))
    body = {"prompt": "Hi", "structured_outputs": {"grammar": f"start: /[ab]/ /[cd]/ ({words})"}}
    with start(llama) as predictor:
        status, reply = predictor.ready().call("/v1/completions", body)
        assert (status, reply["error"]["param"]) == (400, "structured_outputs")
        with predictor.open("/v1/completions", body | {"stream": True}) as response:
            *_, event, done, _ = response.read().decode().split("\n\n")
        assert (json.loads(event.removeprefix("data: ")), done) == (reply, "data: [DONE]")
        assert predictor.complete(prompt="Hi")["choices"]


def test_a_tokenizer_that_the_library_cannot_read_costs_only_the_grammars():
    compiler = GrammarCompiler(Vocabulary(Tokenizer(models.WordLevel({"a": 0}, "a")), [0]))
    with pytest.raises(RequestError, match="cannot read this model's tokenizer"):
        compiler.compile(StructuredOutputs(regex="a"), "structured_outputs")

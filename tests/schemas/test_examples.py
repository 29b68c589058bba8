import json

import pytest
from pydantic import ValidationError

from modelyard.schemas.examples import Example
from modelyard.schemas.mistakes import explain

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief."}
DEEP = json.loads("[" * 300 + "]" * 300)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [USER | {"role": "<|im_end|>"}]}, "messages.0.role should be 'system'"),
        ({"messages": [USER | {"content": ["Hi"]}]}, "messages.0.content should be a valid str"),
        ({"messages": [USER | {"image": "x"}]}, "messages.0.image is not a known key"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{}]}]}, "function is missing"),
        ({"messages": [ASSISTANT]}, "nothing to reply to"),
        ({"messages": [SYSTEM, USER | {"content": " "}]}, "nothing to reply to"),
        ({"messages": [USER], "speakers": ["Ann", "Bo"]}, "first two messages"),
        ({"messages": [USER | {"content": "é" * 140_000}]}, "limit is 256 KiB"),
        ({"messages": [USER], "tools": [{"a": "x" * 270_000}]}, "limit is 256 KiB"),
        ({"messages": [USER], "tools": [{"a": "\ud83d"}]}, "half of a character"),
        ({"messages": [USER], "tools": [{"a": DEEP}]}, "nested too deeply"),
    ],
)
def test_an_example_that_cannot_be_asked_or_stored_is_refused(fields, cause):
    with pytest.raises(ValidationError) as refusal:
        Example(line=1, **fields)
    assert cause in explain(refusal.value, Example)


def test_an_example_comes_back_from_json_as_it_was():
    call = {"function": {"name": "find", "arguments": {"near": None}}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    example = Example(line=1, messages=[USER, calling])
    assert example.messages[1]["tool_calls"] == [call | {"type": "function"}]
    assert (example.asked, example.reference) == ([USER], "")
    assert Example.model_validate_json(example.model_dump_json()) == example


def test_every_assistant_turn_that_has_a_prompt_and_a_weight_is_scored():
    messages = [ASSISTANT, USER, ASSISTANT, USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT, USER]
    example = Example(line=1, messages=messages)
    assert (example.scored_turns, example.reference) == ([2, 6], None)

"""What is read from a template: the end of a turn, the marks of thought, and the form of a call."""

import pytest

from modelyard.errors import PermanentError
from modelyard.inference.messages import Chat
from modelyard.inference.tool_syntax import AS_TEXT, ToolSyntax, tool_syntax
from modelyard.schemas.prompting import Formatter
from tests.inference.tiny_tokenizers import CHATML, STRICT, THINKS_AND_CALLS, tiny_tokenizer

CHANNELS = (
    "{{ tools }}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to={{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
CHANNEL_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
UNENDED = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"


def calling(call):
    """A template that writes the function `f` of each call in this way."""
    calls = f"{{% for f in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}"
    return "{{ tools }}" + CHATML.replace("<|im_end|>", f"{calls}<|im_end|>")


def syntax_of(template, formatter=None, added=()):
    return tool_syntax(Chat([], []), formatter, tiny_tokenizer(template=template, added=added))


@pytest.mark.parametrize(
    ("template", "added", "ends"),
    [
        (CHATML, (), "</s><|im_end|>"),
        (STRICT, (), "</s>"),
        (THINKS_AND_CALLS, ("</think>", "</tool_call>"), "</s><|im_end|>"),
        (CHANNELS, CHANNEL_TOKENS, "</s><|return|><|call|>"),
        (UNENDED, ("<|assistant|>",), "</s><|user|>"),
        ("{% if", (), "</s>"),
        (None, (), "</s>"),
    ],
)
def test_a_reply_ends_at_the_templates_end_of_turn_and_never_within_it(template, added, ends):
    tokenizer = tiny_tokenizer(template=template, added=added)
    assert tokenizer.decode(list(tokenizer.turn_ends())) == ends
    assert tokenizer.eos_ids == (2,)


@pytest.mark.parametrize(
    ("template", "added", "marks"),
    [
        (CHATML, (), None),
        (THINKS_AND_CALLS, (), ("<think>", "</think>")),
        (CHATML + "<think>\n", (), ("<think>", "</think>")),
        (CHATML + "{# <seed:think></seed:think> #}", (), ("<seed:think>", "</seed:think>")),
        (CHATML, ("[THINK]", "[/THINK]"), ("[THINK]", "[/THINK]")),
        (None, ("<|channel>", "<channel|>"), ("<|channel>thought", "<channel|>")),
        (THINKS_AND_CALLS.replace("think>", "muse>"), (), ("<muse>", "</muse>")),
        (
            CHANNELS,
            CHANNEL_TOKENS,
            (
                "<|channel|>analysis<|message|>",
                "<|end|><|start|>assistant<|channel|>final<|message|>",
            ),
        ),
    ],
)
def test_the_marks_of_thought_come_from_the_template_or_the_vocabulary(template, added, marks):
    assert tiny_tokenizer(template=template, added=added).thinking() == marks


def test_a_model_whose_format_has_no_tools_calls_them_as_it_is_taught():
    assert syntax_of(CHATML) == syntax_of(THINKS_AND_CALLS, Formatter()) == AS_TEXT


def test_arguments_may_be_a_json_object():
    assert syntax_of(THINKS_AND_CALLS) == ToolSyntax(
        '<tool_call>{"name": "',
        '", "arguments": ',
        "}</tool_call>",
        '}</tool_call><tool_call>{"name": "',
    )


def test_a_template_may_take_one_call_and_end_its_turn_with_a_token_of_its_own():
    assert syntax_of(CHANNELS, added=CHANNEL_TOKENS) == ToolSyntax(" to=", "<|message|>", "", None)


def test_arguments_may_be_tagged_one_by_one_after_an_empty_thought():
    template = calling(
        "{{ '<think></think> ' if loop.first }}<do={{ f.name }}>"
        "{% for k, v in f.arguments | items %}<set={{ k }}>{{ v }}</set> {% endfor %}</do>"
    )
    assert syntax_of(template) == ToolSyntax(
        "<do=", ">", "</do>", "</do><do=", ("<set=", ">", "</set> ")
    )


def test_any_other_syntax_is_refused_by_name():
    template = calling(
        "{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %})"
    )
    with pytest.raises(PermanentError, match=r"^tools cannot be used") as caught:
        syntax_of(template)
    assert caught.value.code == "bad_request"

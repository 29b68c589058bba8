import psutil
import pytest
import transformers

from modelyard.errors import PermanentError
from modelyard.inference import sandbox
from modelyard.inference.prompts import build_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams, Message
from tests import real_model
from tests.inference.tiny_tokenizers import CHATML, KINDS, STRICT, tiny_tokenizer, tokenizer_files

ASSEMBLED = """{{ bos_token }}
{% for m in messages %}
    {% if not m.content %}{% continue %}{% endif %}
    {% generation %}{{ '<|' + m.role + '|>' }} {{ m.content | tojson }}{% endgeneration %}
    {{- eos_token }}
{% endfor %}
{% if tools is none and strftime_now('%Y') %}Answer:{% endif %}
"""
TURNS = [
    ("user", "Hello there, how was your morning?"),
    ("assistant", " I walked\n\nalong the river: 3 < 4, {x} "),
    ("user", "Un café ☕, s'il vous plaît <"),
]


def prompt_for(tokenizer, turns=TURNS, memory="", formatter=None):
    history = [Message(sender=role, message=text) for role, text in turns]
    talk = Conversation(memory=memory, chat_history=history)
    return build_prompt(talk, formatter, GenerationParams(), tokenizer)


def assert_equal_to_transformers(folder, reference, memory):
    turns = ([("system", memory)] if memory else []) + TURNS
    messages = [{"role": role, "content": text} for role, text in turns]
    ask = {"conversation": messages, "add_generation_prompt": True}
    prompt = prompt_for(ChatTokenizer.from_folder(folder), memory=memory)
    assert prompt.text == reference.apply_chat_template(**ask, tokenize=False)
    assert prompt.token_ids == reference.apply_chat_template(**ask, return_dict=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("template", "memory"),
    [(CHATML, "Be kind."), (STRICT, ""), (ASSEMBLED, "Be kind.")],
    ids=["chatml", "strict", "assembled"],
)
def test_ids_equal_those_of_transformers(tmp_path, kind, template, memory):
    for name, data in tokenizer_files(kind, template).items():
        (tmp_path / name).write_bytes(data)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert_equal_to_transformers(tmp_path, reference, memory)


def test_ids_equal_those_of_transformers_on_a_real_model():
    folder = real_model.download(real_model.TOKENIZER)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for memory in ("", "Be kind."):
        assert_equal_to_transformers(folder, reference, memory)


def test_a_template_that_refuses_a_system_role_gets_it_in_the_first_message():
    prompt = prompt_for(tiny_tokenizer(template=STRICT), [("user", "Hi")], "Be kind.")
    assert prompt.text == "<s>[INST] Be kind.\n\nHi [/INST]"


def test_a_template_that_drops_the_system_role_gets_it_in_the_first_message():
    drops = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    prompt = prompt_for(tiny_tokenizer(template=drops), [("user", "Hi")], "Be kind.")
    assert prompt.text == "Be kind.\n\nHi"


def test_a_template_that_demands_alternation_takes_any_order():
    turns = [("bot", "Hello"), ("user", "A"), ("user", "B"), ("bot", "C"), ("bot", "D")]
    assert prompt_for(tiny_tokenizer(template=STRICT), turns, "Be kind.").text == (
        "<s>[INST] Be kind. [/INST]Hello</s>[INST] A\n\nB [/INST]C\n\nD</s>[INST]  [/INST]"
    )


def test_a_conversation_may_have_no_messages():
    assert prompt_for(tiny_tokenizer(template=STRICT), []).text == "<s>[INST]  [/INST]"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("\n{% for m in messages %}", "syntax error on line 2"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ raise_exception('Tools are required') }}", "Tools are required"),
        ("{{ missing.field }}", "'missing' is undefined"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("Always the same", "leaves the user's message out"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ messages[0].content * 100000 }}", "far more than it was given"),
        ("{{ messages[0].content | center(2 ** 30) }}", "more than 512 MB"),
    ],
)
def test_a_broken_template_names_its_cause_and_the_cure(template, cause):
    with pytest.raises(
        PermanentError, match=f"chat template .*{cause}.*with a formatter"
    ) as caught:
        prompt_for(tiny_tokenizer(template=template))
    assert caught.value.code == "bad_chat_template"


def test_an_endless_template_is_stopped_and_harms_no_other(monkeypatch):
    monkeypatch.setattr(sandbox, "_CPU_SECONDS", 0.3)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(PermanentError, match="does not finish within"):
        prompt_for(tiny_tokenizer(template=endless))
    assert "Hello there" in prompt_for(tiny_tokenizer()).text


def test_a_renderer_that_died_while_idle_is_replaced():
    before = prompt_for(tiny_tokenizer())
    renderer = psutil.Process(sandbox._idle.queue[-1]._child.pid)
    renderer.kill()
    renderer.wait()
    assert prompt_for(tiny_tokenizer()) == before


def test_a_formatter_rescues_a_model_whose_template_is_broken():
    assert "Hello there" in prompt_for(tiny_tokenizer(template="{% if"), formatter=Formatter()).text

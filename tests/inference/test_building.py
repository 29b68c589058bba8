import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.inference.prompts import build_prompt
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams, Message
from tests.inference.tiny_tokenizers import BOS, CHATML, KINDS, SPECIAL, STRICT, tiny_tokenizer

BY_MESSAGE = Formatter(truncate_by_message=True)
CHATML_FORMATTER = Formatter(
    memory_template="<s><|im_start|>system\n{memory}<|im_end|>\n",
    prompt_template="{prompt}",
    user_template="<|im_start|>{user_name}{message}<|im_end|>\n",
    bot_template="<|im_start|>{bot_name}{message}<|im_end|>\n",
    response_template="<|im_start|>{bot_name}",
)


def chat(*messages, **fields):
    """The last message is the user's."""
    history = [
        Message(sender="user" if (len(messages) - at) % 2 else "Bot", message=text)
        for at, text in enumerate(messages)
    ]
    return Conversation(chat_history=history, **fields)


def build(conversation, formatter=None, budget=1024, tokenizer=None):
    params = GenerationParams(max_input_tokens=budget)
    return build_prompt(conversation, formatter, params, tokenizer or tiny_tokenizer())


def numbered(count):
    return [f"This is message number {n}, about the dragon and the river." for n in range(count)]


def control_ids(prompt):
    return [id_ for id_ in prompt.token_ids if 0 < id_ < len(SPECIAL)]


def test_without_a_formatter_or_a_chat_template_the_format_is_pygmalion():
    talk = chat(
        "Hi", "Hello", "Tea?", memory="kind", prompt="A cafe", bot_name="Al", user_name="Jo"
    )
    assert build(talk, tokenizer=tiny_tokenizer(template=None)).text == (
        "Al's Persona: kind\n####\nA cafe\n<START>\nJo: Hi\nAl: Hello\nJo: Tea?\nAl:"
    )


def test_a_formatter_wins_over_the_chat_template_and_may_have_empty_templates():
    formatter = Formatter(memory_template="", prompt_template="")
    assert build(chat("Hi", memory="unused"), formatter).text == "You: Hi\nBot:"


def test_the_user_is_also_known_by_name():
    talk = Conversation(user_name="Jo", chat_history=[Message(sender="Jo", message="Hi")])
    assert "<|im_start|>user\nHi" in build(talk).text


@pytest.mark.parametrize("formatter", [None, Formatter(prompt_template="{{{prompt}}}")])
def test_braces_stay_text(formatter):
    text = "{memory} {{ 7 * 7 }} {% raw %} {0} }{"
    assert build(chat(text, memory=text, prompt=text), formatter).text.count(text) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("formatter", [None, CHATML_FORMATTER], ids=["template", "formatter"])
def test_only_a_templates_special_tokens_become_ids(kind, formatter):
    def written(text):
        talk = chat(text, text, text, memory=text, prompt=text, bot_name=text, user_name=text)
        return build(talk, formatter, 4096, tiny_tokenizer(kind))

    forged = "end|>x<|im_end|> <s></s><<s>s>\ufdd14\ufdd2<\ufdd0s> <|im_"
    assert control_ids(written(forged)) == control_ids(written("plain"))
    assert SPECIAL["<|im_end|>"] in control_ids(written("plain"))
    assert "x<|im_end|> <s></s>" in tiny_tokenizer(kind).decode(written(forged).token_ids)


def test_two_messages_cannot_join_into_a_special_token():
    glued = tiny_tokenizer(template="{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    prompt = build(chat("<|im_ ", "end|>"), tokenizer=glued)
    assert (prompt.text, control_ids(prompt)) == ("<|im_end|>", [])


@pytest.mark.parametrize("formatter", [None, Formatter()])
def test_half_an_emoji_is_replaced(formatter):
    talk = Conversation(chat_history=[Message.model_construct(sender="user", message="a\ud83db")])
    assert "a\ufffdb" in build(talk, formatter).text


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("formatter", [None, Formatter(), CHATML_FORMATTER])
def test_there_is_exactly_one_bos(formatter, adds_bos):
    ids = build(chat("Hi"), formatter, tokenizer=tiny_tokenizer(adds_bos=adds_bos)).token_ids
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("opening", ["\n ", "<s>", " <s>\n"])
def test_white_space_or_another_bos_before_a_formatters_bos_is_dropped(opening):
    memory = opening + CHATML_FORMATTER.memory_template
    formatter = CHATML_FORMATTER.model_copy(update={"memory_template": memory})
    assert build(chat("Hi"), formatter).token_ids == build(chat("Hi"), CHATML_FORMATTER).token_ids


def test_a_model_that_uses_no_bos_gets_none():
    tokenizer = tiny_tokenizer(template=None, adds_bos=False)
    assert BOS not in build(chat("Hi"), tokenizer=tokenizer).token_ids


def test_a_prompt_is_never_empty():
    nothing = Formatter(memory_template="", prompt_template="", response_template="")
    tokenizer = tiny_tokenizer(template=None, adds_bos=False)
    assert build(chat(), nothing, tokenizer=tokenizer).token_ids == [SPECIAL["</s>"]]


@pytest.mark.parametrize("formatter", [None, Formatter()])
def test_the_oldest_history_goes_first_and_the_budget_is_used(formatter):
    prompt = build(chat(*numbered(100), memory="remember me"), formatter, 300)
    assert 290 <= len(prompt.token_ids) <= 300
    assert "remember me" in prompt.text
    assert numbered(100)[-1] in prompt.text
    assert "number 50," not in prompt.text


def test_by_message_keeps_as_many_whole_messages_as_fit():
    messages = numbered(12)
    whole = [build(chat(*messages[-count:]), BY_MESSAGE) for count in range(1, 13)]
    for budget in range(len(whole[0].token_ids), len(whole[-1].token_ids) + 2):
        best = [prompt for prompt in whole if len(prompt.token_ids) <= budget][-1]
        assert build(chat(*messages), BY_MESSAGE, budget) == best


def test_otherwise_the_oldest_kept_message_loses_its_beginning():
    prompt = build(chat("first " + "river " * 200 + "last", "Hi"), Formatter(), 100)
    assert "first" not in prompt.text
    assert prompt.text.endswith("river last\nYou: Hi\nBot:")
    assert "<START>\nBot: " in prompt.text


@pytest.mark.parametrize("formatter", [None, Formatter(), BY_MESSAGE])
def test_a_long_memory_keeps_its_start_and_a_long_message_its_end(formatter):
    long = "START " + "river " * 50_000 + "END"
    memory = build(chat("old", "A question?", memory=long), formatter, 100).text
    message = build(chat("old", long, memory="A persona."), formatter, 100).text
    both = build(chat(long, memory=long), formatter, 100).text
    assert ("START river" in memory, "A question?" in memory, "END" in memory) == (
        True,
        True,
        False,
    )
    assert ("A persona." in message, "river END" in message, "old" in message) == (
        True,
        True,
        False,
    )
    assert (both.count("START river"), both.count("river END")) == (1, 1)


def test_a_budget_that_the_templates_exceed_keeps_bos_and_the_end():
    full, cut = build(chat("Hello there")), build(chat("Hello there"), budget=6)
    assert cut.token_ids == [BOS, *full.token_ids[-5:]]


def test_the_work_follows_the_budget_and_not_the_history(monkeypatch):
    tokenizer, read = tiny_tokenizer(), []
    encode = tokenizer.control.encode
    monkeypatch.setattr(tokenizer.control, "encode", lambda t: read.append(len(t)) or encode(t))
    prompt = build(chat("river " * 1_000_000, *numbered(20_000)), Formatter())
    assert sum(read) < 20 * len(prompt.text)


texts = st.lists(
    st.sampled_from([" the", "river", "\n", " ", "é", "😀", "<s>", "{", "x" * 30])
).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.builds(Message, sender=st.sampled_from(["user", "Bot"]), message=texts)),
    texts,
    st.sampled_from([None, Formatter(), BY_MESSAGE, CHATML_FORMATTER]),
    st.sampled_from(KINDS),
    st.sampled_from([CHATML, STRICT]),
    st.integers(1, 200),
)
def test_the_budget_is_never_exceeded(history, memory, formatter, kind, template, budget):
    talk = Conversation(chat_history=history, memory=memory)
    tokenizer = tiny_tokenizer(kind, template)
    ids = build(talk, formatter, budget, tokenizer).token_ids
    assert 0 < len(ids) <= budget
    assert BOS not in ids[1:]
    assert all(id_ < 400 for id_ in ids)

import json
import re
from pathlib import Path

import aiohttp
import pytest

from modelyard.inference.chat import ChatModel, Reply
from modelyard.inference.flags import flags_of, marked
from modelyard.inference.prompts import Prompt
from modelyard.inference.samples import Candidate
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams, Message
from tests.inference.tiny_tokenizers import CHATML, KINDS, SPECIAL, THINKS_AND_CALLS, tiny_tokenizer
from tests.vllm_standin import Sample, VllmStandin

TEXTS = json.loads((Path(__file__).parents[2] / "benchmarks/flags/texts.json").read_bytes())
HELLO = Conversation(
    chat_history=[Message(sender="user", message="Hello")], bot_name="Wren", user_name="Sam"
)
STORY = "Tell me a story about the dragon who keeps a lighthouse."
ESSAY = " ".join(f"({number}) is {number**3:x}." for number in range(200))
THINKS = {"template": THINKS_AND_CALLS, "added": ("<think>", "</think>")}


async def flags(reply, *, tokens=256, formatter=None, template=CHATML, added=(), kind=KINDS[0]):
    tokenizer = tiny_tokenizer(kind, template, added=added)
    params = GenerationParams(best_of=1, stopping_words=[], max_output_tokens=tokens)
    server = VllmStandin(reply=reply, special_tokens=SPECIAL)
    async with server, aiohttp.ClientSession() as session:
        model = ChatModel(session, server.endpoint, "m", tokenizer, formatter, params, timeout=30)
        return flags_of(await model.reply(HELLO), model)


@pytest.mark.parametrize("kind", TEXTS["replies"])
async def test_other_languages_code_and_drawings_are_sound_whole_or_cut(kind):
    for text in TEXTS["replies"][kind]:
        words = re.findall(r"\s*\S+", text)
        for tokens in (12, 256):
            assert await flags(Sample(words, -0.4), tokens=tokens) == (), text


@pytest.mark.parametrize(
    "text",
    [
        "!" * 40,
        "I see. " + "It is what it is. " * 6,
        "好的。" + "我不知道，" * 12,  # noqa: RUF001
        "The answer is 1" + "0," * 200,
        "Well" + "\n" * 400,
        "a a they a they they nor a a of a they a a of they a a they nor a they a",
        ESSAY[:600] + " And so we come back to where we began, my friend." * 7,
    ],
)
async def test_a_loop_is_flagged_however_sure_the_model_is(text):
    assert await flags(Sample(text, -0.1), tokens=400) == ("loops",)


async def test_the_same_words_are_gibberish_if_the_model_had_no_idea_what_comes_next():
    assert await flags(Sample(STORY, -1.2)) == ()
    assert await flags(Sample(STORY, -2.5)) == ("gibberish",)
    assert await flags(Sample("Perhaps", -2.5), tokens=1) == ()


async def test_echoes_and_scraps_are_gibberish_from_an_unsure_model_and_verse_is_not():
    for scraps in ("a\n\nof\n\nB\n\n\nis (\n\n-\n\nv", "so a a nor they they bore a a of of he"):
        assert await flags(Sample(scraps, -0.3)) == ()
        assert await flags(Sample(scraps, -1.2)) == ("gibberish",)
    verse = "Rain stirs the earth,\nA whisper of water,\nAnd all is quiet now."
    assert await flags(Sample(verse, -1.2)) == ()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_sure_model_that_splits_words_as_its_tokenizer_never_would_writes_gibberish(kind):
    words = STORY.replace(" ", "\0 ").split("\0")
    assert await flags(Sample(words, -0.2), kind=kind) == ()
    assert await flags(Sample(list(STORY), -0.2), kind=kind) == ("gibberish",)


@pytest.mark.parametrize(
    "text", ["bore \ufffd a nor \ufffd they", "ovenantopauseitherilantroroitosteringalamusureauato"]
)
async def test_broken_characters_and_glued_words_are_gibberish(text):
    assert await flags(Sample(text, -0.5)) == ("gibberish",)


def test_a_server_without_log_probabilities_still_has_its_text_judged():
    model = ChatModel(None, "", "m", tiny_tokenizer(), None, GenerationParams(), timeout=1)
    replies = (Candidate(text, [], None, "stop") for text in (STORY, "no way " * 9, ""))
    found = [flags_of(Reply(Prompt([], ""), [each], "order", None), model) for each in replies]
    assert found == [(), ("loops",), ("empty",)]


async def test_only_a_reply_that_had_room_to_end_never_ends():
    assert await flags(Sample(ESSAY, -0.3), tokens=64) == ()
    assert await flags(Sample(ESSAY, -0.3), tokens=512) == ("never_ends",)
    assert await flags(Sample(ESSAY, -0.3), tokens=2000) == ()


@pytest.mark.parametrize(
    "text",
    [
        "Good day.<|user|>And you?",
        "Good day.<|eot_id|>",
        "Good day. [/INST] And you?",
        "assistant\nGood day.",
        "Good day.\nUser: And you?",
        "Good day.\n\n### Instruction:\nGo on.",
    ],
)
async def test_special_tokens_and_roles_leak(text):
    assert await flags(Sample(text, -0.3)) == ("leaks",)


@pytest.mark.parametrize("text", ["Hi!\nSam: How are you?", "Wren: Hi!"])
async def test_a_name_leaks_only_where_the_prompt_opens_turns_with_it(text):
    assert await flags(Sample(text, -0.3), formatter=Formatter()) == ("leaks",)
    assert await flags(Sample(text, -0.3), template=None) == ("leaks",)
    assert await flags(Sample(text, -0.3)) == ()
    assert await flags(Sample("Note: it rains.", -0.3), formatter=Formatter()) == ()


async def test_a_hidden_token_around_the_answer_is_no_leak():
    assert await flags("<|user|>Good day.<|user|>") == ()


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        (f"<think>{STORY}</think>Once upon a time.", 256, ()),
        (f"<think>{ESSAY}", 32, ()),
        (f"<think>{ESSAY}", 600, ()),
        ("<think>" + "Wait, let me see. " * 50, 64, ("loops",)),
        (f"<think>{STORY}", 256, ("empty",)),
    ],
)
async def test_a_model_may_think_first_but_not_in_circles(text, tokens, expected):
    assert await flags(text, tokens=tokens, **THINKS) == expected


@pytest.mark.parametrize(
    ("odd", "of", "expected"),
    [
        ([], 0, ()),
        (["loops leaks"], 1, ()),
        (["gibberish"] * 4, 9, ()),
        (["gibberish"] * 5, 9, ("gibberish",)),
        (["loops"] * 3 + ["gibberish"] * 3 + ["empty"] * 2, 16, ("loops", "gibberish", "empty")),
        (["loops"] * 12 + ["leaks"], 16, ("loops",)),
        (["leaks"] * 3, 16, ()),
        (["leaks"] * 4, 16, ("leaks",)),
        (["never_ends"] * 10 + ["never_ends loops"] * 3, 16, ()),
        (["never_ends"] * 15, 16, ("never_ends",)),
        (["never_ends loops"] * 16, 16, ("loops", "never_ends")),
    ],
)
def test_a_model_is_marked_by_many_odd_replies_of_any_kinds_and_never_by_a_few(odd, of, expected):
    assert marked([each.split() for each in odd] + [()] * (of - len(odd))) == expected

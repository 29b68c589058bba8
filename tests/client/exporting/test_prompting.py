"""Transformers writes the prompts, and stops, as the submission did."""

import json

import jinja2
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.client.exporting.formatter_template import chat_template
from modelyard.client.exporting.sampling import write_prompting
from modelyard.inference.messages import Chat
from modelyard.inference.prompts import build_prompt, whole_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams, Message
from tests.gateway.harness import deployed_record
from tests.inference.tiny_tokenizers import KINDS, SPECIAL, tokenizer_files

CHATML = Formatter(
    memory_template=" <s><s><|im_start|>system\n{memory}<|im_end|>\n",
    prompt_template="",
    user_template="<|im_start|>user\n{message}<|im_end|>\n",
    bot_template="<|im_start|>assistant\n{message}<|im_end|>\n",
    response_template="<|im_start|>assistant\n",
)
ODD = Formatter(
    memory_template="",
    prompt_template="""{{{{ 7 * 7 }}}} {{% endfor %}} {{# $bos "' \\n \\é\r\n\t🙂{prompt}""",
    user_template="[{user_name}] {message} ({message})\n",
    bot_template="{message}</s>",
    response_template="",
)
ROLES = ("system", "developer", "user", "assistant")
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {
            "role": st.sampled_from(ROLES),
            "content": st.sampled_from(["", "Hello there", " how\n", "{{ 1 }} {x}"]),
        }
    ),
    min_size=1,
    max_size=6,
)


async def written(folder, files=None, *, params=None, formatter=None, **changes):
    for name, data in (files or tokenizer_files()).items():
        (folder / name).write_bytes(data)
    record = deployed_record("m", "http://127.0.0.1:9", params, formatter, changes)
    usage = await write_prompting(folder, record)
    assert usage.generation_config == json.loads((folder / "generation_config.json").read_text())
    return usage


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("formatter", [Formatter(), CHATML, ODD], ids=["usual", "chatml", "odd"])
async def test_a_formatters_template_gives_the_same_tokens(tmp_path, kind, formatter):
    files = tokenizer_files(kind, adds_bos=True)
    usage = await written(tmp_path, files, formatter=formatter)
    ours, theirs = ChatTokenizer(files), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert not [note for note in usage.notes if "does not split" in note]

    @settings(max_examples=25)
    @given(MESSAGES, st.booleans())
    def check(messages, asks):
        wanted = whole_prompt(Chat(messages, add_generation_prompt=asks), formatter, ours)
        made = theirs.apply_chat_template(messages, add_generation_prompt=asks)
        assert made["input_ids"] == wanted.token_ids

    check()


async def test_the_template_takes_a_scenes_names_and_refuses_tools(tmp_path):
    files = tokenizer_files(template=None, adds_bos=False)
    await written(tmp_path, files, formatter=Formatter())
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    scene = {"bot_name": "Ada", "user_name": "Tom", "prompt": "At sea."}
    history = [Message(sender="Tom", message="Ahoy")]
    conversation = Conversation(memory="A pirate.", chat_history=history, **scene)
    wanted = build_prompt(conversation, Formatter(), GenerationParams(), ChatTokenizer(files))
    messages = [{"role": "system", "content": "A pirate."}, {"role": "user", "content": "Ahoy"}]
    made = theirs.apply_chat_template(messages, add_generation_prompt=True, **scene)
    assert made["input_ids"] == wanted.token_ids
    with pytest.raises(jinja2.TemplateError, match="no place for tools"):
        theirs.apply_chat_template([*messages, {"role": "tool", "content": "3"}])


def test_a_template_that_cannot_give_the_same_tokens_is_known_not_to():
    files = tokenizer_files(adds_bos=False, bos_token="H", add_bos_token=True)
    formatter = Formatter(memory_template="ello {memory}")
    assert chat_template(formatter, ChatTokenizer(tokenizer_files()))[1]
    assert not chat_template(formatter, ChatTokenizer(files))[1]


async def test_sampling_is_written_whole_and_what_it_cannot_say_is_named(tmp_path):
    params = {"temperature": 0.7, "top_k": -1, "min_p": 0.1, "presence_penalty": 0.5, "best_of": 8}
    usage = await written(tmp_path, params=params | {"stopping_words": ["\n", "<|user|>"]})
    assert usage.generation_config == {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.1,
        "presence_penalty": 0.5,
        "repetition_penalty": 1.0,
        "max_new_tokens": 64,
        "stop_strings": ["\n"],
        "eos_token_id": [SPECIAL[token] for token in ("</s>", "<|im_end|>", "<|user|>")],
    }
    for named in ("best of 8", "send them as stop", "presence_penalty", "cut to 1,024 tokens"):
        assert named in " ".join(usage.notes)
    transformers.GenerationConfig.from_pretrained(tmp_path).validate(strict=True)


async def test_an_assistants_formatter_ends_a_reply_where_the_next_turn_starts(tmp_path):
    usage = await written(tmp_path, formatter=Formatter(), preset="assistant")
    assert usage.generation_config["stop_strings"] == ["\nYou:"]
    usage = await written(tmp_path, formatter=CHATML, preset="assistant")
    assert "stop_strings" not in usage.generation_config
    assert SPECIAL["<|im_end|>"] in usage.generation_config["eos_token_id"]

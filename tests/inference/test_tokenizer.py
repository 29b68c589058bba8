import asyncio
import json
import subprocess
import sys

import pytest
from tokenizers import AddedToken, Tokenizer

from modelyard.errors import PermanentError
from modelyard.inference.prompts import build_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.inference.tokenizer_cache import TokenizerCache
from modelyard.schemas.prompting import Conversation, GenerationParams, Message
from modelyard.stores.folder import FolderStore
from modelyard.stores.integrity import DamagedArtifactError
from tests.inference.tiny_tokenizers import BOS, CHATML, tokenizer_files, tokenizer_json


def prompt_for(files, message="Hello there"):
    chat = Conversation(chat_history=[Message(sender="user", message=message)])
    return build_prompt(chat, None, GenerationParams(), ChatTokenizer(files))


def edited(change):
    tokenizer = Tokenizer.from_str(tokenizer_json())
    change(tokenizer)
    return tokenizer, {"tokenizer.json": tokenizer.to_str().encode()}


async def test_a_store_and_a_folder_give_the_same_tokenizer(tmp_path):
    store = FolderStore(tmp_path)
    for name, data in tokenizer_files().items():
        await store.write("m", name, data)
    stored, local = await TokenizerCache(store).of("m"), ChatTokenizer.from_folder(tmp_path / "m")
    assert stored.encode("Hello") == local.encode("Hello")
    assert stored.chat_template.source == local.chat_template.source == CHATML


async def test_artifacts_with_the_same_tokenizer_share_it_and_the_least_used_is_dropped(tmp_path):
    store = FolderStore(tmp_path)
    for key, kind in {"a": "byte-level", "twin": "byte-level", "b": "unigram"}.items():
        for name, data in tokenizer_files(kind).items():
            await store.write(key, name, data)
    cache = TokenizerCache(store, kept=2)
    first, again, twin, other = await asyncio.gather(*map(cache.of, ["a", "a", "twin", "b"]))
    assert first is again is twin is not other
    for key in ("a", "twin", "b"):
        await cache.of(key)
        await store.delete(key)
    assert await cache.of("b") is other
    with pytest.raises(DamagedArtifactError):
        await cache.of("a")


def test_the_template_file_wins_over_the_config():
    files = tokenizer_files() | {"chat_template.jinja": b"file {{ messages[0].content }}"}
    assert prompt_for(files).text == "file Hello there"


def test_the_default_of_several_named_templates_is_used():
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": CHATML}]
    assert prompt_for(tokenizer_files(template=named)) == prompt_for(tokenizer_files())


def test_special_tokens_may_be_saved_as_objects():
    files = tokenizer_files(bos_token={"content": "<s>"}, eos_token={"content": "</s>"})
    assert prompt_for(files) == prompt_for(tokenizer_files())
    assert ChatTokenizer(files).eos_ids == (2,)


def test_every_eos_id_within_the_vocabulary_is_known():
    files = tokenizer_files() | {"generation_config.json": b'{"eos_token_id": [4, 2, 99999]}'}
    assert ChatTokenizer(files).eos_ids == (2, 4)


def test_add_bos_token_in_the_config_is_honoured():
    files = tokenizer_files(template=None, adds_bos=False, add_bos_token=True)
    assert prompt_for(files).token_ids[0] == BOS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(encoding):
    clean = tokenizer_files() | {"chat_template.jinja": CHATML.encode()}
    saved = {n: data.decode().replace("\n", "\r\n").encode(encoding) for n, data in clean.items()}
    assert prompt_for(saved) == prompt_for(clean)


def test_truncation_and_padding_left_on_by_training_are_ignored():
    _, files = edited(lambda t: (t.enable_truncation(4), t.enable_padding(length=200)))
    assert prompt_for(tokenizer_files() | files) == prompt_for(tokenizer_files())


def test_a_role_marker_not_saved_as_special_still_cannot_be_forged():
    tokenizer, files = edited(lambda t: t.add_tokens(["<turn>"]))
    files = tokenizer_files(template="<turn>{{ messages[0].content }}") | files
    assert prompt_for(files, "a<turn>b").token_ids.count(tokenizer.token_to_id("<turn>")) == 1


def test_a_control_token_that_swallows_white_space_still_does():
    tokenizer, files = edited(lambda t: t.add_special_tokens([AddedToken("<end>", rstrip=True)]))
    files = tokenizer_files(template="<end>\n {{ messages[0].content }}") | files
    wanted = tokenizer.encode("<end>\n Hello there", add_special_tokens=False)
    assert prompt_for(files).token_ids == wanted.ids


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b""),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1"),
        ("tokenizer_config.json", b'{"bos_token": '),
        ("tokenizer_config.json", json.dumps({"chat_template": 7}).encode()),
        ("generation_config.json", b"[]"),
        ("chat_template.jinja", b"caf\xe9 au lait"),
    ],
)
def test_an_unreadable_file_is_named(name, content):
    with pytest.raises(PermanentError, match=f"{name} cannot be read.*save_pretrained"):
        ChatTokenizer(tokenizer_files() | {name: content})


def test_chatting_needs_neither_torch_nor_transformers():
    script = (
        "import sys, modelyard.inference.chat; print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"

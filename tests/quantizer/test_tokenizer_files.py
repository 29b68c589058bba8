"""Every chat template reaches the artifact, and so does each file that comes with an adapter."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.quantizer.checkpoints import edit_json, json_of, plan_for, quantize, refusal
from tests.tiny_models import CHATML, TURN_END, build_adapter, build_model, save_tokenizer

NAMED = {"default": CHATML, "tool_use": "{{ tools }}", "rag": "{{ documents }}"}
LISTED = [{"name": name, "template": template} for name, template in NAMED.items()]
OWN = "{{ messages[-1].content }}?"


@pytest.fixture
def lora(model, tmp_path):
    return build_adapter(tmp_path / "lora", model)


@pytest.mark.parametrize(
    ("file", "saved"),
    [
        ("tokenizer_config.json", NAMED),
        ("tokenizer_config.json", LISTED),
        ("chat_template.json", LISTED),
    ],
)
async def test_named_templates_in_a_config_are_all_kept(model, out, file, saved):
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text("{}")
    edit_json(model / file, chat_template=saved)
    assert (await quantize(model, out)).model.has_chat_template
    assert AutoTokenizer.from_pretrained(out).chat_template == NAMED
    assert json_of(out / "tokenizer_config.json")["chat_template"] == LISTED


@pytest.mark.parametrize("on_the_hub", [False, True])
async def test_named_templates_in_their_folder_are_all_kept(model, hub, out, on_the_hub):
    alone = (await plan_for(model)).digest
    save_tokenizer(model, chat_template=NAMED)
    assert (model / "additional_chat_templates" / "rag.jinja").exists()
    hub.publish("org/model", model)
    assert (await quantize("org/model" if on_the_hub else model, out)).digest != alone
    assert AutoTokenizer.from_pretrained(out).chat_template == NAMED


async def test_a_template_that_is_not_used_is_named(model):
    edit_json(model / "tokenizer_config.json", chat_template=LISTED[1:])
    assert "Left out the chat template in tokenizer_config" in (await plan_for(model)).notes[0]
    (model / "chat_template.jinja").unlink()
    plan = await plan_for(model)
    assert not plan.model.has_chat_template
    assert plan.notes == ["No chat template is named default, so chats use none of tool_use, rag."]
    edit_json(model / "tokenizer_config.json", chat_template=[CHATML])
    assert "neither a text nor a list of names and templates" in await refusal(model)


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
async def test_a_template_that_comes_alone_with_an_adapter_wins(lora, out, file):
    (lora / file).write_text(OWN if "jinja" in file else json.dumps({"chat_template": OWN}))
    assert not (await quantize(lora, out)).notes
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (OWN, "</s>")


@pytest.mark.parametrize("file", ["special_tokens_map.json", "tokenizer_config.json"])
async def test_an_end_token_that_comes_alone_with_an_adapter_wins(lora, model, out, file):
    edit_json(model / "tokenizer_config.json", added_tokens_decoder={})
    (lora / file).write_text(json.dumps({"eos_token": TURN_END}))
    await quantize(lora, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (CHATML, TURN_END)


@pytest.mark.parametrize("file", ["tokenizer.json", "added_tokens.json"])
async def test_new_tokens_that_come_alone_with_an_adapter_are_added(tmp_path, out, file):
    base = build_model(tmp_path / "base", vocab_size=520)
    edit_json(base / "tokenizer_config.json", added_tokens_decoder={})
    lora = build_adapter(tmp_path / "lora", base)
    grown = Tokenizer.from_file(str(base / "tokenizer.json"))
    grown.add_tokens(["<new>"])
    (lora / file).write_text(grown.to_str() if file == "tokenizer.json" else '{"<new>": 512}')
    await quantize(lora, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode("<new>", add_special_tokens=False) == [512]
    assert (tokenizer.chat_template, tokenizer.eos_token) == (CHATML, "</s>")

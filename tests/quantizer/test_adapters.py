"""Adapters that PEFT saved are merged into a model that behaves as PEFT's does."""

import pytest
import torch

from tests.quantizer.checkpoints import (
    assert_same_tensors,
    distance,
    edit_json,
    edited_tensors,
    load,
    plan_for,
    quantize,
    refusal,
    tensors_of,
    train,
)
from tests.tiny_models import build_model, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ENDS = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("base_options", "options"),
    [
        ({}, {}),
        ({}, {"use_rslora": True}),
        ({}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}),
        ({}, {"modules_to_save": [*ENDS, "norm"]}),
        ({}, {"modules_to_save": ENDS, "vocabulary": 520}),
        ({}, {"target_modules": [*ENDS, "v_proj"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ENDS}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
        ({"architecture": "qwen2"}, {"bias": "all"}),
        ({"architecture": "phi3"}, {}),
        ({"architecture": "gpt2"}, {"fan_in_fan_out": True}),
    ],
    ids=str,
)
async def test_a_merged_adapter_behaves_as_in_peft(tmp_path, out, base_options, options):
    base = build_model(tmp_path / "base", dtype="float32", **base_options)
    adapted = train(base, tmp_path / "adapter", **options)
    await quantize(tmp_path / "adapter", out, "none")
    assert distance(load(out), adapted) < 1e-4


async def test_quantizing_an_adapter_is_quantizing_its_merged_model(adapter, tmp_path, out):
    await quantize(adapter, tmp_path / "merged", "none")
    plain = await quantize(tmp_path / "merged", tmp_path / "plain", verify=True)
    streamed = await quantize(adapter, out, verify=True)
    assert_same_tensors(out, tmp_path / "plain")
    assert streamed.fidelity.kl == pytest.approx(plain.fidelity.kl)


async def test_a_pickled_adapter_on_the_hub_finds_its_base_there(
    adapter, model, hub, tmp_path, out
):
    await quantize(adapter, tmp_path / "local")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    torch.save(tensors_of(adapter), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    hub.publish("org/base", model)
    hub.publish("org/adapter", adapter)
    await quantize("org/adapter", out, allow_folders=False)
    assert_same_tensors(out, tmp_path / "local")


async def test_the_adapters_own_tokenizer_wins(adapter, out):
    save_tokenizer(adapter, chat_template="{{ messages[0].content }}!")
    await quantize(adapter, out)
    assert (out / "chat_template.jinja").read_text() == "{{ messages[0].content }}!"


async def test_the_digest_follows_the_adapter_its_alpha_and_its_base(adapter, model):
    digests = {(await plan_for(model)).digest, (await plan_for(adapter)).digest}
    edit_json(adapter / "adapter_config.json", lora_alpha=7)
    digests.add((await plan_for(adapter)).digest)
    for folder, name in ((adapter, "adapter_model.safetensors"), (model, "model.safetensors")):
        with edited_tensors(folder, name) as tensors:
            next(iter(tensors.values()))[0] += 1
        digests.add((await plan_for(adapter)).digest)
    assert len(digests) == 5


@pytest.mark.parametrize("allow_folders", [True, False])
async def test_an_adapter_on_the_hub_cannot_name_a_folder(adapter, hub, allow_folders):
    hub.publish("org/adapter", adapter)
    message = await refusal("org/adapter", allow_folders=allow_folders)
    assert "base_model_name_or_path cannot be used" in message
    assert "is a folder" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": None}, "no peft_type"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"init_lora_weights": "lora_ga"}, "LoRA-GA"),
        ({"init_lora_weights": "astra"}, "Astra"),
        ({"kasa_config": {"beta": 0.1}}, "KaSA"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"lora_alpha": "large"}, "bad lora_alpha"),
    ],
)
async def test_an_adapter_that_is_not_merged_is_refused_by_name(adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    assert words in await refusal(adapter)


async def test_an_adapter_for_another_base_is_refused(adapter, model):
    build_model(model, intermediate_size=128)
    assert "but its base has it as BF16 [128, 128]" in await refusal(adapter)

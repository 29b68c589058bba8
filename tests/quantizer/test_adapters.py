"""Adapters that PEFT saved are merged into a model that behaves as PEFT's does."""

import shutil

import pytest
import torch

from tests.quantizer.checkpoints import (
    assert_same_tensors,
    copy_of,
    distance,
    edit_json,
    edited_tensors,
    json_of,
    load,
    plan_for,
    quantize,
    refusal,
    rename_tensors,
    tensors_of,
    train,
)
from tests.tiny_models import build_model, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["experts.down_proj", "experts.gate_up_proj"]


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
        ({}, {"use_dora": True}),
        ({}, {"use_dora": True, "target_modules": [*ENDS, "v_proj"]}),
        ({"architecture": "gpt2"}, {"use_dora": True, "fan_in_fan_out": True}),
        ({"architecture": "qwen3_moe"}, {}),
        ({"architecture": "qwen3_moe", "moe_intermediate_size": 64}, {"use_rslora": True}),
        ({"architecture": "qwen3_moe"}, {"target_modules": [], "target_parameters": ["down_proj"]}),
        ({"architecture": "mixtral"}, {}),
        (
            {"architecture": "mixtral"},
            {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]},
        ),
        ({"architecture": "gpt_oss", "intermediate_size": 128}, {"target_parameters": STACKS}),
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


@pytest.mark.parametrize(
    ("architecture", "options"), [("llama", {"use_dora": True}), ("qwen3_moe", {})]
)
async def test_verifying_sees_the_same_merge(tiny, tmp_path, out, architecture, options):
    train(tiny(architecture), tmp_path / "adapter", **options)
    await quantize(tmp_path / "adapter", tmp_path / "merged", "none")
    plain = await quantize(tmp_path / "merged", tmp_path / "plain", verify=True)
    streamed = await quantize(tmp_path / "adapter", out, verify=True)
    assert_same_tensors(out, tmp_path / "plain")
    assert streamed.fidelity.kl == pytest.approx(plain.fidelity.kl)


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0", None])
async def test_pairs_for_experts_are_read_as_the_peft_that_saved_them_meant(
    tiny, tmp_path, out, version
):
    adapted = train(tiny("qwen3_moe"), tmp_path / "adapter")
    with edited_tensors(tmp_path / "adapter", "adapter_model.safetensors") as tensors:
        for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.view(len(b), -1, 4).permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[other] = a.view(4, -1, a.shape[1]).permute(2, 1, 0).flatten(1).contiguous()
    edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version=version)
    await quantize(tmp_path / "adapter", out, "none")
    assert distance(load(out), adapted) < 0.1  # the merge is rounded to bfloat16


async def test_wrappers_in_an_adapters_names_change_nothing(adapter, tmp_path, out):
    await quantize(adapter, tmp_path / "plain")

    def wrapped(name):
        name = name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")
        return "module." + name.replace("base_model.model.", "base_model.model._orig_mod.")

    rename_tensors(adapter, wrapped, "adapter_model.safetensors")
    await quantize(adapter, out)
    assert_same_tensors(out, tmp_path / "plain")


async def test_an_adapter_that_was_saved_empty_is_refused(adapter):
    with edited_tensors(adapter, "adapter_model.safetensors") as tensors:
        tensors[min(tensors)] = torch.zeros(0)
    assert "saved empty, with the shape [0], as DeepSpeed ZeRO-3" in await refusal(adapter)


@pytest.mark.parametrize("kept_in", ["its base", "a copy of its base", "its moved base"])
async def test_an_adapter_beside_its_bases_weights_is_merged(adapter, model, tmp_path, kept_in):
    await quantize(adapter, tmp_path / "apart")
    folder = model if kept_in == "its base" else copy_of(model, tmp_path / "elsewhere" / "model")
    if kept_in == "its moved base":
        shutil.rmtree(model)
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    manifest = await quantize(folder, tmp_path / "together")
    assert_same_tensors(tmp_path / "together", tmp_path / "apart")
    assert "the adapter is applied" in manifest.notes[0]


async def test_a_base_is_not_served_for_the_unusable_adapter_in_its_folder(adapter, model):
    shutil.copytree(adapter, model, dirs_exist_ok=True)
    edit_json(model / "adapter_config.json", peft_type="IA3")
    assert "IA3" in await refusal(model)


async def test_an_adapter_beside_its_own_merge_is_not_merged_twice(adapter, model, tmp_path):
    merged = tmp_path / "merged"
    await quantize(adapter, merged, "none")
    digest = (await plan_for(merged)).digest
    shutil.copytree(adapter, merged, dirs_exist_ok=True)
    for why in ("merged already", "does not exist"):
        plan = await plan_for(merged)
        assert plan.digest == digest
        assert "left out the adapter" in plan.notes[0]
        assert why in plan.notes[0]
        shutil.rmtree(model, ignore_errors=True)
    assert (await plan_for(merged, base_model=str(merged))).merges


async def test_a_qlora_is_refused_until_it_is_given_the_unquantized_base(adapter, model, tmp_path):
    digest = (await plan_for(adapter)).digest
    small = copy_of(model, tmp_path / "model-unsloth-bnb-4bit")
    edit_json(small / "config.json", quantization_config={"load_in_4bit": True})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(small), revision="v1")
    assert (await plan_for(adapter, base_model=str(model))).digest == digest
    other = build_model(tmp_path / "other", seed=1)
    assert (await plan_for(adapter, base_model=str(other))).digest != digest
    edit_json(adapter / "adapter_config.json", revision=None)
    cure = f"Set base_model (--base-model) to the unquantized model, which may be {model}."
    assert cure in await refusal(adapter)


async def test_base_model_is_a_folder_only_for_one_who_may_submit_folders(adapter, model, hub):
    hub.publish("org/adapter", adapter)
    assert (await plan_for("org/adapter", base_model=str(model))).merges
    message = await refusal("org/adapter", base_model=str(model), allow_folders=False)
    assert message.startswith(f"base_model cannot be used: {model} is a folder")


async def test_base_model_is_refused_for_whole_weights_and_must_have_them(adapter, model, tmp_path):
    assert "base_model is for a LoRA" in await refusal(model, base_model=str(model))
    first = copy_of(adapter, tmp_path / "first")
    assert "is itself an adapter" in await refusal(adapter, base_model=str(first))


async def test_rope_scaling_that_comes_with_an_adapter_is_kept(adapter, model):
    digest, config = (await plan_for(adapter)).digest, adapter / "config.json"
    shutil.copy(model / "config.json", config)
    edit_json(config, rope_parameters=..., rope_scaling=None, rope_theta=10_000.0)
    assert (await plan_for(adapter)).digest == digest
    edit_json(config, rope_scaling={"type": "linear", "factor": 2.0})
    plan = await plan_for(adapter)
    assert plan.model.context_length == 1024
    assert "the adapter's config.json" in plan.notes[0]


async def test_the_end_tokens_of_an_adapters_config_are_taken(adapter, model, tmp_path, out):
    edit_json(shutil.copy(model / "config.json", adapter / "config.json"), eos_token_id=[2, 198])
    await quantize(adapter, out)
    for name in ("config.json", "generation_config.json"):
        assert json_of(out / name)["eos_token_id"] == [2, 198]
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    await quantize(adapter, tmp_path / "own")
    assert json_of(tmp_path / "own" / "generation_config.json")["eos_token_id"] == 7
    edit_json(adapter / "config.json", eos_token_id="</s>")
    assert "eos_token_id" in await refusal(adapter)


async def test_the_other_values_of_an_adapters_config_are_named_if_they_differ(adapter, model):
    config = shutil.copy(model / "config.json", adapter / "config.json")
    edit_json(model / "config.json", mlp_bias=..., attention_bias=...)
    digest, end = (await plan_for(adapter)).digest, json_of(config)["eos_token_id"]
    edit_json(config, use_cache=False, transformers_version="4.0", eos_token_id=[end])
    assert (await plan_for(adapter)).notes == []
    edit_json(config, rms_norm_eps=0.01, mlp_bias=True)
    plan = await plan_for(adapter)
    assert plan.digest == digest
    assert "mlp_bias True (the base has False), rms_norm_eps 0.01" in plan.notes[0]
    edit_json(config, model_type="qwen2")
    assert "model_type is not llama" in (await plan_for(adapter)).notes[0]


async def test_keys_may_keep_the_name_of_one_adapter(model, tmp_path, out):
    lora, file = tmp_path / "lora", "adapter_model.safetensors"
    options = {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}
    state = train(model, lora, use_dora=True, **options).state_dict()
    await quantize(lora, tmp_path / "plain")
    with edited_tensors(lora, file) as tensors:
        for name in [name for name in tensors if "base_layer" not in name]:
            del tensors[name]
        tensors |= {k.replace(".default", ".mine"): v for k, v in state.items() if ".default" in k}
    await quantize(lora, out)
    assert_same_tensors(out, tmp_path / "plain")
    with edited_tensors(lora, file) as tensors:
        tensors |= {k.replace(".mine", ".other"): v.clone() for k, v in tensors.items()}
    assert "several adapters: mine, other" in await refusal(lora)

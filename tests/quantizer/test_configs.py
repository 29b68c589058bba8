"""What trainers leave in names and configs is mended, or refused with a cure of its own."""

import copy
import dataclasses
import shutil

import pytest
import torch
import transformers

from modelyard.services.quantizer.families import FAMILIES, SETTING_TYPES, known_layout
from modelyard.services.quantizer.finished import finished_artifact
from modelyard.stores.folder import FolderStore
from modelyard.stores.manifests import write_manifest
from tests.predictor.harness import Stepper, some_tokens
from tests.quantizer.checkpoints import (
    EMBEDDING,
    Q_PROJ,
    assert_same_tensors,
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
)
from tests.tiny_models import build_model

YARN = {"type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("prefix", "inside", "kind"),
    [
        ("_orig_mod.", "", "OptimizedModule"),
        ("module.", "", "DistributedDataParallel"),
        ("module._orig_mod.", "_orig_mod.", "LlamaForCausalLM"),
        ("", "_fsdp_wrapped_module._checkpoint_wrapped_module.", "FSDPLlamaForCausalLM"),
        ("base_model.model.", "", "PeftModelForCausalLM"),
        ("pretrained_model.", "", "AutoModelForCausalLMWithValueHead"),
        ("_forward_module.model.", "", "MyOwnForCausalLM"),
    ],
)
async def test_a_wrapped_model_gives_the_plain_ones_artifact(
    model, tiny_llama, tmp_path, out, prefix, inside, kind
):
    rename_tensors(model, lambda name: prefix + name.replace(".mlp.", f".{inside}mlp."))
    edit_json(model / "config.json", architectures=[kind])
    await quantize(model, out)
    await quantize(tiny_llama, tmp_path / "plain")
    assert_same_tensors(out, tmp_path / "plain")
    assert json_of(out / "config.json") == json_of(tmp_path / "plain" / "config.json")


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        (Q_PROJ, [0], "saved empty, with the shape [0], as DeepSpeed ZeRO-3"),
        ("model.norm.weight", [0], "model.norm.weight was saved empty"),
        (EMBEDDING, [1000], "saved flat, as FSDP holds"),
        (f"_orig_mod.{Q_PROJ}", [128, 128], f"{Q_PROJ} twice"),
        (Q_PROJ.replace("weight", "lora_A.default.weight"), [4, 128], "merge_and_unload"),
    ],
)
async def test_weights_that_were_saved_in_mid_training_are_refused(model, name, shape, words):
    with edited_tensors(model) as tensors:
        tensors[name] = torch.ones(shape)
    assert words in await refusal(model)


@pytest.mark.parametrize("row", [None, 0, -1])
@pytest.mark.parametrize("on_the_hub", [False, True])
async def test_a_head_is_tied_only_if_it_equals_the_embedding(model, hub, out, row, on_the_hub):
    edit_json(model / "config.json", tie_word_embeddings=True)
    with edited_tensors(model) as tensors:
        tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
        if row is not None:
            tensors["lm_head.weight"][row, 0] += 1
    hub.publish("org/model", model)
    manifest = await quantize("org/model" if on_the_hub else model, out, "none")
    assert json_of(out / "config.json")["tie_word_embeddings"] == (row is None)
    assert bool(manifest.notes) == (row is not None)
    assert_same_tensors(out, model)


@pytest.mark.parametrize(
    ("rope", "positions", "context"),
    [
        (YARN, 512, 512),
        (YARN | {"original_max_position_embeddings": 64}, 256, 256),
        (YARN | {"original_max_position_embeddings": 32}, 128, 128),
        ({"type": "linear", "factor": 2.0}, 128, 256),
        ({"rope_type": "dynamic", "factor": 8.0}, 128, 1024),
        (LLAMA3 | {"original_max_position_embeddings": 64}, 128, 128),
    ],
)
async def test_rope_scaling_extends_the_context(model, out, rope, positions, context):
    older = {"rope_parameters": ..., "rope_theta": 1e4, "max_position_embeddings": 128}
    edit_json(model / "config.json", **older, rope_scaling=rope)
    assert (await quantize(model, out, "none")).model.context_length == context
    assert json_of(out / "config.json")["max_position_embeddings"] == positions
    assert distance(load(out), load(model)) == 0

    predictor = Stepper(out)
    for length in (context - 2, context * 2 // 3, 20):  # an earlier request leaves no trace
        prompt = some_tokens(length)
        [delta] = predictor.complete(prompt, max_tokens=1, temperature=0, logprobs=1).deltas
        with torch.no_grad():
            expected = load(model)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max()
        assert delta.logprobs.logprob == pytest.approx(expected.item(), abs=0.02)


async def test_an_artifact_that_was_stored_with_the_unscaled_context_gets_the_scaled(model, out):
    edit_json(model / "config.json", rope_scaling={"type": "linear", "factor": 2.0})
    manifest, store = await quantize(model, out), FolderStore(out.parent)
    assert await finished_artifact(store, out.name) == manifest
    facts = manifest.model.model_copy(update={"context_length": 512})
    await write_manifest(store, out.name, manifest.model_copy(update={"model": facts}))
    assert await finished_artifact(store, out.name) == manifest


async def test_added_scaling_keeps_the_theta_and_a_stray_limit_is_dropped(model, out):
    trained = {"rope_type": "default", "rope_theta": 5e5}
    edit_json(model / "config.json", rope_parameters=trained, rope_scaling=YARN, seq_length=64)
    assert len((await quantize(model, out)).notes) == 3
    config = transformers.AutoConfig.from_pretrained(out)
    assert config.rope_parameters["rope_theta"] == 5e5
    assert not hasattr(config, "seq_length")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pad_token_id": 512}, "Set pad_token_id to a token below vocab_size"),
        ({"dtype": "torch.bfloat16"}, "Set it to bfloat16, float16 or float32"),
        ({"use_cache": None}, "Give that field a value of that type"),
        ({"hidden_act": "swiglu"}, "knows no hidden_act 'swiglu'"),
        ({"layer_types": ["full_attention"]}, "one known kind for each of num_hidden_layers"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": None}, "Set the window"),
        ({"max_position_embeddings": -1}, "the length of the model's context"),
        ({"rope_scaling": {"type": "yarn"}}, "Add them to rope_scaling"),
        ({"rope_scaling": {"type": "yaRN", "factor": 2.0}}, "Set rope_type to one of linear"),
        ({"rope_scaling": YARN | {"factor": "4"}}, "has the factor '4'"),
        ({"rope_scaling": YARN | {"rope_type": "linear"}}, "which vLLM refuses"),
    ],
)
async def test_a_config_that_would_fail_at_serving_gets_its_own_cure(model, changes, words):
    edit_json(model / "config.json", **changes)
    assert words in await refusal(model)


async def test_heads_that_cannot_share_their_keys_evenly_are_refused(tmp_path):
    model = build_model(tmp_path, num_key_value_heads=3)
    assert "no multiple of num_key_value_heads" in await refusal(model)


@pytest.mark.parametrize(
    "changes", [{"max_new_tokens": 0}, {"eos_token_id": "</s>"}, {"cache_implementation": "disk"}]
)
async def test_a_generation_config_that_transformers_refuses(model, changes):
    edit_json(model / "generation_config.json", **changes)
    message = await refusal(model)
    assert message.startswith("generation_config.json cannot be loaded")
    assert min(changes) in message


async def test_shards_that_lie_beside_one_whole_file_are_named(model, sharded):
    shutil.copy(model / "model.safetensors", sharded)
    assert "not model.safetensors.index.json" in (await plan_for(sharded)).notes[0]


async def test_what_only_vllm_refuses_is_said(model):
    edit_json(model / "config.json", hidden_act="gelu")
    plan = await plan_for(model)
    assert plan.notes == [plan.vllm_objection]
    assert "hidden_act is gelu" in plan.vllm_objection


@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_in_layout_accepts_no_setting_that_transformers_refuses(tiny, family):
    config = json_of(tiny(family) / "config.json")
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors_of(tiny(family)).items()}
    reader = transformers.CONFIG_MAPPING[family]
    keys = {*SETTING_TYPES, *(field.name for field in dataclasses.fields(reader))}
    for key in sorted(keys - {"architectures", "dtype"}):
        for value in (None, True, 1, 1.0, "1", [1.0], {"a": "b"}):
            if known_layout(changed := config | {key: value}, shapes):
                reader.from_dict(copy.deepcopy(changed))

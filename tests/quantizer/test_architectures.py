"""Every scheme and architecture loads in stock transformers, and behaves like its original."""

import pytest
import torch
import transformers

from modelyard.services.quantizer.architecture import derive_layout
from modelyard.services.quantizer.families import FAMILIES, known_layout
from tests.quantizer.checkpoints import (
    assert_same_tensors,
    copy_of,
    distance,
    edit_json,
    edited_tensors,
    json_of,
    load,
    quantize,
    refusal,
    tensors_of,
)
from tests.tiny_models import build_model

ARCHITECTURES = [*FAMILIES, "mixtral", "qwen2_moe", "qwen3_moe", "gpt2", "gpt_neox", "starcoder2"]
# Random models amplify errors, all the more when a router changes its mind.
LARGEST_DISTANCE = {"none": 0, "w8a8": 0.2, "fp8": 0.35, "w4a16": 0.65}


@pytest.mark.parametrize("scheme", LARGEST_DISTANCE)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_the_artifact_loads_and_follows_the_original(tiny, out, architecture, scheme):
    manifest = await quantize(tiny(architecture), out, scheme)
    original = load(tiny(architecture))
    assert distance(load(out), original) <= LARGEST_DISTANCE[scheme]
    assert manifest.model.num_parameters == original.num_parameters()
    assert manifest.model.architecture == type(original).__name__
    assert manifest.model.context_length == 512


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_the_ignore_list_names_exactly_the_matrices_that_were_left(tiny, out, architecture):
    await quantize(tiny(architecture), out)
    matrices = {
        name.removesuffix(".weight")
        for name, tensor in tensors_of(out).items()
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.is_floating_point()
    }
    embeddings = {name for name in matrices if name.endswith(("_tokens", "_in", "wte", "wpe"))}
    ignore = set(json_of(out / "config.json")["quantization_config"]["ignore"])
    assert embeddings
    assert ignore == matrices - embeddings | {"lm_head"}
    if architecture != "gpt2":
        assert all(name.endswith(("lm_head", "embed_out", "gate")) for name in ignore)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_experts_are_quantized_and_routers_are_not(tiny, out, scheme):
    await quantize(tiny("mixtral"), out, scheme)
    tensors = tensors_of(out)
    assert sum(".experts." in name and name.endswith("_scale") for name in tensors) == 2 * 4 * 3
    assert tensors["model.layers.0.block_sparse_moe.gate.weight"].dtype == torch.bfloat16


async def test_experts_saved_fused_give_the_same_artifact(tiny, tmp_path, out):
    fused = copy_of(tiny("qwen3_moe"), tmp_path / "fused")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe"))
    loaded.save_pretrained(fused, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_of(fused)
    await quantize(fused, out)
    await quantize(tiny("qwen3_moe"), tmp_path / "clean")
    assert_same_tensors(out, tmp_path / "clean")


async def test_a_missing_expert_is_named(tiny, tmp_path):
    model, name = (
        copy_of(tiny("mixtral"), tmp_path / "m"),
        "model.layers.1.block_sparse_moe.experts.2.w3.weight",
    )
    with edited_tensors(model) as tensors:
        del tensors[name]
    assert f"{name} is missing" in await refusal(model)


async def test_the_original_gpt2_without_prefixes_and_with_saved_masks_works(tiny, tmp_path, out):
    model = copy_of(tiny("gpt2"), tmp_path / "gpt2")
    with edited_tensors(model) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8)
    manifest = await quantize(model, out)
    assert_same_tensors(out, tiny("gpt2"))
    assert "Nothing was quantized" in manifest.notes[0]


async def test_a_layer_that_transformers_cannot_load_packed_is_left(tmp_path, out):
    model = build_model(tmp_path / "model", "gpt_bigcode")
    manifest = await quantize(model, out, "w4a16")
    assert "c_proj" in manifest.notes[0]
    assert len(manifest.relative_errors) == 4
    assert distance(load(out), load(model)) < LARGEST_DISTANCE["w4a16"]


async def test_a_scheme_that_transformers_could_not_load_is_refused(tmp_path):
    model = build_model(tmp_path, "llama4_text", num_local_experts=2, intermediate_size_mlp=128)
    assert "Llama4ForCausalLM as w8a8. Use the scheme none." in await refusal(model)


async def test_biases_are_kept_as_they_are(tmp_path, out):
    model = build_model(tmp_path / "model", attention_bias=True, mlp_bias=True, head_dim=16)
    await quantize(model, out)
    name = "model.layers.1.mlp.up_proj.bias"
    assert torch.equal(tensors_of(out)[name], tensors_of(model)[name])
    assert distance(load(out), load(model)) < LARGEST_DISTANCE["w8a8"]


@pytest.mark.parametrize("unstated", [None, "tie_word_embeddings", "head_dim"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_in_layout_is_what_transformers_says(tiny, family, unstated):
    config = json_of(tiny(family) / "config.json")
    config.pop(unstated, None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert known_layout(config, shapes) == derive_layout(config, shapes)


async def test_auto_map_alone_is_fine_and_no_code_is_passed_on(model, out):
    (model / "custom.py").write_text("raise SystemExit('remote code ran')")
    edit_json(
        model / "config.json",
        auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
        _attn_implementation="someone/kernel",
        max_position_embeddings=...,  # which sends it to transformers
    )
    await quantize(model, out)
    assert not {"auto_map", "_attn_implementation"} & json_of(out / "config.json").keys()
    assert not list(out.glob("*.py"))

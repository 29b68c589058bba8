"""A model with a vision tower serves its text, with an adapter too."""

import functools

import pytest

from modelyard.services.quantizer.towers import SEEING
from tests.quantizer.checkpoints import (
    copy_of,
    distance,
    edit_json,
    json_of,
    load,
    load_seeing,
    quantize,
    refusal,
    rename_tensors,
    train,
)
from tests.tiny_models import build_seeing_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

THREE_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
DECODERS = {
    "mistral3": ("mistral", {}),
    "llava_onevision": ("qwen2", {}),
    "internvl": ("qwen2", {}),
    "lfm2_vl": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "qwen2_vl": ("qwen2_vl_text", THREE_AXES),
    "qwen2_5_vl": ("qwen2_5_vl_text", THREE_AXES),
    "qwen3_vl": ("qwen3_vl_text", THREE_AXES | {"head_dim": 32}),
    "gemma3": ("gemma3_text", {}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    @functools.cache
    def build(name):
        decoder, options = DECODERS.get(name, ("llama", {}))
        return build_seeing_model(tmp_path_factory.mktemp(name), name, decoder, **options)

    return build


@pytest.mark.parametrize("architecture", SEEING)
async def test_the_decoder_alone_gives_the_whole_models_logits(seeing, out, architecture):
    manifest = await quantize(seeing(architecture), out, "none")
    assert distance(load(out), load_seeing(seeing(architecture))) < 1e-5
    assert manifest.notes == [
        "Kept the text decoder, and left out the vision tower: only text is served."
    ]
    assert not manifest.model.has_tower


async def test_a_config_of_transformers_4_keeps_the_decoders_settings_at_the_top(
    seeing, tmp_path, out
):
    model = copy_of(seeing("qwen2_5_vl"), tmp_path / "model")
    text = json_of(model / "config.json")["text_config"] | {"model_type": "qwen2_5_vl"}
    rope = {"type": "mrope", "mrope_section": text["rope_parameters"]["mrope_section"]}
    older = {"rope_theta": 5e4, "rope_scaling": rope, "rope_parameters": ..., "text_config": ...}
    edit_json(model / "config.json", **text | older)
    await quantize(model, out, "none")
    assert distance(load(out), load_seeing(model)) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "loader", "options"),
    [
        ("gemma3", load_seeing, {"target_modules": ["q_proj", "down_proj"]}),
        ("gemma3", load_seeing, {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}),
        ("qwen3_5", load_seeing, {}),
        ("qwen3_5", load, {}),
        ("qwen3_5_moe", load_seeing, {"target_parameters": ["gate_up_proj", "down_proj"]}),
        ("mistral3", load_seeing, {"modules_to_save": ["embed_tokens"]}),
        ("qwen2_5_vl", load_seeing, {"target_modules": ["q_proj", "proj"]}),
    ],
)
async def test_an_adapter_is_merged_whatever_the_base_calls_its_tensors(
    seeing, tmp_path, out, architecture, loader, options
):
    adapted = train(seeing(architecture), tmp_path / "adapter", load=loader, **options)
    manifest = await quantize(tmp_path / "adapter", out, "none")
    assert distance(load(out), adapted) < 1e-4
    assert manifest.model.has_tower == (architecture not in SEEING)
    assert any("changes to the vision" in n for n in manifest.notes) == (architecture in SEEING)


@pytest.mark.parametrize("architecture", ["gemma3", "mistral3"])
@pytest.mark.parametrize("prefix", ["language_model.model.", "model."])
async def test_an_adapter_from_transformers_4_or_from_the_decoder_alone(
    seeing, tmp_path, out, architecture, prefix
):
    adapter = tmp_path / "adapter"
    adapted = train(seeing(architecture), adapter, load=load_seeing, target_modules=["q_proj"])
    rename_tensors(
        adapter, lambda n: n.replace("model.language_model.", prefix), "adapter_model.safetensors"
    )
    await quantize(adapter, out, "none")
    assert distance(load(out), adapted) < 1e-4


async def test_an_adapter_for_the_tower_alone_is_refused(seeing, tmp_path):
    train(seeing("mistral3"), tmp_path, load=load_seeing, target_modules=r".*vision.*q_proj")
    assert "changes only the vision tower" in await refusal(tmp_path)

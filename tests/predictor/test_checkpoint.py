import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelyard.errors import PermanentError
from modelyard.services.predictor.models import loading
from tests.predictor.harness import Stepper, edit_json, load

NORM = "model.layers.1.input_layernorm.weight"
CT = {"quant_method": "compressed-tensors"}
NVFP4 = CT | {"format": "nvfp4-pack-quantized", "config_groups": {"group_0": {}}}


def refusal(folder, **options):
    with pytest.raises(PermanentError) as raised:
        Stepper(folder, **options)
    return raised.value.message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", "{", "config.json is not JSON"),
        ("config.json", "[]", "config.json is not a JSON object"),
        ("tokenizer.json", "{}", "tokenizer.json is damaged"),
        ("model.safetensors", "version https://git-lfs", "model.safetensors is damaged"),
        (
            "model.safetensors.index.json",
            '{"weight_map": {"a": "b.safetensors"}}',
            "b.safetensors is",
        ),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "outside the folder"),
    ],
)
def test_a_damaged_file_is_named(own_llama, name, content, words):
    (own_llama / name).write_text(content)
    assert words in refusal(own_llama)


def test_a_pickle_is_not_read(own_llama):
    weights = own_llama / "model.safetensors"
    torch.save(load_file(weights), own_llama / "pytorch_model.bin")
    weights.unlink()
    assert "model.safetensors is missing" in refusal(own_llama)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}},
            "remote code is not run",
        ),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"quantization_config": NVFP4}, "format nvfp4-pack-quantized"),
        ({"quantization_config": CT | {"transform_config": {"config_groups": {}}}}, "rotated"),
    ],
)
def test_a_model_that_cannot_be_served_says_why(own_llama, change, words):
    edit_json(own_llama / "config.json", **change)
    assert words in refusal(own_llama)


@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["native", "transformers"])
@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (NORM, None, f"{NORM} is missing"),
        ("lm_head.weight", None, "lm_head.weight is missing"),
        (NORM, torch.ones(3), f"{NORM} has the shape [3], but config.json implies [128]"),
        (NORM, torch.full((128,), torch.nan), "not a number"),
        ("lm_head.weight", torch.ones(512, 128, dtype=torch.int8), "weight_scale is missing"),
    ],
)
def test_a_bad_tensor_is_named(own_llama, activation, name, tensor, words):
    edit_json(own_llama / "config.json", hidden_act=activation)
    weights = load_file(own_llama / "model.safetensors") | {name: tensor}
    save_file(
        {k: v.clone() for k, v in weights.items() if v is not None}, own_llama / "model.safetensors"
    )
    assert words in refusal(own_llama)


def test_a_config_cannot_choose_a_kernel_from_the_hub(own_llama):
    kernel = {"attn_implementation": "someone/kernel", "_attn_implementation": "someone/kernel"}
    edit_json(own_llama / "config.json", hidden_act="gelu", **kernel)
    assert "shared cache" in str(load(own_llama))


def test_weights_too_large_for_the_machine_are_refused_before_they_load(llama, monkeypatch):
    monkeypatch.setattr(loading, "free_memory", lambda _: 1000)
    assert "GB of cpu memory" in refusal(llama)


def test_files_saved_on_windows_give_the_same_reply(llama, own_llama):
    for path in own_llama.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    replies = [Stepper(folder).complete("Hi", seed=0).tokens for folder in (llama, own_llama)]
    assert replies[0] == replies[1]


def test_the_context_is_never_longer_than_the_model_s(llama):
    assert load(llama, max_model_len=10**6).context == 8192

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

from modelyard.services.predictor.dequantize import read_matrix
from tests import real_model
from tests.predictor.harness import (
    Stepper,
    plain_greedy,
    plain_model,
    quantize,
    some_tokens,
    start,
)
from tests.tiny_models import build_model

GROUPS = {"strategy": "group", "group_size": 32}
LAYOUTS = {
    "int8 per channel": ("int", {"strategy": "channel"}),
    "int8 per tensor": ("int", {"strategy": "tensor"}),
    "int8 asymmetric": ("int", {"strategy": "channel", "symmetric": False}),
    "fp8 per tensor": ("float", {"type": "float", "strategy": "tensor"}),
    "fp8 uneven blocks": (
        "float",
        {"type": "float", "strategy": "block", "block_structure": [32, 64]},
    ),
    "packed int8": ("pack", {"strategy": "channel"}),
    "packed int4": ("pack", GROUPS | {"num_bits": 4}),
    "packed int4 asymmetric": ("pack", GROUPS | {"num_bits": 4, "symmetric": False}),
    "packed int2": ("pack", GROUPS | {"num_bits": 2}),
}
SCALE_SHAPES = {"tensor": (1,), "channel": (44, 1), "group": (44, 3), "block": (2, 2)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_equal_those_that_compressed_tensors_decompresses(layout):
    kind, settings = LAYOUTS[layout]
    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    shape = SCALE_SHAPES[settings["strategy"]]
    module = {"weight": torch.randn(44, 96), "weight_scale": torch.rand(shape) / 4 + 0.1}
    if not scheme.weights.symmetric:
        module["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(f"{kind}-quantized")
    stored = compressor.compress(module, scheme)

    weight = stored.get("weight_packed", stored.get("weight"))
    matrix = read_matrix(weight, stored, {"config_groups": {"group_0": scheme.model_dump()}})
    expected = compressor.decompress(stored, scheme)["weight"]
    assert torch.equal(matrix.dense(), expected)
    assert torch.equal(matrix.plain().dense(), expected)
    assert torch.equal(matrix.rows(torch.tensor([40, 3])).dense(), expected[[40, 3]])


def test_a_group_index_says_which_scale_each_column_takes():
    parts = {"weight_scale": torch.tensor([[2.0, 3.0]]), "weight_g_idx": torch.tensor([1, 0, 0, 1])}
    matrix = read_matrix(torch.ones(1, 4, dtype=torch.int8), parts, {})
    assert matrix.dense().tolist() == [[3, 2, 2, 3]]


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16", "none"])
@pytest.mark.parametrize(
    "architecture",
    [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "phi3",
        "gemma2",
        "gpt2",
        "mixtral",
        "qwen3_moe",
        "bloom",
    ],
)
async def test_an_artifact_s_greedy_reply_equals_transformers(architecture, scheme, tmp_path):
    artifact = await quantize(build_model(tmp_path / "source", architecture), scheme, tmp_path)
    prompt, plain = some_tokens(80), plain_model(artifact)
    greedy = plain_greedy(plain, prompt, 16)
    logits = plain(torch.tensor([prompt + greedy])).logits[0, 79:-1]
    expected = logits.log_softmax(dim=1).amax(dim=1).tolist()
    for weights in ("fast", "stored"):
        stepper = Stepper(artifact, weights=weights)
        [choice] = stepper.complete(prompt, temperature=0, logprobs=0).choices
        assert choice["token_ids"] == greedy
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


async def test_a_real_model_says_what_transformers_says(tmp_path):
    artifact = await quantize(real_model.download(), "w8a8", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(artifact)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    with start(artifact) as predictor:
        expected = plain_greedy(plain_model(artifact), tokenizer.encode(text), 24)
        [choice] = predictor.ready().complete(prompt=text, temperature=0, max_tokens=24)["choices"]
    assert choice["text"] == tokenizer.decode(expected).partition("<|im_end|>")[0]
    assert "Paris" in choice["text"]

"""The numbers of GPUs over which vLLM can split an artifact."""

import pytest

from modelyard.services.quantizer.parallelism import tensor_parallel_sizes
from modelyard.services.quantizer.schemes import Encoding, quantization_config
from tests.quantizer.checkpoints import plan_for


def llama(heads, kv_heads, hidden, inner, vocabulary=49152, **more):
    return {
        "model_type": "llama",
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
    } | more


def in_groups(size):
    encoding = Encoding("int", 4, packed=True, group=size)
    return {"quantization_config": quantization_config(encoding, encoding, [])}


NEMO = llama(32, 8, 5120, 14336, 131072, head_dim=128)
CASES = {
    "Mistral Nemo": (NEMO, (1, 2, 4, 8, 16, 32)),
    "Mistral Nemo, 112 groups in the MLP": (NEMO | in_groups(128), (1, 2, 4, 8, 16)),
    "Llama 2 7B, 86 groups in the MLP": (llama(32, 32, 4096, 11008) | in_groups(128), (1, 2)),
    "SmolLM2, nine heads": (llama(9, 3, 576, 1536), (1, 3)),
    "three groups in attention": (llama(6, 6, 384, 1536) | in_groups(128), (1, 3)),
    "key heads that are neither cut nor copied": (llama(12, 3, 768, 3072), (1, 3, 6, 12)),
    "a vocabulary that pads to no multiple of three": (llama(9, 3, 576, 1536, 32001 - 64), (1,)),
    "a vocabulary that pads to a multiple of three": (llama(9, 3, 576, 1536, 32001), (1, 3)),
    "a width that no group fits is not quantized": (
        llama(4, 4, 512, 100) | in_groups(128),
        (1, 2, 4),
    ),
    "GPT-2 under its own names": ({"model_type": "gpt2", "n_head": 6}, (1, 2, 3, 6)),
    "six groups in each expert": ({"model_type": "qwen3_moe"} | in_groups(128), (1, 2)),
    "a text config of defaults": ({"model_type": "gemma3", "text_config": {}}, (1, 2, 4, 8)),
    "heads that differ from layer to layer": ({"model_type": "gemma4_text"}, (1, 2, 4, 8)),
    "no attention": ({"model_type": "mamba"}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_every_gpu_gets_whole_heads_rows_and_groups(case):
    config, sizes = CASES[case]
    assert tensor_parallel_sizes(config) == sizes


async def test_the_plan_counts_the_groups_of_its_own_scheme(tiny_llama):
    plans = [await plan_for(tiny_llama, scheme) for scheme in ("fp8", "w4a16")]
    assert [plan.model.tensor_parallel_sizes for plan in plans] == [(1, 2, 4), (1,)]

"""The compiled operators that vLLM's CPU platform calls, in plain torch.

The official wheel holds only CUDA's. Each function takes the arguments that vLLM passes in
`vllm/_custom_ops.py`, and covers only the cases that modelyard's artifacts reach.
"""

import torch
from torch.nn import functional

_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_INT8_WEIGHTS = []


def _operator(schema):
    def register(function):
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        return function

    return register


@_operator("(int[] nodes) -> ()")
def init_cpu_memory_env(_nodes):
    """Binding memory to a NUMA node changes only the speed."""


@_operator(
    "(int requests, int heads, int kv_heads, int width, Tensor lengths, ScalarType dtype, "
    "Tensor starts, bool causal, int window, str isa, bool split, Tensor? dynamic, str cache)"
    " -> Tensor"
)
def get_scheduler_metadata(*_):
    """The compiled attention shares its work among threads by this plan. Ours needs none."""
    return torch.empty(0)


@_operator("(Tensor starts, Tensor positions, Tensor table, Tensor(a!) slots, int size) -> ()")
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, size):
    rows = torch.repeat_interleave(starts.diff().long())
    at = positions[: len(rows)]
    slots[: len(rows)] = table[rows, at // size].long() * size + at % size


@_operator(
    "(Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor slots, str isa, "
    "float k_scale, float v_scale, str cache) -> ()"
)
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *_):
    size, used = keys.shape[2], (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[used] // size, slots[used] % size
    keys[blocks, :, offsets], values[blocks, :, offsets] = key[used], value[used]


@_operator(
    "(Tensor query, Tensor keys, Tensor values, Tensor(a!) out, Tensor starts, Tensor lengths, "
    "float scale, bool causal, Tensor? alibi, int window, Tensor table, float cap, Tensor plan, "
    "Tensor? sinks, Tensor? dynamic, float k_scale, float v_scale, str cache) -> ()"
)
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, cap, *rest
):
    _plan, sinks, *_ = rest
    assert causal
    assert (alibi, sinks, cap) == (None, None, 0)
    starts, size = starts.tolist(), keys.shape[2]
    for row, length in enumerate(lengths.tolist()):
        first, last = starts[row : row + 2]
        blocks = table[row, : -(-length // size)].long()
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].float()
            for cache in (keys, values)
        )
        behind = torch.arange(length - (last - first), length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind < (window if window > 0 else length))
        asked = query[first:last].transpose(0, 1)[None].float()
        attended = functional.scaled_dot_product_attention(
            asked, key, value, seen, scale=scale, enable_gqa=True
        )
        out[first:last] = attended[0].transpose(0, 1)


@_operator(
    "(Tensor positions, Tensor(a!) query, Tensor(b!)? key, int width, Tensor angles, bool neox)"
    " -> ()"
)
def rotary_embedding(positions, query, key, width, angles, neox):
    cos, sin = angles[positions].float()[:, None].chunk(2, dim=-1)
    for each in (query, key):
        turned = each.view(len(positions), -1, width)[..., : angles.shape[1]]
        a, b = turned.chunk(2, dim=-1) if neox else (turned[..., ::2], turned[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin


@_operator("(Tensor logits) -> Tensor")
def greedy_argmax(logits):
    return logits.argmax(dim=1)


@_operator("(Tensor logits, Tensor seeds) -> Tensor")
def fused_gumbel_argmax(logits, seeds):
    noise = torch.empty_like(logits)
    for row, seed in zip(noise, seeds.tolist(), strict=True):
        row.uniform_(1e-20, 1, generator=torch.Generator().manual_seed(seed))
    return (logits - noise.log_().neg_().log_()).argmax(dim=1)


@_operator("(Tensor(a!) out, Tensor x, Tensor(b!) scales, Tensor(c!)? zeros) -> ()")
def dynamic_scaled_int8_quant(out, x, scales, zeros):
    assert zeros is None
    scales[:] = x.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    out[:] = (x / scales).round()


@_operator(
    "(Tensor weight, Tensor scales, ScalarType dtype, bool dynamic, bool zeros, int cache) -> int"
)
def create_onednn_scaled_mm_handler(weight, scales, *_):
    _INT8_WEIGHTS.append(weight.float() * scales.float().flatten())
    return len(_INT8_WEIGHTS) - 1


@_operator("(int handler) -> ()")
def release_dnnl_matmul_handler(handler):
    _INT8_WEIGHTS[handler] = None


@_operator(
    "(Tensor(a!) out, Tensor x, Tensor? scales, Tensor? zeros, Tensor? adjustment, Tensor? bias, "
    "Tensor handler) -> ()"
)
def onednn_scaled_mm(out, x, scales, _zeros, _adjustment, bias, handler):
    out[:] = functional.linear(x * scales, _INT8_WEIGHTS[handler.item()].T, _wide(bias))


@_operator(
    "(Tensor x, Tensor packed, Tensor(a!) out, Tensor scales, Tensor? zeros, Tensor? bias, "
    "int per_word, str isa) -> ()"
)
def cpu_gemm_wna16(x, packed, out, scales, zeros, bias, *_):
    """vLLM has repacked the codes as [outputs / 16, inputs, 2 words of 8 outputs each]."""
    assert zeros is None
    inputs, outputs = x.shape[1], out.shape[1]
    words = packed.view(-1, inputs, 2).transpose(0, 1).reshape(inputs, -1, 1)
    codes = (words >> torch.arange(0, 32, 4, dtype=torch.int32) & 15) - 8
    weight = codes.view(len(scales), -1, outputs) * scales.float()[:, None]
    out[:] = functional.linear(x.float(), weight.view(inputs, outputs).T, _wide(bias))


def _wide(bias):
    return None if bias is None else bias.float()

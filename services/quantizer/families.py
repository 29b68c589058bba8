"""The layouts of the commonest dense families, known without importing transformers.

That import takes longer than quantizing a small model. These layouts only ever accept: a
checkpoint that differs in any way goes to `architecture`, which asks transformers.
"""

import re
from typing import Any, NamedTuple

from modelyard.services.quantizer.headers import Shape
from modelyard.services.quantizer.layout import (
    OBSOLETE_BUFFERS,
    Layout,
    Shapes,
    kv_bytes_per_token,
)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NORMS = ("input_layernorm", "post_attention_layernorm")
_GEMMA_NORMS = (*_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


class _Family(NamedTuple):
    architecture: str
    tied: bool = False
    head_dim: int | None = None
    """The default, where it is not hidden_size / heads."""
    norms: tuple[str, ...] = _NORMS
    qk_norm: bool = False
    qkv_bias: bool = False
    fused: bool = False


FAMILIES = {
    "llama": _Family("LlamaForCausalLM"),
    "mistral": _Family("MistralForCausalLM"),
    "qwen2": _Family("Qwen2ForCausalLM", qkv_bias=True),
    "qwen3": _Family("Qwen3ForCausalLM", head_dim=128, qk_norm=True),
    "phi3": _Family("Phi3ForCausalLM", fused=True),
    "gemma": _Family("GemmaForCausalLM", True, 256),
    "gemma2": _Family("Gemma2ForCausalLM", True, 256, _GEMMA_NORMS),
    "gemma3_text": _Family("Gemma3ForCausalLM", True, 256, _GEMMA_NORMS, qk_norm=True),
}


def known_layout(config: dict[str, Any], shapes: Shapes) -> Layout | None:
    """The layout, if this is exactly a plain checkpoint of one of the families."""
    family = FAMILIES.get(config["model_type"])
    sizes: list[Any] = [config.get(key) for key in _SIZES]
    if family is None or not all(type(size) is int and size > 0 for size in sizes):
        return None
    vocabulary, hidden, inner, layers, heads, kv_heads, context = sizes
    head_dim = config.get("head_dim") or family.head_dim or hidden // heads
    if not _is_plain(config) or hidden % heads or type(head_dim) is not int or layers > len(shapes):
        return None

    linears = _linears(family, hidden, inner, heads * head_dim, kv_heads * head_dim)
    block = {f"{name}.weight": shape for name, shape in linears.items()}
    block |= {f"{name}.weight": (hidden,) for name in family.norms}
    if family.qk_norm:
        block |= {f"self_attn.{side}_norm.weight": (head_dim,) for side in "qk"}
    if family.qkv_bias:
        block |= {f"self_attn.{x}_proj.bias": linears[f"self_attn.{x}_proj"][:1] for x in "qkv"}
    prefixes = [f"model.layers.{number}." for number in range(layers)]
    expected = {prefix + name: shape for prefix in prefixes for name, shape in block.items()}
    expected |= {_EMBEDDING: (vocabulary, hidden), "model.norm.weight": (hidden,)}
    tied = bool(config.get("tie_word_embeddings", family.tied))
    if not tied or _HEAD in shapes:
        expected[_HEAD] = (vocabulary, hidden)

    obsolete = re.compile(OBSOLETE_BUFFERS)
    if {name: shape for name, shape in shapes.items() if not obsolete.search(name)} != expected:
        return None
    return Layout(
        architecture=family.architecture,
        names={name: name for name in expected},
        linear=frozenset(f"{prefix}{name}.weight" for prefix in prefixes for name in linears),
        experts=frozenset(),
        ignore=frozenset({"lm_head"}),
        embedding=_EMBEDDING,
        head=_HEAD,
        tied=tied,
        context_length=context,
        kv_bytes_per_token=kv_bytes_per_token(layers, kv_heads, head_dim),
    )


def _is_plain(config: dict[str, Any]) -> bool:
    """Whether it has no extra tensors, and no setting that transformers might object to."""
    activations = (config.get(key, "silu") for key in ("hidden_act", "hidden_activation"))
    numbers = (config.get(key, 0.0) for key in ("rms_norm_eps", "attention_dropout", "rope_theta"))
    return (
        not (config.get("attention_bias") or config.get("mlp_bias"))
        and all(name in ("silu", "gelu", "gelu_pytorch_tanh") for name in activations)
        and all(type(number) in (int, float) for number in numbers)
    )


def _linears(family: _Family, hidden: int, inner: int, queries: int, keys: int) -> dict[str, Shape]:
    rows = (
        {"self_attn.qkv_proj": queries + 2 * keys, "mlp.gate_up_proj": 2 * inner}
        if family.fused
        else {
            "self_attn.q_proj": queries,
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
            "mlp.gate_proj": inner,
            "mlp.up_proj": inner,
        }
    )
    outputs = {"self_attn.o_proj": (hidden, queries), "mlp.down_proj": (hidden, inner)}
    return {**{name: (count, hidden) for name, count in rows.items()}, **outputs}

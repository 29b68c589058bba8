"""The layouts of the commonest dense families, known without importing transformers.

That import takes longer than quantizing a small model. These layouts only ever accept: a
checkpoint that differs in any way goes to `architecture`, which asks transformers.
"""

import re
from typing import Any, NamedTuple

from modelyard.schemas.rope import rope_type, ropes
from modelyard.services.quantizer.configs import is_positive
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
_NONE = type(None)
# The types that every one of the families takes for a setting.
SETTING_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("initializer_range", "rms_norm_eps"), (float,)),
    **dict.fromkeys(("attention_dropout", "resid_pdrop", "embd_pdrop"), (int, float)),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), (float, _NONE)),
    **dict.fromkeys(("use_cache", "tie_word_embeddings", "use_sliding_window"), (bool,)),
    **dict.fromkeys(("attention_bias", "mlp_bias", "is_encoder_decoder"), (bool,)),
    **dict.fromkeys(("use_bidirectional_attention", "output_hidden_states"), (bool, _NONE)),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "sliding_window"), (int, _NONE)),
    **dict.fromkeys(("head_dim", "max_window_layers", "query_pre_attn_scalar"), (int,)),
    **dict.fromkeys(("pretraining_tp", "original_max_position_embeddings"), (int,)),
    **dict.fromkeys(("rope_parameters", "rope_scaling"), (dict, _NONE)),
    **dict.fromkeys(("transformers_version", "hidden_act", "hidden_activation"), (str,)),
    **dict.fromkeys(("id2label", "label2id", "problem_type", "per_layer_config"), (_NONE,)),
    "rope_theta": (int, float),
    "partial_rotary_factor": (float,),
    "eos_token_id": (int, list, _NONE),
    "layer_types": (list, _NONE),
    "chunk_size_feed_forward": (int,),
    "return_dict": (bool,),
}
_ROPE_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": (),
}
_PHI3_PADDING = 32_000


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
    if not _is_plain(config) or hidden % heads or heads % kv_heads or layers > len(shapes):
        return None
    if context < 2 or not _has_plain_rope(config, head_dim):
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
    if any(
        key in config and type(config[key]) not in kinds for key, kinds in SETTING_TYPES.items()
    ):
        return False
    kind, vocabulary = config["model_type"], config["vocab_size"]
    activations = (config.get(key, "silu") for key in ("hidden_act", "hidden_activation"))
    padding = config.get("pad_token_id", _PHI3_PADDING if kind == "phi3" else 0) or 0
    ends, layers = config.get("eos_token_id"), config.get("layer_types")
    has_window = is_positive(config.get("sliding_window", 1))
    slides = kind.startswith("gemma") and has_window
    attentions = ("full_attention", "sliding_attention")[: 1 + slides]
    return (
        not (config.get("attention_bias") or config.get("mlp_bias"))
        and all(name in ("silu", "gelu", "gelu_pytorch_tanh") for name in activations)
        and 0 <= config.get("initializer_range", 0) <= 1
        and all(0 <= config.get(key, 0) <= 1 for key in ("resid_pdrop", "embd_pdrop"))
        and -vocabulary <= padding < vocabulary
        and (not isinstance(ends, list) or all(type(end) is int for end in ends))
        and (has_window or kind not in ("gemma2", "gemma3_text"))
        and (layers is None or len(layers) == config["num_hidden_layers"])
        and all(layer in attentions for layer in layers or ())
    )


def _has_plain_rope(config: dict[str, Any], head_dim: int) -> bool:
    for rope in ropes(config):
        kind, settings = str(rope_type(rope)), config | rope
        if kind not in (
            ("default", "longrope") if "phi3" in config["model_type"] else _ROPE_NUMBERS
        ):
            return False
        others = rope.keys() - {"type", "rope_type", "short_factor", "long_factor"}
        if not all(is_positive(rope.get(key)) for key in (*others, *_ROPE_NUMBERS[kind])):
            return False
        pairs = int(head_dim * settings.get("partial_rotary_factor", 1)) // 2
        for key in ("short_factor", "long_factor") if kind == "longrope" else ():
            factors = rope.get(key)
            if not (
                type(factors) is list and sum(map(is_positive, factors)) == len(factors) == pairs
            ):
                return False
    return head_dim % 2 == 0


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

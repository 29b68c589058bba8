"""Works out over how many GPUs vLLM can split a model, from its config.json."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from modelyard.services.quantizer.families import FAMILIES

_MOST_GPUS = 64
_VOCABULARY_PADDING = 64
_PLAIN_KEYS = ("num_attention_heads", "num_key_value_heads", "hidden_size", "intermediate_size")
_RECURRENT_HEADS = (
    "mamba_n_heads",
    "mamba_num_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
_INNER_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
_EXPERT_WIDTHS = (
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
)


def tensor_parallel_sizes(config: dict[str, Any]) -> tuple[int, ...] | None:
    """The sizes that pass vLLM's checks on the text decoder. None if it has no attention."""
    sizes = _sizes_in(_text_config(config))
    if not (heads := sizes("num_attention_heads")):
        return None
    hidden = max(sizes("hidden_size"), default=0)
    head_dims = sizes("v_head_dim") or sizes("head_dim") or [hidden // heads[0]]
    # The inputs of the layers that end attention and the MLP are what is cut across groups.
    widths = [count * width for count in heads for width in head_dims]
    widths += (sizes(*_INNER_WIDTHS) or [4 * hidden]) + sizes(*_EXPERT_WIDTHS)
    groups = _group_sizes(config.get("quantization_config"))

    divided = [*heads, *widths, *sizes(*_RECURRENT_HEADS)]
    divided += [width // group for width in widths for group in groups if width % group == 0]
    divided += [rows + -rows % _VOCABULARY_PADDING for rows in sizes("vocab_size")]
    divided += [count for count in sizes("mamba_n_groups", "n_groups") if count > 1]
    # With more GPUs than key heads, each head is copied to equally many.
    kv_heads = sizes("num_key_value_heads", "num_kv_heads")
    return tuple(
        gpus
        for gpus in range(1, _MOST_GPUS + 1)
        if all(count % gpus == 0 for count in divided)
        and all(count % gpus == 0 or gpus % count == 0 for count in kv_heads)
    )


def _text_config(config: dict[str, Any]) -> Any:
    """With its defaults filled in. The common families need no import of transformers."""
    family = FAMILIES.get(config["model_type"])
    if family and all(config.get(key) for key in (*_PLAIN_KEYS, "vocab_size")):
        return SimpleNamespace(**config | {"head_dim": config.get("head_dim") or family.head_dim})
    from modelyard.services.quantizer.skeleton import load_config

    return load_config(config).get_text_config()


def _sizes_in(text: Any) -> Callable[..., list[int]]:
    def sizes(*keys: str) -> list[int]:
        found: list[object] = []
        for key in keys:
            try:
                value = getattr(text, key, None)
            except Exception:  # noqa: BLE001 (it differs from layer to layer)
                value = [getattr(layer, key, None) for layer in text.per_layer_config]
            found += value if isinstance(value, list | tuple) else [value]
        return [size for size in found if type(size) is int and size > 0]

    return sizes


def _group_sizes(quantization: Any) -> list[int]:
    try:
        groups = quantization["config_groups"].values()
        sizes = [group["weights"].get("group_size") for group in groups]
    except (AttributeError, KeyError, TypeError):
        return []
    return [size for size in sizes if type(size) is int and size > 0]

"""Runs a transformers model on a ragged batch, by giving it our attention."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from modelyard.services.predictor.adapters import Target
from modelyard.services.predictor.models.adapted import adapted
from modelyard.services.predictor.models.attention import Batch, Rule
from modelyard.services.predictor.models.pretrained import cache_name, rope_switch

# In these families, tokens meet only in attention, and only as `Rule` can describe.
# The tests compare each with a plain forward pass.
FAMILIES = frozenset(
    {
        *("llama", "mistral", "phi3", "qwen2", "qwen3"),
        *("gemma", "gemma2", "gemma3_text"),
        *("mixtral", "olmoe", "qwen2_moe", "qwen3_moe"),
        *("cohere", "gpt2", "gpt_neox", "granite", "olmo2", "phi", "smollm3", "starcoder2"),
    }
)
_ATTENTION = "modelyard"


def can_hook(config: Any, context: int) -> bool:
    return (
        config.model_type in FAMILIES
        and not getattr(config, "use_bidirectional_attention", False)
        and not getattr(config, "is_heterogeneous", False)
        and context <= (rope_switch(config) or context)
    )


class HookedNetwork:
    def __init__(self, model: Any, targets: Mapping[str, Target] | None = None) -> None:
        self.targets = targets or {}
        self.vocab_size: int = model.config.vocab_size
        self._model = model
        layers = transformers.DynamicCache(config=model.config).layers
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]
        self.cache_shape = self._measure_cache()
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        model.config._attn_implementation = _ATTENTION

    def __str__(self) -> str:
        return f"transformers' {type(self._model).__name__}"

    def __call__(self, batch: Batch) -> Tensor:
        with adapted(batch.mix) if batch.mix else contextlib.nullcontext():
            output = self._model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                logits_to_keep=batch.wanted,
                ragged=(batch, self._windows),
            )
        logits: Tensor = output.logits[0]
        return logits

    def _measure_cache(self) -> tuple[int, int, int]:
        """Look at a real cache, since a config may hold sizes that its family ignores."""
        token = torch.zeros(1, 1, dtype=torch.long, device=self._model.device)
        layers = self._model(input_ids=token, use_cache=True)[cache_name(self._model)].layers
        _, heads, _, channels = layers[0].keys.shape
        return len(layers), heads, channels


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ragged: tuple[Batch, list[int | None]],
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, head, token, channel] in, tokens first out."""
    batch, windows = ragged
    _, heads, tokens, channels = query.shape
    rule = Rule(scaling or channels**-0.5, windows[module.layer_idx], softcap)
    keys_values = torch.cat([key, value]).permute(2, 0, 1, 3)
    mixed = batch.attend(module.layer_idx, query[0].transpose(0, 1), keys_values, rule)
    return mixed.view(1, tokens, heads, channels), None

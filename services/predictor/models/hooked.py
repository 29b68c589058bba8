"""Runs a transformers model on a ragged batch, by giving it our attention and our kernels."""

from typing import Any

import torch
import transformers
from torch import Tensor

from modelyard.services.predictor import kernels
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.memory import return_free_memory
from modelyard.services.predictor.models.attention import Batch, Rule
from modelyard.services.predictor.models.pretrained import rope_switch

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
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.vocab_size: int = model.config.vocab_size
        self._model = model
        layers = transformers.DynamicCache(config=model.config).layers
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]
        self.cache_shape = self._measure_cache()
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        model.config._attn_implementation = _ATTENTION
        if model.device.type == "cpu":
            _use_kernels(model, checkpoint)

    def __str__(self) -> str:
        return f"transformers' {type(self._model).__name__}"

    def __call__(self, batch: Batch) -> Tensor:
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
        layers = self._model(input_ids=token, use_cache=True).cache.layers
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


class _Packed(torch.nn.Module):
    def __init__(self, product: kernels.Product, width: int) -> None:
        super().__init__()
        self._product, self._width = product, width

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._width)
        return self._product(x)


def _use_kernels(model: Any, checkpoint: Checkpoint) -> None:
    """Replace the linear layers one by one, so that each frees its float32 weight."""
    conv1d = transformers.pytorch_utils.Conv1D
    for name in [n for n, m in model.named_modules() if type(m) in (torch.nn.Linear, conv1d)]:
        module = model.get_submodule(name)
        if isinstance(module, conv1d):
            matrix = Matrix(module.weight.T.contiguous())
        elif f"{name}.weight_scale" in checkpoint:
            matrix = checkpoint.matrix(f"{name}.weight")
        else:
            matrix = Matrix(module.weight)
        product = kernels.linear(matrix, module.bias, torch.device("cpu"))
        model.set_submodule(name, _Packed(product, len(matrix.values)))
        return_free_memory()

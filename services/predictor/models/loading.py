"""Chooses the device, and the fastest way to run a checkpoint that is exact for it."""

from typing import Any

import torch

from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.memory import free_memory
from modelyard.services.predictor.models import Feed, Model
from modelyard.services.predictor.models.native import Layout, NativeNetwork
from modelyard.services.predictor.models.shared import SharedModel
from modelyard.services.predictor.options import Options

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_CONTEXT = 8192  # for a model with no limit of its own


@torch.no_grad()
def load_model(checkpoint: Checkpoint, options: Options) -> Model[Any]:
    """Load the model, and see that it gives numbers."""
    layout = Layout.of(checkpoint.config)
    device = _device(checkpoint, options.device, cpu_bytes_per_weight=2 if layout else 4)
    prefix_bytes = options.prefix_cache_mb * 2**20
    model: Model[Any]
    if layout:
        context = min(layout.context, options.max_model_len or layout.context)
        model = SharedModel(
            NativeNetwork(checkpoint, layout, device), device, context, prefix_bytes
        )
    else:
        model = _through_transformers(checkpoint, device, options.max_model_len, prefix_bytes)
    cache = model.open([0], 1, 1)
    if model.forward([Feed.prompt(cache, 1)]).isnan().any():
        raise checkpoint.error("its output is not a number, so its weights are damaged")
    return model


def _device(checkpoint: Checkpoint, choice: str, cpu_bytes_per_weight: int) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise checkpoint.error("--device cuda was given, but torch sees no GPU")
    names = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    for name in names if choice == "auto" else [choice]:
        needed = checkpoint.parameters * (4 if name == "cuda" else cpu_bytes_per_weight)
        if needed < (free := free_memory(torch.device(name))):
            return torch.device(name)
    raise checkpoint.error(
        f"its weights need {needed / 1e9:.1f} GB of {name} memory and {free / 1e9:.1f} GB is free. "
        "Deactivate another model, or use a larger machine"
    )


def _through_transformers(
    checkpoint: Checkpoint, device: torch.device, asked: int | None, prefix_bytes: int
) -> Model[Any]:
    # These import transformers, which takes longer than all the rest of a small model's start.
    from modelyard.services.predictor.models.copied import CopiedModel
    from modelyard.services.predictor.models.hooked import HookedNetwork, can_hook
    from modelyard.services.predictor.models.pretrained import load_pretrained

    model = load_pretrained(checkpoint, device)
    config = model.config.get_text_config(decoder=True)
    limits = [getattr(config, key, None) for key in _CONTEXT_KEYS]
    context = min((n for n in (*limits, asked) if n and n > 0), default=_DEFAULT_CONTEXT)
    if can_hook(model.config, context):
        return SharedModel(HookedNetwork(model, checkpoint), device, context, prefix_bytes)
    return CopiedModel(model, context, prefix_bytes)

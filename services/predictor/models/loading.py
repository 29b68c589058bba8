"""Loads a checkpoint with the fastest pass that is exact for it, in the fastest way that fits."""

from typing import Any

import torch

from modelyard.schemas.rope import rope_type, ropes, scaled_context, text_part
from modelyard.services.predictor import devices, stored
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.fit import DEFAULT_CONTEXT, Fit, Needs, choose_fit
from modelyard.services.predictor.memory import free_memory, return_free_memory
from modelyard.services.predictor.models import Feed, LanguageModel
from modelyard.services.predictor.models.native import Layout, NativeNetwork
from modelyard.services.predictor.models.shared import SharedModel
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.way import Way

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@torch.no_grad()
def load_model(checkpoint: Checkpoint, options: Options) -> LanguageModel[Any]:
    """Load the model, and see that it gives numbers."""
    model: LanguageModel[Any]
    if layout := Layout.of(checkpoint.config):
        longest = scaled_context(checkpoint.config, layout.context)
        context = min(longest, options.max_model_len or longest)
        fit = fit_model(checkpoint, layout.needs(checkpoint, context), options)
        model = SharedModel(NativeNetwork(checkpoint, layout, fit.way), fit)
    else:
        model = _through_transformers(checkpoint, options)
    if options.adapters and not model.targets:
        raise checkpoint.error("it has no linear layer that can be adapted. Leave out --adapters")
    return_free_memory()
    cache = model.open([0], 1, 1)
    if model.forward([Feed.prompt(cache, 1)]).isnan().any():
        raise checkpoint.error("its output is not a number, so its weights are damaged")
    return model


def fit_model(
    checkpoint: Checkpoint, needs: Needs, options: Options, *, rounds: bool = True
) -> Fit:
    """Choose the device and the way. `rounds` allows products that round inputs to 8 bits."""
    device = devices.choose_device(options.device)
    dtype = devices.compute_type(device)
    memory = devices.claim_memory(device, free_memory(device), options.memory_bytes)
    fast, ways = Way(device, dtype), []
    if options.weights != "stored":
        ways.append(fast)
    if options.weights != "fast":
        # On a CPU both ways give the same text.
        kinds = checkpoint.activation_types() if rounds and not fast.packs else set()
        proven = frozenset(kind for kind in kinds if stored.has_product(kind, device, dtype))
        ways.append(Way(device, dtype, is_stored=True, eight_bit=proven))
    return choose_fit(checkpoint, needs, ways, memory, options)


def _through_transformers(checkpoint: Checkpoint, options: Options) -> LanguageModel[Any]:
    # These import transformers, which takes longer than all the rest of a small model's start.
    from modelyard.services.predictor.models.copied import CopiedModel
    from modelyard.services.predictor.models.hooked import HookedNetwork, can_hook
    from modelyard.services.predictor.models.pretrained import Pretrained

    pretrained = Pretrained(checkpoint)
    config = pretrained.config.get_text_config(decoder=True)
    named = [n for key in _CONTEXT_KEYS if (n := getattr(config, key, None)) and n > 0]
    limits = [*(scaled_context(checkpoint.config, n) for n in named), options.max_model_len]
    context = min(filter(None, limits), default=DEFAULT_CONTEXT)
    # Its rotations then follow the longest sequence of a pass, so a pass reads one whole prompt.
    is_dynamic = context > min(named, default=context) and any(
        rope_type(rope) == "dynamic" for rope in ropes(text_part(checkpoint.config))
    )
    hooked = can_hook(pretrained.config, context) and not is_dynamic
    needs = pretrained.needs(context, hooked=hooked)
    # The probe of a copied cache could not tell 8-bit rounding from a cache that is wrong.
    fit = fit_model(checkpoint, needs, options, rounds=hooked)
    model = pretrained.load(fit.way, needs)
    for module in model.modules() if is_dynamic else ():
        if hasattr(module, "max_seq_len_cached"):  # or it keeps an earlier request's rotations
            module.register_forward_pre_hook(lambda own, _: setattr(own, "max_seq_len_cached", 0))
    targets = pretrained.targets(model)
    if hooked:
        return SharedModel(HookedNetwork(model, targets), fit)
    return CopiedModel(model, fit, targets, chunks=not is_dynamic)

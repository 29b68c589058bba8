"""The layout of any causal language model, from transformers' own model on the meta device."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from transformers.core_model_loading import (
    revert_weight_conversion,
)

from modelyard.errors import PermanentError
from modelyard.services.quantizer.checkpoint import saved_empty
from modelyard.services.quantizer.configs import bad_config
from modelyard.services.quantizer.headers import Shape
from modelyard.services.quantizer.layout import (
    OBSOLETE_BUFFERS,
    Layout,
    Shapes,
    kv_bytes_per_token,
)
from modelyard.services.quantizer.skeleton import Skeleton, Slot

_ROUTER = re.compile(r"(^|\.)(gate|router|\w+_router|\w*expert_gate)(\.|$)")
_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")
_NEVER_LOADED_QUANTIZED = ("llama4", "llama4_text", "hrm_text")  # unless their tensors are split
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")


def derive_layout(config: dict[str, Any], shapes: Shapes) -> Layout:
    """Check these tensors against the config's architecture, and say what each is."""
    skeleton = Skeleton(config)
    model = skeleton.model
    saved = revert_weight_conversion(model, dict(skeleton.parameters))
    expected = {skeleton.slot(name): (name, tuple(tensor.shape)) for name, tensor in saved.items()}
    stacks = _stacked_experts(skeleton, expected, shapes)
    shapes = {name: shape for name, shape in shapes.items() if name not in stacks}
    shapes |= {
        name: expected[skeleton.slot(name)][1] for names in stacks.values() for name in names
    }
    slots = {name: skeleton.slot(name) for name in shapes}
    known = {
        name: slot
        for name, slot in slots.items()
        if slot in expected or (not slot.piece and slot.parameter in skeleton.parameters)
    }
    _check_complete(skeleton, expected, set(known.values()))
    for name, slot in known.items():
        whole = tuple(skeleton.parameters[slot.parameter].shape)
        _check_shape(name, shapes[name], expected[slot][1] if slot.piece else whole)
    extras, notes = _sort_out_extras(
        skeleton, [name for name in shapes if name not in known], saved
    )

    # A checkpoint of the bare model, such as GPT-2's, lacks the prefix.
    prefix = f"{model.base_model_prefix}."
    names = {name: prefix + name if prefix + name in saved else name for name in known}
    kept = {names[name]: slot for name, slot in known.items()}
    quantizable = _quantizable_modules(skeleton)
    linear = {
        name
        for name, slot in kept.items()
        if slot.parameter in quantizable
        # A renaming on load has to carry the scale along.
        and skeleton.slot(f"{name}_scale") == Slot(f"{slot.parameter}_scale")
    }
    plain = skeleton.needing_plain_weights({kept[name].parameter for name in linear})
    experts = {name for name, slot in kept.items() if slot.piece and _EXPERT.search(name)}
    embedding = f"{skeleton.name_of(model.get_input_embeddings())}.weight"
    head = f"{skeleton.name_of(model.get_output_embeddings())}.weight"
    by_parameter = {slot.parameter: name for slot, (name, _) in expected.items()}
    by_parameter |= {slot.parameter: name for name, slot in kept.items()}
    ignore = _left_alone(skeleton, kept, linear | experts)
    ignore |= {_module(name) for name in extras if len(shapes[name] or ()) == 2}
    # vLLM builds even a tower that it does not load, under the longer names of transformers 4.
    if any(re.match(r"(model\.)?vision_tower\.encoder\.layers\.", name) for name in kept):
        ignore.add(r"re:.*vision_tower\..*")
    if fused := [name for name in known if "expert" in name and len(shapes[name] or ()) == 3]:
        notes.append(
            f"Left the experts unquantized, such as {fused[0]}: transformers reads this "
            "architecture's only as they are."
        )

    context_length, kv_bytes = _context(model.config.get_text_config())
    return Layout(
        architecture=type(model).__name__,
        names=names | {name: name for name in extras},
        linear=frozenset(linear),
        experts=frozenset(experts),
        ignore=frozenset(ignore),
        embedding=by_parameter.get(embedding, embedding),
        head=by_parameter.get(head),
        tied=head in model.all_tied_weights_keys,
        context_length=context_length,
        kv_bytes_per_token=kv_bytes,
        unpackable=frozenset(name for name in linear if kept[name].parameter in plain),
        renamed={name: kept[name].parameter for name in linear if kept[name].parameter != name},
        only_schemes=_only_schemes(config, kept, experts),
        stacks=stacks,
        notes=notes,
    )


def _context(text: Any) -> tuple[int | None, int | None]:
    """The longest sequence, and the cache's bytes for each token. Refuses what cannot attend."""

    def size(*keys: str) -> int:
        for key in keys:
            try:
                value = getattr(text, key)
            except Exception:  # noqa: BLE001 (absent, or it differs from layer to layer)
                continue
            if isinstance(value, int) and value > 0:
                return value
        return 0

    head_dim = size("head_dim") or size("hidden_size") // (size("num_attention_heads") or 1)
    kv_heads = size("num_key_value_heads", "num_attention_heads")
    if kv_heads and size("num_attention_heads") % kv_heads:
        cause = f"num_attention_heads is no multiple of num_key_value_heads, which is {kv_heads}"
        raise bad_config(cause, "Use the numbers that the model was trained with")
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ())
    if slides and vars(text).get("sliding_window", 1) in (None, 0) and not text.is_heterogeneous:
        cause = "layer_types has sliding_attention, but no sliding_window is in force"
        raise bad_config(cause, "Set the window, or make those layers full_attention")
    positions = vars(text).get("max_position_embeddings")
    if isinstance(positions, int) and positions < 2 and hasattr(text, "rope_parameters"):
        cause = f"max_position_embeddings is {positions}"
        raise bad_config(cause, "Set it to the length of the model's context")
    kv_bytes = kv_bytes_per_token(size("num_hidden_layers"), kv_heads, head_dim)
    return size(*_CONTEXT_KEYS) or None, kv_bytes or None


def _only_schemes(
    config: dict[str, Any], kept: dict[str, Slot], experts: set[str]
) -> tuple[str, ...] | None:
    """Where transformers could not load the other schemes."""
    if config["model_type"] in _NEVER_LOADED_QUANTIZED:
        return ("none",)
    # Under an integer scheme it loses any unquantized weight that it converts on load.
    converted = (slot.piece[0] for name, slot in kept.items() if slot.piece and name not in experts)
    return ("fp8", "none") if any(pattern.endswith(".weight") for pattern in converted) else None


def _stacked_experts(
    skeleton: Skeleton, expected: dict[Slot, tuple[str, Shape]], shapes: Shapes
) -> dict[str, list[str]]:
    """Experts that were saved as transformers holds them, and their usual names in order."""
    pieces = defaultdict(list)
    for slot, (name, _) in expected.items():
        if slot.piece and _EXPERT.search(name) and slot.parameter in shapes:
            pieces[slot.parameter].append((skeleton.stacking_order(slot), name))
    for name in pieces:
        _check_shape(name, shapes[name], tuple(skeleton.parameters[name].shape))
    return {
        parameter: [name for _, name in sorted(named)]
        for parameter, named in pieces.items()
        if all(order is not None for order, _ in named)
    }


def _check_complete(
    skeleton: Skeleton, expected: dict[Slot, tuple[str, Shape]], present: set[Slot]
) -> None:
    model = skeleton.model
    whole = {slot.parameter for slot in present if not slot.piece}
    for alias, original in model.all_tied_weights_keys.items():
        if alias in whole or original in whole:
            whole |= {alias, original}
    missing = [
        name
        for slot, (name, _) in expected.items()
        if slot not in present
        and slot.parameter not in whole
        and not _matches(model._keys_to_ignore_on_load_missing, slot.parameter)
    ]
    if not missing:
        return
    head = f"{skeleton.name_of(model.get_output_embeddings())}.weight"
    if [skeleton.slot(name).parameter for name in missing] == [head]:
        raise PermanentError(
            "missing_tensor",
            f"{missing[0]} is missing, and config.json does not tie it to the embedding. Save "
            "the model with its head, or set tie_word_embeddings to true if it was trained so.",
        )
    more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
    raise PermanentError(
        "missing_tensor",
        f"{missing[0]}{more} is missing from the weights, but config.json's "
        f"{type(model).__name__} needs it. Save the whole model again with save_pretrained.",
    )


def _check_shape(name: str, found: Shape | None, expected: Shape) -> None:
    if found is not None and found != expected:
        if 0 in found:
            raise saved_empty(name, found)
        if len(found) == 1 < len(expected) and found[0] <= math.prod(expected):
            raise PermanentError(
                "wrong_shape",
                f"{name} was saved flat, as FSDP holds its share of a weight, and not as "
                f"{list(expected)}. Save the model again with FULL_STATE_DICT.",
            )
        raise PermanentError(
            "wrong_shape",
            f"{name} has the shape {list(found)}, but config.json implies {list(expected)}. "
            "Use the config.json that was saved with these weights.",
        )


def _sort_out_extras(
    skeleton: Skeleton, names: list[str], saved: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Of tensors that the model has no place for: those to keep, and a note on the others."""

    def kind(name: str) -> str:
        bare = name.removeprefix(f"{skeleton.model.base_model_prefix}.")
        return re.sub(r"\.bias$", ".weight", re.sub(r"\.\d+\.", ".#.", bare))

    kinds = {kind(name) for name in saved}
    keep, strays = [], []
    for name in names:
        if re.search(OBSOLETE_BUFFERS, name):
            continue
        if _matches(skeleton.model._keys_to_ignore_on_load_unexpected, skeleton.slot(name)[0]):
            keep.append(name)  # such as a vision tower or a draft head, which vLLM may load
        elif kind(name) in kinds:
            raise PermanentError(
                "unexpected_tensor",
                f"The weights hold {name}, which config.json leaves no place for, so a part of "
                "the model would be lost. Use the config.json that was saved with these weights.",
            )
        else:
            strays.append(name)
    note = f"Left out {len(strays)} tensors that the model does not use, such as "
    return keep, [f"{note}{strays[0]}."] if strays else []


def _quantizable_modules(skeleton: Skeleton) -> set[str]:
    """The weights of the text decoder's plain linear layers, without its head and routers."""
    model = skeleton.model
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    precise = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and module in decoder
        and module.weight.numel()
        and f"{name}.weight" not in tied
        and not _ROUTER.search(name)
        and not _matches(precise, name)
    }


def _left_alone(skeleton: Skeleton, kept: dict[str, Slot], quantized: set[str]) -> set[str]:
    """Unquantized matrices' modules, as transformers names them and as the checkpoint does."""
    modules = dict(skeleton.model.named_modules())
    linear = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear)}
    left = linear - {_module(kept[name].parameter) for name in quantized}
    for name, slot in kept.items():
        is_matrix = skeleton.parameters[slot.parameter].ndim == 2 and name.endswith(".weight")
        is_table = isinstance(modules[_module(slot.parameter)], torch.nn.Embedding)
        if name not in quantized and not is_table and (is_matrix or ".experts." in name):
            left.add(_module(name))
    return left


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())

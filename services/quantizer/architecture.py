"""The layout of any causal language model, from transformers' own model on the meta device."""

import copy
import re
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modelyard.errors import PermanentError
from modelyard.services.quantizer.checkpoint import not_causal
from modelyard.services.quantizer.headers import Shape
from modelyard.services.quantizer.layout import (
    OBSOLETE_BUFFERS,
    Layout,
    Shapes,
    kv_bytes_per_token,
)

_ROUTER = re.compile(r"(^|\.)(gate|router|\w+_router|\w*expert_gate)(\.|$)")
_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")

# Building a model sets torch's default dtype for the whole process.
_building = threading.Lock()


class Slot(NamedTuple):
    """Where a saved tensor goes: a parameter, and which piece of it if several are joined."""

    parameter: str
    piece: tuple[str, ...] = ()


class Skeleton:
    """A model without weights, and the way that transformers loads a checkpoint into it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.model = _meta_model(config)
        self.parameters: dict[str, torch.Tensor] = self.model.state_dict()
        self.conversions = get_model_conversion_mapping(self.model)
        self._renamings = [step for step in self.conversions if isinstance(step, WeightRenaming)]
        self._converters = [step for step in self.conversions if isinstance(step, WeightConverter)]

    def slot(self, name: str) -> Slot:
        prefix = self.model.base_model_prefix
        parameter, pattern = rename_source_key(
            name, self._renamings, self._converters, prefix, self.parameters
        )
        if parameter not in self.parameters and name in self.parameters:
            return Slot(name)
        return Slot(parameter, (pattern, *re.findall(r"\.(\d+)\.", name)) if pattern else ())

    def name_of(self, wanted: torch.nn.Module | None) -> str | None:
        return next((name for name, found in self.model.named_modules() if found is wanted), None)


def derive_layout(config: dict[str, Any], shapes: Shapes) -> Layout:
    """Check these tensors against the config's architecture, and say what each is."""
    skeleton = Skeleton(config)
    model = skeleton.model
    saved = revert_weight_conversion(model, dict(skeleton.parameters))
    expected = {skeleton.slot(name): (name, tuple(tensor.shape)) for name, tensor in saved.items()}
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
        name for name, slot in kept.items() if not slot.piece and slot.parameter in quantizable
    }
    experts = {name for name, slot in kept.items() if slot.piece and _EXPERT.search(name)}
    embedding = f"{skeleton.name_of(model.get_input_embeddings())}.weight"
    head = f"{skeleton.name_of(model.get_output_embeddings())}.weight"
    by_parameter = {slot.parameter: name for slot, (name, _) in expected.items()}
    by_parameter |= {slot.parameter: name for name, slot in kept.items()}
    ignore = _left_alone(skeleton, kept, linear | experts)
    ignore |= {_module(name) for name in extras if len(shapes[name] or ()) == 2}

    text = model.config.get_text_config()
    heads, hidden = getattr(text, "num_attention_heads", None), getattr(text, "hidden_size", None)
    even = isinstance(heads, int) and isinstance(hidden, int) and heads > 0
    lengths = (getattr(text, key, None) for key in _CONTEXT_KEYS)
    return Layout(
        architecture=type(model).__name__,
        names=names | {name: name for name in extras},
        linear=frozenset(linear),
        experts=frozenset(experts),
        ignore=frozenset(ignore),
        embedding=by_parameter.get(embedding, embedding),
        head=by_parameter.get(head),
        tied=head in model.all_tied_weights_keys,
        context_length=next((size for size in lengths if isinstance(size, int) and size > 0), None),
        kv_bytes_per_token=kv_bytes_per_token(
            getattr(text, "num_hidden_layers", None),
            getattr(text, "num_key_value_heads", None) or heads,
            getattr(text, "head_dim", None) or (hidden // heads if even else None),  # type: ignore[operator]
        ),
        notes=notes,
    )


def load_config(config: dict[str, Any]) -> Any:
    """transformers' reading of config.json, with no quantization and no remote code."""
    kind = config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in config:
            raise PermanentError(
                "needs_remote_code",
                f"config.json's model type {kind!r} needs the repo's own code (auto_map), and "
                "modelyard runs no remote code. Submit an architecture that transformers has.",
            )
        raise PermanentError(
            "unknown_architecture",
            f"config.json's model type {kind!r} is unknown to transformers "
            f"{transformers.__version__}. Correct it, or have the operator upgrade transformers.",
        )
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise not_causal(f"{kind} model")
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(plain))
    except Exception as error:
        raise _bad_config(error) from error


def _meta_model(config: dict[str, Any]) -> Any:
    loaded = load_config(config)
    try:
        with _building, torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                loaded, dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:
        raise _bad_config(error) from error


def _bad_config(error: Exception) -> PermanentError:
    cause = " ".join(str(error).split()).rstrip(".")
    return PermanentError(
        "bad_config", f"transformers cannot build a model from config.json: {cause}. Correct it."
    )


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

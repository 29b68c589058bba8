"""transformers' own model for a config, on the meta device, and how it takes a checkpoint in."""

import copy
import re
import threading
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modelyard.errors import PermanentError
from modelyard.schemas.rope import rope_type, ropes, text_part
from modelyard.services.quantizer.checkpoint import not_causal

_COUNT = re.compile(r"(layers?|experts|blocks)$")
_LARGEST_COUNT = 10_000
_CURES = {
    "Padding_idx": "Set pad_token_id to a token below vocab_size, or to null",
    "layer_types": "Give layer_types one known kind for each of num_hidden_layers",
    "Missing required keys in `rope": "Add them to rope_scaling or rope_parameters",
    "expected": "Give that field a value of that type",
}

# To build or initialize a model, transformers swaps torch's functions for the whole process.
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
        self.conversions: list[Any] = get_model_conversion_mapping(self.model)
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

    def stacking_order(self, slot: Slot) -> tuple[int, int] | None:
        """A piece's place in its parameter, if the pieces simply lie one after another."""
        pattern, *numbers = slot.piece
        converter = next(step for step in self._converters if pattern in step.source_patterns)
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return None
        return int(numbers[-1]), converter.source_patterns.index(pattern)

    def initialize(self) -> None:
        with _building:
            self.model.initialize_weights()

    def compute_buffers(self, device: str) -> None:
        """Those that no checkpoint holds, such as rotations."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device=device))
        self.initialize()

    def needing_plain_weights(self, weights: set[str]) -> set[str]:
        """Those of these that the model's own set-up reads, and so cannot be loaded packed."""
        modules = {self.model.get_submodule(name.rpartition(".")[0]): name for name in weights}
        taken = {module: module._parameters.pop("weight") for module in modules}
        needed: set[str] = set()
        for module in self.model.modules():
            module._is_hf_initialized = False
        try:
            while True:
                try:
                    self.initialize()
                    return needed
                except AttributeError as error:
                    if error.obj not in taken:
                        return needed
                    needed.add(modules[error.obj])
                    error.obj.weight = taken.pop(error.obj)  # type: ignore[attr-defined]
        finally:
            for module, weight in taken.items():
                module.weight = weight

    def name_of(self, wanted: torch.nn.Module | None) -> str | None:
        return next((name for name, found in self.model.named_modules() if found is wanted), None)


def load_config(config: dict[str, Any]) -> Any:
    """transformers' reading of the config.json of a causal language model."""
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
    return read_config_class(config)


def read_config_class(config: dict[str, Any]) -> Any:
    """With no quantization and no remote code."""
    _check_counts(config)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    try:
        reader = transformers.CONFIG_MAPPING[config["model_type"]]
        return reader.from_dict(reader._decode_special_floats(copy.deepcopy(plain)))
    except Exception as error:
        raise _bad_config(config, error) from error


def _check_counts(config: dict[str, Any]) -> None:
    """Even without weights, a billion layers would take all of the service's memory."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(value)
        elif _COUNT.search(key) and isinstance(value, int) and value > _LARGEST_COUNT:
            raise PermanentError(
                "bad_config", f"config.json's {key} is {value:,}, which no model has. Correct it."
            )


def _meta_model(config: dict[str, Any]) -> Any:
    loaded = load_config(config)
    try:
        with _building, torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                loaded, dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:
        raise _bad_config(config, error) from error


def _bad_config(config: dict[str, Any], error: Exception) -> PermanentError:
    cause = " ".join(str(error).split()).rstrip(".")
    cure = next((cure for sign, cure in _CURES.items() if sign in cause), "Correct it")
    text = text_part(config)
    if isinstance(error, KeyError) and error.args:  # which gives only the value that is unknown
        holders = [key for key, value in text.items() if value == error.args[0]]
        if any(rope_type(rope) == error.args[0] for rope in ropes(text)):
            cause = f"it knows no rope scaling of the type {cause}"
            cure = f"Set rope_type to one of {', '.join(ROPE_INIT_FUNCTIONS)}"
        elif holders:
            cause, cure = f"it knows no {holders[0]} {cause}", "Spell it as the base model does"
    return PermanentError(
        "bad_config", f"transformers cannot build a model from config.json: {cause}. {cure}."
    )

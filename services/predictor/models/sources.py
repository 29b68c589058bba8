"""Finds which of a checkpoint's tensors make up each weight of a transformers model."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from modelyard.services.predictor.checkpoint import Checkpoint

_STACKINGS = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


@dataclass(frozen=True)
class Source:
    """A parameter's tensors: a list of parts for each expert, or just one list of one name."""

    kind: Literal["table", "linear", "transposed", "experts"]
    names: list[list[str]]

    @property
    def all_names(self) -> list[str]:
        return [name for parts in self.names for name in parts]


def find_sources(model: Any, checkpoint: Checkpoint) -> tuple[dict[str, Source], list[str]]:
    """For a model on the meta device: the parameters that can be held, and its other tensors.

    A tensor of the wrong shape is among the others, so that transformers reports it.
    """
    steps: list[Any] = get_model_conversion_mapping(model)
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    parameters = model.state_dict()
    found = _by_parameter(checkpoint.names, steps, model.base_model_prefix, parameters)
    sources: dict[str, Source] = {}
    others: list[str] = []
    for target, patterns in found.items():
        module = model.get_submodule(target.rpartition(".")[0])
        if any(patterns.values()):
            source = _experts(module, patterns, converters)
        else:
            source = _single(module, target, list(patterns), checkpoint)
        if source and _has_shape(source, list(parameters[target].shape), checkpoint):
            sources[target] = source
        else:
            others += patterns
    for pair in model.all_tied_weights_keys.items():
        for absent, present in (pair, pair[::-1]):
            if absent not in found and present in sources:
                module = model.get_submodule(absent.rpartition(".")[0])
                if source := _single(module, absent, sources[present].all_names, checkpoint):
                    sources[absent] = source
                else:  # only transformers can tie these two
                    others += sources.pop(present).all_names
    return sources, others


def _by_parameter(
    names: list[str], steps: list[Any], prefix: str, parameters: dict[str, Any]
) -> dict[str, dict[str, str | None]]:
    """The tensors that go into each parameter, and the pattern by which each is converted."""
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    found: dict[str, dict[str, str | None]] = defaultdict(dict)
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, prefix, parameters)
        if target in parameters:
            found[target][name] = pattern
        elif name in parameters:
            found[name][name] = None
    return found


def _single(module: Any, target: str, names: list[str], checkpoint: Checkpoint) -> Source | None:
    if len(names) != 1 or not target.endswith(".weight"):
        return None
    if isinstance(module, torch.nn.Linear):
        return Source("linear", [names])
    if isinstance(module, torch.nn.Embedding) and module.max_norm is None:
        return Source("table", [names])
    if isinstance(module, Conv1D) and f"{names[0]}_scale" not in checkpoint:
        return Source("transposed", [names])
    return None


def _experts(module: Any, patterns: dict[str, Any], converters: list[Any]) -> Source | None:
    """Experts that transformers would only stack, and that its eager pass takes one by one."""
    converter = next(c for c in converters if set(c.source_patterns) & set(patterns.values()))
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if (
        steps not in _STACKINGS
        or getattr(module, "is_transposed", True)
        or None in patterns.values()
    ):
        return None
    experts = defaultdict(list)
    for name in sorted(patterns, key=lambda name: converter.source_patterns.index(patterns[name])):
        experts[int(re.findall(r"\.(\d+)\.", name)[-1])].append(name)
    return Source("experts", [experts[number] for number in sorted(experts)])


def _has_shape(source: Source, shape: list[int], checkpoint: Checkpoint) -> bool:
    *count, rows, columns = shape if len(shape) > 1 else [0, 0, 0]
    if count != ([len(source.names)] if source.kind == "experts" else []):
        return False
    experts = [[checkpoint.shape(name) for name in parts] for parts in source.names]
    return all(
        all(part[1:] == [columns] for part in parts) and sum(part[0] for part in parts) == rows
        for parts in experts
    )

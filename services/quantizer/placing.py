"""Finds the tensors that an adapter changes. It names them as the model in memory did."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG
from modelyard.services.quantizer.adapters import (
    Adapter,
    LoraUpdate,
    Pair,
    bad_adapter,
    unmerged,
    wrong_base,
)
from modelyard.services.quantizer.alphas import AlphaPatterns, endings
from modelyard.services.quantizer.headers import Shape, Stored, unstack
from modelyard.services.quantizer.layout import Layout
from modelyard.services.quantizer.names import in_tower, text_name

if TYPE_CHECKING:
    from modelyard.services.quantizer.skeleton import Skeleton, Slot


@dataclass
class Changes:
    """An adapter, by the artifact's names. One that the base lacks stays as the adapter has it."""

    deltas: dict[str, LoraUpdate] = field(default_factory=dict)
    replacements: dict[str, Stored] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """Its changes to a vision tower that are not made."""

    @property
    def rank(self) -> int:
        """The highest of its layers'."""
        return max((d.a.shape[0] // d.experts for d in self.deltas.values()), default=0)


@dataclass
class Placer:
    adapter: Adapter
    config: dict[str, Any]
    layout: Layout
    shapes: dict[str, Shape]

    def changes(self) -> Changes:
        changes = Changes()
        for name, tensor in self.adapter.replacements.items():
            found = self._find(name)
            if not found and in_tower(name):
                changes.left_out.append(name)
            elif len(found) > 1 and tensor.shape == self._stack_shape(name):
                changes.replacements |= zip(found, unstack(tensor, len(found)), strict=True)
            else:
                changes.replacements[found[0] if found else name] = tensor
        for (module, depth), pair in self.adapter.pairs.items():
            name = f"{module}.weight"
            if len(pair.a.shape) > 2:  # a convolution of the tower, on which no text depends
                changes.left_out.append(name)
            elif found := self._find(name):
                changes.deltas[found[0]] = self._dense(module, pair)
            elif in_tower(name):
                changes.left_out.append(name)
            elif stacks := self._targeted_stacks(module):
                # PEFT wraps a module once for each parameter, the last one outermost.
                wrapped = sum(other == module for other, _ in self.adapter.pairs)
                if wrapped != len(stacks) or depth >= wrapped:
                    raise bad_adapter(
                        f"The adapter's pairs for {module} are not those that target_parameters "
                        f"names. Use the {ADAPTER_CONFIG} that was saved with it."
                    )
                changes.deltas |= self._on_experts(stacks[-1 - depth], pair)
            else:
                changes.deltas[name] = self._dense(module, pair)
        return changes

    def _dense(self, module: str, pair: Pair) -> LoraUpdate:
        key = f"{module}.weight" if self._is_targeted(f"{module}.weight") else module
        # PEFT sets fan_in_fan_out for Conv1D layers, and a model with those has a Linear head.
        conv = bool(self.adapter.config.get("fan_in_fan_out")) and not module.endswith("lm_head")
        scale = self._scale(key, pair.a.shape[0])
        return LoraUpdate(pair.a, pair.b, scale, pair.embedding or conv, pair.magnitude)

    def _on_experts(self, name: str, pair: Pair) -> dict[str, LoraUpdate]:
        experts, rows, width = shape = self._stack_shape(name)
        sides = pair.b.shape[0], pair.a.shape[1]
        if pair.a.shape[0] % experts or sides not in ((rows, width), (width, rows)):
            raise wrong_base(f"The adapter's pair does not fit {name}, which is {list(shape)}")
        transposed = self._saves_transposed(name) if rows == width else sides != (rows, width)
        scale = self._scale(name, pair.a.shape[0] // experts)
        delta = LoraUpdate(pair.a, pair.b, scale, transposed, experts=experts)
        if len(found := self._find(name)) == 1:
            return {found[0]: delta}
        height = experts * rows // len(found)
        return {
            piece: replace(delta, piece=divmod(number * height, rows))
            for number, piece in enumerate(found)
        }

    def _saves_transposed(self, name: str) -> bool:
        """For square experts, whose shapes do not tell. PEFT has changed its mind twice."""
        version = re.findall(r"\d+", str(self.adapter.config.get("peft_version")))[:3]
        if (release := tuple(map(int, version))) < (0, 19):
            return True
        owner = self._skeleton.model.get_submodule(self._parameter(name).rpartition(".")[0])
        return bool(getattr(owner, "is_transposed", False)) != (release == (0, 19, 0))

    def _scale(self, name: str, rank: int) -> float:
        config = self.adapter.config
        try:
            alpha = self._alphas.of(name, config.get("lora_alpha", 8))
            scale = float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
            if not math.isfinite(scale):
                raise ValueError(alpha)
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            message = f"{ADAPTER_CONFIG} has a bad lora_alpha or alpha_pattern. Correct it."
            raise bad_adapter(message) from error
        return scale

    @cached_property
    def _alphas(self) -> AlphaPatterns:
        return AlphaPatterns(self.adapter.config.get("alpha_pattern") or {})

    @cached_property
    def _targets(self) -> set[str]:
        targets = self.adapter.config.get("target_parameters")
        return {*map(str, targets)} if isinstance(targets, list) else set()

    def _is_targeted(self, name: str) -> bool:
        return not self._targets.isdisjoint(endings(name))

    def _targeted_stacks(self, module: str) -> list[str]:
        owner = self._slot(f"{module}.weight").parameter.removesuffix("weight")
        own = [
            f"{module}.{name.removeprefix(owner)}"
            for name, parameter in self._parameters.items()
            if name.startswith(owner) and len(self._skeleton.parameters[parameter].shape) == 3
        ]
        return [name for name in own if self._is_targeted(name)] or own

    def _find(self, name: str) -> list[str]:
        """The tensor that is this parameter, or the experts' tensors that are stacked into it."""
        if (own := self.layout.names.get(name, name)) in self.shapes or own == self.layout.head:
            return [own]
        slot = self._slot(name)
        pieces = self._pieces.get(slot.parameter, {})
        if slot in pieces:
            return [pieces[slot]]
        places = {
            self._skeleton.stacking_order(each): pieces[each] for each in pieces if each.piece
        }
        if None in places:
            raise unmerged(f"LoRA on {name}, which transformers rearranges as it loads")
        return [places[place] for place in sorted(filter(None, places))]

    def _stack_shape(self, name: str) -> Shape:
        return tuple(self._skeleton.parameters[self._parameter(name)].shape)

    def _parameter(self, name: str) -> str:
        return self._parameters[self._slot(name).parameter]

    def _slot(self, name: str) -> "Slot":
        """The same whether the model was loaded with its vision tower or without."""
        slot = self._skeleton.slot(name)
        return slot._replace(parameter=text_name(slot.parameter))

    @cached_property
    def _parameters(self) -> dict[str, str]:
        return {text_name(name): name for name in self._skeleton.parameters}

    @cached_property
    def _pieces(self) -> dict[str, dict["Slot", str]]:
        pieces: dict[str, dict[Slot, str]] = defaultdict(dict)
        for name in filter(None, [self.layout.head, *self.shapes]):
            slot = self._slot(name)
            pieces[slot.parameter][slot] = name
        return pieces

    @cached_property
    def _skeleton(self) -> "Skeleton":
        from modelyard.services.quantizer.skeleton import Skeleton

        return Skeleton(self.config)

"""Finds out how a layer's matrices are connected, by running it on a few tokens."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelyard.services.quantizer.calibration.smoothing import Source
from modelyard.services.quantizer.calibration.streamed import Run

# The matrices that end attention or the MLP, and those whose last rows their input may follow.
_WRITERS = {
    **dict.fromkeys(["o_proj", "dense"], ("v_proj", "qkv_proj")),
    "down_proj": ("up_proj", "gate_up_proj"),
    **dict.fromkeys(["dense_4h_to_h", "fc2", "c_proj"], ()),
}
_TOLERANCE = 1e-3


@dataclass(eq=False)
class Readers:
    """The linear modules that share one input, such as q, k and v."""

    modules: list[Any]
    writes: bool
    """Whether this is one module that ends attention or the MLP."""
    source: Source | None = None

    def smooth(self, factors: Tensor) -> Tensor:
        """Move these factors from the source to the weights, and return each column's."""
        assert self.source is not None
        columns = self.source.shrink(factors)
        for module in self.modules:
            module.weight.mul_(columns)
        return columns


class Wiring(NamedTuple):
    readers: list[Readers]
    """In the order in which they run."""
    additive: bool
    """Whether the writers' outputs join the residual stream as they are."""


class _Call(NamedTuple):
    name: str
    module: Any
    inputs: Tensor
    outputs: Tensor


def trace(
    layer: Any,
    run: Run,
    probe: Tensor,
    linear: set[Any],
    dtypes: dict[Any, torch.dtype],
    smooths: bool,
) -> Wiring:
    """`linear` are the modules to be quantized, and `dtypes` says how each module is stored.

    Sources are looked for only if the caller `smooths`.
    """
    calls: list[_Call] = []

    def note(path: str, module: Any, inputs: tuple[Tensor], outputs: Tensor) -> None:
        calls.append(_Call(path.rpartition(".")[2], module, inputs[0], outputs))

    with contextlib.ExitStack() as hooks:
        for path, module in layer.named_modules():
            if getattr(module, "weight", None) is not None:
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        expected = run(probe)

    found: dict[int, Readers] = {}
    first_calls = []
    for at, call in enumerate(calls):
        if call.module in linear:
            if id(call.inputs) not in found:
                found[id(call.inputs)] = Readers([], call.name in _WRITERS)
                first_calls.append(at)
            found[id(call.inputs)].modules.append(call.module)
    for at, readers in zip(first_calls, found.values(), strict=True) if smooths else ():
        for readers.source in _sources(calls[at], calls[:at], layer, linear, dtypes):
            if _is_exact(readers, run, probe, expected):
                break
        else:
            readers.source = None
    written = (call.outputs for call in calls if call.name in _WRITERS and call.module in linear)
    total = sum((outputs.view_as(probe) for outputs in written), probe)
    return Wiring(list(found.values()), _close(total, expected))


def _sources(
    call: _Call, earlier: list[_Call], layer: Any, linear: set[Any], dtypes: dict[Any, torch.dtype]
) -> Iterator[Source]:
    """What the call's input may be proportional to."""
    width = call.inputs.shape[-1]
    for name, module, _, outputs in reversed(earlier):
        bias, channels = (
            getattr(module, "bias", None),
            torch.arange(width, device=call.inputs.device),
        )
        if outputs is call.inputs and module.weight.shape == (width,):
            for offset in (0.0, 1.0):
                yield Source(module.weight, bias, channels, dtypes[module], offset)
        elif name in _WRITERS.get(call.name, ()) and module in linear:
            rows = width
            if call.name != "down_proj":
                size, sharing = layer.self_attn.head_dim, layer.self_attn.num_key_value_groups
                rows, channels = (
                    width // sharing,
                    channels // size // sharing * size + channels % size,
                )
            bias = None if bias is None else bias[-rows:]
            yield Source(module.weight[-rows:], bias, channels, dtypes[module])
            return


def _is_exact(readers: Readers, run: Run, probe: Tensor, expected: Tensor) -> bool:
    """A router may read the same input, or a clamp may lie between. Only trying it out tells."""
    source = readers.source
    assert source is not None
    touched = [source.rows, source.bias, *(module.weight for module in readers.modules)]
    kept = [(values, values.clone()) for values in touched if values is not None]
    readers.smooth(2.0 ** (torch.arange(len(source.rows), device=probe.device) % 3 * 2 - 2))
    exact = _close(run(probe), expected)
    for values, before in kept:
        values.copy_(before)
    return exact


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool(((found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())

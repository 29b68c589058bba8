"""Applies adapters to a transformers model, by standing in for its weights during a pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from modelyard.services.predictor.adapters.mix import Mix
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.models.held import HeldWeight


@contextlib.contextmanager
def adapted(mix: Mix) -> Iterator[None]:
    """Each site is a module. A hook on it would miss the models that read its weight themselves."""
    modules: list[Any] = list(mix.sites)
    weights = {module: module.weight for module in modules}
    try:
        for module in modules:
            vars(module)["weight"] = _stand_in(module, mix)
        yield
    finally:
        for module, weight in weights.items():
            vars(module)["weight"] = weight


def _stand_in(module: Any, mix: Mix) -> HeldWeight:
    weight, is_transposed = module.weight, isinstance(module, Conv1D)

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(weight, HeldWeight):
            y = weight.product(rows)
        else:
            y = linear(rows, weight.T if is_transposed else weight)
        return mix.add(module, rows, y).view(*x.shape[:-1], -1)

    def merged() -> Matrix:
        if not mix.is_uniform:
            raise RuntimeError(f"{module} is read as a whole in a step that mixes adapters")
        dense = weight.dense() if isinstance(weight, HeldWeight) else weight
        [(_, factors)] = mix.sites[module]
        [b] = factors.b.values()
        change = (factors.a[0] @ b[0]).T
        return Matrix(torch.add(dense.T if is_transposed else dense, change))

    return HeldWeight(weight.shape, weight.dtype, weight.device, merged, product, is_transposed)

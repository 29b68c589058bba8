"""Stands in for a weight of a transformers model, and keeps it in the predictor's own form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.kernels import Product


@dataclass(frozen=True, eq=False)
class HeldWeight:
    """torch hands this every function that is called on it, so the model's code runs unchanged.

    Products and look-ups never widen the whole weight. Any other use does, for that one call.
    A weight that `is_transposed` is [input, output] to the model, as GPT-2's are.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    matrix: Callable[[], Matrix]
    product: Product
    is_transposed: bool = False

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        match args:
            case (x, cls(is_transposed=False) as weight, *bias) if function is linear:
                return weight._multiply(x, *bias, **kwargs)
            case (bias, x, cls(is_transposed=True) as weight) if function is torch.addmm:
                return weight._multiply(x, bias, **kwargs)
            case (ids, cls() as weight) if function is embedding:
                rows = weight.matrix().rows(ids.flatten()).dense(weight.dtype)
                return rows.view(*ids.shape, -1)
        return function(*_widened(args), **{name: _widened(v) for name, v in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name):  # a mere `hasattr` should not widen anything
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dense() @ other

    def dense(self) -> Tensor:
        weight = self.matrix().dense(self.dtype)
        return weight.T if self.is_transposed else weight

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.shape[self.is_transposed])
        return self.product(x) if bias is None else self.product(x).add_(bias)


def _widened(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_widened, argument))
    return argument.dense() if isinstance(argument, HeldWeight) else argument

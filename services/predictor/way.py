"""A way to hold weights and compute with them: on which device, in which type, and how wide."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modelyard.services.predictor import kernels, stored
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.kernels import Product


@dataclass(frozen=True)
class Way:
    """`eight_bit` holds the types of weight whose products round the input to 8 bits too."""

    device: torch.device
    dtype: torch.dtype
    is_stored: bool = False
    eight_bit: frozenset[torch.dtype] = frozenset()

    def __str__(self) -> str:
        kinds = sorted("fp8" if kind == stored.FP8 else "int8" for kind in self.eight_bit)
        products = f" and {' and '.join(kinds)} products" if kinds else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{'stored' if self.is_stored else 'fast'} weights, {dtype} arithmetic{products}"

    @property
    def packs(self) -> bool:
        """Whether weights go into the CPU kernels' own layouts, from which no row can be read."""
        return not self.is_stored and kernels.can_pack(self.device, self.dtype)

    def table(self, matrix: Matrix) -> Matrix:
        """Hold embeddings. Unless this way packs, a head that is made from them shares them."""
        matrix = matrix.to(self.device)
        return matrix if self.is_stored or self.packs else Matrix(matrix.dense(self.dtype))

    def linear(self, parts: list[Matrix], bias: Tensor | None = None) -> Product:
        """Return `x @ matrix.T + bias`, for the matrix that has these parts one below another."""
        products = [self._product(part) for part in Matrix.merge(parts)]
        shift = None if bias is None else bias.to(self.device, self.dtype)
        return kernels.joined(products, shift)

    def _product(self, matrix: Matrix) -> Product:
        if not self.is_stored:
            return kernels.linear(matrix, None, self.device, self.dtype)
        matrix = matrix.to(self.device)
        product = matrix.values.dtype in self.eight_bit and stored.eight_bit(matrix, self.dtype)
        return product or stored.widening(matrix, self.dtype)

"""Evens out a matrix's inputs, by moving a factor for each from the layer that makes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modelyard.services.quantizer.schemes import Encoding

_WIDEST_FACTOR = 32.0
# The powers of an input's size and of its weights' size, by whether inputs are rounded too.
_POWERS = {True: (0.6, 0.4), False: (0.25, 0.5)}


@dataclass(frozen=True)
class Source:
    """The weights that an input is proportional to: a norm's gains, or rows of a matrix."""

    rows: Tensor
    bias: Tensor | None
    channels: Tensor
    """The row behind each of the input's columns. Heads that share their values share rows."""
    dtype: torch.dtype
    offset: float = 0.0
    """Gemma's norms multiply by one more than they store."""

    def shrink(self, factors: Tensor) -> Tensor:
        """Divide the rows' outputs, and return what each column was in fact divided by."""
        if self.rows.ndim == 2:
            self.rows.div_(factors[:, None])
        else:  # gains are stored as they are, so their rounding must be part of the factor
            gains = self.rows + self.offset
            stored = (gains / factors - self.offset).to(self.dtype).float()
            factors = gains / (stored + self.offset)
            usable = factors.isfinite() & (factors > 0)
            self.rows.copy_(stored.where(usable, self.rows))
            factors = factors.where(usable, 1.0)
        if self.bias is not None:
            self.bias.copy_((self.bias / factors).to(self.dtype))
        return factors[self.channels]


def input_sizes(inputs: Tensor, encoding: Encoding) -> Tensor:
    """A sum over these tokens for each column, in which no token counts for more than another."""
    squares = inputs.square()
    squares /= squares.mean(-1, keepdim=True).clamp_(min=1e-30)
    # A token's scale is set by its largest input, so peaks matter more where inputs are rounded.
    return (squares.square_() if encoding.quantizes_activations else squares).sum(0)


def balance(sizes: Tensor, weights: Tensor, channels: Tensor, encoding: Encoding) -> Tensor:
    """A factor for each row of a source: large where the input is large and its weights small."""

    def by_row(columns: Tensor) -> Tensor:
        rows = columns[channels.argsort(stable=True)].view(int(channels.max()) + 1, -1).mean(1)
        return rows.clamp(min=max(1e-4 * float(rows.median()), 1e-30)).log()

    rounds = encoding.quantizes_activations
    squares = weights.square()
    squares /= squares.mean(-1, keepdim=True).clamp_(min=1e-30)
    of_inputs, of_weights = _POWERS[rounds]
    logs = (
        of_inputs * by_row(sizes) / (4 if rounds else 2) - of_weights * by_row(squares.mean(0)) / 2
    )
    return (logs - logs.median()).exp().clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)

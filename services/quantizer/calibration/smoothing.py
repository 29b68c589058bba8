"""Evens out a matrix's inputs, by moving a factor for each from the layer that makes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

_WIDEST_FACTOR = 32.0
_MIGRATION = 0.6  # the share of an input's excess that goes into the weights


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


def input_sizes(inputs: Tensor) -> Tensor:
    """Each column's sum of fourth powers, since it is the peaks that set a token's scale."""
    return _relative_squares(inputs).square_().sum(0)


def balance(sizes: Tensor, weights: Tensor, channels: Tensor) -> Tensor:
    """A factor for each row of a source: large where the input is large and its weights small."""

    def by_row(columns: Tensor) -> Tensor:
        rows = columns[channels.argsort(stable=True)].view(int(channels.max()) + 1, -1).mean(1)
        return rows.clamp(min=max(1e-4 * float(rows.median()), 1e-30)).log()

    of_inputs, of_weights = by_row(sizes) / 4, by_row(_relative_squares(weights).mean(0)) / 2
    logs = _MIGRATION * of_inputs - (1 - _MIGRATION) * of_weights
    return (logs - logs.median()).exp().clamp(1 / _WIDEST_FACTOR, _WIDEST_FACTOR)


def _relative_squares(rows: Tensor) -> Tensor:
    """Each row has a scale of its own, so none counts for more than another."""
    squares = rows.square()
    return squares.div_(squares.mean(-1, keepdim=True).clamp_(min=1e-30))

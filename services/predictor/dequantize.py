"""Holds compressed-tensors' stored tensors, and turns them into weights: value times scale."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# What the format stores beside, or instead of, a module's weight.
PARTS = frozenset(
    {"weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"}
)
_FORMATS = {None, "dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"}


@dataclass(frozen=True)
class Matrix:
    """A weight as it is stored, `(values - zero) * scale`, of which any rows can be taken.

    `scale` has a float32 for each row, or else it and `zero` have a column for each `group` of
    a row. With an `order`, that says which group each column is in. `packing` is the bits of a
    value and the number of columns, if `values` holds several to a byte.
    """

    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    group: int | None = None
    order: Tensor | None = None
    packing: tuple[int, int] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.packing[1] if self.packing else self.values.shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether it is `values[i] * scale[i]`, so that a kernel may multiply and then scale."""
        return not self.packing and not self.group

    def plain(self) -> "Matrix":
        return Matrix(self.dense()) if self.group else Matrix(self._unpacked(), self.scale)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.scale is None:
            return self.values.to(dtype)
        values = self._unpacked().to(dtype, copy=True)
        if not self.group:
            return values.mul_(self.scale[:, None])
        rows, columns = values.shape
        if self.order is None and columns % self.group == 0:
            grouped = values.view(rows, -1, self.group)
            index: Any = (..., None)
        else:
            groups = torch.arange(columns, device=values.device) // self.group
            grouped, index = values, (..., groups if self.order is None else self.order)
        if self.zero is not None:
            grouped.sub_(self.zero[index].to(dtype))
        grouped.mul_(self.scale[index])
        return values

    def rows(self, index: Tensor | slice) -> "Matrix":
        return self._with(lambda tensor: tensor[index])

    def blocks(self, weights: int) -> "list[Matrix]":
        """Its rows, in blocks of about this many weights."""
        rows, columns = self.shape
        height = max(64, weights // columns // 64 * 64)
        return [self.rows(slice(top, top + height)) for top in range(0, rows, height)]

    def to(self, device: torch.device) -> "Matrix":
        order = None if self.order is None else self.order.to(device)
        return replace(self._with(lambda tensor: tensor.to(device)), order=order)

    def is_like(self, other: "Matrix") -> bool:
        """Whether the two are stored alike, so that they can be stacked as they are."""
        return self is other or (
            self.order is None and other.order is None and self._kind() == other._kind()
        )

    @staticmethod
    def stack(parts: "list[Matrix]") -> "Matrix":
        if len(parts) == 1:
            return parts[0]
        if not all(part.is_like(parts[0]) for part in parts):
            return Matrix(torch.cat([part.dense() for part in parts]))
        tensors = [part._by_row() for part in parts]
        joined: Any = {name: torch.cat([each[name] for each in tensors]) for name in tensors[0]}
        return replace(parts[0], **joined)

    @staticmethod
    def merge(parts: "list[Matrix]") -> "list[Matrix]":
        """The parts as one matrix, unless that would widen them."""
        return [Matrix.stack(parts)] if all(part.is_like(parts[0]) for part in parts) else parts

    def _by_row(self) -> dict[str, Tensor]:
        tensors = {"values": self.values, "scale": self.scale, "zero": self.zero}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        changed: Any = {name: change(tensor) for name, tensor in self._by_row().items()}
        return replace(self, **changed)

    def _kind(self) -> object:
        return self.group, self.packing, {name: t.dtype for name, t in self._by_row().items()}

    def _unpacked(self) -> Tensor:
        return _unpack(self.values, *self.packing) if self.packing else self.values


def check_format(quantization: dict[str, Any]) -> str | None:
    """Say what keeps a `quantization_config` from being served, if anything does."""
    if not quantization:
        return None
    if (method := quantization.get("quant_method")) != "compressed-tensors":
        return f"its weights are quantized with {method}, which the predictor does not read"
    if quantization.get("transform_config"):
        return "its weights were rotated (transform_config), which the predictor does not undo"
    formats = {group.get("format") or quantization.get("format") for group in _groups(quantization)}
    formats.add((quantization.get("sparsity_config") or {}).get("format"))
    if unknown := formats - _FORMATS:
        return f"its weights are in the format {unknown.pop()}, which the predictor does not read"
    return None


def read_matrix(weight: Tensor, parts: dict[str, Tensor], quantization: dict[str, Any]) -> Matrix:
    """Combine a stored weight with its `PARTS`. How it is grouped shows in their shapes."""
    if "weight_scale" not in parts:
        if not weight.is_floating_point() or weight.element_size() == 1:
            raise ValueError("its weight_scale is missing")
        return Matrix(weight)
    if not parts["weight_scale"].is_floating_point():
        raise ValueError("its scales are exponents, which the predictor does not read")
    scale, zero = torch.atleast_2d(parts["weight_scale"]), parts.get("weight_zero_point")
    packing = None
    if "weight_packed" in parts:
        rows, columns = parts["weight_shape"].tolist()
        bits = 32 * weight.shape[1] // columns
        if bits not in (2, 4, 8):
            raise ValueError("only 2, 4 and 8 bits are read")
        packing = bits, columns
        if zero is not None and zero.dtype == torch.int32:
            zero = _unpack(zero.T, bits, rows).T
    elif weight.is_floating_point() and weight.element_size() > 1:
        return Matrix(weight)  # calibrated, but saved without compression
    rows, _ = Matrix(weight, packing=packing).shape
    if zero is None and scale.shape in ((rows, 1), (1, 1)):
        return Matrix(weight, scale[:, 0].float().expand(rows), packing=packing)
    order = parts.get("weight_g_idx")
    return _grouped(Matrix(weight, packing=packing), scale, zero, order, quantization)


def activation_types(quantization: dict[str, Any]) -> set[torch.dtype]:
    """The 8-bit types to which a `quantization_config` rounds activations."""
    inputs = [group.get("input_activations") or {} for group in _groups(quantization)]
    kinds = {scheme.get("type") for scheme in inputs if scheme.get("num_bits") == 8}
    return {torch.int8 if kind == "int" else torch.float8_e4m3fn for kind in kinds}


def _grouped(
    codes: Matrix,
    scale: Tensor,
    zero: Tensor | None,
    order: Tensor | None,
    quantization: dict[str, Any],
) -> Matrix:
    """Give each row its own scales, even where a block of rows shares them."""
    rows, columns = codes.shape
    if order is not None and int(order.min()) >= 0:
        if order.shape != (columns,) or int(order.max()) >= scale.shape[1] or len(scale) != rows:
            raise ValueError("its weight_g_idx does not match its scales")
        height, group, order = 1, columns, order.long()
    else:
        (height, group), order = _block(codes.shape, tuple(scale.shape), quantization), None

    def by_row(tensor: Tensor) -> Tensor:
        return tensor if height == 1 else tensor.repeat_interleave(height, dim=0)[:rows]

    zero = None if zero is None else by_row(zero.reshape(scale.shape))
    return replace(codes, scale=by_row(scale), zero=zero, group=group, order=order)


def _groups(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (quantization.get("config_groups") or {}).values()
    return [group for group in groups if isinstance(group, dict)]


def _unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    """Each int32 holds values from its low bits up, offset so that they are unsigned."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 4:  # giving each half of a byte its own byte in place takes half the time
        pairs = octets.to(torch.int16)
        unsigned = pairs.bitwise_or_(pairs * 16).bitwise_and_(0x0F0F).view(torch.uint8)
    else:
        fields = [(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        unsigned = torch.stack(fields, dim=-1).flatten(1)
    return unsigned[:, :columns].sub_(1 << (bits - 1)).view(torch.int8)


def _block(
    shape: tuple[int, int], counts: tuple[int, ...], quantization: dict[str, Any]
) -> tuple[int, int]:
    """The rows and columns that one scale covers."""
    rows, columns = shape
    schemes = [group.get("weights") or {} for group in _groups(quantization)]
    # The config's sizes come first, since a last block may be smaller than the others.
    sizes = [scheme.get("block_structure") or (1, scheme.get("group_size")) for scheme in schemes]
    for height, width in [*sizes, (rows // counts[0], columns // counts[1])]:
        if height and width and width > 0 and (-(-rows // height), -(-columns // width)) == counts:
            return height, width
    raise ValueError(f"its scales have the shape {list(counts)}, which fits no grouping")

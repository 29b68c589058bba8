"""Turns compressed-tensors' stored tensors into weights: value times scale, in float32."""

from dataclasses import dataclass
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
    """A weight as `values[i] * scale[i]`. A kernel may keep the small values and scale later."""

    values: Tensor
    scale: Tensor | None = None

    def dense(self) -> Tensor:
        values = self.values.to(torch.float32)
        return values if self.scale is None else values * self.scale[:, None]

    def rows(self, index: Tensor | slice) -> "Matrix":
        return Matrix(self.values[index], None if self.scale is None else self.scale[index])

    @staticmethod
    def stack(parts: "list[Matrix]") -> "Matrix":
        if len({(part.values.dtype, part.scale is None) for part in parts}) > 1:
            return Matrix(torch.cat([part.dense() for part in parts]))
        scales = [part.scale for part in parts if part.scale is not None]
        values = torch.cat([part.values for part in parts])
        return Matrix(values, torch.cat(scales) if scales else None)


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
    scale = torch.atleast_2d(parts["weight_scale"].to(torch.float32))
    zero = parts.get("weight_zero_point")
    if "weight_packed" in parts:
        rows, columns = parts["weight_shape"].tolist()
        bits = 32 * weight.shape[1] // columns
        weight = _unpack(weight, bits, columns)
        if zero is not None and zero.dtype == torch.int32:
            zero = _unpack(zero.T, bits, rows).T
    elif weight.is_floating_point() and weight.element_size() > 1:
        return Matrix(weight)  # calibrated, but saved without compression
    if zero is None and scale.shape in ((len(weight), 1), (1, 1)):
        return Matrix(weight, scale[:, 0].expand(len(weight)))

    def spread(per_group: Tensor) -> Tensor:
        return _spread(per_group, weight.shape, parts.get("weight_g_idx"), quantization)

    values = weight.to(torch.float32)
    if zero is not None:
        values -= spread(zero.to(torch.float32).reshape(scale.shape))
    return Matrix(values.mul_(spread(scale)))


def _groups(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (quantization.get("config_groups") or {}).values()
    return [group for group in groups if isinstance(group, dict)]


def _unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    """Each int32 holds values from its low bits up, offset so that they are unsigned."""
    if bits not in (2, 4, 8):
        raise ValueError("only 2, 4 and 8 bits are read")
    octets = words.contiguous().view(torch.uint8)
    fields = [(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    unsigned = torch.stack(fields, dim=-1).flatten(1)[:, :columns]
    return unsigned.sub(1 << (bits - 1)).view(torch.int8)


def _spread(
    per_group: Tensor, shape: torch.Size, order: Tensor | None, quantization: dict[str, Any]
) -> Tensor:
    """Repeat each group's or block's number over the weights that it covers."""
    if order is not None and int(order.min()) >= 0:
        return per_group[:, order.long()]
    (rows, columns), counts = shape, tuple(per_group.shape)
    schemes = [group.get("weights") or {} for group in _groups(quantization)]
    # The config's sizes come first, since a last block may be smaller than the others.
    sizes = [scheme.get("block_structure") or (1, scheme.get("group_size")) for scheme in schemes]
    for height, width in [*sizes, (rows // counts[0], columns // counts[1])]:
        if width and width > 0 and (-(-rows // height), -(-columns // width)) == counts:
            tall = per_group.repeat_interleave(height, dim=0)[:rows]
            return tall.repeat_interleave(width, dim=1)[:, :columns]
    raise ValueError(f"its scales have the shape {list(counts)}, which fits no grouping")

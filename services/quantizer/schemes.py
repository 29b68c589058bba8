"""The schemes: how each encodes a weight, and how compressed-tensors is told about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from modelyard.schemas.artifact import Scheme

GROUP_SIZES = (128, 64, 32)  # those that vLLM has kernels for
_FIRST_CAPABILITY_WITH_FP8 = 8.9


def default_scheme(compute_capability: float | None) -> Scheme:
    """The scheme for the GPUs that will serve the model; None where they are unknown."""
    has_fp8 = compute_capability is not None and compute_capability >= _FIRST_CAPABILITY_WITH_FP8
    return "fp8" if has_fp8 else "w8a8"


@dataclass(frozen=True)
class Encoding:
    """Symmetric codes with one scale for each row, or for each `group` weights of a row."""

    kind: Literal["int", "float"]
    bits: int
    packed: bool = False
    """Packed codes are offset to be unsigned and fill int32 words, lowest bits first."""
    group: int | None = None

    @property
    def half_range(self) -> float:
        """What the largest magnitude is scaled to."""
        return 448.0 if self.kind == "float" else ((1 << self.bits) - 1) / 2

    @property
    def limits(self) -> tuple[int, int]:
        top = 1 << (self.bits - 1)
        return (-448, 448) if self.kind == "float" else (-top, top - 1)

    @property
    def format(self) -> str:
        return "pack-quantized" if self.packed else f"{self.kind}-quantized"

    @property
    def quantizes_activations(self) -> bool:
        return not self.packed

    def fits(self, width: int) -> bool:
        return width % (self.group or (32 // self.bits if self.packed else 1)) == 0


def choose_encodings(scheme: Scheme, widths: Iterable[int]) -> tuple[Encoding, Encoding]:
    """The encodings of dense layers and of experts, in a model with these input widths."""
    if scheme == "fp8":
        return Encoding("float", 8), Encoding("float", 8)
    if scheme == "w8a8":
        # transformers loads integer experts only when they are packed. The values are the same.
        return Encoding("int", 8), Encoding("int", 8, packed=True)
    divisible = {width for width in widths if width % GROUP_SIZES[-1] == 0}
    group = next(size for size in GROUP_SIZES if all(width % size == 0 for width in divisible))
    encoding = Encoding("int", 4, packed=True, group=group)
    return encoding, encoding


def quantization_config(dense: Encoding, experts: Encoding, ignore: list[str]) -> dict[str, Any]:
    """The `quantization_config` entry of config.json."""
    groups = [_config_group(dense, "Linear")]
    if experts != dense:
        groups.append(_config_group(experts, r"re:.*\.experts\.\d+\..*"))
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": dense.format if experts == dense else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def scheme_of(config: dict[str, Any]) -> str:
    """The scheme that an existing `quantization_config` amounts to, if it is one of ours."""
    known = {
        ("int", 8, "int", 8): "w8a8",
        ("float", 8, "float", 8): "fp8",
        ("int", 4, None, None): "w4a16",
    }
    try:
        group = next(iter(config["config_groups"].values()))
        weights, inputs = group["weights"], group.get("input_activations") or {}
        return known[
            weights["type"], weights["num_bits"], inputs.get("type"), inputs.get("num_bits")
        ]
    except (AttributeError, KeyError, StopIteration, TypeError):
        return "compressed-tensors"


def packed_bits(config: dict[str, Any]) -> int:
    """The width of packed codes under an existing `quantization_config`: its narrowest weights'."""
    try:
        return max(1, min(int(g["weights"]["num_bits"]) for g in config["config_groups"].values()))
    except (AttributeError, KeyError, TypeError, ValueError):
        return 4


def _config_group(encoding: Encoding, target: str) -> dict[str, Any]:
    numbers = {"num_bits": encoding.bits, "type": encoding.kind, "symmetric": True}
    weights = {
        "strategy": "group" if encoding.group else "channel",
        "group_size": encoding.group,
        "dynamic": False,
    }
    inputs = numbers | {"strategy": "token", "dynamic": True}
    return {
        "targets": [target],
        "format": encoding.format,
        "weights": numbers | weights,
        "input_activations": inputs if encoding.quantizes_activations else None,
        "output_activations": None,
    }

"""The forward pass of the Llama-like families, which spares them importing transformers."""

import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from modelyard.services.predictor.adapters import Target
from modelyard.services.predictor.adapters.mix import Mix
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.cores import usable_cores
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.fit import Needs
from modelyard.services.predictor.kernels import Product
from modelyard.services.predictor.memory import return_free_memory
from modelyard.services.predictor.models.attention import Batch, Rule
from modelyard.services.predictor.way import Way

# Each family's keys that must be in its config, because transformers' defaults are not repeated.
_FAMILIES = {
    "llama": [],
    "mistral": ["sliding_window"],
    "phi3": [],
    "qwen2": [],
    "qwen3": ["head_dim"],
}
_MAX_LOADERS = 4  # each holds a layer in float32
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layout:
    family: str
    vocab_size: int
    context: int
    layers: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    channels: int
    epsilon: float
    window: int | None
    tied: bool
    frequencies: Tensor

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self | None:
        """Read a config, or return None if it asks for anything that this pass lacks."""
        family = config.get("model_type")
        if (
            family not in _FAMILIES
            or any(key not in config for key in _FAMILIES[family])
            or config.get("hidden_act") != "silu"
            or config.get("use_sliding_window")
            or set(config.get("layer_types") or ()) - {"full_attention"}
            or config.get("per_layer_config")
        ):
            return None
        try:
            heads = config["num_attention_heads"]
            channels = config.get("head_dim") or config["hidden_size"] // heads
            return cls(
                family=family,
                vocab_size=config["vocab_size"],
                context=config["max_position_embeddings"],
                layers=config["num_hidden_layers"],
                hidden=config["hidden_size"],
                inner=config["intermediate_size"],
                heads=heads,
                key_heads=config["num_key_value_heads"] or heads,
                channels=channels,
                epsilon=config["rms_norm_eps"],
                window=config.get("sliding_window") if family in ("mistral", "phi3") else None,
                tied=config.get("tie_word_embeddings", False),
                frequencies=_frequencies(config, channels),
            )
        except LookupError:
            return None

    def needs(self, checkpoint: Checkpoint, context: int) -> Needs:
        matrices = {name for name in checkpoint.names if len(checkpoint.shape(name)) == 2}
        return Needs(
            matrices=matrices,
            others=set(checkpoint.names) - matrices,
            tables=matrices & {_TABLE},
            linears=matrices - {_TABLE} if _HEAD in checkpoint else matrices,
            vocab_size=self.vocab_size,
            context=context,
            cached_per_token=2 * self.layers * self.key_heads * self.channels,
            masked_per_pair=self.heads // self.key_heads,
            adaptable=matrices - {_TABLE, _HEAD},
        )


def _frequencies(config: dict[str, Any], channels: int) -> Tensor:
    """The angle by which each pair of channels turns from one position to the next."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise LookupError(kind)
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, channels, 2).float() / channels)
    if kind == "default":
        return plain
    slowed: Tensor = plain / rope["factor"]
    if kind == "linear":
        return slowed
    turns = plain * rope["original_max_position_embeddings"] / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return slowed.lerp(plain, ((turns - low) / (high - low)).clamp(0, 1))


@dataclass(frozen=True, eq=False)
class _Linear:
    """One or more fused layers, and the site at which adapters change them."""

    product: Product

    def __call__(self, x: Tensor, mix: Mix | None) -> Tensor:
        return mix.add(self, x, self.product(x)) if mix else self.product(x)


class _Reader:
    """Reads tensors onto the device, checking each one's shape against the config."""

    def __init__(self, checkpoint: Checkpoint, way: Way) -> None:
        self.checkpoint, self.way = checkpoint, way
        self.targets: dict[str, Target] = {}

    def matrix(self, module: str, *shape: int) -> Matrix:
        return self.checkpoint.matrix(self._checked(f"{module}.weight", shape))

    def vector(self, name: str, length: int) -> Tensor:
        return self.checkpoint.tensor(self._checked(name, (length,))).to(self.way.device)

    def linear(self, parts: dict[str, int], columns: int, order: Tensor | None = None) -> _Linear:
        """Fuse modules, given with their heights, into one product.

        `order` is that of its rows, and keeps each row among those of its own module.
        """
        matrices = [self.matrix(module, height, columns) for module, height in parts.items()]
        orders = {}
        if order is not None:
            pieces = order.split_with_sizes(list(parts.values()))
            orders = {module: rows - rows.min() for module, rows in zip(parts, pieces, strict=True)}
            matrices = [m.rows(rows) for m, rows in zip(matrices, orders.values(), strict=True)]
        bias = None
        if any(f"{module}.bias" in self.checkpoint for module in parts):
            bias = torch.cat([self.vector(f"{m}.bias", n) for m, n in parts.items()])
            bias = bias if order is None else bias[order]
        site, start = _Linear(self.way.linear(matrices, bias)), 0
        for module, height in parts.items():
            self.targets[module] = Target(site, height, columns, start, orders.get(module))
            start += height
        return site

    def _checked(self, name: str, shape: tuple[int, ...]) -> str:
        if (found := self.checkpoint.shape(name)) != list(shape):
            cause = f"{name} has the shape {found}, but config.json implies {list(shape)}"
            raise self.checkpoint.error(cause)
        return name


class _Layer:
    def __init__(self, read: _Reader, layout: Layout, number: int) -> None:
        self._layout, self._number = layout, number
        self._rule = Rule(layout.channels**-0.5, layout.window)
        norm = functools.partial(_norm, epsilon=layout.epsilon, dtype=read.way.dtype)
        at, hidden, inner = f"model.layers.{number}", layout.hidden, layout.inner
        wide, narrow = layout.heads * layout.channels, layout.key_heads * layout.channels
        if layout.family == "phi3":
            qkv = {f"{at}.self_attn.qkv_proj": wide + 2 * narrow}
            gate_up = {f"{at}.mlp.gate_up_proj": 2 * inner}
        else:
            heights = {"q": wide, "k": narrow, "v": narrow}
            qkv = {f"{at}.self_attn.{x}_proj": height for x, height in heights.items()}
            gate_up = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}

        # Channels that rotate together are made neighbours, so rotating is a complex product.
        paired = torch.arange(layout.channels).view(2, -1).T.flatten()
        order = torch.arange(wide + 2 * narrow).view(-1, layout.channels)
        order[: -layout.key_heads] = order[: -layout.key_heads, paired]

        self._qkv = read.linear(qkv, hidden, order.flatten())
        self._out = read.linear({f"{at}.self_attn.o_proj": hidden}, wide)
        self._gate_up = read.linear(gate_up, hidden)
        self._down = read.linear({f"{at}.mlp.down_proj": hidden}, inner)
        self._attention_norm = norm(read.vector(f"{at}.input_layernorm.weight", hidden))
        self._mlp_norm = norm(read.vector(f"{at}.post_attention_layernorm.weight", hidden))
        self._head_norm = None
        if layout.family == "qwen3":
            gains = [
                read.vector(f"{at}.self_attn.{x}_norm.weight", layout.channels).expand(count, -1)
                for x, count in (("q", layout.heads), ("k", layout.key_heads))
            ]
            self._head_norm = norm(torch.cat(gains)[:, paired])
        return_free_memory()  # the parts that were fused have left holes in the heap

    def attend(self, x: Tensor, batch: Batch, rotation: Tensor) -> Tensor:
        layout = self._layout
        qkv = self._qkv(self._attention_norm(x), batch.mix).view(len(x), -1, layout.channels)
        rotated = qkv[:, : -layout.key_heads]
        if self._head_norm:
            rotated.copy_(self._head_norm(rotated))
        wide = rotated.float()  # there is no complex bfloat16
        wide.view(torch.complex64).mul_(rotation)
        if wide is not rotated:
            rotated.copy_(wide)
        queries, keys_values = qkv.split_with_sizes([layout.heads, 2 * layout.key_heads], dim=1)
        keys_values = keys_values.view(len(x), 2, layout.key_heads, layout.channels)
        return self._out(batch.attend(self._number, queries, keys_values, self._rule), batch.mix)

    def mlp(self, x: Tensor, mix: Mix | None) -> Tensor:
        gate, up = self._gate_up(self._mlp_norm(x), mix).chunk(2, dim=1)
        return self._down(silu(gate).mul_(up), mix)


def _norm(weight: Tensor, epsilon: float, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    size = weight.shape[-1]
    if dtype != torch.float32:  # torch's own rounds only once, and is one kernel on a GPU
        weight = weight.to(dtype)
        if weight.ndim == 1:
            return lambda x: rms_norm(x, [size], weight, epsilon)
        return lambda x: rms_norm(x, [size], None, epsilon).mul_(weight)
    # x / hypot(|x|, floor) * gain takes half as many operations on a CPU.
    gain, floor = weight * math.sqrt(size), weight.new_tensor(math.sqrt(size * epsilon))
    length = functools.partial(torch.linalg.vector_norm, dim=-1, keepdim=True)
    return lambda x: (x / length(x).hypot_(floor)).mul_(gain)


class NativeNetwork:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, way: Way) -> None:
        self.vocab_size = layout.vocab_size
        self.cache_shape = (layout.layers, layout.key_heads, layout.channels)
        self._family, self._dtype = layout.family, way.dtype
        self._frequencies = layout.frequencies.to(way.device)
        read = _Reader(checkpoint, way)
        shape = (layout.vocab_size, layout.hidden)
        self._embeddings = table = way.table(read.matrix("model.embed_tokens", *shape))
        gain = read.vector("model.norm.weight", layout.hidden)
        self._norm = _norm(gain, layout.epsilon, way.dtype)
        if not layout.tied or _HEAD in checkpoint:
            table = read.matrix("lm_head", *shape)
        # Only packing is worth the memory that several layers take while they load at once.
        with ThreadPoolExecutor(min(usable_cores(), _MAX_LOADERS) if way.packs else 1) as loaders:
            head = loaders.submit(way.linear, [table])
            self._layers = list(
                loaders.map(lambda i: _Layer(read, layout, i), range(layout.layers))
            )
            self._head = head.result()
        self.targets: Mapping[str, Target] = read.targets

    def __str__(self) -> str:
        return f"the native {self._family} pass"

    def __call__(self, batch: Batch) -> Tensor:
        x = self._embeddings.rows(batch.tokens).dense(self._dtype)
        angles = batch.positions[:, None, None] * self._frequencies
        rotation = torch.complex(angles.cos(), angles.sin())
        for layer in self._layers:
            x += layer.attend(x, batch, rotation)
            if layer is self._layers[-1]:  # from here on, only the wanted rows matter
                if not len(batch.wanted):
                    return x.new_empty(0, self.vocab_size)
                if not batch.mix:  # which knows its rows by their places
                    x = x[batch.wanted]
            x += layer.mlp(x, batch.mix)
        return self._head(self._norm(x[batch.wanted] if batch.mix else x))

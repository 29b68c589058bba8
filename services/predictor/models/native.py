"""The forward pass of the Llama-like families, which spares them importing transformers."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import silu

from modelyard.services.predictor import kernels
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.cores import usable_cores
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.models.attention import Batch, Rule

# Each family's keys that must be in its config, because transformers' defaults are not repeated.
_FAMILIES = {
    "llama": [],
    "mistral": ["sliding_window"],
    "phi3": [],
    "qwen2": [],
    "qwen3": ["head_dim"],
}
_MAX_LOADERS = 4  # each holds a layer in float32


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


class _Reader:
    """Reads tensors onto the device, checking each one's shape against the config."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device

    def matrix(self, module: str, *shape: int) -> Matrix:
        return self.checkpoint.matrix(self._checked(f"{module}.weight", shape))

    def vector(self, name: str, length: int) -> Tensor:
        return self.checkpoint.tensor(self._checked(name, (length,))).to(self.device)

    def linear(
        self, parts: dict[str, int], columns: int, order: Tensor | None = None
    ) -> kernels.Product:
        """Fuse modules, given with their heights, into one product with its rows in `order`."""
        rows = slice(None) if order is None else order
        matrix = Matrix.stack([self.matrix(m, height, columns) for m, height in parts.items()])
        bias = None
        if any(f"{module}.bias" in self.checkpoint for module in parts):
            bias = torch.cat([self.vector(f"{m}.bias", n) for m, n in parts.items()])[rows]
        return kernels.linear(matrix.rows(rows), bias, self.device)

    def _checked(self, name: str, shape: tuple[int, ...]) -> str:
        if (found := self.checkpoint.shape(name)) != list(shape):
            cause = f"{name} has the shape {found}, but config.json implies {list(shape)}"
            raise self.checkpoint.error(cause)
        return name


class _Layer:
    def __init__(self, read: _Reader, layout: Layout, number: int) -> None:
        self._layout, self._number = layout, number
        self._rule = Rule(layout.channels**-0.5, layout.window)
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
        self._attention_norm = _Norm(read.vector(f"{at}.input_layernorm.weight", hidden), layout)
        self._mlp_norm = _Norm(read.vector(f"{at}.post_attention_layernorm.weight", hidden), layout)
        self._head_norm = None
        if layout.family == "qwen3":
            gains = [
                read.vector(f"{at}.self_attn.{x}_norm.weight", layout.channels).expand(count, -1)
                for x, count in (("q", layout.heads), ("k", layout.key_heads))
            ]
            self._head_norm = _Norm(torch.cat(gains)[:, paired], layout)

    def attend(self, x: Tensor, batch: Batch, rotation: Tensor) -> Tensor:
        layout = self._layout
        qkv = self._qkv(self._attention_norm(x)).view(len(x), -1, layout.channels)
        rotated = qkv[:, : -layout.key_heads]
        if self._head_norm:
            rotated.copy_(self._head_norm(rotated))
        rotated.view(torch.complex64).mul_(rotation)
        queries, keys_values = qkv.split_with_sizes([layout.heads, 2 * layout.key_heads], dim=1)
        keys_values = keys_values.view(len(x), 2, layout.key_heads, layout.channels)
        return self._out(batch.attend(self._number, queries, keys_values, self._rule))

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = self._gate_up(self._mlp_norm(x)).chunk(2, dim=1)
        return self._down(silu(gate).mul_(up))


class _Norm:
    """RMS norm as x / hypot(|x|, floor) * gain, in half the operations of torch's own."""

    def __init__(self, weight: Tensor, layout: Layout) -> None:
        self._gain = weight * math.sqrt(weight.shape[-1])
        self._floor = weight.new_tensor(math.sqrt(weight.shape[-1] * layout.epsilon))

    def __call__(self, x: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return (x / length.hypot_(self._floor)).mul_(self._gain)


class NativeNetwork:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, device: torch.device) -> None:
        self.vocab_size = layout.vocab_size
        self.cache_shape = (layout.layers, layout.key_heads, layout.channels)
        self._family = layout.family
        self._frequencies = layout.frequencies.to(device)
        read = _Reader(checkpoint, device)
        shape = (layout.vocab_size, layout.hidden)
        table = read.matrix("model.embed_tokens", *shape)
        self._embeddings = (table.values if table.scale is None else table.dense()).to(device)
        self._norm = _Norm(read.vector("model.norm.weight", layout.hidden), layout)
        if not layout.tied or "lm_head.weight" in checkpoint:
            table = read.matrix("lm_head", *shape)
        kernels.ranked()  # probed before the loaders compete for the cores
        with ThreadPoolExecutor(min(usable_cores(), _MAX_LOADERS)) as loaders:
            head = loaders.submit(kernels.linear, table, None, device)
            self._layers = list(
                loaders.map(lambda i: _Layer(read, layout, i), range(layout.layers))
            )
            self._head = head.result()

    def __str__(self) -> str:
        return f"the native {self._family} pass"

    def __call__(self, batch: Batch) -> Tensor:
        x = self._embeddings[batch.tokens].float()
        angles = batch.positions[:, None, None] * self._frequencies
        rotation = torch.complex(angles.cos(), angles.sin())
        for layer in self._layers:
            x += layer.attend(x, batch, rotation)
            if layer is self._layers[-1]:  # from here on, only the wanted rows matter
                x = x[batch.wanted]
                if not len(x):
                    return x.new_empty(0, self.vocab_size)
            x += layer.mlp(x)
        return self._head(self._norm(x))

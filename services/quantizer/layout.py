"""What an architecture makes of a checkpoint's tensors."""

from dataclasses import dataclass, field

from modelyard.services.quantizer.headers import Shape

Shapes = dict[str, Shape | None]
"""By tensor name. None stands for a packed tensor, whose shape is not the model's."""

# Buffers that older versions of transformers saved, and that models now compute.
OBSOLETE_BUFFERS = (
    r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$|\.causal_mask$"
)


@dataclass(frozen=True)
class Layout:
    """A checkpoint that has passed its architecture's checks. Names are the artifact's."""

    architecture: str
    names: dict[str, str]
    """From the checkpoint's name for each tensor that is kept."""
    linear: frozenset[str]
    """The weights of dense layers that may be quantized."""
    experts: frozenset[str]
    ignore: frozenset[str]
    """Modules that a loader could take for quantized, and that never are."""
    embedding: str
    head: str | None
    tied: bool
    context_length: int | None
    kv_bytes_per_token: int | None
    unpackable: frozenset[str] = frozenset()
    """Those of `linear` that transformers cannot load packed."""
    renamed: dict[str, str] = field(default_factory=dict)
    """What transformers calls those of `linear` that it renames on load."""
    only_schemes: tuple[str, ...] | None = None
    stacks: dict[str, list[str]] = field(default_factory=dict)
    """Tensors that hold a matrix for each expert, and the names that those take, in order."""
    notes: list[str] = field(default_factory=list)


def kv_bytes_per_token(layers: int, kv_heads: int, head_dim: int) -> int:
    """Of a 16-bit cache of keys and values."""
    return 2 * 2 * layers * kv_heads * head_dim

"""Divides the predictor's memory among weights, the work of a step, and caches."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from modelyard.services.predictor import kernels, stored
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.way import Way

DEFAULT_CONTEXT = 8192  # for a model with no limit of its own, and the least that one is cut to

# A step reads as many prompt tokens as keep its activations and its masks within these.
_ACTIVATION_BYTES, _MASK_BYTES = 2**29, 2**28
_STEP_TOKENS = {"cpu": 256, "cuda": 2048}
_SLACK_BYTES = {"cpu": 0, "cuda": 2**28}  # cuBLAS's workspaces, and gaps between blocks
_ADAPTERS = 8  # of the highest rank and on every layer, where memory allows
_BYTES_PER_CHANNEL = 24  # a token's gate and up as 32-bit sums, scaled, and rounded
_BYTES_PER_LOGIT = 32  # its copies while it is penalized, sorted and drawn from
_BYTES_PER_SCORED_LOGIT = 16  # its copies on the way to a prompt's log-probability
_BYTES_PER_PAIR = 16  # the distance and the tests behind one entry of a mask


@dataclass(frozen=True)
class Needs:
    """What a model takes memory for. Its tensors go by their names in the checkpoint.

    `matrices` can stay as stored, and `others` cannot. Among the first, a way that packs keeps
    `tables` as stored and packs `linears`. A tied head is in both. Adapters may change `adaptable`.
    """

    matrices: Collection[str]
    others: Collection[str]
    tables: Collection[str]
    linears: Collection[str]
    vocab_size: int
    context: int
    cached_per_token: int  # numbers in a token's keys and values
    masked_per_pair: int  # numbers that attention holds for a query and a key
    adaptable: Collection[str] = ()


@dataclass(frozen=True)
class Fit:
    """The sizes are in bytes. `widened` is the part of `weights` that could not stay as stored."""

    way: Way
    context: int
    is_cut: bool
    weights: int
    widened: int
    caches: int
    prefixes: int
    step_tokens: int
    step_pairs: int
    step_scores: int
    adapters: int = 0

    def __str__(self) -> str:
        cut = " (the most that fits)" if self.is_cut else ""
        widened = f" ({gigabytes(self.widened)} of it widened anyway)" if self.widened else ""
        adapters = f", adapters may take {gigabytes(self.adapters)}" if self.adapters else ""
        return (
            f"on {self.way.device} with {self.way}, up to {self.context} tokens{cut}. Weights take "
            f"{gigabytes(self.weights)}{widened}{adapters}, requests may take "
            f"{gigabytes(self.caches)} and past prefixes {gigabytes(self.prefixes)}"
        )


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.3f} GB"


def choose_fit(
    checkpoint: Checkpoint, needs: Needs, ways: list[Way], memory: int, options: Options
) -> Fit:
    """Take the first way that leaves room for a step, one sequence and one adapter."""
    device, width = ways[0].device, ways[0].dtype.itemsize
    # A context that was asked for is kept. The model's own may be far more than anyone sends.
    tokens = needs.context if options.max_model_len else min(needs.context, DEFAULT_CONTEXT)
    token_bytes = max(1, needs.cached_per_token * width)
    step_tokens, step_pairs, work = _step(checkpoint, needs, ways[0], options)
    sizes = {way: _weight_bytes(checkpoint, needs, way) for way in ways}
    sides = sum(sum(checkpoint.shape(name)) for name in needs.adaptable) if options.adapters else 0
    adapter = sides * options.max_lora_rank * width
    for way, weights in sizes.items():
        if (room := memory - weights - work - adapter) >= tokens * token_bytes:
            more = min(_ADAPTERS - 1, (room - tokens * token_bytes) // 2 // max(1, adapter))
            room -= more * adapter
            spare = max(0, room - 2 * tokens * token_bytes)  # running requests come first
            prefixes = min(options.prefix_cache_mb * 2**20, spare // 4)
            caches = room - 2 * prefixes  # a new prefix is copied before an old one is dropped
            context = min(needs.context, caches // token_bytes)
            return Fit(
                way,
                context,
                is_cut=context < needs.context,
                weights=weights,
                widened=_widened_bytes(checkpoint, needs, way),
                caches=caches,
                prefixes=prefixes,
                step_tokens=step_tokens,
                step_pairs=step_pairs,
                step_scores=max(2, work // (needs.vocab_size * _BYTES_PER_SCORED_LOGIT)),
                adapters=(1 + more) * adapter,
            )
    way = min(sizes, key=sizes.__getitem__)
    cache = tokens * token_bytes
    cures = [
        *(["use --weights stored"] if options.weights == "fast" else []),
        *(["lower --max-model-len"] if memory > sizes[way] + work + adapter else []),
        *(["lower --max-lora-rank"] if adapter and memory > sizes[way] + work + cache else []),
        *(["raise --memory-bytes"] if options.memory_bytes else []),
        "use --device cpu" if device.type == "cuda" else "use a larger machine",
    ]
    total = sizes[way] + adapter + work + cache
    for_adapter = f"{gigabytes(adapter)} for an adapter, " if adapter else ""
    raise checkpoint.error(
        f"it does not fit. It needs {gigabytes(total)} of {device.type} memory "
        f"({gigabytes(sizes[way])} of {'stored' if way.is_stored else 'fast'} weights, "
        f"{for_adapter}{gigabytes(cache)} of cache for {tokens} tokens and {gigabytes(work)} to "
        f"work in), and has {gigabytes(max(memory, 0))}. Deactivate another model, or "
        f"{', or '.join(cures)}"
    )


def _step(checkpoint: Checkpoint, needs: Needs, way: Way, options: Options) -> tuple[int, int, int]:
    """The most prompt tokens in a step, the most pairs of query and key, and the step's bytes."""
    shapes = [checkpoint.shape(name) for name in needs.matrices]
    widest = max(
        (side for shape in shapes for side in shape if side != needs.vocab_size), default=1
    )
    token_bytes = widest * _BYTES_PER_CHANNEL
    pair_bytes = _BYTES_PER_PAIR + 2 * needs.masked_per_pair * way.dtype.itemsize
    tokens = max(2, min(_STEP_TOKENS[way.device.type], _ACTIVATION_BYTES // token_bytes))
    pairs = min(tokens * needs.context, _MASK_BYTES // pair_bytes)
    largest = max(map(math.prod, shapes), default=0)
    block = min(2 * largest, stored.block_weights(way.device)) * (way.dtype.itemsize + 2)
    forward = tokens * token_bytes + pairs * pair_bytes + block
    sampling = options.max_num_seqs * needs.vocab_size * _BYTES_PER_LOGIT
    return tokens, pairs, max(forward, sampling) + _SLACK_BYTES[way.device.type]


def _weight_bytes(checkpoint: Checkpoint, needs: Needs, way: Way) -> int:
    size = _dense_bytes(checkpoint, needs.others, way.dtype)
    if way.is_stored:
        return size + sum(map(checkpoint.stored_bytes, needs.matrices))
    dense = set(needs.matrices)
    if way.packs:
        dense -= {*needs.tables, *needs.linears}
        size += sum(map(checkpoint.stored_bytes, needs.tables))
        halves = kernels.ranked()[0] is kernels.fbgemm_fp16
        for name in needs.linears:
            dtype = torch.float16 if halves and checkpoint.fits_float16(name) else torch.float32
            size += _dense_bytes(checkpoint, [name], dtype)
    return size + _dense_bytes(checkpoint, dense, way.dtype)


def _widened_bytes(checkpoint: Checkpoint, needs: Needs, way: Way) -> int:
    """Norms and biases are widened too, but are too small to mention."""
    names = [name for name in needs.others if way.is_stored and len(checkpoint.shape(name)) > 1]
    sizes = {name: _dense_bytes(checkpoint, [name], way.dtype) for name in names}
    return sum(size for name, size in sizes.items() if size > checkpoint.stored_bytes(name))


def _dense_bytes(checkpoint: Checkpoint, names: Iterable[str], dtype: torch.dtype) -> int:
    return sum(math.prod(checkpoint.shape(name)) for name in names) * dtype.itemsize

"""Divides an artifact into shards, and writes one on several threads in bounded memory."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from modelyard.errors import PermanentError, TemporaryError
from modelyard.services.quantizer.codes import (
    Bits,
    as_bits,
    bits_type,
    is_finite,
    squared_error,
)
from modelyard.services.quantizer.devices import Kernel, make_kernel
from modelyard.services.quantizer.factors import Factors
from modelyard.services.quantizer.headers import ITEM_BYTES, write_header
from modelyard.services.quantizer.sources import SourceFile, reading, worker_threads, write_at
from modelyard.services.quantizer.weights import Weight

SHARD_SOURCE_BYTES = 1 << 30
INDEX_NAME = "model.safetensors.index.json"

_JOB_ELEMENTS = 1 << 23
_SAMPLE_ROWS = 8  # of each job, for the error


@dataclass(frozen=True)
class Shard:
    """One file of the artifact, made from one stretch of one source file."""

    name: str
    weights: list[Weight]

    @property
    def file(self) -> SourceFile:
        return self.weights[0].stored.file

    @property
    def is_of_one_file(self) -> bool:
        return all(weight.stored.file is self.file for weight in self.weights)

    @cached_property
    def span(self) -> range:
        spans = [weight.stored.span for weight in self.weights]
        return range(min(span.start for span in spans), max(span.stop for span in spans))

    @cached_property
    def source_bytes(self) -> int:
        return sum(weight.stored.nbytes for weight in self.weights)

    @cached_property
    def output_bytes(self) -> int:
        outputs = (output for weight in self.weights for output in weight.outputs)
        return sum(math.prod(shape) * ITEM_BYTES[dtype] for _, dtype, shape in outputs)


def divide(weights: list[Weight]) -> list[Shard]:
    """Shards in the order of the source's bytes, so that even one huge file streams."""
    runs: list[list[Weight]] = []
    for weight in sorted(weights, key=lambda w: (w.stored.file.name, w.stored.offset, w.name)):
        first = runs[-1][0].stored if runs else None
        if (
            first is None
            or first.file is not weight.stored.file
            or weight.stored.span.stop - first.offset > SHARD_SOURCE_BYTES
        ):
            runs.append([])
        runs[-1].append(weight)
    return numbered(runs)


def numbered(runs: list[list[Weight]]) -> list[Shard]:
    if len(runs) == 1:
        return [Shard("model.safetensors", runs[0])]
    return [
        Shard(f"model-{number:05}-of-{len(runs):05}.safetensors", run)
        for number, run in enumerate(runs, 1)
    ]


def make_index(shards: list[Shard]) -> dict[str, object]:
    return {
        "metadata": {"total_size": sum(shard.output_bytes for shard in shards)},
        "weight_map": {
            name: shard.name
            for shard in shards
            for weight in shard.weights
            for name, _, _ in weight.outputs
        },
    }


class ShardWriter:
    """The header is known in advance, so any thread can write any rows in their place."""

    def __init__(
        self,
        shard: Shard,
        factors: dict[str, Factors],
        device: str,
        stop: threading.Event,
        advance: Callable[[int], None],
    ) -> None:
        assert shard.is_of_one_file, "or it would read one file at another's offsets"
        self._shard, self._factors, self._device = shard, factors, device
        self._stop, self._advance = stop, advance
        self._thread = threading.local()

    def write(self, source: Path, origin: int, target: Path) -> dict[str, float]:
        """Write the shard, and return each quantized tensor's relative error.

        `source` holds the source file's bytes from `origin` on. Nothing is whole after `stop`.
        """
        outputs = [output for weight in self._shard.weights for output in weight.outputs]
        header, self._offsets, size = write_header(outputs)
        with reading(source):
            reader = source.open("rb", buffering=0)
        with reader, target.open("wb", buffering=0) as writer:
            self._source, self._origin, self._target = reader.fileno(), origin, writer.fileno()
            writer.truncate(size)
            write_at(self._target, header, 0)
            sums: dict[str, list[tuple[float, float]]] = defaultdict(list)
            with ThreadPoolExecutor(worker_threads(), "quantize") as pool:
                for name, squares in pool.map(lambda job: self._run(*job), self._jobs()):
                    if squares:
                        sums[name].append(squares)
        self._shard.file.check_unchanged()
        totals = {name: np.sum(squares, axis=0) for name, squares in sums.items()}
        return {name: math.sqrt(lost / (whole or 1)) for name, (lost, whole) in totals.items()}

    def _jobs(self) -> Iterator[tuple[Weight, range]]:
        for weight in self._shard.weights:
            rows, width = _as_matrix(weight)
            # A tensor that is not in row order has to be read whole.
            step = rows if weight.stored.strides else max(1, _JOB_ELEMENTS // width)
            for start in range(0, rows, step):
                yield weight, range(rows)[start : start + step]

    def _run(self, weight: Weight, rows: range) -> tuple[str, tuple[float, float] | None]:
        kernel, dtype, squares = self._kernel(weight), weight.stored.dtype, None
        targets = [self._offsets[name] for name, _, _ in weight.outputs]
        all_scales = []
        for start, bits in self._blocks(weight, rows, kernel):
            if self._stop.is_set():
                return weight.name, None
            if weight.name in self._factors:
                from modelyard.services.quantizer.torch_kernel import add_product

                add_product(bits, dtype, self._factors[weight.name], start, self._device)
            if weight.encoding is None:
                _check_finite(weight, bits)
                self._write_rows(bits, targets[0], start)
                continue
            codes, scales = kernel.encode(bits, dtype, weight.encoding)
            _check_finite(weight, scales)
            self._write_rows(codes, targets[0], start)
            all_scales.append(scales.copy())
            if squares is None:
                top = slice(_SAMPLE_ROWS)
                squares = squared_error(bits[top], codes[top], scales[top], dtype, weight.encoding)
        if all_scales:
            self._write_rows(np.concatenate(all_scales), targets[1], rows.start)
        if len(targets) > 2:
            self._write_rows(np.array([weight.stored.shape], "<i8"), targets[2], 0)
        self._advance(len(rows) * _as_matrix(weight)[1] * ITEM_BYTES[dtype])
        return weight.name, squares

    def _blocks(self, weight: Weight, rows: range, kernel: Kernel) -> Iterator[tuple[int, Bits]]:
        stored, (_, width) = weight.stored, _as_matrix(weight)
        item, step = bits_type(stored.dtype), max(1, kernel.block_elements // width)
        whole = None
        if stored.strides:
            data = self._read(np.empty(len(stored.span), np.uint8), stored.offset)
            whole = as_bits(stored, data.data).reshape(-1, width)
        for start in rows[::step]:
            count = min(step, rows.stop - start)
            if whole is not None:
                yield start, whole[start : start + count]
                continue
            buffer = kernel.input_buffer(count * width * item.itemsize)
            self._read(buffer, stored.offset + start * width * item.itemsize)
            yield start, buffer.view(item).reshape(count, width)

    def _read(self, buffer: Bits, offset: int) -> Bits:
        filled = 0
        while filled < buffer.size:
            count = os.preadv(self._source, [buffer[filled:].data], offset - self._origin + filled)
            if not count:
                raise TemporaryError(
                    "source_changed",
                    f"{self._shard.file.name} shrank while it was being read. Try again once it "
                    "is saved.",
                )
            filled += count
        return buffer

    def _write_rows(self, rows: Bits, offset: int, start: int) -> None:
        write_at(self._target, rows.data, offset + start * (rows.nbytes // len(rows)))

    def _kernel(self, weight: Weight) -> Kernel:
        if self._device == "cpu":
            needs_torch = weight.encoding is not None and weight.stored.dtype != "BF16"
        else:
            needs_torch = bool(weight.encoding or weight.delta)
        kernels: dict[bool, Kernel] = vars(self._thread).setdefault("kernels", {})
        if needs_torch not in kernels:
            kernels[needs_torch] = make_kernel(self._device, needs_torch=needs_torch)
        return kernels[needs_torch]


def _as_matrix(weight: Weight) -> tuple[int, int]:
    """Rows and width. What is only copied can be cut anywhere, so it counts as one column."""
    if weight.encoding or weight.delta:
        return math.prod(weight.stored.shape[:-1]), weight.stored.shape[-1]
    return weight.stored.elements, 1


def _check_finite(weight: Weight, bits: Bits) -> None:
    if not is_finite(bits, weight.stored.dtype):
        raise not_finite(weight)


def not_finite(weight: Weight) -> PermanentError:
    merged = ", once the adapter is merged," if weight.delta else ""
    return PermanentError(
        "not_finite",
        f"{weight.name} in {weight.stored.file.name}{merged} holds NaN or infinity. Training "
        "has probably diverged or overflowed fp16: submit an earlier checkpoint, or use bf16.",
    )

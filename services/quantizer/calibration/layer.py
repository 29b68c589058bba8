"""Quantizes one decoder layer, on inputs that came through the layers already quantized."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from modelyard.services.quantizer.calibration.products import linear, moments, quick, quick_type
from modelyard.services.quantizer.calibration.rounding import Codes, Missed, fit
from modelyard.services.quantizer.calibration.smoothing import balance, input_sizes
from modelyard.services.quantizer.calibration.streamed import Run, Streamed, float_type
from modelyard.services.quantizer.calibration.wiring import Readers, trace
from modelyard.services.quantizer.schemes import Encoding
from modelyard.services.quantizer.torch_kernel import dequantize, quantize, round_tokens
from modelyard.services.quantizer.weights import Weight
from modelyard.system.heap import trim_heap

T = TypeVar("T")

FEWEST_EXPERT_TOKENS = 64
_TOKENS_AT_ONCE = {"cpu": 1536, "cuda": 8192}


class Streams(NamedTuple):
    """The residual stream of the original model and of the quantized, as [row, token, channel]."""

    original: Tensor
    quantized: Tensor


class _Arrival(NamedTuple):
    """A part of the text, on reaching a group of readers or a module of experts."""

    place: Any
    inputs: tuple[Tensor, ...]
    residual: Tensor


@dataclass
class Outcome:
    codes: dict[str, Codes] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    plain: list[str] = field(default_factory=list)
    """The weights that saw too few tokens, and were rounded to their nearest codes."""
    unsmoothed: list[str] = field(default_factory=list)
    """Those whose inputs will be rounded, and could not be evened out."""


class LayerCalibration:
    """Runs the original layer and notes what each matrix did. Then the quantized stream passes,
    and each matrix is fitted and rounded just as its input arrives.
    """

    def __init__(self, model: Streamed, index: int, run: Run) -> None:
        self._model, self._layer, self._run = model, model.layers[index], run
        self._weights = model.weights[index]
        self._by_module: dict[Any, list[Weight]] = defaultdict(list)
        for weight in self._weights:
            if weight.encoding:
                self._by_module[model.module_of(weight)].append(weight)
        self._experts = [module for module in self._by_module if not hasattr(module, "weight")]
        # By a group's first module, a part of the text at a time: the original's inputs, or for a
        # writer its outputs, with the stream that they are added to.
        self._seen: dict[Any, list[Tensor]] = defaultdict(list)
        self._sizes: dict[Any, Any] = defaultdict(float)
        self.outcome = Outcome()

    def calibrate(self, streams: Streams, probe: Tensor, run_probe: Run) -> None:
        """Take both streams through the layer, which stays loaded as quantized."""
        self._model.load(self._weights)
        self._model.check_finite(self._weights)
        dense = {*self._by_module} - {*self._experts}
        dtypes = {self._model.module_of(weight): float_type(weight) for weight in self._weights}
        smooths = any(self._encoding(module).quantizes_activations for module in dense)
        with self._model.exactly():
            groups, self._additive = trace(self._layer, run_probe, probe, dense, dtypes, smooths)
        self._observe(groups, streams.original)
        self._smooth(groups)
        self._follow(groups, streams.quantized)
        trim_heap()  # or its holes would grow with each layer

    def _observe(self, groups: list[Readers], rows: Tensor) -> None:
        """Take the original's stream through the layer, in place."""

        def note(readers: Readers | None, module: Any, inputs: Any, outputs: Tensor) -> None:
            seen = inputs[0].flatten(0, -2)
            if readers and readers.source:
                self._sizes[module] += input_sizes(seen.float())
            if readers and readers.writes:
                self._add(module, inputs, outputs)
                seen = self._residual if self._additive else outputs.flatten(0, -2)
            else:  # a copy, since it may be the stream itself, which is about to change
                seen = seen.to(quick_type(seen.device), copy=True)
            self._seen[module].append(seen)

        watched = {readers.modules[0]: readers for readers in groups} | dict.fromkeys(self._experts)
        with contextlib.ExitStack() as hooks:
            for module, readers in watched.items():
                hooks.enter_context(module.register_forward_hook(partial(note, readers)))
            for some in self._split(rows):
                self._pass(some)

    def _smooth(self, groups: list[Readers]) -> None:
        for readers in groups:
            first = readers.modules[0]
            if readers.source:
                weights = torch.cat([module.weight for module in readers.modules])
                factors = balance(self._sizes[first], weights, readers.source.channels)
                columns = readers.smooth(factors)
                if not readers.writes:
                    self._seen[first] = [inputs / columns for inputs in self._seen[first]]
            elif self._encoding(first).quantizes_activations:
                self.outcome.unsmoothed += [weight.name for weight in self._matrices(readers)]

    def _follow(self, groups: list[Readers], rows: Tensor) -> None:
        """Take the quantized stream through the layer, in place.

        Each part of the text runs in a greenlet, which waits before a matrix until all parts have
        come and it is fitted. So only the inputs of that matrix are ever held for the whole text.
        """
        with contextlib.ExitStack() as hooks:
            for readers in groups:
                for module in readers.modules:
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, readers))
                    )
            for readers in [each for each in groups if each.writes and self._additive][:-1]:
                hooks.enter_context(readers.modules[0].register_forward_hook(self._add))
            for module in self._experts:
                hooks.enter_context(module.register_forward_pre_hook(self._wait))
            self._fitter = getcurrent()
            parts = [greenlet(partial(self._pass, some)) for some in self._split(rows)]
            try:
                while arrivals := [arrival for part in parts if (arrival := part.switch())]:
                    if isinstance(place := arrivals[0].place, Readers):
                        self._fit_dense(place, arrivals)
                    else:
                        self._fit_experts(place, arrivals)
                    del arrivals
            finally:
                for part in parts:
                    part.throw()  # or one that waits would keep its tensors for ever

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.split(rows, max(1, _TOKENS_AT_ONCE[rows.device.type] // rows.shape[1]))

    def _pass(self, rows: Tensor) -> None:
        self._model.check_stop()
        self._residual = rows.flatten(0, 1)
        rows.copy_(self._run(rows))

    def _wait(self, place: Any, inputs: tuple[Tensor, ...]) -> None:
        arrival = _Arrival(place, inputs, self._residual)
        self._fitter.switch(arrival)
        self._model.check_stop()
        self._residual = arrival.residual

    def _enter(self, readers: Readers, module: Any, arguments: tuple[Tensor]) -> Tensor:
        (inputs,), encoding = arguments, self._encoding(module)
        if encoding.quantizes_activations:
            inputs = round_tokens(inputs.float(), encoding)
        inputs = quick(inputs)
        if module is readers.modules[0]:
            self._wait(readers, (inputs.flatten(0, -2),))
        return inputs

    def _add(self, module: Any, inputs: Any, outputs: Tensor) -> None:
        self._residual = self._residual + outputs.flatten(0, -2)

    def _fit_dense(self, readers: Readers, arrivals: list[_Arrival]) -> None:
        first, matrices = readers.modules[0], self._matrices(readers)
        trim_heap()  # a fit's tensors have other sizes than the holes that the parts left
        inputs, seen = [each.inputs[0] for each in arrivals], self._seen.pop(first)
        if not readers.writes:
            pairs = zip(inputs, seen, strict=True)
            self._fit(matrices, ((x, original - x) for x, original in pairs), "inputs")
            return
        importance = [each.new_ones(()) for each in inputs]
        if self._additive:
            # It is also to undo the stream's drift. The next norm divides each token by its
            # length, so an error counts in proportion to that.
            lengths = [part.norm(dim=-1, keepdim=True) for part in seen]
            usual = float(torch.cat(lengths).median())
            importance = [quick(usual / each.clamp(min=0.1 * usual)) for each in lengths]
            for wanted, arrival in zip(seen, arrivals, strict=True):
                wanted.sub_(arrival.residual)
        parts = zip(inputs, seen, importance, strict=True)
        misses = ((x * by, (quick(y) - first.forward(x)) * by) for x, y, by in parts)
        self._fit(matrices, misses, "outputs")

    def _fit_experts(self, module: Any, arrivals: list[_Arrival]) -> None:
        """Each expert is fitted on the tokens that the quantized model sends to it."""
        inputs, choices, shares = map(torch.cat, zip(*(a.inputs for a in arrivals), strict=True))
        seen = torch.cat(self._seen.pop(module))
        at = {self._model.place(weight).data_ptr(): weight for weight in self._by_module[module]}
        for expert, (gate_up, down) in enumerate(
            zip(module.gate_up_proj, module.down_proj, strict=True)
        ):
            first, last = [at[half.data_ptr()] for half in gate_up.chunk(2)], [at[down.data_ptr()]]
            tokens, rank = torch.where(choices == expert)
            if len(tokens) < FEWEST_EXPERT_TOKENS:
                for weight in first + last:
                    self._round_plainly(weight)
                continue
            by, given = shares[tokens, rank, None], inputs[tokens]
            wanted = module._apply_gate(linear(seen[tokens], gate_up))
            self._fit(first, [(given * by, (seen[tokens] - given) * by)], "inputs")
            between = module._apply_gate(linear(given, gate_up))
            misses = linear(wanted - between, down)
            self._fit(last, [(between * by, misses * by)], "outputs")

    def _fit(
        self, matrices: list[Weight], parts: Iterable[tuple[Tensor, Tensor]], missed: Missed
    ) -> None:
        """`parts` pairs the matrices' inputs with what those inputs, or their outputs, miss."""
        encoding, heights = matrices[0].encoding, [weight.stored.shape[0] for weight in matrices]
        assert encoding is not None
        hessian, pull = moments(self._until_stopped(parts))
        if not (hessian.sum() + pull.sum()).isfinite():
            raise ArithmeticError("its activations are NaN or infinite")
        weights, dtype = torch.cat([*map(self._model.place, matrices)]), float_type(matrices[0])
        codes, scales = fit(weights, hessian, pull, missed, encoding, dtype)
        for weight, *own in zip(matrices, codes.split(heights), scales.split(heights), strict=True):
            self._keep(weight, Codes(*own))

    def _round_plainly(self, weight: Weight) -> None:
        assert weight.encoding is not None
        stored = self._model.place(weight).to(float_type(weight))
        self._keep(weight, Codes(*quantize(stored, weight.encoding)))
        self.outcome.plain.append(weight.name)

    def _keep(self, weight: Weight, rounded: Codes) -> None:
        assert weight.encoding is not None
        rounded = Codes(rounded.codes, rounded.scales.to(float_type(weight)))
        values, decoded = self._model.place(weight), dequantize(*rounded, weight.encoding)
        self.outcome.errors[weight.name] = float((decoded - values).norm()) / (
            float(values.norm()) or 1
        )
        self.outcome.codes[weight.name] = Codes(*(part.to("cpu", copy=True) for part in rounded))
        values.copy_(decoded)

    def _matrices(self, readers: Readers) -> list[Weight]:
        return [self._by_module[module][0] for module in readers.modules]

    def _until_stopped(self, parts: Iterable[T]) -> Iterator[T]:
        for part in parts:
            self._model.check_stop()
            yield part

    def _encoding(self, module: Any) -> Encoding:
        encoding = self._by_module[module][0].encoding
        assert encoding is not None
        return encoding

"""A model whose decoder layers take turns in the memory of one."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from typing import Any

import torch
import transformers
from torch import Tensor

from modelyard.errors import TemporaryError
from modelyard.services.quantizer.calibration.attention import attend
from modelyard.services.quantizer.calibration.products import linear, quick_type
from modelyard.services.quantizer.headers import FLOAT_NAMES
from modelyard.services.quantizer.shards import not_finite
from modelyard.services.quantizer.skeleton import Skeleton
from modelyard.services.quantizer.sources import reading
from modelyard.services.quantizer.weights import Weight
from modelyard.system.heap import trim_heap

_ATTENTION = "modelyard-calibration"
_READ_BYTES = {"cpu": 1 << 19, "cuda": 1 << 26}  # what stays in a CPU's cache, or fills a bus

Run = Callable[[Tensor], Tensor]


class StoppedError(Exception):
    pass


def float_type(weight: Weight) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, FLOAT_NAMES.get(weight.stored.dtype, "float64"))
    return dtype


class Streamed:
    """All layers' parameters are the same tensors, which hold the layer that was loaded last."""

    def __init__(self, config: dict[str, Any], device: str) -> None:
        self.device, self.stop = torch.device(device), threading.Event()
        self.skeleton = Skeleton(config)
        self.model = self.skeleton.model.eval()
        self._decoder = self.model.get_decoder()
        self.layers: list[Any] = list(self._decoder.layers)
        self._path = f"{self.skeleton.name_of(self._decoder.layers)}."
        self._places: dict[str, Tensor] = {}
        self._linear: Callable[..., Tensor] = linear
        for module in self.model.modules():
            if type(module) is torch.nn.Linear:
                vars(module)["forward"] = lambda x, m=module: self._linear(x, m.weight, m.bias)
        transformers.AttentionInterface.register(_ATTENTION, attend)
        settings = self._decoder.config
        caches = transformers.DynamicCache(config=settings).layers
        settings.windows = [getattr(cache, "sliding_window", None) for cache in caches]
        settings._attn_implementation, settings._experts_implementation = _ATTENTION, "eager"

    def by_layer(self, weights: list[Weight]) -> tuple[list[list[Weight]], list[Weight]]:
        """The weights of each decoder layer, and the rest."""
        layers: list[list[Weight]] = [[] for _ in self.layers]
        rest = []
        for weight in sorted(weights, key=lambda weight: weight.name):
            parameter = self.parameter_of(weight)
            if parameter.startswith(self._path) and parameter in self.skeleton.parameters:
                layers[int(parameter.removeprefix(self._path).partition(".")[0])].append(weight)
            else:
                rest.append(weight)
        return layers, rest

    def parameter_of(self, weight: Weight) -> str:
        return self.skeleton.slot(weight.name).parameter

    def module_of(self, weight: Weight) -> Any:
        return self.model.get_submodule(self.parameter_of(weight).rpartition(".")[0])

    def place(self, weight: Weight) -> Tensor:
        """Where the weight lies in the model while it is loaded."""
        return self._places[weight.name]

    def allocate(self, weights: list[Weight]) -> None:
        """Make room for one layer. The weights must be local, merged and in row order."""
        self.skeleton.compute_buffers(str(self.device))
        self.weights, self._rest = self.by_layer(weights)
        self._staging = torch.empty(_READ_BYTES[self.device.type], dtype=torch.uint8)
        self._share_layers(torch.float32)

    def load(self, weights: list[Weight]) -> None:
        self.check_stop()
        for weight in weights:
            path, place, dtype = weight.stored.file.path, self.place(weight), float_type(weight)
            assert path is not None
            with reading(path), path.open("rb") as file:
                file.seek(weight.stored.offset)
                if place.is_cpu and place.dtype == dtype:
                    _fill(place.view(-1).view(torch.uint8), file)
                    continue
                for part in place.view(-1).split(len(self._staging) // dtype.itemsize):
                    read = self._staging[: len(part) * dtype.itemsize]
                    _fill(read, file)
                    part.copy_(read.view(dtype).to(self.device))

    def check_finite(self, weights: list[Weight]) -> None:
        for weight in weights:
            if not self.place(weight).sum().isfinite():
                raise not_finite(weight)

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise StoppedError

    @contextlib.contextmanager
    def exactly(self) -> Iterator[None]:
        """Take products in float32, whatever the quick type."""
        self._linear = torch.nn.functional.linear
        try:
            yield
        finally:
            self._linear = linear

    @contextlib.contextmanager
    def ends(self) -> Iterator[None]:
        """Hold the embedding, the last norm and the head, in the quick type."""
        head, dtype = self.model.get_output_embeddings(), quick_type(self.device)
        owners = {*self._decoder.modules(), head}
        known = (w for w in self._rest if self.parameter_of(w) in self.skeleton.parameters)
        weights = [weight for weight in known if self.module_of(weight) in owners]
        for weight in weights:
            empty = torch.empty(weight.stored.shape, dtype=dtype, device=self.device)
            _assign(self.model, self.parameter_of(weight), empty)
        if head.weight.is_meta:
            head.weight = self.model.get_input_embeddings().weight
        self._find_places(weights)
        try:
            self.load(weights)
            self.check_finite(weights)
            yield
        finally:
            for weight in weights:
                _assign(
                    self.model, self.parameter_of(weight), self._places.pop(weight.name).to("meta")
                )
            _assign(head, "weight", head.weight.to("meta"))

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Let the whole model run, in the quick type: each layer is read just before its turn."""
        if (dtype := quick_type(self.device)) != torch.float32:
            self._share_layers(dtype)
        with self.ends(), contextlib.ExitStack() as hooks:
            for layer, weights in zip(self.layers, self.weights, strict=True):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda *_, w=weights: self.load(w))
                )
            yield
        if dtype != torch.float32:
            self._share_layers(torch.float32)
        trim_heap()

    def entrance(self, tokens: Tensor) -> tuple[Tensor, list[Run]]:
        """Within `ends`: the first layer's input, and each layer as a function of such rows."""
        inputs: list[Tensor] = []
        runs: list[Run] = []

        def record(layer: Any, hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            inputs.append(hidden)
            runs.append(lambda rows: layer(rows, *arguments, **options))
            return hidden

        for layer in self.layers:
            layer.forward = partial(record, layer)
        try:
            positions = torch.arange(tokens.shape[1], device=self.device)[None]
            self._decoder(input_ids=tokens.to(self.device), position_ids=positions, use_cache=False)
        finally:
            for layer in self.layers:
                del layer.forward
        return inputs[0].float(), runs

    def _share_layers(self, dtype: torch.dtype) -> None:
        shared: dict[tuple[str, torch.Size], Tensor] = {}
        for layer, own in zip(self.layers, self.weights, strict=True):
            for name, old in list(layer.named_parameters()):
                if (name, old.shape) not in shared:
                    shared[name, old.shape] = old.new_zeros(
                        old.shape, dtype=dtype, device=self.device
                    )
                _assign(layer, name, shared[name, old.shape])
            self._find_places(own)

    def _find_places(self, weights: list[Weight]) -> None:
        """A layer's experts lie one after another in one parameter."""
        pieces = defaultdict(list)
        for weight in weights:
            slot = self.skeleton.slot(weight.name)
            pieces[slot.parameter].append(
                (slot.piece and self.skeleton.stacking_order(slot), weight)
            )
        for parameter, found in pieces.items():
            ordered = [weight for _, weight in sorted(found, key=lambda piece: piece[0] or ())]
            whole = self.model.get_parameter(parameter).detach().view(len(ordered), -1)
            for weight, part in zip(ordered, whole, strict=True):
                self._places[weight.name] = part.view(weight.stored.shape)


def _fill(buffer: Tensor, file: BufferedReader) -> None:
    if file.readinto(buffer.numpy().data) != buffer.nbytes:
        message = f"{file.name} shrank while it was being read. Try again."
        raise TemporaryError("source_changed", message)


def _assign(model: torch.nn.Module, parameter: str, values: Tensor) -> None:
    owner, _, name = parameter.rpartition(".")
    setattr(model.get_submodule(owner), name, torch.nn.Parameter(values, requires_grad=False))

"""Runs the original and the artifact on built-in text, and measures how far they disagree.

Only one decoder layer is in memory at a time, so this works for a model larger than memory.
"""

import asyncio
import json
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import disable_progress_bar

from modelyard.errors import ModelyardError, PermanentError
from modelyard.services.quantizer.checkpoint import read_tensors
from modelyard.services.quantizer.devices import working_on
from modelyard.services.quantizer.factors import Stacks
from modelyard.services.quantizer.gpu_memory import require_room
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.skeleton import Skeleton
from modelyard.services.quantizer.sources import open_folder
from modelyard.services.quantizer.torch_kernel import round_tokens
from modelyard.services.quantizer.weights import Weight
from modelyard.services.quantizer.widening import read_original, read_written
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

_PASSAGE_TOKENS = 128
_PATIENCE_SECONDS = 0.1

Reader = Callable[[Weight], Coroutine[Any, Any, torch.Tensor]]


class _StoppedError(Exception):
    pass


class _Bridge:
    """Lets the model's thread have the event loop read weights for it."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._loop = asyncio.get_running_loop()

    def read(self, read: Reader, weights: list[Weight]) -> list[torch.Tensor]:
        return asyncio.run_coroutine_threadsafe(self._read(read, weights), self._loop).result()

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise _StoppedError

    async def _read(self, read: Reader, weights: list[Weight]) -> list[torch.Tensor]:
        reading = asyncio.create_task(together(map(read, weights)))
        while not reading.done():
            if self.stop.is_set():
                reading.cancel()
            await asyncio.wait([reading], timeout=_PATIENCE_SECONDS)
        return reading.result()


async def compare(plan: Plan, artifact: Path, device: str) -> tuple[float, float]:
    """The mean KL from the original in nats a token, and the share of equal top tokens."""
    written = await read_tensors(await off_loop(lambda: open_folder(str(artifact))))
    bridge = _Bridge()

    def measure() -> tuple[float, float]:
        ids = passages(plan.small_files["tokenizer.json"], plan.model.context_length)
        read: Reader = partial(read_original, device=device, stacks=Stacks())
        streamed = _Streamed(plan, read, device, bridge)
        if device != "cpu":
            require_room("verifying this model", streamed.peak_bytes(ids.numel()))
        original = streamed.log_probabilities(ids)
        read = partial(read_written, written=written, device=device)
        streamed = _Streamed(plan, read, device, bridge)
        streamed.quantize_activations()
        quantized = streamed.log_probabilities(ids)
        kl = (original.exp() * (original - quantized)).sum(dim=-1).mean().item()
        agreement = (original.argmax(dim=-1) == quantized.argmax(dim=-1)).float().mean().item()
        if not math.isfinite(kl):
            raise ArithmeticError("its output is NaN or infinite")
        return max(kl, 0.0), agreement

    try:
        async with working_on(device):
            return await off_loop(measure, bridge.stop)
    except ModelyardError:
        raise
    except Exception as error:
        raise PermanentError(
            "cannot_verify",
            f"The model could not be run to verify it: {error}. Check that it runs in "
            "transformers, or turn verify off.",
        ) from error


def passages(tokenizer_json: bytes, context_length: int | None) -> torch.Tensor:
    """The built-in text as rows of token ids, each cut to the same length."""
    text = resources.files(__package__).joinpath("verify_text.txt").read_text("utf-8")
    tokenizer = Tokenizer.from_buffer(tokenizer_json)
    rows = [tokenizer.encode(passage.strip()).ids for passage in text.split("\n\n\n")]
    length = min(_PASSAGE_TOKENS, context_length or _PASSAGE_TOKENS, *map(len, rows))
    return torch.tensor([row[:length] for row in rows])


class _Streamed:
    """A float32 model whose layers load their weights just before they run, then drop them."""

    def __init__(self, plan: Plan, read: Reader, device: str, bridge: _Bridge) -> None:
        self._plan, self._read, self._device = plan, read, device
        self._bridge = bridge
        self._skeleton = Skeleton(json.loads(plan.small_files["config.json"]))
        self._model = self._skeleton.model.eval()

    def quantize_activations(self) -> None:
        """Round each quantized layer's input per token, as the serving kernels do."""
        for weight in self._plan.weights:
            slot = self._skeleton.slot(weight.name)
            if weight.encoding and weight.encoding.quantizes_activations and not slot.piece:
                self._model.get_submodule(
                    slot.parameter.removesuffix(".weight")
                ).register_forward_pre_hook(
                    lambda _, inputs, encoding=weight.encoding: round_tokens(inputs[0], encoding)
                )

    def peak_bytes(self, tokens: int) -> int:
        """What lies outside the layers, twice the largest layer, and three sets of logits."""
        sizes = {
            path: sum(weight.stored.elements for weight in weights)
            for path, weights in self._weights_by_layer().items()
        }
        logits = tokens * len(self._model.get_input_embeddings().weight)
        return 4 * (sizes.pop("", 0) + 2 * max(sizes.values(), default=0) + 3 * logits)

    @torch.no_grad()
    def log_probabilities(self, ids: torch.Tensor) -> torch.Tensor:
        model = self._model
        for module in model.modules():
            module.register_forward_pre_hook(lambda *_: self._bridge.check_stop())
        self._skeleton.compute_buffers(self._device)

        by_layer = self._weights_by_layer()
        self._load(by_layer.pop("", []))
        for alias, original in model.all_tied_weights_keys.items():
            owner, _, name = alias.rpartition(".")
            if model.get_parameter(alias).is_meta:
                setattr(model.get_submodule(owner), name, model.get_parameter(original))
        for path, weights in by_layer.items():
            layer = model.get_submodule(path)
            layer.register_forward_pre_hook(lambda *_, weights=weights: self._load(weights))
            layer.register_forward_hook(lambda layer, *_: _unload(layer))
        logits: torch.Tensor = model(input_ids=ids.to(self._device), use_cache=False).logits
        _unload(model)
        return logits.log_softmax(dim=-1)

    def _weights_by_layer(self) -> dict[str, list[Weight]]:
        """Under each decoder layer's path, and under "" for those outside the layers."""
        layers = [
            path
            for path, module in self._model.named_modules()
            if type(module).__name__ in (self._model._no_split_modules or ())
            and path.rpartition(".")[2].isdigit()
        ]
        by_layer = defaultdict(list)
        for weight in self._plan.weights:
            parameter = self._skeleton.slot(weight.name).parameter
            if parameter in self._skeleton.parameters:
                owner = next((path for path in layers if parameter.startswith(f"{path}.")), "")
                by_layer[owner].append(weight)
        return by_layer

    def _load(self, weights: list[Weight]) -> None:
        tensors = self._bridge.read(self._read, weights)
        state = dict(zip((weight.name for weight in weights), tensors, strict=True))
        settings = LoadStateDictConfig(
            device_map={"": self._device},
            dtype=torch.float32,
            weight_mapping=self._skeleton.conversions,
        )
        disable_progress_bar()
        convert_and_load_state_dict_in_model(self._model, state, settings)


def _unload(layer: torch.nn.Module) -> None:
    for module in layer.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(parameter.to("meta"), requires_grad=False))

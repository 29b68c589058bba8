"""Takes a model's calibration text through its layers, and saves each layer and the way on."""

import json
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from safetensors.torch import load, save_file

from modelyard.errors import PermanentError
from modelyard.services.quantizer.calibration.layer import LayerCalibration, Outcome, Streams
from modelyard.services.quantizer.calibration.streamed import Streamed, float_type
from modelyard.services.quantizer.calibration.text import Corpus
from modelyard.services.quantizer.calibration.writing import write
from modelyard.services.quantizer.gpu_memory import require_room
from modelyard.services.quantizer.plan import Plan
from modelyard.services.quantizer.weights import Weight

_ROW_TOKENS = 128
_WRITTEN_TOKENS = 64  # in one go: each costs a reading of the whole model
_PROBE_TOKENS = 4
_FEWEST_TOKENS = 13_824
_TOKENS_A_COLUMN = 2
_MOST_TOKENS = 32_768


class Walk:
    """Its methods block, and end with `StoppedError` soon after `model.stop` is set."""

    def __init__(self, plan: Plan, device: str) -> None:
        self._plan = plan
        self.model = Streamed(json.loads(plan.small_files["config.json"]), device)
        self._length = min(_ROW_TOKENS, plan.model.context_length or _ROW_TOKENS)
        config = self.model.model.config.get_text_config()
        widest = max(weight.stored.shape[1] for weight in plan.weights if weight.encoding)
        experts = getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)
        turns = experts // config.num_experts_per_tok if experts else 1
        tokens = min(max(_FEWEST_TOKENS, _TOKENS_A_COLUMN * widest * turns), _MOST_TOKENS)
        if plan.scheme == "w8a8":  # which gains most from smoothing, and that needs few
            tokens //= 4
        self._rows = -(-tokens // self._length)
        self._tokens, self._widest = self._rows * self._length, widest
        self._hidden: int = config.hidden_size
        self._cache_channels = (plan.model.kv_bytes_per_token or 0) // 2

    def disk_bytes(self) -> int:
        """The cache while the model writes, or two saves of the streams."""
        return self._tokens * max(2 * self._cache_channels, 16 * self._hidden)

    def memory_bytes(self) -> int:
        """One layer, and the more of the model's ends and of what fitting a layer takes."""
        layers, rest = self.model.by_layer(self._plan.weights)
        layer, ends = (max(map(_elements, some)) for some in (layers, [rest]))
        activations = self._tokens * (2 * self._widest + 12 * self._hidden)
        fitting = activations + 4 * self._widest**2 + 12 * self._widest * self._hidden
        return 4 * (layer + max(ends + 3 * self._tokens * self._hidden, fitting))

    @torch.inference_mode()
    def open(self, weights: list[Weight]) -> None:
        if self.model.device != torch.device("cpu"):
            require_room("calibrating this model", self.memory_bytes())
        elif (needed := self.memory_bytes()) > (there := psutil.virtual_memory().total):
            raise PermanentError(
                "cannot_calibrate",
                f"Calibrating this model takes about {needed / 1e9:.0f} GB of memory, and this "
                f"machine has {there / 1e9:.0f} GB. Use a larger one, or turn calibrate off.",
            )
        self.model.allocate(weights)

    @torch.inference_mode()
    def begin(self, scratch: Path, advance: Callable[[int, int], None]) -> list[str]:
        """Gather the text, of which the model writes what the user gave none. Returns notes."""
        tokens, notes = self.gather(scratch, advance)
        with self.model.ends():
            hidden = self._enter(tokens)
        self._streams = Streams(hidden, hidden.clone())
        return notes

    def gather(
        self, scratch: Path, advance: Callable[[int, int], None]
    ) -> tuple[torch.Tensor, list[str]]:
        calibration = self._plan.calibration
        assert calibration is not None
        corpus = Corpus(self._plan.small_files, calibration)
        tokens = torch.tensor(corpus.given(self._tokens), dtype=torch.long)
        if missing := self._tokens - len(tokens):
            length = min(_WRITTEN_TOKENS, self._length)
            generator = torch.Generator().manual_seed(calibration.seed % 2**64)
            chances = torch.rand(-(-missing // length), length, generator=generator)
            written = write(self.model, corpus.openings(), corpus.ends, chances, scratch, advance)
            tokens = torch.cat([written.flatten()[:missing], tokens])
        rows = tokens.view(self._rows, self._length)
        if corpus.bos_id is not None:  # some models go astray without it
            rows[:, 0] = corpus.bos_id
        return rows, corpus.notes

    @torch.inference_mode()
    def restore(self, saved: bytes) -> None:
        with self.model.ends():
            self._enter(torch.zeros(1, self._length, dtype=torch.long))
        streams = load(saved)
        self._streams = Streams(
            *(streams[name].to(self.model.device, copy=True) for name in Streams._fields)
        )

    def save(self, file: Path) -> None:
        save_file({name: rows.cpu() for name, rows in self._streams._asdict().items()}, file)

    @torch.inference_mode()
    def step(self, index: int, shard: Path) -> Outcome:
        """Quantize the next layer, and write it to `shard`."""
        layer = LayerCalibration(self.model, index, self._runs[index])
        probe = self._streams.original[:1, :_PROBE_TOKENS]
        layer.calibrate(self._streams, probe, self._probe_runs[index])
        tensors: dict[str, torch.Tensor] = {}
        for weight in self.model.weights[index]:
            if weight.encoding:
                codes, scales = layer.outcome.codes.pop(weight.name)
                codes = codes.view(torch.int32 if weight.encoding.packed else torch.int8)
                values = [codes, scales, torch.tensor(weight.stored.shape)]
            else:
                values = [self.model.place(weight).to("cpu", float_type(weight), copy=True)]
            tensors |= {
                name: each for (name, _, _), each in zip(weight.outputs, values, strict=False)
            }
        save_file(tensors, shard, {"format": "pt"})
        return layer.outcome

    def _enter(self, tokens: torch.Tensor) -> torch.Tensor:
        _, self._probe_runs = self.model.entrance(tokens[:1, :_PROBE_TOKENS])
        hidden, self._runs = self.model.entrance(tokens)
        return hidden


def _elements(weights: list[Weight]) -> int:
    return sum(weight.stored.elements for weight in weights)

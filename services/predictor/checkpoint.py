"""Reads a model's folder: its config, its tokenizer, and its weights one at a time."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor

from modelyard.errors import PermanentError
from modelyard.services.predictor.dequantize import (
    PARTS,
    Matrix,
    activation_types,
    check_format,
    read_matrix,
)
from modelyard.services.predictor.text import Vocabulary

_INDEX = "model.safetensors.index.json"


class Checkpoint:
    """`names` lists the tensors as an unquantized model would have them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not folder.is_dir():
            raise self.error("it is not a folder. Give the folder of an artifact")
        self.config = self._json("config.json")
        self._quantization = self.config.get("quantization_config") or {}
        if problem := check_format(self._quantization):
            raise self.error(f"{problem}. Quantize the original weights with modelyard")
        shards = [self._open(name) for name in self._shard_names()]
        self._shards = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118
        self.names = [
            name.removesuffix("_packed")
            for name in self._shards
            if name.endswith(".weight_packed") or name.rpartition(".")[2] not in PARTS
        ]
        self.parameters = sum(math.prod(self.shape(name)) for name in self.names)

    def error(self, cause: str) -> PermanentError:
        return PermanentError("load_failed", f"Cannot load {self.folder}: {cause}.")

    def __contains__(self, name: str) -> bool:
        return name in self._shards or f"{name}_packed" in self._shards

    def shape(self, name: str) -> list[int]:
        if f"{name}_packed" in self._shards:
            return self._stored(f"{name}_shape").tolist()
        return list(self._shard(name).get_slice(name).get_shape())

    def stored_bytes(self, name: str) -> int:
        """The memory that a tensor takes as a `Matrix`, in which each row has its own scales."""
        shape, width = self._header(f"{name}_packed" if f"{name}_packed" in self._shards else name)
        size = math.prod(shape) * width
        for part in {f"{name}_scale", f"{name}_zero_point"} & self._shards.keys():
            groups, width = self._header(part)
            size += shape[0] * (width * groups[1] if math.prod(groups[1:]) > 1 else 4)
        return size

    def fits_float16(self, name: str) -> bool:
        """Whether its types leave a matrix no more bits than float16 has, but for a row's scale."""
        if (scale := f"{name}_scale") not in self._shards:
            return self._header(name)[1] <= 2
        shape, _ = self._header(scale)
        if math.prod(shape[1:]) == 1:
            return f"{name}_zero_point" not in self._shards
        is_narrow = self.stored_bytes(name) < math.prod(self.shape(name))
        return is_narrow and bool(self._shard(scale).get_slice(scale).get_dtype() == "BF16")

    def activation_types(self) -> set[torch.dtype]:
        return activation_types(self._quantization)

    def matrix(self, name: str) -> Matrix:
        module = name.removesuffix("weight")
        parts = {p: self._stored(module + p) for p in PARTS if module + p in self._shards}
        weight = self._stored(f"{name}_packed" if "weight_packed" in parts else name)
        try:
            return read_matrix(weight, parts, self._quantization)
        except (ValueError, RuntimeError) as error:
            raise self.error(f"{name} cannot be dequantized ({error})") from error

    def tensor(self, name: str) -> Tensor:
        """Return any tensor, dequantized, and in float32 if it holds real numbers."""
        if name.endswith(".weight") and len(self.shape(name)) == 2:
            return self.matrix(name).dense()
        stored = self._stored(name)
        return stored.to(torch.float32) if stored.is_floating_point() else stored

    def vocabulary(self) -> Vocabulary:
        text = self._text("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise self.error(f"tokenizer.json is damaged ({error})") from error
        generation = self._json("generation_config.json", optional=True)
        eos_ids: list[Any] = []
        for config in (self.config, self.config.get("text_config") or {}, generation):
            given = config.get("eos_token_id")
            eos_ids += given if isinstance(given, list) else [given]
        # Fine-tuners often change the end of a turn in the tokenizer alone.
        eos = self._json("tokenizer_config.json", optional=True).get("eos_token")
        if eos := eos.get("content") if isinstance(eos, dict) else eos:
            eos_ids.append(tokenizer.token_to_id(eos))
        return Vocabulary(tokenizer, (id_ for id_ in eos_ids if isinstance(id_, int) and id_ >= 0))

    def _header(self, name: str) -> tuple[list[int], int]:
        """A stored tensor's shape, and the bytes of each element."""
        header = self._shard(name).get_slice(name)
        bits = re.search(r"\d+", header.get_dtype())  # such as BF16 or F8_E4M3, but also BOOL
        return header.get_shape(), int(bits[0]) // 8 if bits else 1

    def _stored(self, name: str) -> Tensor:
        tensor: Tensor = self._shard(name).get_tensor(name)
        return tensor

    def _shard(self, name: str) -> Any:
        if name not in self._shards:
            raise self.error(f"the tensor {name} is missing from its weights")
        return self._shards[name]

    def _shard_names(self) -> list[str]:
        weight_map = self._json(_INDEX, optional=True).get("weight_map")
        names = sorted(set(weight_map.values())) if weight_map else ["model.safetensors"]
        if outside := [name for name in names if ".." in Path(name).parts or name.startswith("/")]:
            raise self.error(f"{_INDEX} names {outside[0]}, which is outside the folder")
        return names

    def _open(self, name: str) -> Any:
        try:
            # Mapped pages would stay in memory beside the weights that are made from them.
            return safe_open(self.folder / name, framework="pt", backend="pread")
        except FileNotFoundError as error:
            raise self.error(f"{name} is missing") from error
        except (OSError, SafetensorError) as error:
            raise self.error(f"{name} is damaged or cut short ({error})") from error

    def _text(self, name: str) -> str:
        try:
            raw = (self.folder / name).read_bytes()
            return raw.decode(json.detect_encoding(raw))
        except FileNotFoundError as error:
            raise self.error(f"{name} is missing") from error
        except (OSError, UnicodeError) as error:
            raise self.error(f"{name} cannot be read ({error})") from error

    def _json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.folder / name).exists():
            return {}
        try:
            content = json.loads(self._text(name))
        except ValueError as error:
            raise self.error(f"{name} is not JSON ({error})") from error
        if not isinstance(content, dict):
            raise self.error(f"{name} is not a JSON object")
        return content

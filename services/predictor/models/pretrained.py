"""Builds transformers' own model around a checkpoint's weights, with no remote code."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from modelyard.services.predictor.adapters import Target
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.fit import Needs
from modelyard.services.predictor.memory import return_free_memory
from modelyard.services.predictor.models.held import HeldWeight
from modelyard.services.predictor.models.sources import Source, find_sources
from modelyard.services.predictor.way import Way

_CAUSAL_MODELS: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING


class Pretrained:
    """transformers loads the small tensors. The large ones never pass through it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.config = _config(checkpoint)
        self._checkpoint, self._class = checkpoint, _CAUSAL_MODELS[type(self.config)]
        with torch.device("meta"):
            self._skeleton = self._class(copy.deepcopy(self.config))
        self._sources, self._others = find_sources(self._skeleton, checkpoint)
        head = self._skeleton.get_output_embeddings()  # which sees only the rows that yield logits
        self._adaptable = {
            path: source
            for target, source in self._sources.items()
            if source.kind in ("linear", "transposed")
            and self._skeleton.get_submodule(path := target.removesuffix(".weight")) is not head
        }

    def needs(self, context: int, *, hooked: bool) -> Needs:
        """Only the hooked families are known never to read a weight that a kernel has packed."""
        config = self.config.get_text_config(decoder=True)

        def size(key: str) -> int:
            value = vars(config).get(config.attribute_map.get(key, key))
            return value if isinstance(value, int) else 0

        def names(*kinds: str) -> set[str]:
            return {n for s in self._sources.values() if s.kind in kinds for n in s.all_names}

        heads = size("num_attention_heads")
        key_heads = size("num_key_value_heads") or heads
        channels = size("head_dim") or size("hidden_size") // (heads or 1)
        holds_scores = not hooked or getattr(config, "attn_logit_softcapping", None)
        return Needs(
            matrices=names("table", "linear", "transposed", "experts"),
            others=self._others,
            tables=names("table") if hooked else (),
            linears=names("linear", "transposed") if hooked else (),
            vocab_size=config.vocab_size,
            context=context,
            cached_per_token=2 * size("num_hidden_layers") * key_heads * channels,
            masked_per_pair=heads if holds_scores else heads // key_heads,
            adaptable=[source.all_names[0] for source in self._adaptable.values()],
        )

    def targets(self, model: Any) -> dict[str, Target]:
        """A layer goes by its name in the checkpoint, and by transformers', which peft saves."""
        renamed, stored = {}, {}
        for path, source in self._adaptable.items():
            name = source.all_names[0]
            rows, columns = self._checkpoint.shape(name)[:: 1 if source.kind == "linear" else -1]
            target = Target(model.get_submodule(path), rows, columns)
            renamed[path] = stored[name.removesuffix(".weight")] = target
        return renamed | stored

    def load(self, way: Way, needs: Needs) -> Any:
        model = self._hollow_model(way)
        places = {}
        for target in self._sources:
            path, _, attribute = target.rpartition(".")
            module = model.get_submodule(path)
            places[target] = module, attribute, getattr(module, attribute).dtype
            delattr(module, attribute)
        # transformers takes a model's device and type from a parameter, and none may be left.
        model.register_parameter("anchor", torch.nn.Parameter(torch.empty(0, dtype=way.dtype)))
        model.requires_grad_(False).to(way.device)
        builder = _Builder(self._checkpoint, way, needs)
        for target, (module, attribute, dtype) in places.items():
            setattr(module, attribute, builder.weight(self._sources[target], dtype))
        return model

    def _hollow_model(self, way: Way) -> Any:
        """The model, with a single number repeated in the place of each large weight."""
        checkpoint = self._checkpoint
        held = {name for source in self._sources.values() for name in source.all_names}
        weights: dict[str, Any] = {
            name: _Unread(checkpoint, name) for name in checkpoint.names if name not in held
        }
        for target, source in self._sources.items():
            shape = self._skeleton.get_parameter(target).shape
            # transformers renames what it is given, so a weight goes by its name in the file.
            name = target if source.kind == "experts" else source.all_names[0]
            weights[name] = torch.zeros((), dtype=way.dtype).expand(shape)
        model, report = self._class.from_pretrained(
            None,
            config=self.config,
            state_dict=weights,
            dtype=way.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or it would fetch code from the Hub
            experts_implementation="eager" if way.is_stored else None,
        )
        if missing := sorted(report["missing_keys"]):
            raise checkpoint.error(f"the tensor {missing[0]} is missing from its weights")
        if mismatched := sorted(report["mismatched_keys"]):
            name, found, implied = mismatched[0]
            cause = f"{name} has the shape {list(found)}, but config.json implies {list(implied)}"
            raise checkpoint.error(cause)
        return model


class _Builder:
    """Reads the large weights onto the device, one at a time. Tied ones are read once."""

    def __init__(self, checkpoint: Checkpoint, way: Way, needs: Needs) -> None:
        self._checkpoint, self._way, self._needs = checkpoint, way, needs
        self._kept = functools.cache(lambda name: checkpoint.matrix(name).to(way.device))
        self._dense = functools.cache(self._widen)

    def weight(self, source: Source, dtype: torch.dtype) -> Any:
        return_free_memory()
        way, name = self._way, source.all_names[0]
        stays = way.is_stored and dtype == way.dtype  # a model may keep some weights in float32
        if source.kind == "experts" and stays:
            return [self._expert(parts) for parts in source.names]
        if source.kind == "experts":
            return self._stacked(source.names, dtype)
        if stays or (way.packs and source.kind == "table" and name in self._needs.tables):
            return self._held(source, replace(way, is_stored=True), self._kept)
        if way.packs and name in self._needs.linears:
            return self._held(source, way, self._checkpoint.matrix)
        return self._dense(name, dtype)

    def _held(self, source: Source, way: Way, read: Callable[[str], Matrix]) -> HeldWeight:
        name, is_transposed = source.all_names[0], source.kind == "transposed"

        def matrix() -> Matrix:
            return Matrix(read(name).values.T) if is_transposed else read(name)

        shape, product = torch.Size(self._checkpoint.shape(name)), way.linear([matrix()])
        return HeldWeight(shape, way.dtype, way.device, matrix, product, is_transposed)

    def _expert(self, names: list[str]) -> HeldWeight:
        way, parts = self._way, [self._checkpoint.matrix(name) for name in names]
        parts = [part.to(way.device) for part in Matrix.merge(parts)]
        shape = torch.Size([sum(part.shape[0] for part in parts), parts[0].shape[1]])
        whole = functools.partial(Matrix.stack, parts)
        return HeldWeight(shape, way.dtype, way.device, whole, way.linear(parts))

    def _stacked(self, names: list[list[str]], dtype: torch.dtype) -> Tensor:
        shapes = [self._checkpoint.shape(name) for name in names[0]]
        heights, columns = [shape[0] for shape in shapes], shapes[0][1]
        stack = torch.empty(len(names), sum(heights), columns, dtype=dtype, device=self._way.device)
        for expert, parts in zip(stack, names, strict=True):
            for rows, name in zip(expert.split_with_sizes(heights), parts, strict=True):
                rows.copy_(self._widen(name, dtype))
        return stack

    def _widen(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._checkpoint.matrix(name).to(self._way.device).dense(dtype)


def rope_switch(config: Any) -> int | None:
    """The length beyond which LongRoPE turns every position differently, if the model has it."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _config(checkpoint: Checkpoint) -> Any:
    family = checkpoint.config.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        cause = f"transformers does not know the model_type {family!r}, and remote code is not run"
        raise checkpoint.error(cause)
    # The weights arrive dequantized, and a config could name attention kernels on the Hub.
    dropped = ("quantization_config", "attn_implementation", "experts_implementation")
    config_class = transformers.CONFIG_MAPPING[family]
    settings = config_class._decode_special_floats(_without(checkpoint.config, dropped))
    config = config_class.from_dict(settings)
    if type(config) not in _CAUSAL_MODELS:
        raise checkpoint.error(f"a {family} model is not a causal language model")
    model_class = _CAUSAL_MODELS[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        return config.get_text_config()
    return config


def _without(settings: dict[str, Any], endings: tuple[str, ...]) -> dict[str, Any]:
    return {
        key: _without(value, endings) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not any(ending in key for ending in endings)
    }


class _Unread:
    """Looks like a safetensors slice, so that transformers reads one tensor at a time."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._name = checkpoint, name

    def __getitem__(self, index: Any) -> Tensor:
        return self._checkpoint.tensor(self._name)[index]


def cache_name(model: Any) -> str:
    """The cache's name in a model's arguments and output. The vllm extra brings the older names."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("past_key_values", "cache_params") if name in takes), "cache")

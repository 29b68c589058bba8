"""Builds transformers' own float32 model from a checkpoint, with no remote code."""

from typing import Any

import torch
import transformers
from torch import Tensor

from modelyard.services.predictor.checkpoint import Checkpoint

_CAUSAL_MODELS: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def load_pretrained(checkpoint: Checkpoint, device: torch.device) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _config(checkpoint)
    weights = {name: _Unread(checkpoint, name) for name in checkpoint.names}
    model, report = _CAUSAL_MODELS[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise checkpoint.error(f"the tensor {missing[0]} is missing from its weights")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, implied = mismatched[0]
        cause = f"{name} has the shape {list(found)}, but config.json implies {list(implied)}"
        raise checkpoint.error(cause)
    return model.requires_grad_(False).to(device)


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

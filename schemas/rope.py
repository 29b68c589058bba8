"""What a config.json says of rotary positions, and the context that their scaling gives."""

from collections.abc import Mapping
from typing import Any

# With these types, vLLM takes max_position_embeddings to be scaled already.
_COUNTED = ("yarn", "deepseek_yarn", "llama3", "longrope", "su")


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """The text decoder's settings."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def ropes(text: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One table, or one for each kind of layer, as transformers 4 or 5 writes them."""
    given = text.get("rope_scaling") or text.get("rope_parameters")
    if not isinstance(given, dict):
        return []
    return [each for each in given.values() if isinstance(each, dict)] or [given]


def rope_type(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def scaled_context(config: dict[str, Any], positions: int) -> int:
    """The longest sequence that vLLM allows a model whose config names so many positions."""
    factor = 1.0
    if "gemma3" not in config["model_type"]:  # whose positions are counted after scaling
        for rope in ropes(text_part(config)):
            if rope_type(rope) not in _COUNTED and type(rope.get("factor")) in (int, float):
                factor = rope["factor"] if rope_type(rope) != "default" else factor
    return int(positions * factor)

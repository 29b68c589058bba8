"""The architectures that can be calibrated."""

from typing import Any

from modelyard.schemas.rope import text_part

# In these, layers pass on only the residual stream, and tokens meet only in plain attention.
FAMILIES = frozenset(
    {
        *("llama", "mistral", "phi3", "qwen2", "qwen3"),
        *("gemma", "gemma2", "gemma3_text"),
        *("mixtral", "olmoe", "qwen2_moe", "qwen3_moe"),
        *("cohere", "gpt_neox", "granite", "olmo2", "phi", "smollm3", "starcoder2"),
    }
)


def objection(config: dict[str, Any]) -> str | None:
    """Why this model cannot be calibrated, if it cannot."""
    text = text_part(config)
    kind = text.get("model_type", config["model_type"])
    if kind not in FAMILIES:
        return f"calibration does not know the architecture {kind}"
    if text.get("use_bidirectional_attention") or text.get("per_layer_config"):
        return f"calibration knows {kind} only with causal attention and layers of one shape"
    return None

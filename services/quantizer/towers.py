"""Takes the text decoder out of a model that sees, where AutoModelForCausalLM loads none."""

import json
from typing import Any

from modelyard.schemas.rope import ropes
from modelyard.services.quantizer.headers import Stored
from modelyard.services.quantizer.names import in_tower, text_name

# On text, these give exactly their decoder's logits. Others scale them, or attend both ways.
SEEING = (
    *("mistral3", "llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "internvl"),
    *("lfm2_vl", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
)
# Their three axes of position are all the same one on text.
_WITH_ONE_AXIS = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}


def has_tower(config: dict[str, Any]) -> bool:
    return bool(config.get("vision_config") or config.get("audio_config"))


def text_model(
    config: dict[str, Any], tensors: dict[str, Stored]
) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The config and tensors that the decoder would have been saved with."""
    from modelyard.services.quantizer.skeleton import read_config_class

    whole = read_config_class(config)
    text = json.loads(whole.get_text_config().to_json_string())
    tensors = {text_name(name): tensor for name, tensor in tensors.items() if not in_tower(name)}
    tied = getattr(whole, "tie_word_embeddings", text.get("tie_word_embeddings"))
    if "lm_head.weight" not in tensors:
        tied = tied or text.get("tie_word_embeddings")  # where transformers 4 kept the flag
    text["tie_word_embeddings"] = bool(tied)
    for key in ("architectures", "transformers_version", "_name_or_path"):
        text.pop(key, None)
    for key in ("bos_token_id", "eos_token_id"):
        if config.get(key) is not None:
            text[key] = config[key]
    if plain := _WITH_ONE_AXIS.get(text["model_type"]):
        text["model_type"] = plain
        for rope in ropes(text):
            for key in ("mrope_section", "mrope_interleaved", "type"):
                rope.pop(key, None)
    if isinstance(quantization := config.get("quantization_config"), dict):
        ignore = [text_name(f"{name}.")[:-1] for name in quantization.get("ignore") or ()]
        text["quantization_config"] = quantization | {"ignore": ignore}
    return text, tensors

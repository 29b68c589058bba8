"""Makes a model's configs mean the same to transformers and vLLM, or refuses them."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import GENERATION_CONFIG
from modelyard.schemas.prompting import RECOMMENDED_KEYS
from modelyard.schemas.rope import rope_type, ropes, text_part

_DTYPES = (None, "bfloat16", "float16", "float32", "float64", "half", "float")
_OLD_ROPE_TYPES = (("su", "longrope"), ("mrope", "default"))
_POSITIONS = "max_position_embeddings"
CONTEXT_KEYS = (_POSITIONS, "rope_scaling", "rope_parameters", "rope_theta")
# vLLM allows the least of these, though the model reads none of them.
_STRAY_LIMITS = (
    *("max_seq_len", "seq_length", "model_max_length"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
_ALWAYS_VALID = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "do_sample", "max_length"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache"),
    *("transformers_version", "_from_model_config", "output_attentions", "output_hidden_states"),
}
# These of generation_config.json leave a reply's words as they are, or every preset honours them.
_HARMLESS = re.compile(
    r"_.*|(bos|eos|pad|decoder_start)_token_id|.*_version|output_.*|return_dict.*|.*cache.*"
    r"|.*assistant.*|.*_lookbehind|.*compile.*|prompt_lookup.*|low_memory|prefill_chunk_size"
    r"|trust_remote_code"
)
# transformers' defaults, where they are not zero or empty.
_GENERATION_DEFAULTS = {"max_length": 20} | dict.fromkeys(
    (
        *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"),
        *("length_penalty", "encoder_repetition_penalty", "guidance_scale"),
    ),
    1,
)
_SILU_IN_VLLM = ("llama", "mistral", "phi3", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")


def bad_config(cause: str, cure: str) -> PermanentError:
    return PermanentError("bad_config", f"config.json's {cause}. {cure}.")


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def mend_config(config: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The config to serve, and a note on each change."""
    config = copy.deepcopy(config)
    text = text_part(config)
    for part in (config, text):
        key = "dtype" if part.get("dtype") else "torch_dtype"
        if part.get(key) not in _DTYPES:
            raise bad_config(f"{key} is {part[key]!r}", "Set it to bfloat16, float16 or float32")
    return config, [*_mend_ropes(text), *_drop_stray_limits(text)]


def with_context_of(own: dict[str, Any], base: dict[str, Any]) -> dict[str, Any] | None:
    """The base's config with an adapter's positions and rope scaling, if those differ."""
    given = {key: text_part(own)[key] for key in CONTEXT_KEYS if key in text_part(own)}
    if own.get("model_type") != base["model_type"] or all(
        text_part(base).get(key) == value for key, value in given.items()
    ):
        return None
    from modelyard.services.quantizer.skeleton import read_config_class

    def context(config: dict[str, Any]) -> list[Any]:
        text = read_config_class(mend_config(config)[0]).get_text_config().to_dict()
        tables = [{k: v for k, v in rope.items() if k != "type"} for rope in ropes(text)]
        return [text.get(_POSITIONS), tables]

    changed = copy.deepcopy(base)
    if given.get("rope_parameters"):
        text_part(changed).pop("rope_scaling", None)  # which would win
    text_part(changed).update(given)
    return changed if context(changed) != context(base) else None


def check_generation_config(settings: dict[str, Any]) -> None:
    """vLLM has transformers read it, even when told to take no defaults from it."""
    ends = settings.get("eos_token_id")
    try:
        if any(type(end) is not int for end in (ends if type(ends) is list else [ends or 0])):
            raise ValueError(f"eos_token_id is {ends!r}, not a token's number or a list of them")
        usual = _ALWAYS_VALID | {
            "cache_implementation" if settings.get("cache_implementation") == "hybrid" else "",
            "max_new_tokens" if is_positive(settings.get("max_new_tokens")) else "",
        }
        if not settings.keys() <= usual:
            from transformers import GenerationConfig

            GenerationConfig.from_dict(copy.deepcopy(settings))
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise PermanentError(
            "bad_generation_config",
            f"{GENERATION_CONFIG} cannot be loaded: {cause}. Correct or remove that setting.",
        ) from error


def unused_generation_settings(settings: dict[str, Any]) -> list[str]:
    """Those that would change replies, and that the preset `assistant` does not take."""

    def is_default(key: str, value: Any) -> bool:
        if key.endswith("_token_id"):  # of which 0 is one
            return value is None
        return not value or value == _GENERATION_DEFAULTS.get(key)

    return [
        key
        for key, value in sorted(settings.items())
        if not (key in RECOMMENDED_KEYS or _HARMLESS.fullmatch(key) or is_default(key, value))
    ]


def vllm_objection(config: dict[str, Any]) -> str | None:
    """Why vLLM would refuse or mistake a model that transformers runs."""
    kind = config["model_type"]
    if kind in _SILU_IN_VLLM and (activation := config.get("hidden_act", "silu")) != "silu":
        return f"vLLM runs {kind} only with silu, and config.json's hidden_act is {activation}."
    if kind == "gemma2" and config.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
        return "vLLM runs gemma2 only where config.json's hidden_activation is gelu_pytorch_tanh."
    if kind == "gemma2" and not config.get("tie_word_embeddings", True):
        return "vLLM runs gemma2 only with its embedding as the head, and this has its own lm_head."
    if kind == "qwen2" and config.get("use_sliding_window"):
        first, layers = config.get("max_window_layers", 28), config.get("num_hidden_layers", 32)
        if 0 < first < layers:
            return "vLLM cannot run qwen2 where max_window_layers gives only some layers a window."
    return None


def _mend_ropes(text: dict[str, Any]) -> Iterator[str]:
    for rope in ropes(text):
        _check_rope(rope)
        kind, factor, positions = rope_type(rope), rope.get("factor"), text.get(_POSITIONS)
        if kind == "default" and factor not in (None, 1):
            yield "config.json's rope scaling names no rope_type, so its factor has no effect."
        if kind == "yarn" and factor and is_positive(positions) and "long_factor" not in rope:
            key = f"original_{_POSITIONS}"
            original = text.get(key) or rope.get(key) or positions
            if is_positive(original) and (stretched := int(original * factor)) > text[_POSITIONS]:
                rope[key], text[_POSITIONS] = original, stretched
                yield f"Raised {_POSITIONS} to {stretched:,}, the context that YaRN gives."
    scaling, parameters = text.get("rope_scaling"), text.get("rope_parameters")
    # Scaling that is added to a config of transformers 5 hides the rope_theta beside it.
    if scaling and isinstance(scaling, dict) and isinstance(parameters, dict):
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in parameters and key not in scaling and key not in text:
                text[key] = parameters[key]
                yield f"Kept the {key} of rope_parameters, which rope_scaling would have replaced."


def _check_rope(rope: dict[str, Any]) -> None:
    kind = rope_type(rope)
    if (old := rope.get("type", kind)) != kind and (old, kind) not in _OLD_ROPE_TYPES:
        cause = f"rope scaling has the type {old!r} but the rope_type {kind!r}, which vLLM refuses"
        raise bad_config(cause, "Keep only the one that the model was trained with")
    if (factor := rope.get("factor")) is not None and not (is_positive(factor) and factor < 1e6):
        cure = "Set it to the number of times that the context is stretched, such as 4.0"
        raise bad_config(f"rope scaling has the factor {factor!r}", cure)
    short, long = rope.get("short_factor"), rope.get("long_factor")
    if isinstance(short, list) and isinstance(long, list) and len(short) != len(long):
        cause = f"rope scaling has {len(short)} of short_factor and {len(long)} of long_factor"
        raise bad_config(cause, "Copy both from the base model")


def _drop_stray_limits(text: dict[str, Any]) -> Iterator[str]:
    for key in _STRAY_LIMITS if is_positive(text.get(_POSITIONS)) else ():
        if is_positive(text.get(key)) and text[key] < text[_POSITIONS]:
            yield f"Left out config.json's {key} of {text.pop(key):,}, which vLLM would stop at."

"""The fields of OpenAI's, vLLM's and other servers' requests that the gateway does not honour."""

from collections.abc import Collection, Mapping
from typing import Any

_REFUSED: dict[str, tuple[Any, ...]] = {
    # Honoured on only one of the two routes.
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "echo": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
    "max_completion_tokens": (),
    "reasoning_effort": (),
    # OpenAI's.
    "functions": ([],),
    "function_call": ("none", "auto"),
    "suffix": ("",),
    "best_of": (1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    # vLLM's.
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning"), (True,)),
    **dict.fromkeys(("bad_words", "logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("structured_outputs", "structural_tag", "allowed_token_ids"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"), ()),
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "vllm_xargs"), ()),
    # Those of llama.cpp, transformers and hosted APIs.
    **dict.fromkeys(("length_penalty", "num_beams", "repeat_penalty", "rep_pen"), (1,)),
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "mirostat_mode", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("smoothing_factor", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf"), ("",)),
    **dict.fromkeys(("max_new_tokens", "n_predict", "stop_sequences", "system"), ()),
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning", "lora", "lora_path"), ()),
    "do_sample": (True,),
}
"""Fields that would change the reply, each with the values that ask for nothing."""

_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "request_id", "priority", "cache_prompt"),
}
_MOST_NAMED, _LONGEST_NAME = 20, 64


def notes_on(unread: Mapping[str, Any]) -> list[str]:
    """What the response says of fields that its route does not read."""
    unknown = unread.keys() - _REFUSED.keys() - _HARMLESS
    return [f"Unknown fields were ignored: {_listed(unknown)}."] if unknown else []


def refuse_any_of(unread: Mapping[str, Any]) -> None:
    """Raises ValueError for those that would change the reply."""
    if names := [
        name for name, value in unread.items() if value not in _REFUSED.get(name, [value])
    ]:
        are, them = ("is", "it") if len(names) == 1 else ("are", "them")
        raise ValueError(f"{_listed(names)} {are} not supported on this route. Leave {them} out")


def _listed(names: Collection[str]) -> str:
    return ", ".join(name[:_LONGEST_NAME] for name in sorted(names)[:_MOST_NAMED])

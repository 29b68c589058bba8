"""What AutoTokenizer does to the commonest tokenizers, known without importing transformers.

Its classes take the vocabulary from tokenizer.json and put their own pipeline around it.
"""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from modelyard.services.quantizer.families import FAMILIES

_PLAIN = ("PreTrainedTokenizer", "TokenizersBackend")
_END = "<|endoftext|>"
_DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "Qwen2Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GemmaTokenizer": {f"{x}_token": f"<{x}>" for x in ("unk", "bos", "eos", "pad", "mask")},
}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_FLAGS = ("content", "lstrip", "rstrip", "single_word", "normalized", "special")


def imitate_auto_tokenizer(
    tokenizer: Tokenizer, config: dict[str, Any], added: dict[str, Any], model: dict[str, Any]
) -> tuple[Tokenizer, dict[str, Any]] | None:
    """The tokenizer and its config as AutoTokenizer would have them, or None if in any doubt."""
    kind = _class_for(model["model_type"], config.get("tokenizer_class"), tokenizer)
    if kind is None or config.get("fix_mistral_regex") or config.get("split_special_tokens"):
        return None
    config = _DEFAULT_TOKENS.get(kind, {}) | config
    if not _has_every_token(tokenizer, config, added):
        return None
    if kind not in _PLAIN:
        if not isinstance(tokenizer.model, models.BPE):
            return None
        _rebuild(tokenizer, kind, config)
    return tokenizer, config


def _class_for(model_type: str, declared: Any, tokenizer: Tokenizer) -> str | None:
    if model_type not in FAMILIES or not isinstance(declared, str):
        return None
    kind = declared.removesuffix("Fast")
    if kind not in (*_PLAIN, *_DEFAULT_TOKENS) or declared == "PreTrainedTokenizer":
        return None
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    if model_type in ("mistral", "phi3"):
        return _PLAIN[0]
    if kind == "LlamaTokenizer" and "ByteLevel" in f"{tokenizer.pre_tokenizer}{tokenizer.decoder}":
        return None
    return kind


def _has_every_token(tokenizer: Tokenizer, config: dict[str, Any], added: dict[str, Any]) -> bool:
    """Whether the settings name no token that transformers would add or alter."""
    present = tokenizer.get_added_tokens_decoder()
    for number, flags in config.get("added_tokens_decoder", {}).items():
        token = present.get(int(number))
        if token is None or any(getattr(token, flag) != flags.get(flag) for flag in _TOKEN_FLAGS):
            return False
    named = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        named += extra.values() if isinstance(extra, dict) else extra
    texts = {token["content"] if isinstance(token, dict) else token for token in named}
    special = {token.content for token in present.values() if token.special}
    known = {token.content for token in present.values()}
    return texts - {None, True, False} <= special and added.keys() <= known


def _rebuild(tokenizer: Any, kind: str, config: dict[str, Any]) -> None:
    spaced = config.get("add_prefix_space")
    from_sentencepiece = kind in ("LlamaTokenizer", "GemmaTokenizer")
    model = tokenizer.model
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.fuse_unk = model.byte_fallback = from_sentencepiece
    unspace = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = None
    tokenizer.decoder = decoders.Sequence(unspace) if from_sentencepiece else decoders.ByteLevel()
    if kind == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(spaced))
    elif kind == "Qwen2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=bool(spaced), use_regex=False),
            ]
        )
    elif kind == "GemmaTokenizer":
        unknown = config["unk_token"]
        model.unk_token = unknown["content"] if isinstance(unknown, dict) else str(unknown)
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    elif spaced is False:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", "never", split=False)
    else:
        where = "always" if config.get("legacy") else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", where, split=False)
        tokenizer.decoder = decoders.Sequence([*unspace, decoders.Strip(" ", left=1)])

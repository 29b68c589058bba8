"""Gives an artifact a tokenizer.json that, on its own, encodes as AutoTokenizer does."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from modelyard.documents import decode_text
from modelyard.errors import ModelyardError, PermanentError
from modelyard.schemas.checkpoint_files import TOKENIZER_SETTINGS, VOCABULARIES, tokenizer_names
from modelyard.services.quantizer.sources import Source, dump_json, parse_json
from modelyard.services.quantizer.tokenizer_classes import imitate_auto_tokenizer
from modelyard.system.tasks import together

Files = tuple[tuple[str, bytes], ...]

_WHOLE, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
# Gemma 3's text-only models share the tokenizer of the ones that see, but not this last row.
_BEYOND_THE_EMBEDDING = {"<image_soft_token>"}
_SAMPLE = "Hello,  World! It's 12345.6 (x_y)\n\n\tcafe\u0301 \ufb01 \u4f60\u597d \U0001f642 "


@dataclass(frozen=True)
class PreparedTokenizer:
    files: dict[str, bytes]
    size: int
    end_id: int | None
    traits: dict[str, object]
    """What a server depends on, by its name in a message. To compare within one process."""

    @property
    def has_chat_template(self) -> bool:
        return _TEMPLATE in self.files


def has_tokenizer(source: Source) -> bool:
    return any(name in source.files for name in (_WHOLE, *VOCABULARIES))


async def read_tokenizer_files(source: Source) -> Files:
    if not has_tokenizer(source):
        raise PermanentError(
            "no_tokenizer",
            f"{source.name} has no tokenizer: no tokenizer.json, tokenizer.model, or vocab.json "
            "with merges.txt. Call the tokenizer's save_pretrained on the same folder.",
        )
    names = tokenizer_names(source.files)
    contents = await together(source.files[name].read_whole() for name in names)
    return tuple(zip(names, contents, strict=True))


@functools.lru_cache(maxsize=4)  # a fine-tuner's checkpoints share one, and large ones parse slowly
def prepare_tokenizer(sources: Files, model_config: bytes) -> PreparedTokenizer:
    files = {name: _as_clean_text(name, data) for name, data in sources}
    settings = {
        name: parse_json(name, files[name]) for name in TOKENIZER_SETTINGS if _is_json(name, files)
    }
    config = _merged_config(settings)
    try:
        ready = None
        if _WHOLE in files:
            tokenizer = Tokenizer.from_buffer(files[_WHOLE])
            added = settings.get("added_tokens.json", {})
            ready = imitate_auto_tokenizer(tokenizer, config, added, json.loads(model_config))
        tokenizer, config = ready or _ask_transformers(files, config, model_config)
    except ModelyardError:
        raise
    except Exception as error:  # tokenizers raises the bare class
        cause = " ".join(str(error).split()).rstrip(".")
        raise PermanentError(
            "bad_tokenizer",
            f"The tokenizer in {sources[0][0]} cannot be loaded: {cause}. Save it again with "
            "save_pretrained.",
        ) from error
    # Left over from training, these would silently cut or pad every prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    config = {
        key: _text(value) if key.endswith("_token") else value for key, value in config.items()
    }
    config.pop("chat_template", None)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # the name that transformers 4 knows
    prepared = {_WHOLE: tokenizer.to_str().encode(), _CONFIG: dump_json(config)}
    if template := _chat_template(files, settings):
        prepared[_TEMPLATE] = template.encode()
    vocabulary = tokenizer.get_vocab()
    ids = (number for token, number in vocabulary.items() if token not in _BEYOND_THE_EMBEDDING)
    end_id = vocabulary.get(str(config.get("eos_token")))
    traits = {
        "its vocabulary": hash(frozenset(vocabulary.items())),
        "its special tokens": _added_tokens(tokenizer),
        "its end token": end_id,
        "how it splits and joins text": _sample(tokenizer),
    }
    return PreparedTokenizer(prepared, max(ids, default=-1) + 1, end_id, traits)


def _added_tokens(tokenizer: Tokenizer) -> dict[int, tuple[bool, ...]]:
    added = tokenizer.get_added_tokens_decoder().items()
    return {number: (token.special, token.lstrip, token.rstrip) for number, token in added}


def _sample(tokenizer: Tokenizer) -> tuple[list[int], str] | None:
    """Saved again, a tokenizer spells its steps otherwise, so only their effect can be compared."""
    try:
        ids = tokenizer.encode(_SAMPLE).ids
    except Exception:  # noqa: BLE001 (the bare class, if it has no token for the unknown)
        return None
    return ids, tokenizer.decode(ids, skip_special_tokens=False)


def _is_json(name: str, files: dict[str, bytes]) -> bool:
    return name in files and name.endswith(".json")


def _as_clean_text(name: str, data: bytes) -> bytes:
    try:
        return data if name.endswith(".model") else decode_text(data).encode()
    except ValueError as error:
        raise PermanentError("damaged_file", f"Cannot read {name}: {error}.") from error


def _merged_config(settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """tokenizer_config.json with its older companion folded in, and no mention of code or paths."""
    config = settings.get(_CONFIG, {})
    if "added_tokens_decoder" not in config:
        special = settings.get("special_tokens_map.json", {})
        config = config | {key: _typed(value) for key, value in special.items()}
    return {
        key: value
        for key, value in config.items()
        if key not in ("auto_map", "name_or_path") and not key.endswith(("_file", "_files"))
    }


def _typed(token: Any) -> Any:
    """A token of special_tokens_map.json, as tokenizer_config.json would spell it."""
    if isinstance(token, list):
        return [_typed(item) for item in token]
    return token | {"__type": "AddedToken"} if _text(token) is not token else token


def _text(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def _chat_template(files: dict[str, bytes], settings: dict[str, dict[str, Any]]) -> str | None:
    if _TEMPLATE in files:
        return files[_TEMPLATE].decode()
    for name in (_CONFIG, "chat_template.json"):
        match settings.get(name, {}).get("chat_template"):
            case str(template):
                return template
            case list(named):
                for entry in named:
                    match entry:
                        case {"name": "default", "template": str(template)}:
                            return template
    return None


def _ask_transformers(
    files: dict[str, bytes], config: dict[str, Any], model_config: bytes
) -> tuple[Tokenizer, dict[str, Any]]:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(prefix="modelyard-tokenizer-") as folder:
        for name, data in (
            files | {_CONFIG: dump_json(config), "config.json": model_config}
        ).items():
            Path(folder, name).write_bytes(data)
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(loaded, "backend_tokenizer"):
            raise ValueError(f"{type(loaded).__name__} has no tokenizer.json form")
        loaded.save_pretrained(Path(folder, "saved"))
        saved = json.loads(Path(folder, "saved", _CONFIG).read_bytes())
    return loaded.backend_tokenizer, _merged_config({_CONFIG: saved})

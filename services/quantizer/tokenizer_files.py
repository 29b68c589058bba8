"""Gathers a model's tokenizer files and chat templates, an adapter's over its base's."""

from typing import Any

from modelyard.documents import decode_text
from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import TEMPLATE_FOLDER, VOCABULARIES, tokenizer_names
from modelyard.services.quantizer.sources import Source, dump_json, parse_json
from modelyard.system.tasks import together

Files = tuple[tuple[str, bytes], ...]

WHOLE, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_SPECIAL, _ADDED, _PROCESSORS = "special_tokens_map.json", "added_tokens.json", "chat_template.json"
_DECODER = "added_tokens_decoder"


def has_tokenizer(source: Source) -> bool:
    return any(name in source.files for name in (WHOLE, *VOCABULARIES))


async def read_tokenizer_files(source: Source, base: Source | None = None) -> Files:
    """The files of one tokenizer. An adapter may bring all of them, some, or none."""
    files, base = await _read(source), base or source
    if not (source.is_same(base) or (has_tokenizer(source) and CONFIG in files)):
        files = _over(await _read(base), files) if files else await _read(base)
    if not (has_tokenizer(source) or has_tokenizer(base)):
        raise PermanentError(
            "no_tokenizer",
            f"{base.name} has no tokenizer: no tokenizer.json, tokenizer.model, or vocab.json "
            "with merges.txt. Call the tokenizer's save_pretrained on the same folder.",
        )
    return tuple(files.items())


def clean_text(name: str, data: bytes) -> str:
    try:
        return decode_text(data)
    except ValueError as error:
        raise PermanentError("damaged_file", f"Cannot read {name}: {error}.") from error


def merged_config(files: dict[str, bytes]) -> dict[str, Any]:
    """tokenizer_config.json with its older companion folded in, and no mention of code or paths."""
    config = _json(files, CONFIG)
    if _DECODER not in config:
        config |= _special_tokens(files)
    return {
        key: value
        for key, value in config.items()
        if key not in ("auto_map", "name_or_path") and not key.endswith(("_file", "_files"))
    }


def added_tokens(files: dict[str, bytes]) -> dict[str, Any]:
    return _json(files, _ADDED)


def token_text(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def chat_templates(files: dict[str, bytes]) -> dict[str, str]:
    """By name, from the first place in which transformers would find any."""
    own_files = {
        "default" if name == TEMPLATE else name.partition("/")[2].removesuffix(".jinja"): text
        for name, data in files.items()
        if name.endswith(".jinja") and (text := clean_text(name, data))
    }
    return own_files or _templates_in(files, CONFIG) or _templates_in(files, _PROCESSORS)


def template_notes(files: dict[str, bytes]) -> list[str]:
    used = chat_templates(files)
    notes = [
        f"Left out the chat template in {name}, since transformers prefers another that is there."
        for name in (CONFIG, _PROCESSORS)
        if not _templates_in(files, name).items() <= used.items()
    ]
    if used and "default" not in used:
        notes.append(f"No chat template is named default, so chats use none of {', '.join(used)}.")
    return notes


def _templates_in(files: dict[str, bytes], name: str) -> dict[str, str]:
    given = _json(files, name).get("chat_template") or {}
    named = {"default": given} if isinstance(given, str) else given
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        named = {str(each.get("name", "")): each.get("template") for each in given}
    if not (isinstance(named, dict) and all(k and isinstance(v, str) for k, v in named.items())):
        raise PermanentError(
            "bad_tokenizer",
            f"The chat_template in {name} is neither a text nor a list of names and templates. "
            f"Remove it, and put the template in {TEMPLATE}.",
        )
    return named


async def _read(source: Source) -> dict[str, bytes]:
    names = tokenizer_names(source.files)
    contents = await together(source.files[name].read_whole() for name in names)
    return dict(zip(names, contents, strict=True))


def _over(base: dict[str, bytes], own: dict[str, bytes]) -> dict[str, bytes]:
    """Each part that the adapter brings wins, even where the base's file would come first."""
    config = merged_config(base)
    if WHOLE in own:  # which has its own added tokens
        config.pop(_DECODER, None)
    elif isinstance(known := config.get(_DECODER), dict):
        added = {str(n): {"content": token} for token, n in added_tokens(own).items()}
        config[_DECODER] = added | known
    replaced = {CONFIG, _SPECIAL}
    if own.keys() & {WHOLE, *VOCABULARIES}:
        replaced |= {WHOLE, *VOCABULARIES, _ADDED}
    if chat_templates(own):
        config.pop("chat_template", None)
        replaced |= {TEMPLATE, _PROCESSORS, *(n for n in base if n.startswith(TEMPLATE_FOLDER))}
    config |= _special_tokens(own) | {k: v for k, v in merged_config(own).items() if v is not None}
    kept = {name: data for name, data in base.items() if name not in replaced}
    files = kept | own | {CONFIG: dump_json(config)}
    return {name: files[name] for name in tokenizer_names(files)}


def _json(files: dict[str, bytes], name: str) -> dict[str, Any]:
    return parse_json(name, files[name]) if name in files else {}


def _special_tokens(files: dict[str, bytes]) -> dict[str, Any]:
    return {key: _typed(value) for key, value in _json(files, _SPECIAL).items()}


def _typed(token: Any) -> Any:
    """A token of special_tokens_map.json, as tokenizer_config.json would spell it."""
    if isinstance(token, list):
        return [_typed(item) for item in token]
    return token | {"__type": "AddedToken"} if token_text(token) is not token else token

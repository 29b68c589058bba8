"""Makes a submission's prompt format and sampling the defaults of an exported folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from modelyard.client.exporting.formatter_template import chat_template
from modelyard.inference.chat import ChatModel
from modelyard.inference.completions import open_session
from modelyard.inference.prompts import Prompt
from modelyard.inference.request import CompletionRequest
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.checkpoint_files import GENERATION_CONFIG
from modelyard.schemas.prompting import Conversation, Formatter
from modelyard.schemas.record import Record
from modelyard.services.quantizer.sources import dump_json, parse_json
from modelyard.services.quantizer.tokenizer_files import CONFIG, TEMPLATE
from modelyard.system.threads import off_loop

# The rest of the model's own generation config had no effect while it was served.
_KEPT = ("bos_token_id", "pad_token_id", "cache_implementation")
_ONLY_IN_VLLM = ("presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Usage:
    generation_config: dict[str, Any]
    notes: list[str]
    """What the folder's defaults cannot say."""


async def write_prompting(folder: Path, record: Record) -> Usage:
    async with open_session() as session:
        return await off_loop(lambda: _write(folder, record, session))


def _write(folder: Path, record: Record, session: aiohttp.ClientSession) -> Usage:
    tokenizer, params = ChatTokenizer.from_folder(folder), record.generation_params
    # Nothing is sent. The model says what it would ask a server for.
    model = ChatModel(
        session,
        "",
        record.submission_id,
        tokenizer,
        record.formatter,
        params,
        timeout=0,
        whole_turns=record.preset == "assistant",
    )
    request = model.ask(Prompt([], ""), params, Conversation()).request
    own = _read(folder / "config.json") | _read(folder / GENERATION_CONFIG)
    config = {key: own[key] for key in _KEPT if own.get(key) is not None}
    config |= _sampling(request, tokenizer)
    (folder / GENERATION_CONFIG).write_bytes(dump_json(config))
    notes = list(_limits(record, request, config))
    if record.formatter:
        notes += _write_template(folder, record.formatter, tokenizer)
    return Usage(config, notes)


def _sampling(request: CompletionRequest, tokenizer: ChatTokenizer) -> dict[str, Any]:
    """The usual four are spelled out, since transformers and vLLM have different defaults."""
    sent, words = request.body(), request.params.stopping_words
    config = {"do_sample": True, "max_new_tokens": sent["max_tokens"]}
    config |= {key: sent[key] for key in ("temperature", "top_p", "repetition_penalty")}
    config["top_k"] = max(sent["top_k"], 0)
    if not sent["temperature"]:
        # vLLM does not read do_sample, and transformers will not save a temperature of 0.
        config |= {"temperature": 1.0, "top_k": 1}
    optional = {key: sent[key] for key in ("min_p", *_ONLY_IN_VLLM)} | {
        "eos_token_id": sent["stop_token_ids"],
        "stop_strings": [word for word in words if word not in tokenizer.control.ids],
    }
    return config | {key: value for key, value in optional.items() if value}


def _limits(record: Record, request: CompletionRequest, config: dict[str, Any]) -> Iterator[str]:
    if not request.body()["temperature"]:
        yield (
            "Decoding was greedy, which is written as a top_k of 1. transformers then chooses at "
            "random between tied tokens, unless it is given do_sample=False."
        )
    if record.model and record.model.has_tower:
        yield (
            "Only its text was served, and the folder has no processor for images or sound. Give "
            "vllm serve --language-model-only, or copy the processor's files from the source."
        )
    if request.samples > 1:
        by = "a reward model" if record.reward_repo else "the server's ranking"
        yield (
            f"Each reply was the best of {request.samples} samples, by {by}. A generation config "
            "cannot ask for that, so this model gives one sample."
        )
    if "stop_strings" in config:
        yield (
            "For the stop strings, each call of transformers' generate or of a pipeline needs "
            "tokenizer=tokenizer. vLLM does not read them from the file, so send them as stop."
        )
    if penalties := [key for key in _ONLY_IN_VLLM if key in config]:
        yield f"vLLM applies {' and '.join(penalties)}, and transformers does not."
    yield (
        f"Prompts were cut to {record.max_input_tokens:,} tokens, which neither transformers nor "
        f"vLLM does by itself. Replies end at {record.max_output_tokens:,} tokens, as they did, "
        "unless a call asks for more."
    )


def _write_template(folder: Path, formatter: Formatter, tokenizer: ChatTokenizer) -> list[str]:
    source, is_exact = chat_template(formatter, tokenizer)
    (folder / TEMPLATE).write_text(source, encoding="utf-8")
    settings = _read(folder / CONFIG)
    if settings.pop("chat_template", None):
        (folder / CONFIG).write_bytes(dump_json(settings))
    notes = [
        "The chat template is made from the prompt format that was served. It takes no tools, and "
        "reads the variables bot_name, user_name and prompt."
    ]
    inexact = "This tokenizer does not split the template's text quite as it was split when served."
    return notes + [inexact] * (not is_exact)


def _read(file: Path) -> dict[str, Any]:
    return parse_json(file.name, file.read_bytes()) if file.exists() else {}

"""Whether prompts equal those of transformers' apply_chat_template, for a folder of templates.

    python -m benchmarks.templates FOLDER

Each distinct *.jinja file is given SmolLM2's tokenizer, with the template's markers added to it as
tokens, and token ids are compared for each of a fixed set of chats. Exits with 1 if any differ.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from modelyard.errors import PermanentError
from modelyard.inference.messages import Chat
from modelyard.inference.prompts import build_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.inference.tool_syntax import AS_TEXT, tool_syntax
from modelyard.schemas.prompting import GenerationParams
from tests import real_model

MARKER = re.compile(r"""<[^<>\s'"{}+~]{1,40}>|<\|"\|>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]""")
NAMED = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
OUTCOMES = {
    "equal": "the same ids",
    "refused": "transformers raises, and so do we, with the cause",
    "mended": "transformers raises, and we reshape the chat",
    "restored": "transformers' prompt lacks part of the chat, and ours has more of it",
    "different": "anything else",
}


def said(role: str, content: str | None, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def calling(*cities: str, id_: str = "abcdefgh") -> list[dict[str, Any]]:
    """A turn that asks for the tide in each city, and the results."""
    calls, results = [], []
    for number, city in enumerate(cities):
        function = {"name": "get_tide", "arguments": {"city": city, "days": [1, 2]}}
        calls.append({"id": f"{id_}{number}", "type": "function", "function": function})
        text = f"High water at {number + 4} <sharp>"
        results.append(said("tool", text, name="get_tide", tool_call_id=f"{id_}{number}"))
    return [said("assistant", None, tool_calls=calls), *results]


SYSTEM, LATE = said("system", "You keep a lighthouse."), said("system", "A storm has come up.")
ASK, AGAIN = said("user", "When is high tide?"), said("user", "And the day after?")
ANSWER = said("assistant", "At six this evening.")
PARAMETERS = {
    "city": {"type": "string", "description": "A port [any], such as Tromsø"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Each < 7"},
}
FUNCTION = {
    "name": "get_tide",
    "description": "Looks up the tide.",
    "parameters": {"type": "object", "properties": PARAMETERS, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHATS = {
    "one message": Chat([ASK]),
    "system and history": Chat([SYSTEM, ASK, ANSWER, AGAIN]),
    "long history": Chat([SYSTEM, *[ASK, ANSWER] * 12, AGAIN]),
    "awkward text": Chat([said("user", " a[0] < b > {{ c }} \\ufdd0 ☕\n\n<"), ANSWER, AGAIN]),
    "late system": Chat([SYSTEM, ASK, ANSWER, LATE, AGAIN]),
    "two systems": Chat([SYSTEM, LATE, ASK]),
    "developer": Chat([said("developer", "Answer in verse."), ASK]),
    "assistant first": Chat([SYSTEM, ANSWER, ASK]),
    "assistant last": Chat([SYSTEM, ASK, ANSWER]),
    "no user": Chat([ANSWER]),
    "user twice": Chat([ASK, AGAIN]),
    "names": Chat([{**ASK, "name": "Ada"}, {**ANSWER, "name": "Keeper"}, AGAIN]),
    "thought in content": Chat([ASK, said("assistant", "<think>\nHm.\n</think>\n\nSix."), AGAIN]),
    "reasoning_content": Chat([ASK, {**ANSWER, "reasoning_content": "The table says."}, AGAIN]),
    "thinking off": Chat([SYSTEM, ASK], variables={"enable_thinking": False, "thinking": False}),
    "thinking on": Chat([ASK], variables={"enable_thinking": True, "reasoning_effort": "high"}),
    "no generation prompt": Chat([ASK, ANSWER], add_generation_prompt=False),
    "continued": Chat(
        [ASK, said("assistant", "It is at ")],
        add_generation_prompt=False,
        continue_final_message=True,
    ),
    "documents": Chat([ASK], documents=[{"title": "Tides", "text": "High water [est.] at six."}]),
    "tools": Chat([SYSTEM, ASK], TOOLS),
    "a call": Chat([ASK, *calling("Bergen")], TOOLS),
    "two calls": Chat([SYSTEM, ASK, *calling("Bergen", "Oslo"), ANSWER, AGAIN], TOOLS),
    "OpenAI's call ids": Chat([ASK, *calling("Bergen", id_="call_0123456789abcdef")], TOOLS),
}


def tokenizers(vocabulary: str, source: str) -> tuple[ChatTokenizer, PreTrainedTokenizerFast]:
    """Markers such as <|end|> and [INST] are special tokens, and such as <think> plain ones."""
    backend = Tokenizer.from_str(vocabulary)
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    markers = sorted({*MARKER.findall(source), *roles, *NAMED.values()})
    plain = [marker for marker in markers if re.fullmatch(r"</?[\w:]+>", marker)]
    backend.add_tokens(plain)
    backend.add_special_tokens([marker for marker in markers if marker not in plain])
    files = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(NAMED).encode(),
        "chat_template.jinja": source.encode(),
    }
    reference = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **NAMED)
    return ChatTokenizer(files), reference


def reference_ids(chat: Chat, reference: PreTrainedTokenizerFast) -> Any:
    try:
        return reference.apply_chat_template(
            list(chat.messages),
            tools=chat.tools,
            documents=chat.documents,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            return_dict=False,
            **chat.variables,
        )
    except Exception:  # noqa: BLE001 - a template can raise anything
        return None


def shown(chat: Chat, text: str) -> set[str]:
    """The chat's texts that a prompt holds, found without modelyard's own means."""
    texts = [each["content"] or "" for each in chat.messages]
    texts += ["Bergen", "Oslo", FUNCTION["description"]]
    ends = (each.rpartition("</think>")[2].strip() for each in texts)
    return {each for each in ends if each in text}


def outcome(chat: Chat, ours: ChatTokenizer, reference: PreTrainedTokenizerFast) -> str:
    wanted = reference_ids(chat, reference)
    try:
        got = build_prompt(chat, None, GenerationParams(max_input_tokens=2**16), ours)
    except PermanentError:
        return "refused" if wanted is None else "different"
    if wanted is None:
        return "mended"
    if got.token_ids == wanted:
        return "equal"
    restored = shown(chat, got.text) > shown(chat, reference.decode(wanted))
    return "restored" if restored else "different"


def syntax_class(ours: ChatTokenizer) -> str:
    try:
        syntax = tool_syntax(Chat([ASK], TOOLS), None, ours)
    except PermanentError:
        return "refused"
    if syntax is AS_TEXT:
        return "described in the system message"
    return "tagged parameters" if syntax.parameter else "a JSON object"


def main(folder: Path, *, verbose: bool) -> int:
    vocabulary = (real_model.download(real_model.TOKENIZER) / "tokenizer.json").read_text()
    sources = {path.read_text(): path.name for path in sorted(folder.rglob("*.jinja"))}
    prompts, worst, syntaxes = Counter[str](), Counter[str](), Counter[str]()
    for source, name in sources.items():
        ours, reference = tokenizers(vocabulary, source)
        outcomes = {title: outcome(chat, ours, reference) for title, chat in CHATS.items()}
        prompts.update(outcomes.values())
        worst.update(set(outcomes.values()))
        syntaxes[syntax_class(ours)] += 1
        for title, result in outcomes.items():
            if result == "different" or (verbose and result != "equal"):
                print(f"{result}: {name}, {title}")
    print(f"{len(sources)} templates, {len(CHATS)} chats each\n")
    print(f"{'':10}{'prompts':>8}{'in templates':>14}")
    for result, meaning in OUTCOMES.items():
        print(f"{result:10}{prompts[result]:8}{worst[result]:14}  {meaning}")
    print("\nTool calls:", "; ".join(f"{kind} {count}" for kind, count in syntaxes.most_common()))
    return int(prompts["different"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--verbose", action="store_true", help="list every prompt that is not equal"
    )
    sys.exit(main(**vars(parser.parse_args())))

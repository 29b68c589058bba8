"""Turns a formatter into a chat template that writes the same prompts."""

import json
import string

from modelyard.inference.chat_template import ChatTemplate
from modelyard.inference.messages import Chat
from modelyard.inference.prompts import whole_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter

# As in `formatter_writer`: the opening system messages are the memory, and any other is folded,
# with the user's messages beside it, into one turn.
_TEMPLATE = string.Template(r"""
{%- set bot_name = bot_name | default($bot_name) -%}
{%- set user_name = user_name | default($user_name) -%}
{%- set prompt = prompt | default("") -%}
{%- set ns = namespace(opening=$has_memory, memory=[], run=[], folds=false, text="") -%}
{%- for said in messages -%}
  {%- if tools or said.role == "tool" or said.tool_calls -%}
    {{- raise_exception("This model's prompt format has no place for tools.") -}}
  {%- endif -%}
  {%- set message = said.content or "" -%}
  {%- set is_system = said.role in ["system", "developer"] -%}
  {%- set ns.opening = ns.opening and is_system -%}
  {%- if ns.opening -%}
    {%- set ns.memory = ns.memory + [message] -%}
  {%- elif said.role == "assistant" -%}
    {%- set ns.text = ns.text ~ $bot_template -%}
  {%- else -%}
    {%- set ns.run = ns.run + [message] -%}
    {%- set ns.folds = ns.folds or is_system -%}
    {%- if loop.last or loop.nextitem.role == "assistant" -%}
      {%- for message in ([ns.run | select | join("\n\n")] if ns.folds else ns.run) -%}
        {%- set ns.text = ns.text ~ $user_template -%}
      {%- endfor -%}
      {%- set ns.run = [] -%}
      {%- set ns.folds = false -%}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
{%- set memory = ns.memory | select | join("\n\n") -%}
{%- set ns.text = $memory_template ~ $prompt_template ~ ns.text -%}
{%- if add_generation_prompt -%}
  {%- set ns.text = ns.text ~ $response_template -%}
{%- endif -%}
""")
_WITH_BOS = string.Template("""
{%- for _ in range(ns.text.count($bos)) if ns.text.lstrip().startswith($bos) -%}
  {%- set ns.text = ns.text.partition($bos)[2] -%}
{%- endfor -%}
{{- $opening -}}
""")
_ROLES = ("system", "user", "assistant", "user")
_PROBE = Chat([{"role": role, "content": f"Words of the {role}."} for role in _ROLES])


def chat_template(formatter: Formatter, tokenizer: ChatTokenizer) -> tuple[str, bool]:
    """The template, and whether it gives a probe the same tokens as the formatter. Blocks."""
    wanted = whole_prompt(_PROBE, formatter, tokenizer).token_ids
    bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
    # SentencePiece puts a space before a text's first word, but not always after a BOS.
    sources = [_source(formatter, bos, gap) for gap in ("", " ")]
    for source in sources:
        text = ChatTemplate(source, {}).attempt(_PROBE) or ""
        if tokenizer.encode_raw(text, add_special_tokens=False) == wanted:
            return source, True
    return sources[0], False


def _source(formatter: Formatter, bos: str, gap: str) -> str:
    templates = formatter.model_dump(exclude={"truncate_by_message"})
    source = _TEMPLATE.substitute(
        {name: _expression(template) for name, template in templates.items()},
        bot_name=_literal(Conversation().bot_name),
        user_name=_literal(Conversation().user_name),
        has_memory=json.dumps("{memory}" in formatter.memory_template),
    ).lstrip()
    if bos:
        source += _WITH_BOS.substitute(bos=_literal(bos), opening=_literal(bos + gap)).lstrip()
    return source + "{{- ns.text -}}\n"


def _expression(template: str) -> str:
    """A formatter's placeholders have the names of the template's variables."""
    parts: list[str] = []
    for text, name, _, _ in string.Formatter().parse(template):
        parts += filter(None, [text and _literal(text), name])
    return " ~ ".join(parts) or '""'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

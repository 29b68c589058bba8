"""Holds a sample to a JSON Schema, a regex, a choice or a grammar, with llguidance."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import llguidance
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from modelyard.inference.grammar_trial import danger_in
from modelyard.services.predictor.protocol import RequestError, StructuredOutputs
from modelyard.services.predictor.text import Vocabulary


@dataclass(frozen=True)
class Grammar:
    """How far one sample has come in its grammar. `field` is the request's field that gave it."""

    matcher: LLMatcher
    eos_id: int
    field: str

    def copy(self) -> Self:
        return type(self)(self.matcher.deep_copy(), self.eos_id, self.field)

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def allowed(self, ends: Collection[int] = ()) -> Tensor:
        """Whether each token may come next. Where the text may end, any of `ends` may."""
        mask = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        self._check()
        may_end = bool(mask[self.eos_id])
        mask[self.eos_id] = False
        if may_end:
            mask[[end for end in ends if end < len(mask)]] = True
        return mask

    def add(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if error := self.matcher.get_error().removesuffix("<non-verbose/>").strip():
            cause = "No text can satisfy it" if error == "NoExtensionBias" else error[:500]
            raise _refusal(self.field, cause)


class GrammarCompiler:
    """Make it before serving starts: llguidance holds the interpreter while it reads the tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens: LLTokenizer | None = None
        ends = [id_ for id_ in vocabulary.eos_ids if id_ < vocabulary.size]
        try:
            eos_id = min(ends or vocabulary.special_ids, default=None)
            self._tokens = LLTokenizer(vocabulary.to_json(), vocabulary.size, eos_id)
        except ValueError as error:  # the model still serves plain requests
            self._problem = f"llguidance cannot read this model's tokenizer: {error}"

    def compile(self, wanted: StructuredOutputs, field: str) -> Grammar:
        """Blocks, but lets other threads run."""
        if self._tokens is None:
            raise _refusal(field, self._problem)
        try:
            source = _source(wanted)
        except ValueError as error:
            raise _refusal(field, str(error)) from error
        if danger := danger_in(source):
            raise _refusal(field, danger)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=limits)
        grammar = Grammar(matcher, self._tokens.eos_token, field)
        grammar.allowed()  # some faults show only in the first mask
        return grammar


def _source(wanted: StructuredOutputs) -> str:
    if wanted.regex is not None:
        return llguidance.grammar_from("regex", wanted.regex)
    if wanted.choice:
        return llguidance.grammar_from("choice", json.dumps(wanted.choice))
    if wanted.grammar:
        return llguidance.grammar_from("grammar", wanted.grammar)
    # Models expect a space after a comma or a colon. Given more room, a small one never stops.
    space = "" if wanted.disable_any_whitespace else " ?"
    return LLMatcher.grammar_from_json_schema(
        {"type": "object"} if wanted.json_schema is None else wanted.json_schema,
        defaults={
            "whitespace_flexible": False,
            "item_separator": f",{space}",
            "key_separator": f":{space}",
        },
    )


def _refusal(field: str, cause: str) -> RequestError:
    return RequestError(400, f"{field}: It cannot be enforced. {cause}.", field)

"""The tokens to calibrate on: the user's data, and openings for the model to go on from."""

import itertools
import json
import random
from collections.abc import Iterator
from importlib import resources
from typing import TypeVar

from modelyard.errors import PermanentError
from modelyard.inference.messages import Chat
from modelyard.inference.prompts import whole_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.services.quantizer.calibrating import Calibration

T = TypeVar("T")

_LONGEST_PIECE = 1024  # tokens of one text or conversation, unless the others are too few
_CHARACTERS_A_TOKEN = 32  # which no real text averages


class Corpus:
    """Its methods block."""

    def __init__(self, files: dict[str, bytes], calibration: Calibration) -> None:
        self._tokenizer, self._calibration = ChatTokenizer(files), calibration
        self._random = random.Random(calibration.seed)
        self._chats = self._tokenizer.chat_template is not None
        self.bos_id = self._tokenizer.bos_id
        self.ends = set(self._tokenizer.eos_ids)
        self.notes: list[str] = []

    def given(self, wanted: int) -> list[int]:
        """At most so many tokens of the user's data, drawn from all over it."""
        pieces: list[str | Chat] = [*self._calibration.texts]
        pieces += [Chat(chat.messages, chat.tools) for chat in self._calibration.conversations]
        if not pieces:
            return []
        self._random.shuffle(pieces)
        encoded, heads = [], 0
        for piece in pieces:
            if heads >= wanted:
                break
            encoded.append(self._encode(piece, wanted))
            heads += min(len(encoded[-1]), _LONGEST_PIECE)
        tokens = [token for each in encoded for token in each[:_LONGEST_PIECE]]
        tokens += [token for each in encoded for token in each[_LONGEST_PIECE:]]
        if len(tokens) < wanted:
            self.notes.append(
                f"The calibration data gave {len(tokens):,} of the {wanted:,} tokens that this "
                "model needs, so the model wrote the rest."
            )
        else:
            self.notes.append(
                f"Calibrated on {wanted:,} tokens, drawn from {len(encoded):,} of the calibration "
                f"data's {len(pieces):,} rows."
            )
        return tokens[:wanted]

    def openings(self) -> Iterator[list[int]]:
        """Without end, the kinds in turn: requests through the chat template, and bare starts."""
        known = json.loads(resources.files(__package__).joinpath("openings.json").read_bytes())
        kinds = [self._shuffled(kind) for kind in known["kinds"].values()]
        systems = self._shuffled(known["systems"])
        for kind in itertools.cycle(kinds):
            opening = next(kind)
            if "start" in opening:
                yield self._encode(opening["start"])
            else:
                yield self._ask(next(systems), opening["ask"])

    def _ask(self, system: str | None, request: str) -> list[int]:
        if self._chats:
            said = [("system", system), ("user", request)]
            chat = Chat([{"role": role, "content": text} for role, text in said if text])
            try:
                self.ends.update(self._tokenizer.turn_ends())
                return whole_prompt(chat, None, self._tokenizer).token_ids
            except PermanentError:
                self._chats = False
                self.notes.append(
                    "The chat template fails, so the model wrote its text without it."
                )
        return self._encode(f"User: {request}\nAssistant:")

    def _encode(self, piece: str | Chat, most: int = _LONGEST_PIECE) -> list[int]:
        tokenizer = self._tokenizer
        if isinstance(piece, str):
            start = [] if self.bos_id is None else [self.bos_id]
            return start + tokenizer.encode(piece[: most * _CHARACTERS_A_TOKEN])
        try:
            return whole_prompt(piece, None, tokenizer, asks=False).token_ids
        except PermanentError as error:
            raise PermanentError(
                "bad_calibration_data",
                f"A conversation of the calibration data cannot be used. {error.message}",
            ) from error

    def _shuffled(self, choices: list[T]) -> Iterator[T]:
        return itertools.cycle(self._random.sample(choices, len(choices)))

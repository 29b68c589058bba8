"""A model's own chat template, given the messages in the shape that it accepts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from modelyard.errors import PermanentError
from modelyard.inference import sandbox


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


class ChatTemplate:
    """Nothing is run before the first `render`: a model with a formatter needs no sound one."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(self, system: str, turns: Sequence[Turn]) -> str:
        """The prompt that asks for the assistant's next turn. Blocks."""
        takes_system, takes_any_order = self._abilities
        turns = list(turns) or [Turn("user", "")]
        if system and not takes_system:
            if turns[0].role == "user":
                system = _join(system, turns.pop(0).content)
            turns.insert(0, Turn("user", system))
        if not takes_any_order:
            turns = _alternating(turns)
        if system and takes_system:
            turns.insert(0, Turn("system", system))
        return self._render(turns)

    @cached_property
    def _abilities(self) -> tuple[bool, bool]:
        """Found by trial, since a template may drop a message as well as refuse it."""
        system, bot = Turn("system", "probe-system"), Turn("assistant", "probe-bot")
        user, user_again = Turn("user", "probe-user"), Turn("user", "probe-again")
        if user.content not in self._render([user]):
            raise sandbox.broken_template("leaves the user's message out of the prompt")
        return self._shows([system, user]), self._shows([bot, user, user_again])

    def _shows(self, turns: list[Turn]) -> bool:
        try:
            text = self._render(turns)
        except PermanentError:
            return False
        return all(turn.content in text for turn in turns)

    def _render(self, turns: list[Turn]) -> str:
        return sandbox.render(
            self.source,
            {
                **self._special_tokens,
                "messages": [turn._asdict() for turn in turns],
                "add_generation_prompt": True,
                "tools": None,
                "documents": None,
            },
        )


def _alternating(turns: list[Turn]) -> list[Turn]:
    """The user first and last, and never the same side twice in a row."""
    merged = [Turn("user", "")]
    for turn in [*turns, Turn("user", "")]:
        if turn.role == merged[-1].role:
            merged[-1] = Turn(turn.role, _join(merged[-1].content, turn.content))
        else:
            merged.append(turn)
    return merged


def _join(first: str, second: str) -> str:
    return "\n\n".join(filter(None, (first, second)))

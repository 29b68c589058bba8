"""What can be seen of one request to a model, for whoever keeps count."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

# Within a JSON string quotes are escaped, so no text can match.
_USAGE = re.compile(rb'"(prompt|completion)_tokens": ?(\d{1,12})')


class _Usage(Protocol):
    @property
    def prompt_tokens(self) -> int: ...

    @property
    def completion_tokens(self) -> int: ...


@dataclass
class Reading:
    status: int = HTTPStatus.OK
    first_token_at: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def first_token(self) -> None:
        self.first_token_at = self.first_token_at or time.monotonic()

    def used(self, usage: _Usage | None) -> None:
        if usage:
            self.prompt_tokens = usage.prompt_tokens
            self.completion_tokens = usage.completion_tokens

    def answered(self, status: int) -> None:
        self.status = status

    def passed(self, lines: bytes) -> None:
        """Whole lines of an answer that is passed on unparsed."""
        if lines.startswith(b"data:"):
            self.first_token()
        counts = dict(_USAGE.findall(lines))
        self.prompt_tokens = int(counts.get(b"prompt", self.prompt_tokens))
        self.completion_tokens = int(counts.get(b"completion", self.completion_tokens))


Meter = Callable[[], AbstractContextManager[Reading]]
"""Is entered for the length of one request, and sees the error that ends it."""


def unmetered() -> AbstractContextManager[Reading]:
    return nullcontext(Reading())

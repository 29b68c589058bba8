"""What a check of the machine or a server has found."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Literal

from modelyard.errors import ModelyardError

_PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Finding:
    check: str
    result: Literal["ok", "warning", "failed"]
    message: str
    """Unless all is well, it names the thing, the cause and the cure."""


async def finding(check: str, trial: Awaitable[object], fine: str) -> Finding:
    """Whether `trial` goes through. Its error is the one that a stage would meet."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            await trial
    except ModelyardError as error:
        return Finding(check, "failed", error.message)
    except TimeoutError:
        return Finding(check, "failed", f"No answer in {_PATIENCE_SECONDS} s. Check the network.")
    return Finding(check, "ok", fine)

"""What a reader must know of the records up to one revision, so that it can read on from there.

It is derived from the records, and stays true of its revision whatever is written later. So no
writer of a record has to know of it, and of two checkpoints either will do.
"""

from collections.abc import Mapping
from heapq import nlargest
from typing import Literal

from pydantic import BaseModel

CHECKPOINT_KEY = "records-1"  # with the format's version, so that each release keeps its own
NEWEST_KEPT = 1000


class Checkpoint(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    revision: int = 0
    live: tuple[str, ...] = ()
    """The ids that were deployed, had a stage or an event to go, or could not be read."""
    newest: dict[str, float] = {}
    """When each of the latest submissions was made."""


def newest_of(times: Mapping[str, float], most: int) -> dict[str, float]:
    return dict(nlargest(most, times.items(), key=lambda item: (item[1], item[0])))

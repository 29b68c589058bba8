"""How far a running stage is."""

from operator import not_

from pydantic import BaseModel, Field

_MOST_SECONDS_SHOWN = 90


class Progress(BaseModel, frozen=True):
    stage: str
    done: int
    total: int
    unit: str
    doing: str | None = Field(default=None, exclude_if=not_)
    """The part of the stage that is counted, if it has several."""
    seconds_left: int | None = Field(default=None, exclude_if=lambda left: left is None)
    """Of that part, at its pace so far."""

    def describe(self) -> str:
        parts = [self.doing, f"{self.done} of {self.total} {self.unit}"]
        if self.unit == "bytes":
            parts[1] = f"{self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"
        if left := self.seconds_left:
            time = f"{left} s" if left < _MOST_SECONDS_SHOWN else f"{left / 60:,.0f} min"
            parts.append(f"about {time} left")
        return ", ".join(filter(None, parts))

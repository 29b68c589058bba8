"""An inference service: its identity, and what a record says of it."""

import hashlib
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, ConfigDict, Field
from pydantic.dataclasses import dataclass

from modelyard.schemas.ids import service_name
from modelyard.schemas.sharing import Shape

if TYPE_CHECKING:
    from modelyard.schemas.record import Record


@dataclass(frozen=True, config=ConfigDict(validate_by_name=True, serialize_by_alias=True))
class ServiceId:
    """One life of a service. A later one of the same key and kind takes over its name."""

    key: Annotated[str, Field(alias="submission_id")]
    """A shape's key if it is shared, else the id of the submission that it was made for."""
    generation: int
    profiler_run: int | None = None
    """None for a live service."""

    @classmethod
    def of(cls, record: "Record", *, profiler: bool = False) -> "ServiceId":
        if profiler:
            return cls(record.submission_id, record.generation, record.ledger.profiler_run)
        return record.ledger.service or cls(record.submission_id, record.generation)

    @property
    def submission_id(self) -> str:
        return self.key

    @property
    def is_profiler(self) -> bool:
        return self.profiler_run is not None

    @property
    def shape(self) -> Shape | None:
        """None unless it is shared."""
        return Shape.of_key(self.key)

    @property
    def place(self) -> str:
        """What all its lives have in common."""
        return f"{self.key}.profiler" if self.is_profiler else self.key

    def name(self, max_length: int = 63) -> str:
        if self.shape:  # no submission's service has such an ending
            return f"shared-{hashlib.sha256(self.key.encode()).hexdigest()[:12]}s"
        suffix = "-profiler" if self.is_profiler else ""
        return service_name(self.key, suffix=suffix, max_length=max_length)

    def is_later_than(self, other: "ServiceId") -> bool:
        mine, theirs = ((each.generation, each.profiler_run or 0) for each in (self, other))
        return mine > theirs


class ServiceFacts(BaseModel, frozen=True):
    name: str
    engine: str
    """`predictor` or `vllm`."""
    device: str
    """`cpu`, or a GPU as in `cuda:0`. On a cluster, a pod that has GPUs is `cuda`."""
    shared_with: tuple[str, ...] = ()
    """The other submissions that use it, up to the hundred that came first."""
    asleep: bool = False
    """It holds no memory, and the next request wakes it."""
    context: int | None = None
    """The tokens that it takes, prompt plus reply. None if release 0.1.0 started it."""

    def describe(self) -> str:
        return f"{engine_label(self.engine)} on {self.device}"


def engine_label(engine: str) -> str:
    return {"predictor": "the predictor", "vllm": "vLLM"}.get(engine, engine)

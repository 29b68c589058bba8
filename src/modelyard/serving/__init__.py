"""What runs inference services. Each one speaks `/v1/completions` as vLLM does."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol, Self

from modelyard.errors import BusyError
from modelyard.schemas.artifact import ModelFacts
from modelyard.schemas.events import Artifact
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceFacts, ServiceId


@dataclass(frozen=True)
class ServiceSpec:
    """An inference service to start. It serves the model under its key."""

    id: ServiceId
    artifact: Artifact
    model: ModelFacts
    max_model_len: int

    @classmethod
    def of(cls, record: Record, *, profiler: bool = False) -> Self:
        assert record.artifact is not None, "only a quantized model is deployed"
        assert record.model is not None
        tokens = record.max_input_tokens + record.max_output_tokens
        return cls(ServiceId.of(record, profiler=profiler), record.artifact, record.model, tokens)


@dataclass(frozen=True)
class Ready:
    endpoint: str
    gpu_counts: dict[str, int] | None
    service: ServiceFacts | None = None


@dataclass(frozen=True)
class ListedService:
    """An inference service that exists."""

    id: ServiceId
    alive: bool
    """False if it has died and will not come back by itself."""


@dataclass(frozen=True)
class Delay:
    """Why a service is not ready. It may yet pass, and is the cause of the failure if not."""

    code: str
    message: str


Report = Callable[[Delay | None], Awaitable[None]]


class NameInUseError(BusyError):
    """An earlier service has the name, and it is the deleter's to remove."""

    def __init__(self, name: str) -> None:
        super().__init__("replacing", f"The earlier service {name} has to be gone first.")


class NoRoomError(BusyError):
    """The service cannot start until something else has ended."""

    def __init__(self, message: str) -> None:
        super().__init__("no_memory", message)


class Serving(Protocol):
    """A serving back end. It sees and touches only its own installation's services."""

    async def apply(self, spec: ServiceSpec) -> None:
        """Start the service unless it runs. It never replaces a later one.

        An earlier one is replaced, or else NameInUseError is raised until it is gone.
        NoRoomError is raised until its device has room.
        """

    async def wait_ready(self, spec: ServiceSpec, report: Report | None = None) -> Ready:
        """Wait until the service answers, or raise the true reason why it will not.

        `report` hears, at each look, what holds the service up.
        """

    async def log(self, service: ServiceId) -> str:
        """The end of what the service has written, or nothing if that cannot be had."""

    async def services(self) -> list[ListedService]: ...

    async def delete(self, service: ServiceId) -> None:
        """Remove the service, unless a later one has its name. Returns once it is seen gone."""

    async def installations(self) -> set[str]:
        """Every installation that has services in the same place. None of them is touched."""

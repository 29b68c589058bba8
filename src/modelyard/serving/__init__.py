"""What runs inference services. Each one speaks `/v1/completions` as vLLM does."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Protocol, Self

from modelyard.errors import BusyError
from modelyard.schemas.artifact import ModelFacts
from modelyard.schemas.events import Artifact
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceFacts, ServiceId


@dataclass(frozen=True)
class ServiceSpec:
    """An inference service to start."""

    id: ServiceId
    artifact: Artifact
    model: ModelFacts
    max_model_len: int
    """The context that it must have. Only this counts towards the room that it waits for."""
    adapter_rank: int = 0
    """The highest rank of an adapter that can be attached. With 0, none can."""
    twin_of: ServiceId | None = None
    """The live service that a profiling replica stands for."""
    wanted_context: int = 0
    """The longer context that it gets as far as memory allows."""

    @classmethod
    def of(cls, record: Record, *, profiler: bool = False, max_context: int = 0) -> Self:
        assert record.model is not None
        live = ServiceId.of(record)
        shape = live.shape or record.needs
        wanted = min(max_context, record.model.context_length or max_context)
        if profiler and record.service:
            wanted = record.service.context or 0
        return cls(
            ServiceId.of(record, profiler=profiler),
            record.weights,
            record.model,
            shape.context,
            0 if profiler and not record.attached else shape.adapter_rank,
            live if profiler else None,
            wanted,
        )

    @property
    def served_name(self) -> str:
        """The name of the artifact's own weights. A bare base never has a submission's id."""
        return f"{self.id.key}.base" if self.adapter_rank and not self.id.shape else self.id.key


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
    """False if it has died and will not come back by itself, or is asleep."""
    asleep: bool = False
    devices: float = 1.0
    """How many it holds. Services on the same device divide it by their memory."""


@dataclass(frozen=True)
class Delay:
    """Why a service is not ready. It may yet pass, and is the cause of the failure if not."""

    code: str
    message: str
    wants_room: bool = False
    """It would pass if another service gave up its memory."""


Report = Callable[[Delay | None], Awaitable[None]]


class NameInUseError(BusyError):
    """An earlier service has the name, and it is the deleter's to remove."""

    def __init__(self, name: str) -> None:
        super().__init__("replacing", f"The earlier service {name} has to be gone first.")


class NoRoomError(BusyError):
    """The service cannot start until something else has ended.

    `in_the_way` are the services whose sleep could help. None is any.
    """

    def __init__(self, message: str, in_the_way: Collection[ServiceId] | None = None) -> None:
        super().__init__("no_memory", message)
        self.in_the_way = in_the_way


class Serving(Protocol):
    """A serving back end. It sees and touches only its own installation's services."""

    async def apply(self, spec: ServiceSpec) -> None:
        """Start or wake the service unless it runs. It never replaces a later one.

        An earlier one is replaced, or else NameInUseError is raised until it is gone.
        NoRoomError is raised until its device has room.
        """

    async def wait_ready(self, spec: ServiceSpec, report: Report | None = None) -> Ready:
        """Wait until the service answers, or raise the true reason why it will not.

        `report` hears, at each look, what holds the service up.
        """

    async def attach(self, service: ServiceId, endpoint: str, adapter: Artifact) -> None:
        """Have the ready service at `endpoint` answer with the adapter, under the adapter's key.

        That holds on every replica, and after a restart or a sleep. A second call is quick.
        """

    async def detach(self, key: str) -> None:
        """Leave nothing of the artifact with any service, if it is an adapter."""

    async def sleep(self, service: ServiceId) -> None:
        """Have the service give up its memory, and stay listed. Returns once it is seen to."""

    async def log(self, service: ServiceId) -> str:
        """The end of what the service has written, or nothing if that cannot be had."""

    async def services(self) -> list[ListedService]: ...

    async def tend(self) -> None:
        """Bring what runs into line with the settings, where that restarts nothing."""

    async def delete(self, service: ServiceId) -> None:
        """Remove the service, unless a later one has its name. Returns once it is seen gone."""

    async def installations(self) -> set[str]:
        """Every installation that has services in the same place. None of them is touched."""

"""What runs a service's pods. The back ends differ in this alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from modelyard.errors import BlockedError, ModelyardError
from modelyard.serving import Delay, ServiceSpec
from modelyard.serving.kubernetes.api import Kubernetes, Listing, Object, Resource
from modelyard.serving.kubernetes.diagnosis import is_terminating
from modelyard.serving.kubernetes.naming import installation_of
from modelyard.settings import Settings
from modelyard.stores import Access


@dataclass(frozen=True)
class Workload(ABC):
    """A Deployment or an InferenceService, as it was seen in a listing."""

    resource: ClassVar[Resource]
    parts: ClassVar[tuple[Resource, ...]] = ()
    """What else is made under its name."""
    rights: ClassVar[dict[Access, tuple[str, ...]]]
    pod_label: ClassVar[str]
    """The label of its pods that has its name."""
    stop: ClassVar[Object]
    resume: ClassVar[Object | None] = None
    """Patches. The second is sent once the stop is carried out, if an apply does not undo that."""
    stop_cure: ClassVar[str] = "Check its pods' nodes."

    thing: Object
    seen: Listing

    @classmethod
    async def find(cls, api: Kubernetes, **selector: str) -> list[Self]:
        seen = await api.find(cls.resource, **selector)
        return [cls(thing, seen) for thing in seen.items]

    @classmethod
    @abstractmethod
    async def may_be_left(cls, api: Kubernetes) -> bool:
        """Whether the other back end must see these, although it has no right to."""

    @staticmethod
    @abstractmethod
    def render(spec: ServiceSpec, settings: Settings, installation: str) -> Object: ...

    @classmethod
    async def apply(cls, api: Kubernetes, manifest: Object, *, force: bool) -> None:
        await api.apply(cls.resource, manifest, manager=manager_of(manifest), force=force)

    @property
    def name(self) -> str:
        return str(self.thing["metadata"]["name"])

    @property
    def is_terminating(self) -> bool:
        return is_terminating(self.thing)

    @property
    @abstractmethod
    def is_stopped(self) -> bool:
        """Whether it has been told to stop."""

    @property
    @abstractmethod
    def says_ready(self) -> bool:
        """By its status alone, which may be from before its last change."""

    @property
    @abstractmethod
    def is_alive(self) -> bool: ...

    @property
    @abstractmethod
    def endpoint(self) -> str | None:
        """Its address inside the cluster, if it is ready."""

    @property
    @abstractmethod
    def failure(self) -> ModelyardError | None:
        """Why waiting for it is of no use."""

    @abstractmethod
    def delay(self, pods: list[Object]) -> Delay | None:
        """What keeps it from being ready. None while it simply loads."""


def manager_of(manifest: Object) -> str:
    return f"modelyard-{installation_of(manifest)}"


def name_taken(resource: Resource, thing: Object) -> BlockedError:
    owner, metadata = installation_of(thing), thing["metadata"]
    cure = f"If that one is no more, run `modelyard adopt {owner}`." if owner else "Delete it."
    whose = f"the installation {owner}" if owner else "someone else"
    return BlockedError(
        "name_taken",
        f"The {resource.kind} {metadata['name']} in the namespace {metadata['namespace']} "
        f"belongs to {whose}. {cure} Or resubmit under another id.",
    )


def reference_to(resource: Resource, thing: Object) -> Object:
    """For `ownerReferences`."""
    version, metadata = f"{resource.group}/{resource.version}".lstrip("/"), thing["metadata"]
    return {"apiVersion": version, "kind": resource.kind} | {
        k: metadata[k] for k in ("name", "uid")
    }

"""Applies, awaits, lists and deletes one installation's InferenceServices."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection

from modelyard.errors import BlockedError, ModelyardError, TemporaryError
from modelyard.schemas.events import Artifact
from modelyard.schemas.service import ServiceFacts, ServiceId
from modelyard.serving import (
    Delay,
    ListedService,
    NameInUseError,
    Ready,
    Report,
    ServiceSpec,
    adapters,
)
from modelyard.serving.kubernetes import status
from modelyard.serving.kubernetes.api import POD_LOGS, PODS, SERVICES, Kubernetes, Listing, Object
from modelyard.serving.kubernetes.naming import (
    INSTALLATION,
    id_of,
    installation_of,
    name_length,
    name_of,
)
from modelyard.serving.kubernetes.template import (
    CONTAINER,
    context_of,
    devices_of,
    gpu_counts,
    render,
)
from modelyard.settings import Settings
from modelyard.stores import Access
from modelyard.system.findings import Finding, finding

_LOOK_SECONDS = 5  # a pod that cannot start changes nothing on its InferenceService
_WATCHING = ("list inferenceservices", "watch inferenceservices", "list pods")
RIGHTS: dict[Access, tuple[str, ...]] = {
    "read": ("list inferenceservices",),
    "write": (*_WATCHING, "create inferenceservices", "patch inferenceservices", "get pods/log"),
    "delete": (*_WATCHING, "delete inferenceservices", "watch pods"),
}
"""The chart's Roles grant exactly these."""


def open_kubernetes(settings: Settings) -> contextlib.aclosing[Kubernetes]:
    return contextlib.aclosing(Kubernetes(settings))


@contextlib.asynccontextmanager
async def open_serving(settings: Settings, installation: str) -> AsyncIterator["KServeServing"]:
    async with open_kubernetes(settings) as api:
        yield KServeServing(api, settings, installation)


async def check_rights(uses: Collection[Access], settings: Settings) -> list[Finding]:
    async with open_kubernetes(settings) as api:

        async def reach() -> None:
            name_length(api.namespace)
            await api.require_crd()

        reached = await finding("cluster", reach(), f"The cluster knows {SERVICES}.")
        resources = {resource.plural: resource for resource in (SERVICES, PODS, POD_LOGS)}
        granted = f"Granted in the namespace {api.namespace}."
        trials = (
            finding(f"right: {verb} {plural}", api.require(verb, resources[plural]), granted)
            for verb, plural in map(str.split, sorted({r for use in uses for r in RIGHTS[use]}))
        )
        # Without a connection each would only repeat what is said already.
        return [
            reached,
            *(f for f in await asyncio.gather(*trials) if f.message != reached.message),
        ]


def check_devices(settings: Settings) -> Finding:
    each = f"{settings.gpu_resource} of {settings.gpu_memory / 1e9:,.0f} GB each"
    said = f"Models are served by vLLM in pods, sized for {each}. The nodes were not looked at."
    if settings.serving_capability is None:
        said += " The default scheme is w8a8, which Blackwell cannot run: set compute_capability."
    return Finding("gpu", "ok", said)


class KServeServing:
    def __init__(self, api: Kubernetes, settings: Settings, installation: str) -> None:
        self._api = api
        self._settings = settings
        self._installation = installation

    async def apply(self, spec: ServiceSpec) -> None:
        manifest = render(spec, self._settings, self._installation)
        existing = (await self._named(spec.id)).items
        for service in existing:
            found = self._own_id(service)
            if found is None:
                raise self._foreign(service)
            if found.is_later_than(spec.id):
                return
            # Applying over it would succeed, and its old status would pass for the new one's.
            if found != spec.id or status.is_terminating(service):
                raise NameInUseError(manifest["metadata"]["name"])
            if status.endpoint(service):
                return  # changed settings would replace its pods under its other users
        # Unforced, so that a stranger who took the name just now gives a conflict.
        manager = f"modelyard-{self._installation}"
        await self._api.apply(SERVICES, manifest, manager=manager, force=bool(existing))
        # Only once it is seen stopped, or the status from before its sleep would pass for new.
        while existing and (stopped := await self._until_stopped(spec.id)):
            await self._api.annotate(SERVICES, stopped, status.STOP, None)

    async def wait_ready(self, spec: ServiceSpec, report: Report | None = None) -> Ready:
        first_seen: dict[tuple[str, str], int] = {}  # a restored service's pod has a past
        while True:
            try:
                seen, pods = await self._named(spec.id), await self._pods(spec.id)
            except TemporaryError as error:  # the pod goes on loading while the API is away
                await _tell(report, Delay(error.code, error.message))
                await asyncio.sleep(1)
                continue
            service = self._starting(spec.id, seen)
            if endpoint := status.endpoint(service):
                gpus, name = gpu_counts(spec, self._settings), service["metadata"]["name"]
                device, context = "cuda" if gpus else "cpu", context_of(service)
                facts = ServiceFacts(name=name, engine="vllm", device=device, context=context)
                return Ready(endpoint, gpus, facts)
            if invalid := status.invalid_spec(service):
                raise invalid
            current = [
                p for p in pods.items if id_of(p) == spec.id and not status.is_terminating(p)
            ]
            delay = status.delay(service, current)
            for crash in status.crashes(current):
                failure = crash.error(await self._log(crash))
                # One crash may be bad luck, and the kubelet tries again by itself.
                if crash.count > first_seen.setdefault((crash.pod, crash.container), crash.count):
                    raise failure
                delay = Delay(failure.code, failure.message)
            await _tell(report, delay)
            await self._api.until_changed(seen, _LOOK_SECONDS)

    async def attach(self, service: ServiceId, endpoint: str, adapter: Artifact) -> None:
        """Each pod's loader fetches an adapter by itself, so this only proves that one can."""
        if (words := await adapters.refusal_of(endpoint, adapter.key)) is not None:
            raise adapters.refused(adapter.key, words, await self.log(service))

    async def detach(self, key: str) -> None:
        """Each pod's loader drops an adapter by itself, once that is gone from the store."""

    async def sleep(self, service: ServiceId) -> None:
        while (found := self._up_to(service, await self._named(service))) is not None:
            if status.is_stopped(found):
                await self._until_stopped(service)
                return
            await self._api.annotate(SERVICES, found, status.STOP, "true")

    async def log(self, service: ServiceId) -> str:
        with contextlib.suppress(ModelyardError):
            pods = [pod for pod in (await self._pods(service)).items if id_of(pod) == service]
            if crash := next(status.crashes(pods), None):
                return await self._log(crash)
            if pods:
                return await self._api.log(pods[0]["metadata"]["name"], CONTAINER, previous=False)
        return ""

    async def services(self) -> list[ListedService]:
        seen = await self._api.find(SERVICES, labelSelector=f"{INSTALLATION}={self._installation}")
        ids = ((self._own_id(service), service) for service in seen.items)
        return [self._listed(found, service) for found, service in ids if found]

    async def delete(self, service: ServiceId) -> None:
        def doomed(found: ServiceId | None) -> bool:
            return found is not None and not found.is_later_than(service)

        while (seen := await self._named(service)).items and doomed(self._own_id(seen.items[0])):
            metadata = seen.items[0]["metadata"]
            if not status.is_terminating(seen.items[0]):
                await self._api.delete(SERVICES, seen.items[0])
            elif status.seconds_since(metadata["deletionTimestamp"]) > self._settings.stuck_seconds:
                raise self._stuck("InferenceService", seen.items[0])
            await self._api.until_changed(seen, 1)

        # It is the pods that hold the GPUs, and they outlive their InferenceService.
        began = time.monotonic()
        while True:
            seen = await self._pods(service)
            left = [pod for pod in seen.items if doomed(id_of(pod))]
            if not left:
                return
            if time.monotonic() - began > self._settings.stuck_seconds:
                raise self._stuck("pod", left[0])
            await self._api.until_changed(seen, 1)

    async def installations(self) -> set[str]:
        seen = await self._api.find(SERVICES, labelSelector=INSTALLATION)
        return {owner for service in seen.items if (owner := installation_of(service))}

    def _listed(self, found: ServiceId, service: Object) -> ListedService:
        held = devices_of(service, self._settings.gpu_resource) if status.endpoint(service) else 0
        return ListedService(found, status.is_alive(service), status.is_stopped(service), held)

    def _up_to(self, service: ServiceId, seen: Listing) -> Object | None:
        """What has the name, unless it is another's, a later one, or on its way out."""
        for each in seen.items:
            found = self._own_id(each)
            if found and not found.is_later_than(service) and not status.is_terminating(each):
                return each
        return None

    async def _until_stopped(self, service: ServiceId) -> Object | None:
        """Wait until KServe has carried out a stop. None if no stop is asked for, or no longer."""
        began = time.monotonic()
        while True:
            seen = await self._named(service)
            if (found := self._up_to(service, seen)) is None or not status.is_stopped(found):
                return None
            if not (await self._pods(service)).items and not status.says_ready(found):
                return found
            if time.monotonic() - began > self._settings.stuck_seconds:
                raise BlockedError(
                    "service_remains",
                    f"The InferenceService {found['metadata']['name']} in the namespace "
                    f"{self._api.namespace} was told to stop, and may still hold a GPU. Check "
                    "its pods' nodes, and that KServe's controller runs and is 0.16 or later.",
                )
            await self._api.until_changed(seen, 1)

    async def _named(self, service: ServiceId) -> Listing:
        name = name_of(service, self._api.namespace)
        return await self._api.find(SERVICES, fieldSelector=f"metadata.name={name}")

    async def _pods(self, service: ServiceId) -> Listing:
        owner = f"serving.kserve.io/inferenceservice={name_of(service, self._api.namespace)}"
        return await self._api.find(
            PODS, labelSelector=f"{owner},{INSTALLATION}={self._installation}"
        )

    async def _log(self, crash: status.Crash) -> str:
        """vLLM's root cause is too far from the end of its log to be in the pod's status."""
        with contextlib.suppress(ModelyardError):
            return await self._api.log(crash.pod, crash.container, previous=crash.restarted)
        return ""

    def _own_id(self, service: Object) -> ServiceId | None:
        """None for another's service, and for a copy of ours that someone has given a new name."""
        found = id_of(service) if installation_of(service) == self._installation else None
        named = found and name_of(found, self._api.namespace) == service["metadata"]["name"]
        return found if named else None

    def _starting(self, wanted: ServiceId, seen: Listing) -> Object:
        for service in seen.items:
            if self._own_id(service) == wanted and not status.is_terminating(service):
                if status.is_stopped(service):
                    message = "The InferenceService was stopped as it started."
                    raise TemporaryError("service_ended", message)
                return service
        raise TemporaryError("service_ended", "The InferenceService was deleted as it started.")

    def _foreign(self, service: Object) -> BlockedError:
        owner = installation_of(service)
        cure = f"If that one is no more, run `modelyard adopt {owner}`." if owner else "Delete it."
        whose = f"the installation {owner}" if owner else "someone else"
        return BlockedError(
            "name_taken",
            f"The InferenceService {service['metadata']['name']} in the namespace "
            f"{self._api.namespace} belongs to {whose}. {cure} Or resubmit under another id.",
        )

    def _stuck(self, kind: str, thing: Object) -> BlockedError:
        what = f"The {kind} {thing['metadata']['name']} in the namespace {self._api.namespace}"
        if finalizers := thing["metadata"].get("finalizers"):
            return BlockedError(
                "stuck_finalizer",
                f"{what} is deleted, but held by the finalizer {', '.join(finalizers)}. "
                "Repair the controller that owns it: modelyard never removes a finalizer.",
            )
        return BlockedError(
            "service_remains",
            f"{what} is still there after its service was deleted, and may hold a GPU. "
            "Check its node, and what owns it.",
        )


async def _tell(report: Report | None, delay: Delay | None) -> None:
    if report is not None:
        await report(delay)

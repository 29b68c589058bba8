"""Applies, awaits, lists and deletes one installation's services in pods."""

import asyncio
import contextlib
import time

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
from modelyard.serving.kubernetes import diagnosis, template
from modelyard.serving.kubernetes.api import PODS, Kubernetes, Listing, Object, Resource
from modelyard.serving.kubernetes.deployment import Deployment
from modelyard.serving.kubernetes.kserve import InferenceService
from modelyard.serving.kubernetes.naming import (
    INSTALLATION,
    id_of,
    installation_of,
    name_of,
    revision_of,
)
from modelyard.serving.kubernetes.owner import adopt, owned
from modelyard.serving.kubernetes.sizing import named_gpus
from modelyard.serving.kubernetes.workload import Workload, name_taken
from modelyard.settings import Settings

_LOOK_SECONDS = 1  # a pod that cannot start changes nothing on its workload
_UNSEEN = ("cluster_forbidden", "no_kserve")
_NO_LOG = "unable to retrieve container logs"  # which the kubelet sends with a status of 200


def kinds_of(settings: Settings) -> list[type[Workload]]:
    """The back end's own, and then the other's."""
    kinds: list[type[Workload]] = [Deployment, InferenceService]
    return kinds if settings.serving == "deployment" else kinds[::-1]


class PodServing:
    """A new service is of the back end's kind. One that exists keeps its own until it is deleted.

    So nothing is left behind, or served twice, when the operator changes the back end.
    """

    def __init__(
        self,
        api: Kubernetes,
        settings: Settings,
        installation: str,
    ) -> None:
        self._api = api
        self._settings = settings
        self._installation = installation
        self._kinds = kinds_of(settings)
        self._absent: set[type[Workload]] = set()

    async def apply(self, spec: ServiceSpec) -> None:
        kind, existing = self._kinds[0], False
        for each in await self._named(spec.id):
            if (found := self._own_id(each.thing)) is None:
                if isinstance(each, self._kinds[0]):
                    raise name_taken(each.resource, each.thing)
                continue
            if found.is_later_than(spec.id):
                return
            # Applying over it would succeed, and its old status would pass for the new one's.
            if found != spec.id or each.is_terminating:
                raise NameInUseError(each.name)
            if each.endpoint:
                return  # changed settings would replace its pods under its other users
            kind, existing = type(each), True
        manifest = kind.render(spec, self._settings, self._installation)
        manifest = await owned(self._api, self._settings.models_owner, manifest)
        # Unforced, so that a stranger who took the name just now gives a conflict.
        await kind.apply(self._api, manifest, force=existing)
        # Only once it is seen stopped, or the status from before its sleep would pass for new.
        while existing and kind.resume and (stopped := await self._until_stopped(spec.id)):
            await self._api.patch(kind.resource, stopped.thing, kind.resume)

    async def wait_ready(self, spec: ServiceSpec, report: Report | None = None) -> Ready:
        first_seen: dict[tuple[str, str], int] = {}  # a restored service's pod has a past
        while True:
            try:
                workload = await self._up_to(spec.id)
                pods = await self._current_pods(workload) if workload else []
            except TemporaryError as error:  # the pod goes on loading while the API is away
                await _tell(report, Delay(error.code, error.message))
                await asyncio.sleep(_LOOK_SECONDS)
                continue
            if workload is None or id_of(workload.thing) != spec.id or workload.is_stopped:
                message = "The inference service was stopped or deleted as it started."
                raise TemporaryError("service_ended", message)
            if endpoint := workload.endpoint:
                return self._ready(workload, endpoint)
            if hopeless := workload.failure:
                raise hopeless
            delay = workload.delay(pods)
            for crash in diagnosis.crashes(pods):
                failure = crash.error(await self._log(crash))
                # One crash may be bad luck, and the kubelet tries again by itself.
                if crash.count > first_seen.setdefault((crash.pod, crash.container), crash.count):
                    raise failure
                delay = Delay(failure.code, failure.message)
            await _tell(report, delay)
            await self._api.until_changed(workload.seen, _LOOK_SECONDS)

    async def attach(self, service: ServiceId, endpoint: str, adapter: Artifact) -> None:
        """Each pod's loader fetches an adapter by itself, so this only proves that one can."""
        if (words := await adapters.refusal_of(endpoint, adapter.key)) is not None:
            raise adapters.refused(adapter.key, words, await self.log(service))

    async def detach(self, key: str) -> None:
        """Each pod's loader drops an adapter by itself, once that is gone from the store."""

    async def sleep(self, service: ServiceId) -> None:
        while (found := await self._up_to(service)) is not None:
            if found.is_stopped:
                await self._until_stopped(service)
                return
            await self._api.patch(found.resource, found.thing, found.stop)

    async def log(self, service: ServiceId) -> str:
        with contextlib.suppress(ModelyardError):
            workload = await self._up_to(service)
            is_it = workload is not None and id_of(workload.thing) == service
            pods = await self._current_pods(workload) if workload and is_it else []
            if crash := next(diagnosis.crashes(pods), None):
                return await self._log(crash)
            if pod := min(pods, key=diagnosis.has_ended, default=None):
                engine = template.engine_of(pod["spec"])["name"]
                return await self._api.log(pod["metadata"]["name"], engine, previous=False)
        return ""

    async def services(self) -> list[ListedService]:
        return [self._listed(found, each) for found, each in await self._ours()]

    async def tend(self) -> None:
        if owner := self._settings.models_owner:
            await adopt(self._api, owner, [each for _, each in await self._ours()])

    async def delete(self, service: ServiceId) -> None:
        def doomed(found: ServiceId | None) -> bool:
            return found is not None and not found.is_later_than(service)

        name = name_of(service, self._api.namespace)
        seen_as = {type(each) for each in await self._named(service) if self._own_id(each.thing)}
        for kind in {self._kinds[0], *seen_as}:
            for resource in (*kind.parts, kind.resource):
                while True:
                    seen = await self._api.find(resource, fieldSelector=f"metadata.name={name}")
                    if not (seen.items and doomed(self._own_id(seen.items[0]))):
                        break
                    await self._remove(seen, watch=resource == kind.resource)

        # It is the pods that hold the GPUs, and they outlive their workload.
        began = time.monotonic()
        for kind in self._kinds:
            while True:
                seen = await self._pods(kind, name)
                if not (left := [pod for pod in seen.items if doomed(id_of(pod))]):
                    break
                if time.monotonic() - began > self._settings.stuck_seconds:
                    raise _stuck(PODS, left[0])
                await self._api.until_changed(seen, _LOOK_SECONDS)

    async def installations(self) -> set[str]:
        seen = await self._find(labelSelector=INSTALLATION)
        return {owner for each in seen if (owner := installation_of(each.thing))}

    def _ready(self, workload: Workload, endpoint: str) -> Ready:
        gpus = template.gpus_of(workload.thing, self._settings.gpu_resource)
        facts = ServiceFacts(
            name=workload.name,
            engine=template.engine_name_of(workload.thing),
            device="cuda" if gpus else "cpu",
            context=template.context_of(workload.thing),
        )
        return Ready(endpoint, named_gpus(gpus, self._settings), facts)

    def _listed(self, found: ServiceId, workload: Workload) -> ListedService:
        held = template.devices_of(workload.thing, self._settings.gpu_resource)
        devices = held if workload.endpoint else 0
        return ListedService(found, workload.is_alive, workload.is_stopped, devices)

    async def _remove(self, seen: Listing, *, watch: bool) -> None:
        """One step towards the end of the object that was seen."""
        (thing,) = seen.items
        if not diagnosis.is_terminating(thing):
            await self._api.delete(seen.resource, thing)
            return
        since = diagnosis.seconds_since(thing["metadata"]["deletionTimestamp"])
        if since > self._settings.stuck_seconds:
            raise _stuck(seen.resource, thing)
        await (
            self._api.until_changed(seen, _LOOK_SECONDS) if watch else asyncio.sleep(_LOOK_SECONDS)
        )

    async def _until_stopped(self, service: ServiceId) -> Workload | None:
        """Wait until a stop has been carried out. None if none is asked for, or no longer."""
        began = time.monotonic()
        while (found := await self._up_to(service)) is not None and found.is_stopped:
            pods = (await self._pods(type(found), found.name)).items
            if all(map(diagnosis.has_ended, pods)) and not found.says_ready:
                return found
            if time.monotonic() - began > self._settings.stuck_seconds:
                raise BlockedError(
                    "service_remains",
                    f"The {found.resource.kind} {found.name} in the namespace "
                    f"{self._api.namespace} was told to stop, and may still hold a GPU. "
                    f"{found.stop_cure}",
                )
            await self._api.until_changed(found.seen, _LOOK_SECONDS)
        return None

    async def _up_to(self, service: ServiceId) -> Workload | None:
        """What has the name, unless it is another's, a later one, or on its way out."""
        for each in await self._named(service):
            found = self._own_id(each.thing)
            if found and not found.is_later_than(service) and not each.is_terminating:
                return each
        return None

    async def _ours(self) -> list[tuple[ServiceId, Workload]]:
        seen = await self._find(labelSelector=f"{INSTALLATION}={self._installation}")
        return [(found, each) for each in seen if (found := self._own_id(each.thing))]

    async def _named(self, service: ServiceId) -> list[Workload]:
        name = name_of(service, self._api.namespace)
        return await self._find(fieldSelector=f"metadata.name={name}")

    async def _find(self, **selector: str) -> list[Workload]:
        found: list[Workload] = []
        for kind in (kind for kind in self._kinds if kind not in self._absent):
            try:
                found += await kind.find(self._api, **selector)
            except BlockedError as error:
                unseen = kind is not self._kinds[0] and error.code in _UNSEEN
                if not unseen or await kind.may_be_left(self._api):
                    raise
                self._absent.add(kind)
        return found

    async def _pods(self, kind: type[Workload], name: str) -> Listing:
        labels = f"{kind.pod_label}={name},{INSTALLATION}={self._installation}"
        return await self._api.find(PODS, labelSelector=labels)

    async def _current_pods(self, workload: Workload) -> list[Object]:
        wanted = id_of(workload.thing), revision_of(workload.thing)
        pods = (await self._pods(type(workload), workload.name)).items
        staying = (pod for pod in pods if not diagnosis.is_terminating(pod))
        return [pod for pod in staying if (id_of(pod), revision_of(pod)) == wanted]

    async def _log(self, crash: diagnosis.Crash) -> str:
        """vLLM's root cause is too far from the end of its log to be in the pod's status."""
        with contextlib.suppress(ModelyardError):
            log = await self._api.log(crash.pod, crash.container, previous=crash.restarted)
            return "" if log.startswith(_NO_LOG) else log
        return ""

    def _own_id(self, thing: Object) -> ServiceId | None:
        """None for another's service, and for a copy of ours that someone has given a new name."""
        found = id_of(thing) if installation_of(thing) == self._installation else None
        named = found and name_of(found, self._api.namespace) == thing["metadata"]["name"]
        return found if named else None


def _stuck(resource: Resource, thing: Object) -> BlockedError:
    metadata = thing["metadata"]
    what = f"The {resource.kind} {metadata['name']} in the namespace {metadata['namespace']}"
    if finalizers := metadata.get("finalizers"):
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

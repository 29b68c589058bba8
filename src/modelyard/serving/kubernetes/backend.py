"""Opens and checks the back ends that serve in pods."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

from modelyard.schemas.service import engine_label
from modelyard.serving.engines import pod_engine
from modelyard.serving.kubernetes.api import (
    CONFIG_MAPS,
    DEPLOYMENTS,
    POD_LOGS,
    PODS,
    SERVICES,
    Kubernetes,
)
from modelyard.serving.kubernetes.deployment import Deployment
from modelyard.serving.kubernetes.kserve import InferenceService
from modelyard.serving.kubernetes.naming import name_length
from modelyard.serving.kubernetes.serving import PodServing, kinds_of
from modelyard.settings import Settings
from modelyard.stores import Access
from modelyard.system.findings import Finding, finding

_RESOURCES = {it.plural: it for it in (SERVICES, DEPLOYMENTS, *Deployment.parts, PODS, POD_LOGS)}


def open_kubernetes(settings: Settings) -> contextlib.aclosing[Kubernetes]:
    return contextlib.aclosing(Kubernetes(settings))


@contextlib.asynccontextmanager
async def open_serving(settings: Settings, installation: str) -> AsyncIterator[PodServing]:
    async with open_kubernetes(settings) as api:
        yield PodServing(api, settings, installation)


async def check_rights(uses: Collection[Access], settings: Settings) -> list[Finding]:
    own, other = kinds_of(settings)
    kinds = [own]
    async with open_kubernetes(settings) as api:

        async def reach() -> None:
            name_length(api.namespace)
            if own is InferenceService:
                await api.require_crd()
            if await other.may_be_left(api):
                kinds.append(other)

        reached = await finding("cluster", reach(), f"The cluster knows {own.resource}.")
        rights = sorted({right for kind in kinds for use in uses for right in kind.rights[use]})
        asked = [(verb, _RESOURCES[plural], "") for verb, plural in map(str.split, rights)]
        if settings.models_owner and "write" in uses:
            asked.append(("list", CONFIG_MAPS, settings.models_owner))
        granted = f"Granted in the namespace {api.namespace}."
        trials = (
            finding(f"right: {verb} {resource.plural}", api.require(verb, resource, name), granted)
            for verb, resource, name in asked
        )
        # Without a connection each would only repeat what is said already.
        return [
            reached,
            *(f for f in await asyncio.gather(*trials) if f.message != reached.message),
        ]


def check_devices(settings: Settings) -> Finding:
    engine, on_gpu = pod_engine(settings)
    said = f"Models are served by {engine_label(engine)} in pods"
    if not on_gpu:
        return Finding("gpu", "ok", f"{said}, on CPUs.")
    each = f"{settings.gpu_resource} of {settings.gpu_memory / 1e9:,.0f} GB each"
    said += f", sized for {each}. The nodes were not looked at."
    if settings.serving_capability is None:
        said += " The default scheme is w8a8, which Blackwell cannot run: set compute_capability."
    return Finding("gpu", "ok", said)

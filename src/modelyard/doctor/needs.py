"""What each service needs of the bus, the store and the cluster, and whether it has that."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from modelyard.backends import open_kubernetes, open_store
from modelyard.bus.layout import EVENT_STREAM
from modelyard.bus.link import Link
from modelyard.doctor import Finding, finding
from modelyard.errors import ModelyardError
from modelyard.settings import Settings
from modelyard.stores import Access


@dataclass(frozen=True)
class Needs:
    store: Access | None = None
    rights: tuple[str, ...] = ()
    """Each as `verb resource`. The chart's Roles grant exactly these."""


_WATCHING = ("list inferenceservices", "watch inferenceservices", "list pods")
NEEDS = {
    "manager": Needs(rights=("list inferenceservices",)),
    "quantizer": Needs("write"),
    "deployer": Needs(
        rights=(*_WATCHING, "create inferenceservices", "patch inferenceservices", "get pods/log")
    ),
    "checker": Needs("read"),
    "scorer": Needs("read"),
    "deleter": Needs("delete", (*_WATCHING, "delete inferenceservices", "watch pods")),
    "gateway": Needs("read"),
}


async def check_needs(
    services: Collection[str], settings: Settings, installation: str
) -> list[Finding]:
    """Try the store and the cluster as these services would, with this process's credentials."""
    needs = [NEEDS.get(service, Needs()) for service in services]
    accesses = {need.store for need in needs if need.store}
    if settings.serving == "process" and "deployer" in services:
        accesses.add("read")
    rights = {right for need in needs for right in need.rights if settings.serving == "kserve"}
    of_store, of_cluster = await asyncio.gather(
        # Writing comes first, as it makes a missing bucket.
        _check_store(sorted(accesses, reverse=True), settings, installation),
        _check_cluster(sorted(rights), settings),
    )
    return [*of_store, *of_cluster]


async def check_bus(link: Link, installation: str) -> Finding:
    stream = await link.patiently(lambda: link.jetstream.stream_info(EVENT_STREAM))
    copies, peers = stream.config.num_replicas or 1, stream.cluster and stream.cluster.replicas
    if behind := [str(peer.name) for peer in peers or () if peer.offline]:
        message = f"The NATS server {', '.join(behind)} is offline. Bring it back."
        return Finding("bus", "warning", message)
    kept = "1 copy" if copies == 1 else f"{copies} copies"
    return Finding("bus", "ok", f"NATS at {link.address} keeps {kept} of {installation}.")


async def _check_store(
    accesses: list[Access], settings: Settings, installation: str
) -> list[Finding]:
    if not accesses:
        return []
    place = f"the bucket {settings.s3_bucket}" if settings.s3_bucket else settings.home
    try:
        async with open_store(settings, installation) as store:
            findings = [
                await finding(f"store: {use}", store.check(use), f"Can {use} artifacts in {place}.")
                for use in accesses
            ]
            if "delete" in accesses and await store.keeps_versions():
                cure = "Turn versioning off, or add a rule that expires old versions."
                message = f"Versioning is on in {place}, so deleted weights still cost. {cure}"
                findings.append(Finding("store: versions", "warning", message))
            return findings
    except ModelyardError as error:
        return [Finding("store", "failed", error.message)]


async def _check_cluster(rights: list[str], settings: Settings) -> list[Finding]:
    if not rights:
        return []
    async with open_kubernetes(settings) as api:
        from modelyard.serving.kserve.api import POD_LOGS, PODS, SERVICES
        from modelyard.serving.kserve.naming import name_length

        async def reach() -> None:
            name_length(api.namespace)
            await api.require_crd()

        findings = [await finding("cluster", reach(), f"The cluster knows {SERVICES}.")]
        resources = {resource.plural: resource for resource in (SERVICES, PODS, POD_LOGS)}
        granted = f"Granted in the namespace {api.namespace}."
        trials = (
            finding(f"right: {verb} {plural}", api.require(verb, resources[plural]), granted)
            for verb, plural in map(str.split, rights)
        )
        # Without a connection each would only repeat what is said already.
        said = findings[0].message
        return findings + [each for each in await asyncio.gather(*trials) if each.message != said]

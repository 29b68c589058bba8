"""What each service needs of the bus, the store and the cluster, and whether it has that."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from modelyard.errors import ModelyardError
from modelyard.serving.backends import backend_of
from modelyard.settings import Settings
from modelyard.state import State
from modelyard.stores import Access
from modelyard.stores.opening import open_store
from modelyard.system.findings import Finding, finding


@dataclass(frozen=True)
class Needs:
    store: Access | None = None
    serving: Access | None = None


NEEDS = {
    "manager": Needs(serving="read"),
    "quantizer": Needs("write"),
    "deployer": Needs(serving="write"),
    "checker": Needs("read"),
    "scorer": Needs("read"),
    "deleter": Needs("delete", "delete"),
    "gateway": Needs("read"),
}


async def check_needs(
    services: Collection[str], settings: Settings, installation: str
) -> list[Finding]:
    """Try the store and the back end as these services would, with this process's credentials."""
    needs = [NEEDS.get(service, Needs()) for service in services]
    accesses = {need.store for need in needs if need.store}
    if "deployer" in services and not settings.on_cluster:
        accesses.add("read")
    checks = [_check_store(sorted(accesses, reverse=True), settings, installation)]
    if uses := {need.serving for need in needs if need.serving}:
        checks.append((await backend_of(settings)).check_rights(uses, settings))
    return [each for findings in await asyncio.gather(*checks) for each in findings]


async def check_bus(state: State) -> Finding:
    copies, offline = await state.events.copies()
    if offline:
        message = f"The NATS server {', '.join(offline)} is offline. Bring it back."
        return Finding("bus", "warning", message)
    kept = "1 copy" if copies == 1 else f"{copies} copies"
    return Finding(
        "bus", "ok", f"NATS at {state.link.address} keeps {kept} of {state.installation}."
    )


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

"""Compares what exists with what the records want, and removes this installation's orphans."""

import asyncio
import time
from collections.abc import Collection, Hashable

import structlog

from modelyard.schemas.service import ServiceId
from modelyard.schemas.wanted import wanted_services
from modelyard.services.deleter.removal import Remover, each_for_itself
from modelyard.state import State
from modelyard.state.artifacts import digest_of, keys_in_use
from modelyard.state.uploads import KEY_PREFIX
from modelyard.worker import metrics

log = structlog.get_logger()


class OrphanSweep:
    """What a record rules out goes at once. What no record knows of goes after a grace period.

    Things are listed before their records are read. Since intent is committed before anything
    is made, whatever is listed and then found unwanted is unwanted for good.
    """

    def __init__(self, state: State, remover: Remover, grace_seconds: float) -> None:
        self._state = state
        self._remover = remover
        self._grace_seconds = grace_seconds
        self._unknown_since: dict[Hashable, float] = {}
        self._one_at_a_time = asyncio.Lock()

    async def run(self) -> None:
        async with self._one_at_a_time:
            # Side by side, so that trouble with the store keeps no GPU running.
            await each_for_itself([self._sweep_services(), self._sweep_artifacts()])

    async def _sweep_services(self) -> None:
        services = [found.id for found in await self._remover.serving.services()]
        self._forget_all_but(ServiceId, services)
        await each_for_itself(map(self._sweep_service, services))

    async def _sweep_service(self, service: ServiceId) -> None:
        """Each way returns whether a record or an entry knows of the service."""
        known = self._sweep_shared if service.shape else self._sweep_own
        if not await known(service) and self._grace_is_over(service):
            await self._remove_orphan(service)

    async def _sweep_shared(self, service: ServiceId) -> bool:
        usage = await self._remover.remove_if_left(service.key)
        if usage is None:
            return False
        return usage.id.is_later_than(service) or (usage.id == service and bool(usage.users))

    async def _sweep_own(self, service: ServiceId) -> bool:
        services = self._state.services
        if (user := await self._state.records.get(service.key)) is None:
            return False
        if service in wanted_services([user]):
            if await services.get(service) is None:
                await services.join(service, service.key)  # takes over what 0.1.0 started
            return True
        run = user.ledger.profiler_run if service.is_profiler else None
        if ruled_out := not service.is_later_than(ServiceId(service.key, user.generation, run)):
            await self._remove_orphan(service)
        return ruled_out

    async def _remove_orphan(self, service: ServiceId) -> None:
        await self._remover.remove_if_unwanted(service)
        metrics.ORPHANS.labels("service").inc()
        log.info("Removed an orphaned service.", service=service.name())

    async def _sweep_artifacts(self) -> None:
        keys = {key for key in await self._remover.store.keys() if not key.startswith(KEY_PREFIX)}
        self._forget_all_but(str, keys)
        await each_for_itself(map(self._sweep_artifact, keys))

    async def _sweep_artifact(self, key: str) -> None:
        digest = digest_of(key)
        usage = await self._state.artifacts.usage(digest)
        if usage is not None and key in keys_in_use(digest, usage):
            await self._drop_departed(digest, usage.users)
        elif (usage is not None and usage.is_earlier_copy(key)) or self._grace_is_over(key):
            await self._remover.remove_artifact(key)
            metrics.ORPHANS.labels("artifact").inc()
            log.info("Removed an orphaned artifact.", key=key)

    async def _drop_departed(self, digest: str, users: dict[str, int]) -> None:
        """A quantizer that had lost its lease may have joined after its submission was gone.

        Or an attempt began one artifact, and the next made another: it attached, and did not merge.
        """
        for user in users:
            record = await self._state.records.get(user)
            if record is None:
                continue
            made_another = record.status == "deployed" and not record.holds(digest)
            if made_another or record.status == "torndown":
                await self._remover.leave_artifact(digest, record)

    def _forget_all_but(self, kind: type, present: Collection[Hashable]) -> None:
        self._unknown_since = {
            thing: since
            for thing, since in self._unknown_since.items()
            if thing in present or not isinstance(thing, kind)
        }

    def _grace_is_over(self, thing: Hashable) -> bool:
        since = self._unknown_since.setdefault(thing, time.monotonic())
        return time.monotonic() - since >= self._grace_seconds

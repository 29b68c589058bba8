"""Gives submissions of the same weights one service, and keeps their records true to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import structlog

from modelyard.errors import BlockedError, ModelyardError
from modelyard.schemas.events import ServiceLost, ServiceReady, SubmissionAudit
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.schemas.sharing import choose_shape
from modelyard.schemas.stages import ServiceChanged, ServiceChosen
from modelyard.services.deployer.sleeping import Sleeper
from modelyard.serving import Ready, Serving
from modelyard.state import State
from modelyard.state.services import Server, ServiceUsage
from modelyard.stores.integrity import DamagedArtifactError
from modelyard.system.tasks import for_each
from modelyard.worker import Job

log = structlog.get_logger()

_MOST_LISTED = 100
_AT_ONCE = 16


@dataclass(frozen=True)
class Sharing:
    state: State
    serving: Serving
    sleeper: Sleeper
    enabled: bool

    async def join(self, job: Job) -> None:
        """Become a user of the service that the submission is to be served by."""
        record, services = job.record, self.state.services
        service = ServiceId.of(record)
        if key := await (self._largest(record) if service.shape else self._choose(job)):
            await services.enter(
                key, record.submission_id, lambda it: job.commit(ServiceChosen(service=it))
            )
        else:
            await services.join(service, record.submission_id)

    async def open_to(self, job: Job, ready: Ready) -> ServiceReady:
        """Have a service that is ready answer for the submission."""
        record, services = job.record, self.state.services
        service, router = ServiceId.of(record), await self.state.router.url()
        if router is None:
            return ServiceReady(
                endpoint=ready.endpoint, gpu_counts=ready.gpu_counts, service=ready.service
            )
        server = Server(address=ready.endpoint, facts=ready.service, gpu_counts=ready.gpu_counts)
        before, users = await services.get(service), await services.wanting(service)
        usage = ServiceUsage(id=service, server=server)
        if before is None or before.address != server.address:  # it may have been made anew
            for user in users:
                if user.endpoint:
                    await self._takes(usage, user)
        await services.note_ready(service, server)
        await self._tell(usage, users, router)
        if record.attached:
            await self.serving.attach(service, ready.endpoint, record.attached)
        facts = _facts(record, usage, users, router)
        return ServiceReady(
            endpoint=facts.endpoint,
            address=facts.address,
            gpu_counts=facts.gpu_counts,
            service=facts.facts,
        )

    async def review(self) -> None:
        """Tell records what has changed, and let larger services take over from smaller ones."""
        if (router := await self.state.router.url()) is None:
            return
        listed = await self.serving.services()
        found = [await self.state.services.get(each.id) for each in listed]
        usages = [usage for usage in found if usage and usage.server]
        alive = {each.id for each in listed if each.alive}
        awake = [usage for usage in usages if usage.address and usage.id in alive]
        for usage in usages:
            users = await self.state.services.wanting(usage.id)
            await self._tell(usage, users, router)
            if usage.id.shape and not users:
                await self._retire(usage)
            elif larger := next((each for each in awake if _takes_over(each.id, usage.id)), None):
                for user in users:
                    await self._move(user, larger, router)

    async def _choose(self, job: Job) -> str | None:
        """None if it gets a service of its own, as does one that 0.1.0 may have started."""
        record = job.record
        routed = await self.state.router.url() is not None
        if record.attached and not routed:
            message = "An attached adapter is served through the gateway. Start one."
            raise BlockedError("no_gateway", message)
        new = job.stage == "deploy" and record.ledger.service is not None
        if not (new and routed and self.enabled) or record.submission.alone:
            return None
        usages = await self.state.services.of_the_weights(record.needs)
        proven = sorted((u.asleep, u.id.shape) for u in usages if u.server and u.id.shape)
        context = record.model.context_length if record.model else None
        return choose_shape(record.needs, (shape for _, shape in proven), context).key

    async def _largest(self, record: Record) -> str:
        """Its shared service, unless one is awake that takes over from that."""
        own = ServiceId.of(record)
        for usage in await self.state.services.of_the_weights(record.needs):
            if _takes_over(usage.id, own) and await self._takes(usage, record):
                return usage.id.key
        return own.key

    async def _takes(self, usage: ServiceUsage, user: Record) -> bool:
        """Whether it is awake and has the user's weights now. A bad adapter holds up no other."""
        try:
            if usage.address and user.attached:
                await self.serving.attach(usage.id, usage.address, user.attached)
        except ModelyardError as error:
            log.warning(error.message, submission_id=user.submission_id)
            if isinstance(error, DamagedArtifactError) and (address := user.server_address):
                lost = ServiceLost(generation=user.generation, endpoint=address)
                await self.state.records.commit(user.submission_id, lost)  # its restore mends it
            return False
        return usage.address is not None

    async def _tell(self, usage: ServiceUsage, users: Sequence[Record], router: str) -> None:
        async def tell(user: Record) -> None:
            new = _facts(user, usage, users, router)
            known = user.endpoint, user.ledger.address, user.service
            if known != (new.endpoint, new.address, new.facts):
                await self.state.records.commit(user.submission_id, new)

        await for_each(filter(_is_served, users), tell, _AT_ONCE)

    async def _move(self, user: Record, to: ServiceUsage, router: str) -> None:
        """Its requests go to the new service from the commit on, and those under way finish."""
        services = self.state.services

        async def move() -> None:
            usage = await services.mark_used(to.id)
            if usage and usage.address:
                users = await services.wanting(to.id)
                moved = _facts(user, usage, users, router)
                commit = partial(self.state.records.commit, user.submission_id, moved)
                await services.enter(to.id.key, user.submission_id, lambda _: commit())

        if _is_served(user) and await self._takes(to, user):
            await services.in_turn(to.id, move)

    async def _retire(self, usage: ServiceUsage) -> None:
        """All have moved on. Asleep it has no request open, and the deleter may take it."""
        if usage.users and await self.sleeper.put_to_sleep(usage, None):
            event_id = f"{usage.id.name()}.{usage.id.generation}.{usage.sleeps}.retired"
            user = next(iter(usage.users))
            await self.state.records.publish(SubmissionAudit(event_id=event_id, submission_id=user))


def _is_served(user: Record) -> bool:
    return user.endpoint is not None and user.ledger.address is not None and not user.starting_stage


def _takes_over(larger: ServiceId, smaller: ServiceId) -> bool:
    big, small = larger.shape, smaller.shape
    return big is not None and small is not None and big != small and big.covers(small)


def _facts(
    user: Record, usage: ServiceUsage, users: Sequence[Record], router: str
) -> ServiceChanged:
    assert usage.server is not None
    others = [other.submission_id for other in users if other.submission_id != user.submission_id]
    more = {"shared_with": tuple(others[:_MOST_LISTED]), "asleep": usage.asleep}
    return ServiceChanged(
        generation=user.generation,
        before=ServiceId.of(user),
        service=usage.id,
        endpoint=f"{router}/{user.submission_id}",
        address=usage.server.address,
        facts=usage.server.facts and usage.server.facts.model_copy(update=more),
        gpu_counts=usage.server.gpu_counts,
    )

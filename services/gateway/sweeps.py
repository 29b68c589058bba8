"""Submits a sweep's members in their order, for the gateway and for a client that has none."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from modelyard.errors import ModelyardError, PermanentError
from modelyard.schemas.events import SubmissionCreated
from modelyard.schemas.record import Record
from modelyard.state import State

Members = Sequence[SubmissionCreated]
Holding = Callable[[Members], contextlib.AbstractAsyncContextManager[Iterator[SubmissionCreated]]]


@contextlib.asynccontextmanager
async def _with_no_quota(members: Members) -> AsyncIterator[Iterator[SubmissionCreated]]:
    yield iter(members)


async def submit_sweep(
    state: State, members: Members, hub_token: str | None, holding: Holding = _with_no_quota
) -> list[Record]:
    """Members with ids that an earlier try has made are returned, and not made again."""
    found = [await _made_before(state, member) for member in members]
    left = [member for member, record in zip(members, found, strict=True) if record is None]
    records: list[Record] = []
    async with holding(left) as queue:
        try:
            for record in found:
                records.append(record or await state.requests.submit(next(queue), hub_token))  # noqa: PERF401
        except ModelyardError as error:
            stopped = f"{members[0].sweep_id} stopped at member {len(records) + 1} of {len(found)}."
            raise type(error)(error.code, f"{error.message} {stopped}") from error
    return records


async def _made_before(state: State, member: SubmissionCreated) -> Record | None:
    record = await state.records.get(member.submission_id or "")
    if record and (record.submission != member.submission or record.status == "torndown"):
        raise PermanentError(
            "rejected",
            f"The id {record.submission_id} belongs to another submission, which is "
            f"{record.status}. Pick another submission_id for the sweep, or leave it out.",
        )
    return record

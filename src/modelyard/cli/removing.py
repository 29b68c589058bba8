"""Deactivates or tears down many submissions at once, and asks first."""

import signal
import sys
from collections.abc import Sequence
from typing import Literal

import typer

from modelyard.cli.output import say
from modelyard.cli.record_view import show_records
from modelyard.client import Client
from modelyard.errors import ModelyardError, PermanentError
from modelyard.schemas.record import Record
from modelyard.schemas.sweep import SWEEP_PREFIX
from modelyard.system.tasks import for_each

Verb = Literal["deactivate", "teardown"]

_IN_WORDS = {"deactivate": "deactivate", "teardown": "tear down"}
_AT_ONCE = 8


async def names_a_sweep(client: Client, name: str) -> bool:
    """A submission of that id comes first."""
    if not name.startswith(SWEEP_PREFIX):
        return False
    try:
        await client.status(name)
    except PermanentError as error:
        return error.code == "not_found"
    return False


async def chosen(
    client: Client, verb: Verb, names: Sequence[str], sweeps: Sequence[str]
) -> list[Record]:
    """With no names or sweeps, all. Raises one error for everything that cannot be found."""
    if not (names or sweeps):
        return [record for record in await client.list() if _has_work(verb, record)]
    found: list[Record] = []
    mistakes: list[PermanentError] = []
    for name in dict.fromkeys([*names, *sweeps]):
        try:
            if name in sweeps or await names_a_sweep(client, name):
                found += [each for each in await client.members(name) if _has_work(verb, each)]
            else:
                found.append(await client.status(name))
        except PermanentError as error:
            if error.code not in ("not_found", "forbidden"):
                raise
            mistakes.append(error)
    if mistakes:
        said = " ".join(error.message for error in mistakes)
        raise PermanentError(mistakes[0].code, f"{said} Nothing was changed.")
    return list({record.submission_id: record for record in found}.values())


def confirm(verb: Verb, records: Sequence[Record]) -> None:
    count = f"{len(records):,} submission{'s' * (len(records) != 1)}"
    say(f"This would {_IN_WORDS[verb]} {count}:")
    for record in records:
        owner = record.developer_uid and f"by {record.developer_uid}"
        facts = (record.submission.model_name, owner, record.status, record.pinned and "pinned")
        told = ", ".join(" ".join(fact.split()) for fact in facts if fact)
        say(f"  {record.submission_id}: {told}")
    if not sys.stdin.isatty():
        message = "There is no terminal to ask on, so nothing was changed. To go on, add --yes."
        raise PermanentError("needs_yes", message)
    sys.stderr.write("Go on? [y/N] ")
    sys.stderr.flush()
    # asyncio's own handler would leave Ctrl-C waiting for the line.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        answer = sys.stdin.readline()
    finally:
        signal.signal(signal.SIGINT, handler)
    if answer.strip().lower() not in ("y", "yes"):
        raise PermanentError("declined", "Nothing was changed, as the answer was not yes.")


async def remove(
    client: Client, verb: Verb, records: Sequence[Record], wait: bool, as_json: bool
) -> None:
    """One that is refused is printed as it was, and the command then fails."""
    ask = client.deactivate if verb == "deactivate" else client.teardown
    latest = {record.submission_id: record for record in records}
    refused: set[str] = set()

    async def remove_one(submission_id: str) -> None:
        try:
            latest[submission_id] = await ask(submission_id)
        except ModelyardError as error:
            refused.add(submission_id)
            say(f"Could not {_IN_WORDS[verb]} {submission_id}: {error.message}")

    await for_each(list(latest), remove_one, _AT_ONCE)
    if wait and (going := [record for name, record in latest.items() if name not in refused]):
        from modelyard.cli.following import follow_all

        ended = await follow_all(client, going, lambda record: record.is_settled)
        latest |= {record.submission_id: record for record in ended}
    if not records:
        say(f"There is nothing to {_IN_WORDS[verb]}.")
    show_records(list(latest.values()), as_json=as_json)
    if refused:
        raise typer.Exit(1)


def _has_work(verb: Verb, record: Record) -> bool:
    """A pending one cannot be deactivated, and that must be said, as it goes on to be deployed."""
    if verb == "teardown":
        return record.status != "torndown"
    return record.status in ("pending", "deployed") and not record.is_being_torn_down

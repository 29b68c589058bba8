"""Gets candidates on their way to being deployed, and submits only those that are not there."""

# os.path, because pathlib raises for a name that is too long.
# ruff: noqa: PTH112, ASYNC240

import contextlib
import json
import logging
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

from modelyard.client import naming
from modelyard.client.account import Account
from modelyard.client.calibration_data import DataSender
from modelyard.client.saved import weight_bytes
from modelyard.client.submissions import Model, local_folders
from modelyard.client.transport import Transport
from modelyard.client.watching import finished_checkpoints
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import MOST_CANDIDATES
from modelyard.schemas.events import SubmissionCreated
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.record import Record
from modelyard.schemas.source import is_folder
from modelyard.schemas.submission import Submission
from modelyard.schemas.sweep import SWEEP_PREFIX
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

if TYPE_CHECKING:
    from modelyard.client.asynchronous import Client

log = logging.getLogger(__name__)

_Wanted = Record | SubmissionCreated
_LOOKUPS_AT_ONCE = 8
_VERSIONS_READ = 2 * MOST_CANDIDATES


def check_candidates(candidates: Sequence[Model], fields: Mapping[str, Any]) -> None:
    """Raise for each mistake that can be found without an installation."""
    naming.check_fields(fields)
    for model in candidates:
        if _may_be_id(model):
            continue
        if run := naming.run_of(model, fields):
            naming.require_checkpoints(run)
            _check_count(len(run.checkpoints) * len(naming.variants(model, fields)))


async def submit_candidates(
    client: "Client",
    candidates: Sequence[Model],
    fields: Mapping[str, Any],
    *,
    evaluate: bool = False,
    hf_auth_token: str | None = None,
) -> list[Record]:
    """Each candidate's record, once, in the order given. It waits for no deployment."""
    naming.check_fields(fields)
    wanted: list[_Wanted] = []
    for model in candidates:
        if _may_be_id(model) and (records := await _records_named(client, model)):
            caller = (await (await client._connected()).account()).developer
            for record in records:
                wanted += await off_loop(
                    partial(naming.of_record, record, fields, evaluate, caller)
                )
        else:
            wanted += await off_loop(partial(naming.of_model, model, fields, evaluate))
    return await _deploy_all(client, wanted, hf_auth_token)


async def submit_run(
    client: "Client", run: Model, fields: Mapping[str, Any], evaluate: bool, token: str | None
) -> list[Record]:
    await off_loop(partial(naming.require_run, run, fields))
    wanted = await off_loop(partial(naming.of_model, run, fields, evaluate))
    return await _deploy_all(client, wanted, token)


async def watch_run(
    client: "Client", run: Model, fields: Mapping[str, Any], evaluate: bool, token: str | None
) -> AsyncGenerator[Record]:
    folder = (await off_loop(partial(naming.require_run, run, fields))).folder
    await (await client._connected()).account()  # no stack, or a wrong key, shows at once
    log.info("Watching %s until the training ends.", folder)
    base = naming.variants(run, fields)[0].base_model
    async with contextlib.aclosing(finished_checkpoints(folder, base)) as finished:
        async for each in finished:
            make = partial(naming.of_checkpoint, run, fields, evaluate, each.run, each.folder)
            try:
                records = await _deploy_all(client, await off_loop(make), token)
            except PermanentError:
                if await each.is_intact():
                    raise
            else:
                for record in records:
                    yield record


async def _deploy_all(
    client: "Client", wanted: Sequence[_Wanted], token: str | None
) -> list[Record]:
    transport = await client._connected()
    account = await transport.account()
    sender = DataSender(transport)
    wanted = [it if isinstance(it, Record) else await sender.submission(it) for it in wanted]
    earlier = await _earlier(transport, wanted)
    # A redeploy takes no token, for want of which a submission may have failed.
    usable = [each for each in earlier if not (token and each.status == "failed")]
    chosen = _choose(wanted, usable, account)
    new = [each for each in chosen if not isinstance(each, Record)]
    uploads = _uploads(each for each in earlier if each.developer_uid == account.developer)
    _check_count(len(chosen))
    _check_ids(new)
    unsent = {each.model_repo for each in new if _files(each) not in uploads}
    account.require_room(
        sum(not (isinstance(each, Record) and _is_live(each)) for each in chosen),
        await off_loop(lambda: sum(weight_bytes(Path(each)) for each in filter(is_folder, unsent))),
    )
    records = []
    for each in chosen:
        if isinstance(each, Record):
            records.append(await _brought_back(client, each))
            continue
        model = each.model_repo if each.resubmits else uploads.get(_files(each), each.model_repo)
        created = each.model_copy(update={"model_repo": model})
        local = {f for f in local_folders(created) if os.path.isdir(getattr(created, f))}
        records.append(await transport.submit(created, token, local))
        uploads |= _uploads(records[-1:])
    return records


def _may_be_id(model: Model) -> TypeGuard[str]:
    return isinstance(model, str) and is_submission_id(model)


async def _records_named(client: "Client", name: str) -> list[Record]:
    """None for a folder. An id comes first, since only a folder can be spelled another way."""
    transport = await client._connected()
    try:
        if record := await transport.get(name):
            if os.path.isdir(name):
                message = "%s is taken as a submission's id. For the folder, write ./%s."
                log.warning(message, name, name)
            return [record]
    except PermanentError as error:
        if error.code != "forbidden" or not os.path.isdir(name):
            raise
    if os.path.isdir(name):
        return []
    if name.startswith(SWEEP_PREFIX):
        return _candidates_among(name, await client.members(name))
    try:
        return [await client.status(name)]
    except PermanentError as error:
        cure = f"Nor is it a folder. For the Hub's model of that name, write {name}@main."
        raise PermanentError(error.code, f"{error.message} {cure}") from error


def _candidates_among(sweep_id: str, named: list[Record]) -> list[Record]:
    """Anyone can give a submission a sweep's id, so the sweep is its first member's owner's."""
    members = [each for each in named if each.developer_uid == named[0].developer_uid]
    kept = [each for each in members if not _is_removed(each)] or members
    for each in named:
        if each not in kept:
            why = "torn down" if each in members else "another developer's"
            log.warning("Left %s out of %s, as it is %s.", each.submission_id, sweep_id, why)
    return kept


async def _earlier(transport: Transport, wanted: Sequence[_Wanted]) -> list[Record]:
    """Those that may be what is wanted. They are found by id, however many records there are."""
    new = [each for each in wanted if not isinstance(each, Record)]
    found = [each for each in wanted if isinstance(each, Record)]

    async def look_up(stem: str) -> None:
        found.extend(await transport.versions(stem, _VERSIONS_READ))

    await for_each({each.id_stem for each in new}, look_up, _LOOKUPS_AT_ONCE)
    for name in {each.submission_id for each in new if each.submission_id}:
        found += filter(None, [await transport.get(name)])
    return [record for record in found if not _is_removed(record)]


def _choose(wanted: Sequence[_Wanted], earlier: list[Record], account: Account) -> list[_Wanted]:
    """What is wanted, with a record in the place of each submission that has one, and each once."""
    known: dict[str, list[Record]] = {}
    for record in sorted(earlier, key=lambda each: (_is_live(each), each.timestamp), reverse=True):
        known.setdefault(_identity(record.submission, account), []).append(record)
    chosen: dict[str, _Wanted] = {}
    for each in wanted:
        if isinstance(each, Record):
            chosen.setdefault(each.submission_id, each)
            continue
        identity = _identity(each.submission, account)
        found = next((r for r in known.get(identity, ()) if _is_evaluated_as(r, each)), None)
        if found and found.model_revision and not (each.stamp or each.source[1]):
            said = "%s is %s, at commit %.12s. For a later commit, write %s@COMMIT."
            repo = each.source[0]
            log.info(said, repo, found.submission_id, found.model_revision, repo)
        chosen.setdefault(found.submission_id if found else identity, found or each)
    return list(chosen.values())


def _identity(submission: Submission, account: Account) -> str:
    """The same for the same weights, settings and owner."""
    fields = submission.model_dump(mode="json", exclude={"sweep_id", "training", "evaluations"})
    fields["developer_uid"] = submission.developer_uid or account.developer
    if submission.stamp and (is_folder(submission.model_repo) or submission.upload_id):
        fields |= {"model_repo": None, "resubmits": None}
    return json.dumps(fields, sort_keys=True)


def _files(submission: Submission) -> tuple[str | None, bool]:
    """What decides an upload: with a base_model, whole weights beside an adapter stay behind."""
    return submission.stamp, submission.base_model is None


def _uploads(records: Iterable[Record]) -> dict[tuple[str | None, bool], str]:
    """A folder that has been sent need not be hashed again for other settings."""
    submissions = (record.submission for record in records)
    return {_files(each): each.model_repo for each in submissions if each.upload_id and each.stamp}


def _is_evaluated_as(record: Record, wanted: Submission) -> bool:
    has, asked = record.submission.evaluations, wanted.evaluations
    return has is None or (asked is not None and {*asked} <= {*has})


def _is_live(record: Record) -> bool:
    return record.status in ("pending", "deployed")


def _is_removed(record: Record) -> bool:
    return record.status == "torndown" or record.is_being_torn_down


async def _brought_back(client: "Client", record: Record) -> Record:
    try:
        return record if _is_live(record) else await client.redeploy(record.submission_id)
    except PermanentError:
        if _is_live(record := await client.status(record.submission_id)):
            return record  # another command was first
        raise


def _check_count(count: int) -> None:
    if count > MOST_CANDIDATES:
        raise PermanentError(
            "bad_submission",
            f"These are {count:,} candidates, and the limit is {MOST_CANDIDATES}. Name fewer, "
            "such as some of a run's checkpoints.",
        )


def _check_ids(submissions: Iterable[Submission]) -> None:
    named = [each.submission_id for each in submissions if each.submission_id]
    if twice := next((name for name in named if named.count(name) > 1), None):
        message = f"Several candidates would have the id {twice}. Leave submission_id out."
        raise PermanentError("bad_submission", message)

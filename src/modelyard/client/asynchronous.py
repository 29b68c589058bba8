"""The async client, which works the same over NATS and through a gateway."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from modelyard.client.calibration_data import DataSender
from modelyard.client.candidates import submit_candidates, submit_run, watch_run
from modelyard.client.comparisons import Comparing
from modelyard.client.login import find_gateway
from modelyard.client.questions import USUAL_ROWS, Data, make_question
from modelyard.client.reading import Reading, is_settled
from modelyard.client.submissions import (
    Model,
    check_folder,
    local_folders,
    make_resubmission,
    make_submission,
    make_sweep,
    taken_over,
    to_resubmit,
)
from modelyard.client.transport import Transport, open_transport
from modelyard.errors import PermanentError
from modelyard.schemas import events
from modelyard.schemas.artifact import Scheme
from modelyard.schemas.comparison import Comparison, JudgeChoice
from modelyard.schemas.export import Exported
from modelyard.schemas.prompting import Conversation, Message
from modelyard.schemas.record import Record
from modelyard.schemas.stages import EVALUATION_OF, Evaluation
from modelyard.schemas.submission import Submission
from modelyard.schemas.sweep import Sweep
from modelyard.settings import Settings
from modelyard.settings.remote import overruled
from modelyard.system.threads import off_loop

if TYPE_CHECKING:
    from modelyard.inference.chat import Reply

log = logging.getLogger(__name__)


class Client(Reading, Comparing):
    """Submits models and follows them. It connects on first use; `async with` closes it.

    With no arguments it reads the same settings as the command line. A failure raises a
    `ModelyardError`, but a submission that fails is a result: see its record's `error`.
    """

    def __init__(
        self,
        nats_url: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        settings: Settings | None = None,
        url: str | None = None,
        key: str | None = None,
    ) -> None:
        given = {"nats_url": nats_url, "home": home and Path(home), "url": url, "key": key}
        given = {name: value for name, value in given.items() if value is not None}
        if settings is None or given:
            settings = Settings.load(**overruled(given, dict(settings)) if settings else given)
        self._settings = settings
        self._resources = contextlib.AsyncExitStack()
        self._opening = asyncio.Lock()
        self._transport: Transport | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._transport = None
        await self._resources.aclose()

    async def submit(
        self,
        /,
        model: Model,
        *,
        wait: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> Record:
        """Submit a model. With `wait`, return once it is deployed or has failed."""
        created = events.SubmissionCreated(**dict(make_submission(model, fields)))
        return await self._submit(created, hf_auth_token, local_folders(created), wait)

    async def resubmit(
        self,
        submission_id: str,
        /,
        *,
        wait: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> Record:
        """Submit the same again under a new id, with `fields` changed."""
        earlier, own = await self._to_start_from(submission_id, fields)
        created = events.SubmissionCreated(
            **dict(make_resubmission(own, fields, submission_id)),
            is_internal_developer=earlier.is_internal_developer,
        )
        local = local_folders(created) & {*fields}
        return await self._submit(created, hf_auth_token, local, wait, earlier)

    async def submit_sweep(
        self,
        /,
        model: Model,
        sweep: Mapping[str, Any] | None = None,
        *,
        wait: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> list[Record]:
        """Submit once for each combination of values, as of `{"temperature": [0.7, 1.0]}`.

        A submission file may hold the sweep. With `wait`, return once each has its verdict.
        """
        made = make_sweep(model, fields | {"sweep": sweep})
        local = {field for member in made.members() for field in local_folders(member)}
        return await self._submit_sweep(made, hf_auth_token, local, wait)

    async def resubmit_sweep(
        self,
        submission_id: str,
        /,
        sweep: Mapping[str, Any],
        *,
        wait: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> list[Record]:
        """Submit the same again for each combination of values, with `fields` changed."""
        earlier, own = await self._to_start_from(submission_id, fields)
        again = to_resubmit(own, fields, submission_id)
        made = make_sweep(again, fields | {"sweep": sweep})
        local = {field for member in made.members() for field in local_folders(member)}
        local &= {*fields, *made.values}
        return await self._submit_sweep(made, hf_auth_token, local, wait, earlier)

    async def submit_run(
        self,
        /,
        run: Model,
        *,
        wait: bool = False,
        evaluate: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> list[Record]:
        """Submit a training run's checkpoints as `compare` would, less those that are there."""
        records = await submit_run(self, run, fields, evaluate, hf_auth_token)
        return [await self.wait(each.submission_id) for each in records] if wait else records

    def watch_run(
        self,
        /,
        run: Model,
        *,
        evaluate: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> AsyncGenerator[Record]:
        """As `submit_run`, each checkpoint once it is written, until the training has ended."""
        return watch_run(self, run, fields, evaluate, hf_auth_token)

    async def compare(
        self,
        /,
        *candidates: Model,
        data: Data | None = None,
        rows: int = USUAL_ROWS,
        judge: str | JudgeChoice | None = None,
        judge_key: str | None = None,
        wait: bool = False,
        evaluate: bool = False,
        hf_auth_token: str | None = None,
        **fields: Any,
    ) -> Comparison:
        """Find the best of some runs, models or ids. `fields` are for those that it submits.

        With `wait`, return once it is over, or waits for your votes.
        """
        question = await off_loop(lambda: make_question(data, judge, rows))
        records = await submit_candidates(
            self, candidates, fields, evaluate=evaluate, hf_auth_token=hf_auth_token
        )
        ids = [record.submission_id for record in records]
        begun = await self.start_comparison(ids, question, judge_key)
        return await self.wait_for_comparison(begun.comparison_id) if wait else begun

    async def export(
        self,
        submission_id: str,
        out: str | os.PathLike[str],
        *,
        scheme: Scheme | None = None,
        base_model: str | None = None,
        calibrate: bool | None = None,
        calibration_data: str | os.PathLike[str] | None = None,
    ) -> Exported:
        """Write its weights, template, sampling and model card into a new or empty folder."""
        from modelyard.client.exporting import export  # slow, and only this needs it

        transport, record = await self._connected(), await self.status(submission_id)
        return await export(
            transport,
            record,
            out,
            self._settings,
            scheme=scheme,
            base_model=base_model,
            calibrate=calibrate,
            calibration_data=calibration_data,
        )

    async def retry(
        self, submission_id: str, stage: Evaluation | None = None, *, wait: bool = False
    ) -> Record:
        """Run the profile or the score again; with no `stage`, whatever has failed."""
        record = await self.status(submission_id)
        if stage is None and record.status == "failed":
            record = await self.redeploy(submission_id)
        else:
            failed = [run.name for run in record.stages if run.state == "failed"]
            again = [stage] if stage else [*filter(None, map(EVALUATION_OF.get, failed))]
            if failed and not again:
                raise PermanentError(
                    "rejected",
                    f"The {failed[0]} stage of {submission_id} has failed, and cannot run again by "
                    f"itself. `modelyard status {submission_id}` says why, and what to do.",
                )
            if not again:
                raise PermanentError(
                    "rejected",
                    f"No stage of {submission_id} has failed. To run the profile or the score "
                    "again all the same, name it.",
                )
            for name in again:
                record = await self._request_for(submission_id, events.StageRetry(stage=name))
        return await self.wait(submission_id, is_settled) if wait else record

    async def pin(self, submission_id: str, pinned: bool = True) -> Record:
        """Keep the model from being retired, or with False stop doing so."""
        return await self._request_for(submission_id, events.SubmissionPin(pinned=pinned))

    async def deactivate(self, submission_id: str, *, wait: bool = False) -> Record:
        """Remove the service and keep the artifact. With `wait`, return once it is gone."""
        record = await self._request_for(submission_id, events.SubmissionDeactivate())
        return await self.wait(submission_id, is_settled) if wait else record

    async def redeploy(self, submission_id: str, *, wait: bool = False) -> Record:
        """Bring back a failed, inactive or torn down submission."""
        record = await self._request_for(submission_id, events.SubmissionRedeploy())
        return await self.wait(submission_id) if wait else record

    async def teardown(self, submission_id: str, *, wait: bool = False) -> Record:
        """Remove the service and the artifact. With `wait`, return once that is proven."""
        record = await self._request_for(submission_id, events.SubmissionTeardown())
        return await self.wait(submission_id, is_settled) if wait else record

    async def ready(self, submission_id: str) -> str:
        """The model's name, once any restore is over. Raises if it cannot be chatted with."""
        name, _ = await self._ready(submission_id)
        return name

    async def chat(self, submission_id: str, conversation: str | Conversation) -> "Reply":
        """The model's reply to one message, or to a conversation."""
        if isinstance(conversation, str):
            conversation = Conversation(chat_history=[Message(sender="user", message=conversation)])
        if excess := conversation.excess():
            raise PermanentError("too_large", excess)
        _, asleep = await self._ready(submission_id)
        if asleep:
            log.info("%s is asleep and is being woken, so this reply takes longer.", submission_id)
        return await (await self._connected()).chat(submission_id, conversation)

    async def _to_start_from(
        self, submission_id: str, fields: Mapping[str, Any]
    ) -> tuple[Record, Submission]:
        earlier = await self.status(submission_id)
        caller = (await (await self._connected()).account()).developer
        return earlier, taken_over(earlier, caller, fields)

    async def _submit(
        self,
        created: events.SubmissionCreated,
        token: str | None,
        local: set[str],
        wait: bool,
        earlier: Record | None = None,
    ) -> Record:
        if "model_repo" in local or find_gateway(self._settings) is None:
            check_folder(created, self._settings, earlier)
        transport = await self._connected()
        created = await DataSender(transport).submission(created)
        record = await transport.submit(created, token, local)
        return await self.wait(record.submission_id) if wait else record

    async def _submit_sweep(
        self,
        sweep: Sweep,
        token: str | None,
        local: set[str],
        wait: bool,
        earlier: Record | None = None,
    ) -> list[Record]:
        if "model_repo" in local or find_gateway(self._settings) is None:
            for submission in sweep.members() if sweep.common.resubmits else [sweep.common]:
                check_folder(submission, self._settings, earlier)
        internal = earlier is None or earlier.is_internal_developer
        transport = await self._connected()
        sweep = await DataSender(transport).sweep(sweep)
        records = await transport.submit_sweep(sweep, token, local, internal=internal)
        return [await self.wait(each.submission_id) for each in records] if wait else records

    async def _ready(self, submission_id: str) -> tuple[str, bool]:
        """The model's name, and whether it is asleep."""
        try:
            record = await self.status(submission_id)
        except PermanentError as error:
            if error.code != "forbidden":  # any key may chat, and only an owner's sees the record
                raise
            return await (await self._connected()).name_and_sleep(submission_id)
        if record.is_due("restore", record.generation):
            record = await self.wait(submission_id, lambda r: not r.is_due("restore", r.generation))
        if not record.is_serving:
            raise PermanentError("not_deployed", record.why_not_serving)
        return record.model_name, record.is_asleep

    async def _request_for(self, submission_id: str, request: events.Request) -> Record:
        record = await self.status(submission_id)
        return await (await self._connected()).ask(record, request)

    async def _connected(self) -> Transport:
        async with self._opening:
            if self._transport is None:
                opening = open_transport(self._settings)
                self._transport = await self._resources.enter_async_context(opening)
            return self._transport

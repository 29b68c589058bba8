"""Takes the checkpoint through every stage on a real local stack, with a row for each."""

import contextlib
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from benchmarks.real_size.rates import Rates, server_rates
from benchmarks.real_size.report import BenchmarkError, Table, check_record, describe_rates
from modelyard import Client, Settings
from modelyard.schemas.artifact import MANIFEST_NAME, Manifest
from modelyard.schemas.record import Record
from modelyard.schemas.service import engine_label
from modelyard.schemas.stages import Stage
from modelyard.services import NAMES
from modelyard.stack.supervisor import local_stack
from modelyard.system.tasks import guarded

NAME = "real-size"
_LOG_LINES = 30


async def run_stages(
    settings: Settings, model: Path, fields: dict[str, Any], kept: Path, table: Table
) -> tuple[Record, Rates]:
    """The record before its teardown, and its service's rates. The artifact stays as `kept`."""
    started = time.time()
    async with local_stack(settings, NAMES) as stack, Client(settings=settings) as client:
        await table.row("start the stack", started, "cpu")
        stages = _Stages(client, settings, table)
        try:
            return await guarded(stages.run(model, fields, kept), stack.supervise(print))
        except BaseException:  # a time-out too. The log goes with the scratch folder.
            with contextlib.suppress(Exception):
                lines = [line.entry async for line in client.logs(NAME)]
                print("\nThe end of the submission's log:", *lines[-_LOG_LINES:], sep="\n")
            raise


@dataclass
class _Stages:
    client: Client
    settings: Settings
    table: Table
    shown: set[Stage] = field(default_factory=set)

    async def run(self, model: Path, fields: dict[str, Any], kept: Path) -> tuple[Record, Rates]:
        await self.client.submit(str(model), submission_id=NAME, **fields)
        record = await self._follow()
        if not (record.endpoint and record.service and record.profile and record.family_friendly):
            raise BenchmarkError(f"The submission settled as {record.status} with work undone.")
        shutil.copytree(_artifact_folder(record), kept, copy_function=os.link)

        started = time.time()
        rates = await server_rates(record.endpoint, NAME, kept, record.generation_params)
        await self.table.row("live service", started, record.service.device, describe_rates(rates))

        await self.client.teardown(NAME)
        await self._follow()
        return record, rates

    async def _follow(self) -> Record:
        async with contextlib.aclosing(self.client.watch(NAME)) as records:
            while True:
                record = await anext(records)
                for run in record.stages:
                    if run.state == "done" and run.name not in self.shown:
                        self.shown.add(run.name)
                        since = run.start.timestamp() if run.start else time.time()
                        device, note = self._describe(record, run.name)
                        await self.table.row(run.name, since, device, note, seconds=run.seconds)
                check_record(record, has_gpu=self.table.watch.has_gpu)
                if record.is_settled:
                    return record

    def _describe(self, record: Record, stage: Stage) -> tuple[str, str]:
        """The device of a stage that is done, and its result."""
        service = record.service
        if stage == "quantize" and (artifact := record.artifact):
            text = (_artifact_folder(record) / MANIFEST_NAME).read_bytes()
            devices = sorted(set(Manifest.model_validate_json(text).devices.values()))
            return "+".join(devices) or "-", f"{artifact.scheme}, {artifact.bytes / 1e9:.2f} GB"
        if stage == "deploy" and service:
            return service.device, engine_label(service.engine)
        if stage == "check" and service and record.stress:
            return service.device, f"{record.stress.mean:.2f} s a reply"
        if stage == "deploy_profiler":
            return record.ledger.profiler_device or "-", ""
        if stage == "profile" and (profile := record.profile):
            return profile.device or "-", " ".join(
                [f"{profile.requests} requests.", *profile.notes]
            )
        if stage == "score" and service and (score := record.family_friendly):
            return service.device, f"{score.count} replies, judged on {self.settings.scorer_device}"
        return "-", ""


def _artifact_folder(record: Record) -> Path:
    assert record.artifact is not None
    return Path(unquote(urlsplit(record.artifact.uri).path))

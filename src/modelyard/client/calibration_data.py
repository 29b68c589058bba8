"""Sends the files that submissions name as calibration data, and names their digests instead."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from modelyard.documents.calibration_data import read_calibration_data
from modelyard.schemas.calibration import CalibrationData, is_digest
from modelyard.schemas.submission import Submission
from modelyard.schemas.sweep import Sweep
from modelyard.system.threads import off_loop

if TYPE_CHECKING:
    from modelyard.client.transport import Transport

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Submission)

_FIELD = "calibration_data"


async def read_aloud(file: Path) -> CalibrationData:
    """Says what it holds, and what was left out."""
    data, notes = await off_loop(lambda: read_calibration_data(file.expanduser()))
    log.log(logging.WARNING if notes[1:] else logging.INFO, "\n".join(notes))
    return data


@dataclass(frozen=True)
class DataSender:
    """It sends each file once."""

    _transport: "Transport"
    _digests: dict[tuple[str, str | None], str] = field(default_factory=dict)

    async def submission(self, submission: S) -> S:
        if submission.calibration_data is None:
            return submission
        digest = await self._sent(submission.calibration_data, submission.developer_uid)
        return submission.model_copy(update={_FIELD: digest})

    async def sweep(self, sweep: Sweep) -> Sweep:
        values = dict(sweep.values)
        if _FIELD in values:
            developer = sweep.common.developer_uid
            values[_FIELD] = [await self._sent(each, developer) for each in values[_FIELD]]
        return Sweep(await self.submission(sweep.common), values)

    async def _sent(self, named: str | None, developer: str | None) -> Any:
        if named is None or is_digest(named):
            return named
        if (named, developer) not in self._digests:
            data = await read_aloud(Path(named))
            self._digests[named, developer] = await self._transport.keep_data(data, developer)
        return self._digests[named, developer]

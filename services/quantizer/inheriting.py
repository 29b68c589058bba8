"""Finds the submission whose artifact stands in for a resubmission's folder, once that is gone."""

import os

from modelyard.errors import PermanentError
from modelyard.schemas.record import Record
from modelyard.schemas.resubmission import why_folder_is_needed
from modelyard.settings import Settings
from modelyard.state.records import Records
from modelyard.system.threads import off_loop


async def stand_in(record: Record, records: Records, settings: Settings) -> Record | None:
    """None if the source is to be read as usual, which refuses whoever may name no folder."""
    asked = record.submission
    if not (asked.resubmits and settings.allow_folders and record.is_internal_developer):
        return None
    # os.path, because pathlib raises for a name that is too long or an unknown ~user.
    if await off_loop(lambda: os.path.isdir(os.path.expanduser(asked.model_repo))):  # noqa: PTH111, PTH112
        return None
    earlier = await records.get(asked.resubmits)
    if message := why_folder_is_needed(asked, earlier):
        raise PermanentError("no_such_model", message)
    return earlier

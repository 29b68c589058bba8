"""Each developer's calibration data, which their submissions name by its digest."""

import hashlib
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.calibration import MOST_DATA_BYTES, CalibrationData, is_digest

MOST_KEPT = 100


class _Recent(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    digests: tuple[str, ...] = ()
    """The one that was sent or used last comes first."""


@dataclass(frozen=True)
class KeptData:
    """The data of one `developer_uid`. No digest leads from it to another's."""

    _owner: str
    _data: Table[CalibrationData]
    _recent: Table[_Recent]

    @classmethod
    async def open(cls, link: Link, developer: str | None) -> Self:
        return cls(
            hashlib.sha256((developer or "").encode()).hexdigest()[:32],
            await open_table(link, "calibration", CalibrationData),
            await open_table(link, "calibration", _Recent),
        )

    async def keep(self, data: CalibrationData) -> str:
        """Returns its digest."""
        if (size := len(data.model_dump_json().encode())) > MOST_DATA_BYTES:
            raise PermanentError(
                "too_large",
                f"The calibration data takes {size:,} bytes as JSON, and the limit is "
                f"{MOST_DATA_BYTES >> 10} KiB. Send a sample of it.",
            )
        await self._put_first(digest := data.digest)
        await self._data.create(self._key(digest), data)
        return digest

    async def use(self, named: str) -> CalibrationData:
        if not is_digest(named):
            raise PermanentError(
                "no_calibration_data",
                "calibration_data is no digest, and a server opens no file for it. Submit with the "
                "command line or the client, or give the digest from POST /calibration-data.",
            )
        if (data := await self._data.get(self._key(named))) is None:
            raise PermanentError(
                "no_calibration_data",
                f"The calibration data {named[:19]} is not among the {MOST_KEPT} that this "
                "submission's developer has sent or used last. Submit with its file again.",
            )
        await self._put_first(named)
        return data

    async def _put_first(self, digest: str) -> None:
        def moved(recent: _Recent | None) -> _Recent:
            return _Recent(digests=(*dict.fromkeys((digest, *(recent or _Recent()).digests)),))

        # Data goes before its mention does, so that a kill leaves none that nothing lists.
        for old in (await self._recent.change(self._owner, moved)).digests[MOST_KEPT:]:
            await self._data.delete(self._key(old))
            await self._forget(old)

    async def _forget(self, digest: str) -> None:
        def without(recent: _Recent | None) -> _Recent:
            return _Recent(digests=tuple(d for d in (recent or _Recent()).digests if d != digest))

        await self._recent.change(self._owner, without)

    def _key(self, digest: str) -> str:
        return f"{self._owner}.{digest.partition(':')[2]}"

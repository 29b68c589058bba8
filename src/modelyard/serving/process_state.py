"""`service.json`, by which a local inference service's process is found, and ended."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from operator import not_
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from modelyard.errors import BlockedError, TemporaryError
from modelyard.schemas.service import ServiceId
from modelyard.schemas.unknown import rewritten
from modelyard.serving.placement import Placement
from modelyard.system.files import write_private
from modelyard.system.processes import ProcessId, end_writers

LOG = "service.log"

_NAME = "service.json"
_STOP_SECONDS = 3


class _Format(BaseModel):
    format_version: int = 1


class ProcessState(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    id: ServiceId
    port: int
    process: ProcessId
    placement: Placement | None = None
    """None if release 0.1.0 started it."""
    ready: bool = False
    asleep: bool = False
    """Noted before the process is ended, so that it is never taken for one that died."""
    weights: str = ""
    """The folder that the engine was given."""
    stamps: dict[str, str] = Field(default={}, exclude_if=not_)
    """Of each artifact's folder that it reads, as its hashes were checked."""

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def has_changed_files(self) -> bool:
        """An engine maps its files, so a write to one can reach its replies."""
        return any(stamp_of(Path(folder)) != stamp for folder, stamp in self.stamps.items())

    def runs(self, folder: Path) -> bool:
        return self.process.is_alive(folder / LOG)

    def write(self, folder: Path) -> None:
        write_private(folder / _NAME, self.model_dump_json())

    def note(self, folder: Path, **changes: object) -> None:
        file, noted = folder / _NAME, self.model_copy(update=changes)
        write_private(file, rewritten(file.read_bytes(), self, noted).decode())


def read_state(folder: Path) -> ProcessState | None:
    """None also if the file is damaged. The service is then lost, and `end` still finds it."""
    with contextlib.suppress(FileNotFoundError, ValidationError):
        data = (folder / _NAME).read_bytes()
        if _Format.model_validate_json(data).format_version > 1:
            message = f"{folder / _NAME} was written by a newer version of modelyard. Upgrade."
            raise BlockedError("unknown_format", message)
        return ProcessState.model_validate_json(data)
    return None


def readable_states(folders: Iterable[Path]) -> Iterator[tuple[Path, ProcessState]]:
    for folder in sorted(folders):
        with contextlib.suppress(BlockedError):
            if state := read_state(folder):
                yield folder, state


def end(state: ProcessState | None, folder: Path) -> None:
    log = folder / LOG
    if not (state.process.end(_STOP_SECONDS, log) if state else end_writers(log, _STOP_SECONDS)):
        message = f"The process that writes to {log} is still there after SIGKILL."
        raise TemporaryError("service_remains", message)


def stamp_of(folder: Path) -> str:
    """It changes when a file of weights is written to or replaced, and not with its mode."""
    found = []
    for file in sorted(folder.glob("*.safetensors")):
        with contextlib.suppress(FileNotFoundError):
            status = file.stat()
            found.append((file.name, status.st_ino, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:32]

"""`endpoints.json`, by which commands and programs find the running local stack."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from modelyard.errors import PermanentError
from modelyard.settings import Settings
from modelyard.system.files import write_private
from modelyard.system.processes import is_of_another_folder

_NAME = "endpoints.json"


class Endpoints(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    nats_url: str
    gateway_url: str | None = None
    admin_key: str | None = None
    pids: dict[str, int]

    @classmethod
    def read(cls, home: Path) -> Self | None:
        """None also if it is damaged, or came with a copy of the home of a running stack."""
        try:
            found = cls.model_validate_json((home / _NAME).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None
        logs = {pid: home / "logs" / f"{name}.log" for name, pid in found.pids.items()}
        return None if any(map(is_of_another_folder, logs, logs.values())) else found

    def write(self, home: Path) -> None:
        """Unless the file says just this."""
        file, text = home / _NAME, self.model_dump_json(indent=2) + "\n"
        if not file.exists() or file.read_bytes() != text.encode():
            write_private(file, text)

    @staticmethod
    def remove(home: Path) -> None:
        (home / _NAME).unlink(missing_ok=True)


def find_bus(settings: Settings) -> str:
    """The NATS URL of the settings, or else of the local stack."""
    if settings.nats_url is not None:
        return settings.nats_url.get_secret_value()
    if endpoints := Endpoints.read(settings.home):
        return endpoints.nats_url
    raise PermanentError(
        "no_stack",
        f"No local stack is running in {settings.home}. Start one with `modelyard up`, "
        "or set MODELYARD_NATS_URL to your own NATS.",
    )

"""Which gateway commands and clients go through, and `login.json`, which remembers one."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from modelyard.documents import read_document
from modelyard.errors import PermanentError
from modelyard.settings import Settings
from modelyard.settings.remote import RemoteSettings
from modelyard.system.disk import using_folder
from modelyard.system.files import make_folder, write_private

_NAME = "login.json"


@dataclass(frozen=True)
class Login:
    url: str
    key: str = field(repr=False)

    def save(self, home: Path) -> Path:
        saved = {"format_version": 1, "url": self.url, "key": self.key}
        with using_folder(home):
            make_folder(home, 0o700)
            write_private(home / _NAME, json.dumps(saved, indent=2) + "\n")
        return home / _NAME


def forget_login(home: Path) -> bool:
    """False if there was none."""
    if found := has_login(home):
        with using_folder(home):
            (home / _NAME).unlink()
    return found


def has_login(home: Path) -> bool:
    return (home / _NAME).exists()


def find_gateway(settings: Settings) -> Login | None:
    """That of `url`; or else, unless `nats_url` is set, the saved one. None means NATS."""
    if settings.url is None and settings.nats_url is not None:
        return None
    key = settings.key.get_secret_value() if settings.key else None
    saved = None if settings.url and key else _saved(settings.home)
    url = settings.url or (saved.url if saved else None)
    if url is None:
        return None
    if key := key or (saved.key if saved and saved.url == url else None):
        return Login(url, key)
    raise PermanentError(
        "bad_settings",
        f"There is no key for {url}. Run `modelyard login {url}`, or set MODELYARD_KEY.",
    )


def _saved(home: Path) -> Login | None:
    if not has_login(home):
        return None
    try:
        fields = read_document(home / _NAME)
        saved = RemoteSettings.model_validate(fields)
        if fields.get("format_version") == 1 and saved.url and saved.key:
            return Login(saved.url, saved.key.get_secret_value())
        cause = f"{home / _NAME} needs a url, a key and a format_version of 1."
    except ValidationError:  # whose message could quote the key
        cause = f"The url or the key in {home / _NAME} is not valid."
    except PermanentError as error:
        cause = error.message
    raise PermanentError("bad_file", f"{cause} Run `modelyard login URL` or `modelyard logout`.")

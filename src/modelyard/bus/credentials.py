"""Turns the settings' token, password, `.creds` file and certificates into connection options."""

import re
import ssl
from pathlib import Path
from typing import Any

from nats.aio.client import RawCredentials

from modelyard.documents import decode_text
from modelyard.errors import PermanentError
from modelyard.settings import Settings

_SECTIONS = ("NATS USER JWT", "USER NKEY SEED")


def connection_options(settings: Settings) -> dict[str, Any]:
    """Blocks, if there are files to read."""
    token, password = settings.nats_token, settings.nats_password
    options = {
        # A Secret that was made from a file ends in a newline.
        "token": token and token.get_secret_value().strip(),
        "user": settings.nats_user and settings.nats_user.strip(),
        "password": password and password.get_secret_value().rstrip("\r\n"),
        "user_credentials": settings.nats_credentials and _credentials(settings.nats_credentials),
        "tls": _tls(settings),
    }
    return {name: value for name, value in options.items() if value}


def _credentials(file: Path) -> RawCredentials:
    """nats-py reads for ever in a file that lacks a section, and cannot read one with CRLF."""
    try:
        text = decode_text(file.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise _unusable(f"nats_credentials ({file})", error) from error
    tidy = ""
    for section in _SECTIONS:
        if not (found := re.search(rf"BEGIN {section}-+\s+(\w[\w.=-]+)", text)):
            raise _unusable(f"nats_credentials ({file})", f"it has no {section}")
        tidy += f"-----BEGIN {section}-----\n{found[1]}\n------END {section}------\n"
    return RawCredentials(tidy)


def _tls(settings: Settings) -> ssl.SSLContext | None:
    authority, certificate, key = (
        path and path.expanduser()
        for path in (settings.nats_ca, settings.nats_certificate, settings.nats_key)
    )
    if authority is None and certificate is None:
        return None
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise _unusable(f"nats_ca ({authority})", error) from error
    try:
        if certificate is not None:
            context.load_cert_chain(certificate, key, password="")  # which never prompts
    except OSError as error:
        raise _unusable(f"nats_certificate ({certificate}) with its key", error) from error
    return context


def _unusable(what: str, cause: object) -> PermanentError:
    reason = getattr(cause, "strerror", None) or cause
    return PermanentError("bad_settings", f"Cannot use {what}: {reason}. Check the file.")

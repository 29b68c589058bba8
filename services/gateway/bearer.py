"""Reads the key that a request carries."""

from collections.abc import Mapping


def secret_in(headers: Mapping[str, str]) -> str:
    """From OpenAI's header, or else Chaiverse's. Empty if there is none."""
    scheme, _, secret = headers.get("Authorization", "").partition(" ")
    return (secret if scheme.lower() == "bearer" else headers.get("developer_key", "")).strip()

"""Quantize, deploy, stress-check, rank and tear down Hugging Face chat models."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from modelyard.moved import OldPaths

if TYPE_CHECKING:
    from modelyard.client import Client, SyncClient
    from modelyard.errors import ModelyardError
    from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams, Message
    from modelyard.schemas.record import Record
    from modelyard.schemas.submission import Submission
    from modelyard.settings import Settings

__all__ = [
    "Client",
    "Conversation",
    "Formatter",
    "GenerationParams",
    "Message",
    "ModelyardError",
    "Record",
    "Settings",
    "Submission",
    "SyncClient",
]

sys.meta_path.insert(0, OldPaths())

# Each is imported on first use, so that a command or a predictor pays only for what it needs.
_MODULES = {
    "Client": "client",
    "SyncClient": "client",
    "ModelyardError": "errors",
    "Conversation": "schemas.prompting",
    "Formatter": "schemas.prompting",
    "GenerationParams": "schemas.prompting",
    "Message": "schemas.prompting",
    "Record": "schemas.record",
    "Submission": "schemas.submission",
    "Settings": "settings",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'modelyard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"modelyard.{_MODULES[name]}"), name)

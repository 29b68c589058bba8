"""NATS JetStream alone: the link, streams, consumers, tables and leases. It knows no submission."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _OnFirstUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        self.step_aside()
        return getattr(importlib.import_module(self.__name__), name)

    def step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


# nats-py imports aiohttp, a quarter of a command's time, though only a ws:// URL needs it.
sys.modules.setdefault("aiohttp", _aiohttp := _OnFirstUse("aiohttp"))
try:
    importlib.import_module("nats")
finally:
    _aiohttp.step_aside()

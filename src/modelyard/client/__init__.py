"""The command line's verbs, for Python programs."""

from modelyard.client.asynchronous import Client
from modelyard.client.synchronous import SyncClient

__all__ = ["Client", "SyncClient"]

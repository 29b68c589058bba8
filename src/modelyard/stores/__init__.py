"""Where artifacts are kept. An artifact is a flat set of files under one key."""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Literal, Protocol

Access = Literal["read", "write", "delete"]
"""What a service does with artifacts."""

CHUNK_BYTES = 2**20


class ArtifactStore(Protocol):
    """A place for artifacts. A file appears whole or not at all, and then outlasts a power cut."""

    def uri(self, key: str) -> str:
        """Where an inference service finds the artifact."""

    def scratch(self, key: str) -> Path:
        """A local folder, not yet created, for work on this artifact. `delete` removes it too."""

    async def move_in(self, key: str, name: str, file: Path) -> None:
        """Store a local file, and remove the local copy."""

    async def write(self, key: str, name: str, data: bytes) -> None:
        """Store a small file."""

    async def read(self, key: str, name: str) -> bytes | None:
        """A small file's content, or None if there is no such file."""

    def stream(self, key: str, name: str, offset: int) -> AsyncGenerator[bytes]:
        """A stored file from `offset` on, in chunks of at most CHUNK_BYTES."""

    async def fetch(self, key: str, into: Path) -> Path:
        """A local folder with the artifact's files: the store's own, or else `into`, filled."""

    async def files(self, key: str) -> dict[str, int]:
        """The size of each stored file, by name."""

    async def remove(self, key: str, name: str) -> None:
        """Remove one file, if it is there."""

    async def keys(self) -> set[str]:
        """Every key under which anything is left, finished or not."""

    async def exists(self, key: str) -> bool:
        """Whether anything is left under this key, finished or not."""

    async def delete(self, key: str) -> None:
        """Remove everything under this key. Nothing there is success."""

    async def check(self, access: Access) -> None:
        """Raise what would keep a service from this use of the store."""

    async def installations(self) -> set[str]:
        """The name of this store's folder and of each beside it. Nothing in them is touched."""

    async def keeps_versions(self) -> bool:
        """Whether the store is known to keep what is deleted."""

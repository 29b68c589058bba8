"""The artifact store of one machine: a folder per artifact."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import TypeVar

from modelyard.errors import TemporaryError
from modelyard.stores import CHUNK_BYTES, Access
from modelyard.system.disk import using_folder
from modelyard.system.files import make_folder, replacing
from modelyard.system.threads import off_loop

T = TypeVar("T")


class FolderStore:
    """Keeps the artifact `key` in `root/key`, and its scratch inside it, a rename away."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def uri(self, key: str) -> str:
        return (self.root / key).as_uri()

    def scratch(self, key: str) -> Path:
        return self.root / key / ".scratch"

    async def move_in(self, key: str, name: str, file: Path) -> None:
        await self._place(key, name, lambda partial: shutil.move(file, partial))

    async def write(self, key: str, name: str, data: bytes) -> None:
        await self._place(key, name, lambda partial: partial.write_bytes(data))

    async def read(self, key: str, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return await self._run((self.root / key / name).read_bytes)
        return None

    async def stream(self, key: str, name: str, offset: int) -> AsyncGenerator[bytes]:
        try:
            file = await self._run(lambda: (self.root / key / name).open("rb"))
        except FileNotFoundError as error:
            message = f"{name} has just been removed from the store, as by a teardown."
            raise TemporaryError("artifact_gone", message) from error
        with file:
            file.seek(offset)
            while chunk := await self._run(lambda: file.read(CHUNK_BYTES)):
                yield chunk

    async def fetch(self, key: str, into: Path) -> Path:
        return self.root / key

    async def files(self, key: str) -> dict[str, int]:
        return await self._run(
            lambda: {
                file.name: file.stat().st_size
                for file in (self.root / key).glob("[!.]*")
                if file.is_file()
            }
        )

    async def newer(self, key: str, name: str) -> list[str]:
        """The files that were written to after this one, by a time that no program can set."""

        def look() -> list[str]:
            times = {file.name: file.stat().st_ctime_ns for file in (self.root / key).glob("[!.]*")}
            return [other for other, time in times.items() if time >= times.get(name, 0)]

        return await self._run(look)

    async def remove(self, key: str, name: str) -> None:
        await self._run(lambda: (self.root / key / name).unlink(missing_ok=True))

    async def keys(self) -> set[str]:
        return await self._run(lambda: {folder.name for folder in self.root.glob("*/")})

    async def exists(self, key: str) -> bool:
        return await self._run((self.root / key).exists)

    async def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self._run(lambda: shutil.rmtree(self.root / key))

    async def check(self, access: Access) -> None:
        def try_it() -> None:
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
            with os.scandir(nearest) if access == "read" else tempfile.TemporaryFile(dir=nearest):
                pass

        await self._run(try_it)

    async def installations(self) -> set[str]:
        return await self._run(lambda: {folder.name for folder in self.root.parent.glob("*/")})

    async def keeps_versions(self) -> bool:
        return False

    async def _place(self, key: str, name: str, fill: Callable[[Path], object]) -> None:
        def place() -> None:
            folder = self.root / key
            make_folder(folder)
            with replacing(folder / name) as partial:
                fill(partial)

        await self._run(place)

    async def _run(self, work: Callable[[], T]) -> T:
        with using_folder(self.root):
            return await off_loop(work)

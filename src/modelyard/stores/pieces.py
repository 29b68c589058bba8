"""An uploaded file in the store: the list of its hashes, and an object for each piece."""

from dataclasses import dataclass

from pydantic import ValidationError

from modelyard.schemas.upload import OfferedFile, hash_piece, piece_count, piece_size
from modelyard.stores import ArtifactStore
from modelyard.system.threads import off_loop

_HASHES = "hashes-v1.json"


@dataclass(frozen=True)
class Pieces:
    store: ArtifactStore
    key: str
    size: int

    async def announce(self, offered: OfferedFile) -> None:
        if await self.hashes() != offered.pieces:
            await self.store.write(self.key, _HASHES, offered.model_dump_json().encode())

    async def hashes(self) -> list[str] | None:
        """None if they were never written, or are damaged, as by a power cut."""
        data = await self.store.read(self.key, _HASHES) or b""
        try:
            return (await off_loop(lambda: OfferedFile.model_validate_json(data))).pieces
        except ValidationError:
            return None

    async def missing(self) -> list[int]:
        stored, numbers = await self.store.files(self.key), range(piece_count(self.size))
        return [n for n in numbers if stored.get(str(n)) != piece_size(self.size, n)]

    async def write(self, number: int, data: bytes, hashed: str) -> bool:
        """False, with nothing stored, if the piece has another hash."""
        if is_right := await off_loop(lambda: hash_piece(data)) == hashed:
            await self.store.write(self.key, str(number), data)
        return is_right

    async def read(self, number: int, hashed: str) -> bytes | None:
        """None if the piece is missing or damaged. A damaged one is removed, to be sent again."""
        data = await self.store.read(self.key, str(number))
        if data is not None and await off_loop(lambda: hash_piece(data)) != hashed:
            await self.store.remove(self.key, str(number))
            return None
        return data

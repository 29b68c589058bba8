"""Who uses which artifact, so that one is made once and removed with its last user.

An artifact's key is its digest and a copy number. When the last user leaves, the number is raised
in the same write. A newcomer thus gets a new key, which no deletion under way can touch.
"""

from typing import Literal

from pydantic import BaseModel

from modelyard.bus.tables import Table


class ArtifactUsage(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    copy_number: int = 0
    users: dict[str, int] = {}
    """The latest generation of each submission that uses the current copy."""
    retired: tuple[str, ...] = ()
    """Keys of earlier copies that have not yet been seen to be gone."""

    def is_earlier_copy(self, key: str) -> bool:
        number = key.rpartition("-")[2]
        return number.isdecimal() and int(number) < self.copy_number


def digest_of(key: str) -> str:
    return key.rpartition("-")[0]


def current_key(digest: str, usage: ArtifactUsage) -> str:
    return f"{digest}-{usage.copy_number}"


class ArtifactUsers:
    def __init__(self, table: Table[ArtifactUsage]) -> None:
        self._table = table

    async def usage(self, digest: str) -> ArtifactUsage | None:
        """None also for a name that is no digest, such as that of a stray folder in the store."""
        return await self._table.get(digest) if digest.isascii() and digest.isalnum() else None

    async def join(self, digest: str, submission_id: str, generation: int) -> str:
        """Become a user. Returns the key where the artifact is, or is to be made."""

        def joined(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            latest = max(generation, usage.users.get(submission_id, 0))
            return usage.model_copy(update={"users": usage.users | {submission_id: latest}})

        return current_key(digest, await self._table.change(digest, joined))

    async def leave(self, digest: str, submission_id: str, generation: int) -> tuple[str, ...]:
        """Stop being a user, unless a later generation is one. Returns the keys to delete."""

        def left(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            if usage.users.get(submission_id, generation + 1) > generation:
                return usage
            users = {user: at for user, at in usage.users.items() if user != submission_id}
            if users:
                return usage.model_copy(update={"users": users})
            retired = (*usage.retired, current_key(digest, usage))
            return ArtifactUsage(copy_number=usage.copy_number + 1, retired=retired)

        return (await self._table.change(digest, left)).retired

    async def note_gone(self, key: str) -> None:
        def forgotten(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            retired = tuple(other for other in usage.retired if other != key)
            return usage.model_copy(update={"retired": retired})

        await self._table.change(digest_of(key), forgotten)

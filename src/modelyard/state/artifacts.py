"""Who uses which artifact, so that one is made once and removed with its last user.

An artifact's key is its digest and a copy number. When the last user leaves, the number is raised
in the same write. A newcomer thus gets a new key, which no deletion under way can touch.
It is also raised for a copy that is damaged for good, which stays until its last user has left it.
"""

from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.bus.tables import Table


class ArtifactUsage(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    copy_number: int = 0
    users: dict[str, int] = {}
    """The latest generation of each submission that uses a copy."""
    retired: tuple[str, ...] = ()
    """Keys of earlier copies that have not yet been seen to be gone."""
    on_damaged: dict[str, str] = Field(default={}, exclude_if=not_)
    """The key of each user whose copy has been set aside. The others use the current one."""
    contents: dict[str, str] = Field(default={}, exclude_if=not_)
    """By key, what a copy's files were, if a second making could give others."""

    def is_earlier_copy(self, key: str) -> bool:
        number = key.rpartition("-")[2]
        return number.isdecimal() and int(number) < self.copy_number


def digest_of(key: str) -> str:
    return key.rpartition("-")[0]


def current_key(digest: str, usage: ArtifactUsage) -> str:
    return f"{digest}-{usage.copy_number}"


def keys_in_use(digest: str, usage: ArtifactUsage) -> set[str]:
    return {usage.on_damaged.get(user) or current_key(digest, usage) for user in usage.users}


def _with_user(
    digest: str, usage: ArtifactUsage, submission_id: str, generation: int | None
) -> ArtifactUsage:
    """With it on the current copy, or gone if `generation` is None. Retires what that empties."""
    users = usage.users | {submission_id: generation}
    users = {user: at for user, at in users.items() if at is not None}
    stay = users.keys() - {submission_id}
    on_damaged = {user: key for user, key in usage.on_damaged.items() if user in stay}
    after = usage.model_copy(update={"users": users, "on_damaged": on_damaged})
    used = keys_in_use(digest, after)
    emptied = keys_in_use(digest, usage) - used
    return after.model_copy(
        update={
            "copy_number": usage.copy_number + (current_key(digest, usage) in emptied),
            "retired": (*usage.retired, *sorted(emptied)),
            "contents": {key: held for key, held in usage.contents.items() if key in used},
        }
    )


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
            return _with_user(digest, usage, submission_id, latest)

        return current_key(digest, await self._table.change(digest, joined))

    async def leave(self, digest: str, submission_id: str, generation: int) -> tuple[str, ...]:
        """Stop being a user, unless a later generation is one. Returns the keys to delete."""

        def left(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            if usage.users.get(submission_id, generation + 1) > generation:
                return usage
            return _with_user(digest, usage, submission_id, None)

        return (await self._table.change(digest, left)).retired

    async def set_aside(self, key: str) -> None:
        """Leave the copy to those who use it now. Whoever joins, or joins again, gets another."""

        def aside(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            if key != current_key(digest_of(key), usage):
                return usage
            on_damaged = dict.fromkeys(usage.users, key) | usage.on_damaged
            changes = {"copy_number": usage.copy_number + 1, "on_damaged": on_damaged}
            return usage.model_copy(update=changes)

        await self._table.change(digest_of(key), aside)

    async def note_contents(self, key: str, contents: str) -> None:
        def noted(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            return usage.model_copy(update={"contents": {key: contents} | usage.contents})

        await self._table.change(digest_of(key), noted)

    async def note_gone(self, key: str) -> None:
        def forgotten(usage: ArtifactUsage | None) -> ArtifactUsage:
            usage = usage or ArtifactUsage()
            retired = tuple(other for other in usage.retired if other != key)
            return usage.model_copy(update={"retired": retired})

        await self._table.change(digest_of(key), forgotten)

"""How a submission looks to strangers, who must not read the name of a private repo or folder.

A source is private unless the Hub said that it is public. An id that was made from a private name
has an alias, which strangers see and use in its place. What a submitter typed as `submission_id`
or `model_name` was meant to be seen.
"""

import hashlib
import re
import sqlite3
from typing import NamedTuple, Self

from modelyard.schemas.keys import Key
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.record import Record
from modelyard.schemas.sweep import name_outside_its_sweep
from modelyard.services.gateway.index import Index

PRIVATE = "private"
"""What stands for the name of a repo or a folder."""

MADE_ID = re.compile(r"(?<![\w-])[a-z0-9][a-z0-9_-]{0,28}_v\d{1,12}(?![\w-])")
"""What may be an id that was made from a name."""

_TABLE = """
CREATE TABLE aliases (key TEXT PRIMARY KEY, alias, developer_uid) WITHOUT ROWID;
CREATE INDEX aliases_by_alias ON aliases (alias);
"""
_ALIAS = re.compile(rf"{PRIVATE}-[0-9a-f]{{10}}")
_SWEPT = re.compile(r" \[(?:[a-z_.]+=.*|\d+ of \d+)\]$")
_SWEPT_MODEL = re.compile(r"\b(base_model|reward_repo)=(?!null\b)(?:\"[^\"]*\"|[^,\]]+)")


class Viewer(NamedTuple):
    """Callers with the same viewer see the same."""

    sees_all: bool
    developer: str | None

    @classmethod
    def of(cls, key: Key) -> Self:
        return cls(key.role == "admin", key.name if key.role == "developer" else None)

    def owns(self, developer_uid: str | None) -> bool:
        return self.sees_all or (self.developer is not None and self.developer == developer_uid)

    def id_for(self, submission_id: str, db: sqlite3.Connection) -> str:
        """What this viewer knows a submission by, for a query of the index."""
        query = "SELECT alias, developer_uid FROM aliases WHERE key = ?"
        plain, at, generation = submission_id.partition("@")  # as earlier weights are rated
        row = db.execute(query, [plain]).fetchone()
        return submission_id if row is None or self.owns(row[1]) else f"{row[0]}{at}{generation}"

    def text_for(self, text: str, db: sqlite3.Connection) -> str:
        """The same for each id in a sentence."""
        return MADE_ID.sub(lambda found: self.id_for(found[0], db), text)


def is_alias(name: str) -> bool:
    return _ALIAS.fullmatch(name) is not None


def alias_of(record: Record) -> str | None:
    """None where the id gives nothing away."""
    stem, _, version = record.submission_id.rpartition("_v")
    if record.is_public or not (version.isdecimal() and stem == record.submission.id_stem):
        return None
    # Not from the id, or a guess at the name could be checked against it.
    seed = f"{record.ledger.admission_key} {record.timestamp.isoformat()}"
    return f"{PRIVATE}-{hashlib.sha256(seed.encode()).hexdigest()[:10]}"


def as_strangers_see(record: Record) -> Record:
    """With no private name in its id, `model_name`, `model_repo` or `reward_repo`.

    Its other fields are as they were, and are not for strangers.
    """
    given = record.submission
    hidden = {
        "model_repo": given.model_repo if record.is_public else PRIVATE,
        "model_name": _name(record),
        # Nobody has asked the Hub whether these are public.
        "reward_repo": given.reward_repo and PRIVATE,
        "base_model": given.base_model and PRIVATE,
    }
    name, submission = alias_of(record) or record.submission_id, given.model_copy(update=hidden)
    revision = record.model_revision if record.is_public else None
    return with_fields(record, submission_id=name, submission=submission, model_revision=revision)


class Aliases:
    """Those of serving models are also in memory, since a chat waits for no index."""

    def __init__(self, index: Index) -> None:
        self.serving: dict[str, str] = {}
        """Ids, by alias."""
        self._index = index
        index.define(_TABLE)

    def note(self, submission_id: str, record: Record | None) -> None:
        if record is None or (alias := alias_of(record)) is None:
            self._index.put("aliases", submission_id, None)
            return
        columns = {"alias": alias, "developer_uid": record.developer_uid}
        self._index.put("aliases", submission_id, columns)
        if record.is_serving:
            self.serving[alias] = submission_id
        else:
            self.serving.pop(alias, None)

    async def id_of(self, alias: str) -> str | None:
        def find(db: sqlite3.Connection) -> str | None:
            row = db.execute("SELECT key FROM aliases WHERE alias = ?", [alias]).fetchone()
            return str(row[0]) if row else None

        return await self._index.read(find)


def _name(record: Record) -> str | None:
    """A sweep names its members after their source and their values."""
    given = record.submission
    if not (given.sweep_id and given.model_name and (values := _SWEPT.search(given.model_name))):
        return given.model_name
    stem = given.model_name[: values.start()]
    if name_outside_its_sweep(given) is None and not record.is_public:
        stem = alias_of(record) or record.submission_id
    return stem + _SWEPT_MODEL.sub(rf"\1={PRIVATE}", values[0])

"""Keeps the fields of a stored value that only a later release knows."""

import json
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel


def rewritten(
    stored: bytes, before: BaseModel | None, after: BaseModel, edited: Collection[str] = ()
) -> bytes:
    """`after` as JSON, with whatever `stored` has that `before`, which was read from it, lacks.

    A nested value that changes is a new one, of which nothing unknown is true any more, unless
    its field is among those that are `edited` in place.
    """
    new = after.model_dump_json().encode()
    if before is None or (known := before.model_dump_json().encode()) == stored:
        return new
    whole, old, changed = json.loads(stored), json.loads(known), json.loads(new)
    replaced = {k for k, value in changed.items() if k not in edited and value != old.get(k)}
    merged = _merged(whole, old, changed) | {key: changed[key] for key in replaced}
    return json.dumps(merged, ensure_ascii=False, separators=(",", ":")).encode()


def _merged(whole: Any, old: Any, new: Any) -> Any:
    if all(isinstance(each, dict) for each in (whole, old, new)):
        unknown = {key: value for key, value in whole.items() if key not in old}
        return unknown | {k: _merged(whole.get(k), old.get(k), value) for k, value in new.items()}
    if all(isinstance(each, list) for each in (whole, old, new)):
        earlier = {_identity(pair[1]): pair for pair in zip(whole, old, strict=False)}
        return [_merged(*earlier.get(_identity(item), (None, None)), item) for item in new]
    return new


def _identity(item: Any) -> str:
    return repr(item.get("name", item) if isinstance(item, dict) else item)

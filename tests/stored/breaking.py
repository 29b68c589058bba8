"""Finds the changes between two sets of event schemas that would break somebody."""

import math

_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_NOTES = ("$schema", "definitions", "title", "description", "default")
_COMPARED = ("type", "enum", "const", "items", "properties", "additionalProperties", "required")


def breaking_changes(released, current, requests):
    """A sentence for each. Both map subjects to schemas; `requests` are those that anyone sends.

    Whatever was valid must stay so, since the stream keeps old events. What a service sends must
    also keep the fields and types that its readers count on.
    """
    found = []
    for subject, old in released.items():
        if subject not in current:
            found.append(f"{subject} was removed")
            continue
        new = current[subject]
        found += _compare(subject, _inlined(old, old), _inlined(new, new), subject not in requests)
    return found


def _inlined(node, root):
    if isinstance(node, list):
        return [_inlined(each, root) for each in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(root["definitions"][node["$ref"].rpartition("/")[2]], root)
    return {key: _inlined(value, root) for key, value in node.items()}


def _by_type(schema):
    choices = {}
    for choice in schema.get("anyOf", [schema]):
        choices.setdefault(choice.get("type", "anything"), []).append(choice)
    return choices


def _compare(path, old, new, is_read):
    before, after = _by_type(old), _by_type(new)
    for kind, choices in before.items():
        wider = after.get(kind) or (kind == "integer" and after.get("number"))
        if not (wider := wider or after.get("anything")):
            yield f"{path} no longer takes {kind}"
            continue
        for choice in choices:
            yield from min((list(_narrowed(path, choice, w, is_read)) for w in wider), key=len)
    for kind in after.keys() - before.keys() if is_read and "anything" not in before else ():
        yield f"{path} may now be {kind}"


def _narrowed(path, old, new, is_read):
    for key, value in new.items():
        if key in _CEILINGS:
            narrower = value < old.get(key, math.inf)
        elif key in _FLOORS:
            narrower = value > old.get(key, -math.inf)
        else:  # a keyword that this check does not know counts as a break, to be safe
            narrower = key not in (*_NOTES, *_COMPARED) and value != old.get(key)
        if narrower:
            yield f"{path} has a stricter {key}"
    if _values(new) is not None and (_values(old) is None or not _values(old) <= _values(new)):
        yield f"{path} takes fewer values"
    yield from _items(path, old.get("items", {}), new.get("items", {}), is_read)
    if old.get("type") == "object":
        yield from _fields(path, old, new, is_read)


def _values(schema):
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values and set(values)


def _items(path, old, new, is_read):
    if isinstance(old, list) != isinstance(new, list):
        yield f"{path} changed between a list and a tuple"
    elif old or new:
        for before, after in zip(old, new, strict=False) if isinstance(old, list) else [(old, new)]:
            yield from _compare(f"{path}[]", before, after, is_read)


def _fields(path, old, new, is_read):
    for name, field in old.get("properties", {}).items():
        if name in new.get("properties", {}):
            yield from _compare(f"{path}.{name}", field, new["properties"][name], is_read)
        else:
            yield f"{path}.{name} was removed"
    was, now = set(old.get("required", ())), set(new.get("required", ()))
    yield from (f"{path}.{name} is now required" for name in sorted(now - was))
    if is_read:
        kept = sorted((was - now) & new.get("properties", {}).keys())
        yield from (f"{path}.{name} may now be missing" for name in kept)
    before, after = (each.get("additionalProperties", True) for each in (old, new))
    if after is False and before is not False:
        yield f"{path} now refuses unknown fields"
    elif before is not False:
        anything = [{} if each is True else each for each in (before, after)]
        yield from _compare(f"{path}.*", *anything, is_read)

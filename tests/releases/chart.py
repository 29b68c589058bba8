"""Compares what two versions of the chart make of the same values."""

import itertools

_OWN_NATS = ("url", "replicas", "credentialsSecretName", "tlsSecretName", "clientCertificate")


def leaves(tree, path="", *, of_lists=False):
    """Each value by its dotted path. An item of a list goes by its name, if it has one."""
    if of_lists and isinstance(tree, list) and tree:
        named = all(isinstance(item, dict) and "name" in item for item in tree)
        tree = {item["name"] if named else place: item for place, item in enumerate(tree)}
    if not (isinstance(tree, dict) and tree):
        return {path: tree}
    parts = (leaves(v, f"{path}.{k}" if path else k, of_lists=of_lists) for k, v in tree.items())
    return {key: value for part in parts for key, value in part.items()}


def trials(defaults):
    """Values files. Between them, they give each pinned value a mark that no other has."""
    own = {
        path.replace("defaults.", "services.deleter."): value
        for path, value in defaults.items()
        if path.startswith("defaults.")
    }
    numbers = itertools.count(101)
    marked = {path: _mark(path, value, next(numbers)) for path, value in (defaults | own).items()}
    trial = {path: mark for path, mark in marked.items() if path[5:] not in _OWN_NATS}
    return {
        "no values": {},
        "every value": nested(marked),
        "every value of the trial NATS, without KEDA": nested(trial | {"keda.enabled": False}),
    }


def _mark(path, default, number):
    if isinstance(default, bool):
        return not default
    if isinstance(default, int):
        return number
    if isinstance(default, list):
        key = "name" if path.endswith(".env") else "key"
        return [f"mark{number}" if path == "image.pullSecrets" else {key: f"mark{number}"}]
    if isinstance(default, dict):
        is_a_service = path.rpartition(".")[0] == "services"
        key = "gpu_name" if path.endswith(".settings") else "mark"
        return {} if is_a_service else {key: str(number)}
    return f"mark{number}"


def nested(values):
    tree = {}
    for path, value in values.items():
        *parents, last = path.split(".")
        node = tree
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = value
    return tree

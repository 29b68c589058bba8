"""Writes the chart's schema, which refuses unknown names and leaves to Kubernetes its own."""

import json
from pathlib import Path
from typing import Any

from modelyard.services import NAMES
from modelyard.settings import Settings

FILE = Path(__file__).parents[1] / "deploy/helm/modelyard/values.schema.json"

Schema = dict[str, Any]


def _of(*types: str, **more: Any) -> Schema:
    """Null takes a default away."""
    return {"type": [*types, "null"], **more}


def _keys(**properties: Schema) -> Schema:
    return _of("object", additionalProperties=False, properties=properties)


def _shared(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


_TEXT = _of("string")
_TEXT_OR_NUMBER = _of("string", "number")
_COUNT = _of("integer", "string", minimum=0, pattern="^[0-9]*$")
_SWITCH = {"enum": [True, False, "true", None]}  # a template would take "false" for true
_MAP = _of("object")
_MAPS = _of("array", items={"type": "object"})
_DIGEST = _of("string", pattern="^(sha256:[0-9a-f]{64})?$")
_S3_URL = _of("string", pattern="^(s3://.+)?$")
_PEERS = _of(
    "array",
    items=_keys(namespaceSelector=_MAP, podSelector=_MAP, ipBlock=_MAP) | {"minProperties": 1},
)
_RESOURCES = _keys(requests=_MAP, limits=_MAP, claims=_MAPS)
_VARIABLE = _keys(name=_TEXT, value=_TEXT, valueFrom=_MAP) | {"required": ["name"]}
_POD = {
    "disk": _TEXT_OR_NUMBER,
    "resources": _RESOURCES,
    "settings": _shared("settings"),
    "env": _of("array", items=_VARIABLE),
    "s3SecretName": _TEXT,
    "serviceAccountAnnotations": _MAP,
    "podAnnotations": _MAP,
    "nodeSelector": _MAP,
    "tolerations": _MAPS,
    "affinity": _MAP,
}
_SERVICE = _keys(
    **_POD,
    **dict.fromkeys(("replicas", "maxReplicas", "eventsPerReplica", "gpus"), _COUNT),
    graceSeconds=_TEXT_OR_NUMBER,
)
_VALUES = _keys(
    serving={"enum": ["deployment", "kserve", None]},
    image=_keys(
        repository=_TEXT,
        tag=_TEXT_OR_NUMBER,
        digest=_DIGEST,
        torchDigest=_DIGEST,
        pullPolicy=_TEXT,
        pullSecrets=_of("array", items={"type": "string"}),
    ),
    secretName=_TEXT,
    settings=_shared("settings"),
    s3=_keys(
        bucket=_TEXT_OR_NUMBER,
        prefix=_TEXT_OR_NUMBER,
        endpoint=_TEXT,
        region=_TEXT,
        secretName=_TEXT,
    ),
    models=_keys(namespace=_TEXT, s3SecretName=_TEXT, serviceAccountAnnotations=_MAP),
    nats=_keys(
        url=_TEXT,
        replicas=_COUNT,
        credentialsSecretName=_TEXT,
        tlsSecretName=_TEXT,
        clientCertificate=_SWITCH,
        trial=_keys(
            image=_TEXT, storage=_TEXT_OR_NUMBER, storageClassName=_TEXT, resources=_RESOURCES
        ),
    ),
    gateway=_keys(type=_TEXT, port=_COUNT, annotations=_MAP),
    ingress=_keys(
        enabled=_SWITCH,
        host=_TEXT,
        className=_TEXT,
        tls=_SWITCH,
        tlsSecretName=_TEXT,
        annotations=_MAP,
    ),
    networkPolicy=_keys(
        enabled=_SWITCH, endpointClients=_PEERS, natsClients=_PEERS, monitoring=_PEERS
    ),
    disruptionBudgets=_SWITCH,
    monitoring=_keys(podMonitor=_SWITCH, alerts=_SWITCH, dashboard=_SWITCH, labels=_MAP),
    backup=_keys(enabled=_SWITCH, schedule=_TEXT, url=_S3_URL, keep=_COUNT, **_POD),
    restore=_keys(replace=_SWITCH, **{"from": _S3_URL}),
    keda=_keys(enabled=_SWITCH, monitoringEndpoint=_TEXT, account=_TEXT),
    defaults=_shared("service"),
    services=_keys(**dict.fromkeys(NAMES, _shared("service"))),
    **{"global": _MAP, "enabled": _SWITCH},  # which a parent chart gives
)


def values_schema() -> str:
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "`make docs` writes this file.",
        **_VALUES,
        "patternProperties": {"^x-": {"description": "A place for YAML anchors."}},
        "definitions": {"service": _SERVICE, "settings": _settings()},
    }
    return _written(schema) + "\n"


def _written(part: Any, indent: str = "") -> str:
    """JSON in which each value takes one line."""
    if "{" not in (line := json.dumps(part))[1:] or not isinstance(part, dict):
        return line
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(key)}: {_written(each, inner)}" for key, each in part.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _settings() -> Schema:
    fields = Settings.model_json_schema()["properties"]
    names = "|".join(name.replace("_", "[-_]") for name in fields)
    return _keys(**{name: _setting(field) for name, field in fields.items()}) | {
        "patternProperties": {f"(?i)^({names})$": {}}
    }


def _setting(field: Schema) -> Schema:
    """A setting arrives as a variable, so text may stand for any value, and a number for text."""
    kinds = [kind for kind in _alternatives(field) if kind.get("type") != "null"]
    if all("enum" in kind for kind in kinds):
        return {"enum": [*(each for kind in kinds for each in kind["enum"]), "", None]}
    types = {kind.get("type", "object") for kind in kinds}
    also = {"string": {"number", "boolean"}, "boolean": {"integer"}}
    return _of(*sorted(types.union({"string"}, *(also.get(each, ()) for each in types))))


def _alternatives(field: Schema) -> list[Schema]:
    nested = [kind for each in field.get("anyOf", ()) for kind in _alternatives(each)]
    return nested or [field]


if __name__ == "__main__":
    FILE.write_text(values_schema())

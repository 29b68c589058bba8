"""Renders the Helm chart with the real helm."""

import json
import tempfile
from pathlib import Path

import yaml

from tests.cluster.programs import run

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "modelyard"


def render(namespace="modelyard", chart=CHART, **values):
    """Every object, by kind and name."""
    with tempfile.TemporaryDirectory() as home:
        arguments = ["template", "modelyard", chart, "--namespace", namespace, "--values", "-"]
        text = run("helm", *arguments, input=json.dumps(values), env={"HOME": home})
    things = filter(None, yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in things}


def pod_of(objects, service):
    kind = "StatefulSet" if service == "nats" else "Deployment"
    return objects[kind, f"modelyard-{service}"]["spec"]["template"]["spec"]

"""Renders the Helm chart with the real helm."""

import json
import tempfile
from pathlib import Path

import yaml

from tests.cluster.programs import run

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "modelyard"
EVERYTHING = {
    "serving": "deployment",
    "ingress": {"enabled": True, "host": "yard.example.com", "className": "nginx"},
    "networkPolicy": {"enabled": True},
    "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True},
    "backup": {"enabled": True},
}


def render(namespace="modelyard", chart=CHART, **values):
    """Every object, by kind and name."""
    with tempfile.TemporaryDirectory() as home:
        arguments = ["template", "modelyard", chart, "--namespace", namespace, "--values", "-"]
        text = run("helm", *arguments, input=json.dumps(values), env={"HOME": home})
    things = filter(None, yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in things}


def template_of(objects, service):
    kind = {"nats": "StatefulSet", "backup": "CronJob", "restore": "Job"}.get(service, "Deployment")
    spec = objects[kind, f"modelyard-{service}"]["spec"]
    return (spec["jobTemplate"]["spec"] if kind == "CronJob" else spec)["template"]


def pod_of(objects, service):
    return template_of(objects, service)["spec"]


def container_of(objects, service):
    return pod_of(objects, service)["containers"][0]


def variables_of(objects, service):
    """But for those from Secrets."""
    variables = container_of(objects, service)["env"]
    return {each["name"]: each["value"] for each in variables if "value" in each}


def queries_of(objects):
    """Those of the alerts and the panels, each with the text that shows its labels."""
    (group,) = objects["PrometheusRule", "modelyard-monitoring"]["spec"]["groups"]
    (dashboard,) = objects["ConfigMap", "modelyard-monitoring"]["data"].values()
    targets = (target for panel in json.loads(dashboard)["panels"] for target in panel["targets"])
    alerts = {rule["expr"]: rule["annotations"]["summary"] for rule in group["rules"]}
    return alerts | {target["expr"]: target["legendFormat"] for target in targets}

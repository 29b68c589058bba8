"""The chart's network policies, Ingress, budgets, backups, alerts and dashboard."""

import json
import re

import pytest
import yaml
from prometheus_client import Counter, Gauge, Histogram

from modelyard.services import NAMES
from modelyard.worker import metrics
from tests.cluster.chart import (
    EVERYTHING,
    container_of,
    queries_of,
    render,
    template_of,
    variables_of,
)
from tests.cluster.programs import run

MODEL = {"app.kubernetes.io/managed-by": "modelyard"}
OF_KUBE_STATE_METRICS = {
    "kube_cronjob_status_last_schedule_time",
    "kube_cronjob_status_last_successful_time",
}


@pytest.fixture(scope="module")
def objects():
    clients = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "app"}}}]
    policy = {"enabled": True, "endpointClients": clients}
    return render(**EVERYTHING | {"networkPolicy": policy, "models": {"namespace": "models"}})


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def test_only_the_gateways_keyed_port_is_open_to_strangers(objects):
    """No plugin enforces them here, so the policies are read as Kubernetes documents them."""
    targets = {("model", "http"): ("models", MODEL)} | {
        (name, port["name"]): ("modelyard", template_of(objects, name)["metadata"]["labels"])
        for name in (*NAMES, "nats")
        for port in container_of(objects, name)["ports"]
    }
    policies = [thing for (kind, _), thing in objects.items() if kind == "NetworkPolicy"]

    def reached_from(namespace, labels):
        def admits(rule, port):
            peers = (
                selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
                and selects(peer.get("podSelector", {}), labels)
                for peer in rule.get("from", ())
            )
            on_port = not rule.get("ports") or {"port": port} in rule["ports"]
            return on_port and (not rule.get("from") or any(peers))

        def is_open(port, place, marks):
            applying = [
                each["spec"]
                for each in policies
                if each["metadata"]["namespace"] == place
                and selects(each["spec"]["podSelector"], marks)
            ]
            return not applying or any(admits(r, port) for it in applying for r in it["ingress"])

        return {target for target, pod in targets.items() if is_open(target[1], *pod)}

    public, ours = {("gateway", "http")}, template_of(objects, "backup")["metadata"]["labels"]
    assert reached_from("modelyard", ours) == targets.keys()
    for stranger in (("modelyard", {}), ("models", MODEL), ("other", ours)):
        assert reached_from(*stranger) == public
    assert reached_from("app", {}) == public | {("gateway", "endpoints"), ("model", "http")}
    scraped = {(name, "metrics") for name in NAMES} | {("nats", "monitoring")}
    assert reached_from("monitoring", {}) == reached_from("keda", {}) == public | scraped


def test_the_ingress_has_tls_and_leads_only_to_the_keyed_port(objects):
    ingress = objects["Ingress", "modelyard-gateway"]["spec"]
    ((path,),) = (rule["http"]["paths"] for rule in ingress["rules"])
    assert ingress["tls"] == [{"hosts": ["yard.example.com"], "secretName": "modelyard-tls"}]
    service = path["backend"]["service"]
    (port,) = objects["Service", service["name"]]["spec"]["ports"]
    assert (port["name"], port["targetPort"]) == (service["port"]["name"], "http")


def test_neither_a_drain_nor_an_upgrade_takes_all_replicas(chart):
    for name in NAMES:
        budget = chart["PodDisruptionBudget", f"modelyard-{name}"]["spec"]
        covered = [
            each
            for each in NAMES
            if selects(budget["selector"], template_of(chart, each)["metadata"]["labels"])
        ]
        assert (covered, budget["maxUnavailable"]) == ([name], 1)
    strategy = chart["Deployment", "modelyard-gateway"]["spec"]["strategy"]
    assert strategy["rollingUpdate"]["maxUnavailable"] == 0


def test_the_models_are_owned_by_something_that_an_uninstall_deletes(objects):
    deployer = variables_of(objects, "deployer")
    owner = objects["ConfigMap", deployer["MODELYARD_MODELS_OWNER"]]["metadata"]
    assert owner["namespace"] == deployer["MODELYARD_KUBE_NAMESPACE"] == "models"
    rules = objects["Role", "modelyard-deployer"]["rules"]
    readable = [rule["resourceNames"] for rule in rules if rule["resources"] == ["configmaps"]]
    assert readable == [[owner["name"]]]


def test_nothing_writes_to_nats_while_it_is_restored():
    objects = render(**EVERYTHING, keda={"enabled": True}, restore={"from": "s3://b/f"})
    running = {kind for kind, _ in objects} & {"Deployment", "ScaledObject", "CronJob", "Job"}
    assert running == {"Job"}
    assert container_of(objects, "restore")["command"] == ["modelyard", "restore", "s3://b/f"]


def test_every_metric_and_label_that_an_alert_or_a_panel_names_exists(objects):
    endings = {Counter: ["_total"], Gauge: [""], Histogram: ["_bucket", "_count", "_sum"]}
    exported = {
        metric._name + ending: {*metric._labelnames, "job", "pod", *["le"] * (ending == "_bucket")}
        for metric in vars(metrics).values()
        for ending in endings.get(type(metric), ())
    } | {name: {"namespace", "cronjob"} for name in OF_KUBE_STATE_METRICS}
    queries = queries_of(objects)
    assert len(queries) > 15
    for query, shown in queries.items():
        names = re.findall(r"(\w+)\{", query)
        groups = ",".join(re.findall(r"(?:by|on) \((.*?)\)", query))
        labels = {*re.findall(r'(\w+)=~?"', query), *re.findall(r"\w+", groups)}
        labels |= set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", shown))
        assert set(re.findall(r"\b(?:modelyard|kube)_\w+", query)) == set(names) <= exported.keys()
        assert all(labels <= exported[name] for name in names), query


def test_prometheus_takes_every_query_and_each_alert_fires_only_in_trouble(objects, tmp_path):
    panels = [
        {"record": f"panel{at}", "expr": query.replace("$__rate_interval", "5m")}
        for at, query in enumerate(queries_of(objects))
    ]
    (group,) = objects["PrometheusRule", "modelyard-monitoring"]["spec"]["groups"]
    groups = [group, {"name": "panels", "interval": "1h", "rules": panels}]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": groups}))

    def series(name, well, ill, **labels):
        ours = {"job": "modelyard/modelyard-monitoring"}
        if name in OF_KUBE_STATE_METRICS:
            ours = {"namespace": "modelyard", "cronjob": "modelyard-backup"}
        pairs = ",".join(f'{key}="{value}"' for key, value in (ours | labels).items())
        return f"{name}{{{pairs}}}", {"well": f"{well}x70", "ill": f"{ill}x70" if ill else "_"}

    every = [
        *(series("modelyard_ready", "1+0", "1+0", service_name=name) for name in NAMES[2:]),
        series("modelyard_ready", "1+0", "0+0", service_name=NAMES[0]),
        series("modelyard_ready", "1+0", None, service_name=NAMES[1]),
        series("modelyard_stage_seconds_count", "3+0", "0+1", outcome="blocked", stage="deploy"),
        series("modelyard_chore_failing", "0+0", "1+0", chore="sweep"),
        series("modelyard_slots", "0+0", "2+0", state="waiting"),
        series("modelyard_model_requests_total", "0+100", "0+100", model="a", outcome="ok"),
        series("modelyard_model_requests_total", "0+1", "0+10", model="a", outcome="failed"),
        series("kube_cronjob_status_last_schedule_time", "10+0", "10+0"),
        series("kube_cronjob_status_last_successful_time", "20+0", "5+0"),
    ]
    firing = [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in group["rules"]]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values[state]} for name, values in every],
            "promql_expr_test": [{"expr": query, "eval_time": "65m", "exp_samples": expected}],
        }
        for state, expected in (("well", []), ("ill", firing))
    ]
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yaml")

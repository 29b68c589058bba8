"""The chart, the Dockerfile and the compose file, as far as they can be judged without running."""

import os
import pkgutil
import re
import subprocess
import sys
from dataclasses import replace

import grimp
import pytest
import yaml

from modelyard import Settings
from modelyard.bus.consumers import consumer_name
from modelyard.schemas.service import ServiceId
from modelyard.schemas.stages import STAGES
from modelyard.services import NAMES
from modelyard.serving import ServiceSpec, kubernetes
from modelyard.serving.kubernetes import deployment, kserve, template
from modelyard.worker import stage_routes
from modelyard.worker.checks import NEEDS
from tests.cluster.chart import DEPLOY, container_of, pod_of, render
from tests.cluster.pods import NOT_IN_SLIM, module_of, slim_environment
from tests.records import ARTIFACT, FACTS

WITH_TORCH = {"quantizer", "scorer"}
SLIM_MODULES = [
    *(f"modelyard.services.{name}.service" for name in set(NAMES) - WITH_TORCH),
    *("modelyard.worker.process", "modelyard.doctor.examination", "modelyard.stores.s3.backups"),
    *(f"{kubernetes.__name__}.{each.name}" for each in pkgutil.iter_modules(kubernetes.__path__)),
    "modelyard.inference.sandbox_process",
    "modelyard.inference.grammar_trial",
]


def settings_of(variables, monkeypatch):
    ours = {name: value for name, value in variables.items() if name.startswith("MODELYARD_")}
    Settings.check_names(name.removeprefix("MODELYARD_").lower() for name in ours)
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    return Settings.load()


def test_each_service_has_its_own_deployment_account_and_image(chart):
    assert set(NEEDS) == set(NAMES)
    for service in NAMES:
        container = container_of(chart, service)
        assert container["command"] == ["modelyard", "service", service]
        assert ("ServiceAccount", pod_of(chart, service)["serviceAccountName"]) in chart
        assert container["image"].endswith("-torch") == (service in WITH_TORCH)
        assert "nvidia.com/gpu" not in str(pod_of(chart, service))
    assert not [name for kind, name in chart if kind in ("Secret", "ClusterRole")]


def test_a_service_gets_only_the_credentials_and_rights_that_it_needs(chart):
    for service, needs in NEEDS.items():
        variables = {variable["name"] for variable in container_of(chart, service)["env"]}
        assert ("AWS_SECRET_ACCESS_KEY" in variables) == bool(needs.store)
        assert ("MODELYARD_ADMIN_KEY" in variables) == (service == "gateway")
        pod = pod_of(chart, service)
        has_token = pod["automountServiceAccountToken"] or "serviceAccountToken" in str(pod)
        assert has_token == bool(needs.serving)
        rules = chart.get(("Role", f"modelyard-{service}"), {}).get("rules", [])
        rights = {f"{v} {r}" for rule in rules for v in rule["verbs"] for r in rule["resources"]}
        needed = {it for each in (deployment, kserve) for it in each.RIGHTS.get(needs.serving, ())}
        assert rights == needed | ({"list configmaps"} if service == "deployer" else set())


def test_values_of_every_kind_arrive_as_settings(monkeypatch):
    given = {
        "node_selector": {"pool": "a100"},
        "vllm_arguments": ["--seed", "1"],
        "max_model_bytes": 60_000_000_000,
        "gpus_per_replica": 0,
        "verify": False,
        "evaluations": [],
        "max_services": None,
    }
    objects = render(
        settings=given,
        nats={"url": "tls://a:4222", "replicas": 3, "tlsSecretName": "tls"},
        services={"quantizer": {"gpus": 0, "settings": {"quantize_jobs": 2}}},
    )
    container = container_of(objects, "quantizer")
    variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    settings = settings_of(variables, monkeypatch).model_dump(mode="json")
    assert {name: settings[name] for name in given} == given
    assert (settings["quantize_jobs"], settings["nats_replicas"]) == (2, 3)
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    assert ("StatefulSet", "modelyard-nats") not in objects


def test_an_empty_endpoint_url_keeps_endpoints_off_the_gateway(chart):
    for objects, is_set in ((chart, True), (render(settings={"endpoint_url": ""}), False)):
        for service in NAMES:
            variables = {variable["name"] for variable in container_of(objects, service)["env"]}
            assert ("MODELYARD_ENDPOINT_URL" in variables) == is_set


OURS = {"key": "team", "operator": "Exists"}


def gpu_nodes(key="nvidia.com/gpu"):
    return {"key": key, "operator": "Exists", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("quantizer", "settings", "gpus", "tolerations"),
    [
        ({"gpus": 1}, {}, {"nvidia.com/gpu": 1}, [gpu_nodes()]),
        ({"gpus": 2, "tolerations": [OURS]}, {}, {"nvidia.com/gpu": 2}, [OURS, gpu_nodes()]),
        ({"gpus": 1, "tolerations": [gpu_nodes()]}, {}, {"nvidia.com/gpu": 1}, [gpu_nodes()]),
        ({"gpus": 1}, {"gpu_resource": "a.io/gpu"}, {"a.io/gpu": 1}, [gpu_nodes("a.io/gpu")]),
        ({}, {"quantize_device": "cuda"}, {"nvidia.com/gpu": 1}, [gpu_nodes()]),
        ({"gpus": 0}, {"quantize_device": "cuda"}, {}, None),
    ],
)
def test_the_quantizer_gets_a_gpu_and_its_nodes_when_asked(quantizer, settings, gpus, tolerations):
    objects = render(services={"quantizer": quantizer}, settings=settings)
    assert container_of(objects, "quantizer")["resources"]["limits"] == {"memory": "32Gi"} | gpus
    assert pod_of(objects, "quantizer").get("tolerations") == tolerations
    assert "tolerations" not in pod_of(objects, "scorer")


def test_keda_owns_the_replica_count_of_what_it_scales():
    objects = render(keda={"enabled": True})
    scaled = {name for kind, name in objects if kind == "ScaledObject"}
    assert scaled == {"modelyard-quantizer", "modelyard-checker", "modelyard-scorer"}
    for service in NAMES:
        name = f"modelyard-{service}"
        assert ("replicas" in objects["Deployment", name]["spec"]) == (name not in scaled)


def test_keda_scales_a_service_on_every_event_that_wakes_one_of_its_stages():
    objects = render(keda={"enabled": True})
    for service in ("quantizer", "checker", "scorer"):
        triggers = objects["ScaledObject", f"modelyard-{service}"]["spec"]["triggers"]
        routes = stage_routes(service, **dict.fromkeys(STAGES, (None, 1)))
        consumers = {consumer_name(service, it.event.subject, it.stage) for it in routes}
        assert consumers - {trigger["metadata"]["consumer"] for trigger in triggers} == set()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"ingress": {"enabled": True}}, "ingress.host must name"),
        ({"nats": {"replicas": 3}}, "set nats.url"),
        ({"nats": {"url": "nats://secret@a:4222"}}, "no credentials"),
        ({"nats": {"url": "nats://a:4222"}, "keda": {"enabled": True}}, "must be its headless"),
        ({"settings": {"admin_key": "in-the-clear"}}, "admin_key is a secret"),
    ],
)
def test_values_that_cannot_work_are_refused(values, words):
    with pytest.raises(RuntimeError, match=words):
        render(**values)


def test_the_slim_image_has_what_its_services_import_and_no_more():
    command = [sys.executable, DEPLOY / "requirements.py", "slim"]
    lines = subprocess.check_output(command, cwd=DEPLOY.parent, text=True).splitlines()
    installed = {module_of(re.match(r"[\w-]+", line)[0]) for line in lines}
    graph = grimp.build_graph("modelyard", include_external_packages=True, cache_dir=None)
    imported = set().union(*map(graph.find_upstream_modules, SLIM_MODULES))
    for_commands = {"typer", "rich", "xxhash", "filelock"}
    for_libraries = {"nkeys", "tzdata"}
    assert installed - imported <= for_commands | for_libraries
    assert (imported | installed) & NOT_IN_SLIM == set()


def test_the_slim_services_import_without_what_their_image_leaves_out(tmp_path):
    modules = [*SLIM_MODULES, "modelyard.cli"]
    done = subprocess.run(
        [sys.executable, "-c", f"import {', '.join(modules)}; print('imported'); import torch"],
        env=os.environ | slim_environment(tmp_path),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.stdout, "import of torch halted" in done.stderr) == ("imported\n", True), (
        done.stderr
    )


def test_the_dockerfile_copies_what_is_there_and_ends_both_targets_as_a_user():
    text = (DEPLOY / "Dockerfile").read_text()
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    for line in re.findall(r"^COPY ([^-].*)", text, re.MULTILINE):
        for source in line.split()[:-1]:
            assert ((DEPLOY.parent / source).exists(), f"!{source}" in allowed) == (True, True)
    stages = {stage.split()[2]: stage for stage in text.split("\nFROM ")[1:]}
    assert all("\nUSER 10001" in stages[target] for target in ("slim", "torch"))


def test_the_compose_file_gives_valid_settings_and_publishes_only_on_loopback(monkeypatch):
    text = re.sub(r"\$\{\w+:-(.*?)\}", r"'\1'", (DEPLOY / "compose.yaml").read_text())
    services = yaml.safe_load(re.sub(r"\$\{.*?\}", "a-secret-from-the-env-file", text))["services"]
    settings = settings_of(services["modelyard"]["environment"], monkeypatch)
    assert services["modelyard"]["ports"] == [f"127.0.0.1:8080:{settings.gateway_port}"]
    assert "ports" not in services["nats"]
    assert (DEPLOY / services["nats"]["volumes"][0].partition(":")[0]).is_file()


def test_the_keyless_port_stays_inside_the_cluster_and_every_service_knows_it():
    objects = render("ns", gateway={"type": "LoadBalancer"})
    public, inside = (
        objects["Service", f"modelyard-{n}"]["spec"] for n in ("gateway", "endpoints")
    )
    assert [port["targetPort"] for port in public["ports"]] == ["http"]
    (port,) = inside["ports"]
    listening = {"name": port["targetPort"], "containerPort": 8081}
    assert (inside["type"], listening in container_of(objects, "gateway")["ports"]) == (
        "ClusterIP",
        True,
    )
    url = {
        "name": "MODELYARD_ENDPOINT_URL",
        "value": f"http://modelyard-endpoints.ns.svc:{port['port']}",
    }
    assert all(url in container_of(objects, service)["env"] for service in NAMES)


def test_only_the_adapter_loader_of_a_models_pod_gets_s3_keys_and_overrides_reach_it(monkeypatch):
    mine = {"name": "adapter-loader", "env": [{"name": "AWS_CA_BUNDLE", "value": "/ca"}]}
    objects = render(
        image={"repository": "r/m", "tag": "1"},
        models={"s3SecretName": "readers"},
        settings={"predictor_overrides": {"runtimeClassName": "nvidia", "containers": [mine]}},
    )
    variables = container_of(objects, "deployer")["env"]
    settings = settings_of({v["name"]: v["value"] for v in variables if "value" in v}, monkeypatch)
    spec = ServiceSpec(ServiceId("a", 1), ARTIFACT, FACTS, 128)
    plain, adapted = (
        template.render(each, settings, "i1")["spec"]["predictor"]
        for each in (spec, replace(spec, adapter_rank=16))
    )
    assert (len(plain["containers"]), plain["runtimeClassName"]) == (1, "nvidia")
    vllm, loader = adapted["containers"]
    keys = [v["valueFrom"]["secretKeyRef"]["name"] for v in loader["env"] if "valueFrom" in v]
    assert (loader["image"], keys, loader["env"][-1]) == ("r/m:1", ["readers"] * 2, mine["env"][0])
    assert "AWS" not in str(vllm)

"""What the chart makes of its values, and which it refuses."""

import json
import shutil

import jsonschema
import pytest
import yaml

from docs.values_schema import FILE, values_schema
from modelyard.services import NAMES
from tests.cluster.chart import CHART, container_of, pod_of, render, variables_of
from tests.releases.chart import leaves, nested
from tests.releases.history import PINNED

DIGEST, OTHER_DIGEST = (f"sha256:{digit * 64}" for digit in "ab")


def test_the_schema_is_current():
    assert FILE.read_text() == values_schema(), "run `make docs`"


def test_a_misspelling_of_any_value_is_refused():
    validator = jsonschema.Draft7Validator(json.loads(FILE.read_text()))
    values = leaves(yaml.safe_load((CHART / "values.yaml").read_text()))
    kubernetes_own = (".requests.", ".limits.", ".annotations.")
    ours = {path: it for path, it in values.items() if not any(k in path for k in kubernetes_own)}
    assert validator.is_valid(nested(ours))
    assert [path for path, it in ours.items() if validator.is_valid(nested({f"{path}x": it}))] == []


def test_a_setting_that_may_be_unset_takes_its_own_values_and_no_others():
    validator = jsonschema.Draft7Validator(json.loads(FILE.read_text()))
    good = {"nats_storage_bytes": 10**10, "image_pull_policy": "Never"}
    assert validator.is_valid({"settings": good})
    assert not validator.is_valid({"settings": {"image_pull_policy": "never"}})


def test_helm_names_every_mistake():
    mistakes = {
        "serving": "deploymnet",
        "imgae": {},
        "image": {"digest": "abc"},
        "settings": {"max_servces": 2, "log_format": "jsno"},
        "services": {"predictor": {}, "scorer": {"replica": 2, "settings": {"scoreBatch": 1}}},
        "networkPolicy": {"endpointClients": [{"podSelecter": {}}]},
    }
    with pytest.raises(RuntimeError) as refusal:
        render(**mistakes)
    names = ("/serving", "imgae", "/digest", "max_servces", "/log_format", "predictor")
    names += ("'replica'", "scoreBatch", "podSelecter")
    assert [name for name in names if name not in str(refusal.value)] == []


def test_values_are_taken_however_they_were_written():
    objects = render(
        settings={"MAX-SERVICES": 3, "stress_rounds": "4", "gpu_name": 4090, "verify": 1},
        defaults={"settings": {"check-jobs": 5, "max_attempts": 7}},
        services={
            "checker": {"replicas": "2", "settings": {"check_jobs": 6, "max_attempts": None}},
            "deleter": None,
        },
        gateway={"port": "80"},
        **{"global": {"theirs": 1}, "enabled": True, "x-anchors": [1]},
    )
    variables = variables_of(objects, "checker")
    names = ("MAX_SERVICES", "STRESS_ROUNDS", "GPU_NAME", "VERIFY", "CHECK_JOBS", "MAX_ATTEMPTS")
    given = [variables.get(f"MODELYARD_{name}") for name in names]
    assert given == ["3", "4", "4090", "1", "6", None]
    assert objects["Deployment", "modelyard-checker"]["spec"]["replicas"] == 2


def test_an_upgrade_that_reuses_the_values_of_0_1_0_stays_on_kserve(tmp_path, chart):
    """`--reuse-values` puts the old chart's defaults in the place of the new one's."""
    reusing = shutil.copytree(CHART, tmp_path / "chart")
    (reusing / "values.yaml").write_text(yaml.safe_dump(nested(PINNED["0.1.0"]["chart"])))
    for objects in (render(chart=reusing), chart):
        assert {variables_of(objects, name)["MODELYARD_SERVING"] for name in NAMES} == {"kserve"}


def test_a_services_env_is_added_to_the_defaults_and_wins_by_name():
    def env(**variables):
        return {"env": [{"name": name, "value": value} for name, value in variables.items()]}

    objects = render(
        defaults=env(PROXY="p", LEVEL="default"),
        services={"scorer": env(LEVEL="own", HF_TOKEN="1", MORE="$(PROXY)")},
    )
    assert (
        container_of(objects, "scorer")["env"][-4:]
        == (env(PROXY="p", LEVEL="own", HF_TOKEN="1", MORE="$(PROXY)")["env"])
    )
    assert str(container_of(objects, "scorer")["env"]).count("HF_TOKEN") == 1
    assert variables_of(objects, "gateway")["LEVEL"] == "default"


@pytest.mark.parametrize(
    ("image", "slim", "torch"),
    [
        ({"tag": 20251230091500}, "m:20251230091500", "m:20251230091500-torch"),
        (
            {"tag": "1.10", "digest": DIGEST, "torchDigest": OTHER_DIGEST},
            f"m:1.10@{DIGEST}",
            f"m:1.10-torch@{OTHER_DIGEST}",
        ),
    ],
)
def test_every_pod_gets_the_image_and_the_pull_secrets_that_are_named(image, slim, torch):
    image = image | {"repository": "m", "pullSecrets": ["registry"]}
    objects = render(image=image, backup={"enabled": True})
    images = [container_of(objects, name)["image"] for name in ("gateway", "backup", "scorer")]
    told = [variables_of(objects, "deployer")[f"MODELYARD_{it}_IMAGE"] for it in ("SLIM", "TORCH")]
    assert (images, told) == ([slim, slim, torch], [slim, torch])
    pullers = [pod_of(objects, name) for name in (*NAMES, "nats", "backup")]
    pullers.append(objects["ServiceAccount", "modelyard-models"])
    assert all(each["imagePullSecrets"] == [{"name": "registry"}] for each in pullers)


def test_the_trial_nats_syncs_each_write_where_it_can_and_restarts_for_a_new_config(chart):
    older = render(nats={"trial": {"image": "nats:2.9.25-alpine"}})
    configs = [each["ConfigMap", "modelyard-nats"]["data"]["nats.conf"] for each in (chart, older)]
    assert ["sync_interval: always" in config for config in configs] == [True, False]
    pods = [each["StatefulSet", "modelyard-nats"]["spec"]["template"] for each in (chart, older)]
    assert pods[0]["metadata"] != pods[1]["metadata"]

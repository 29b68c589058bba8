"""What is wrong with a real pod is named on the record."""

import time

import pytest

from tests.real_cluster.installation import Installation, until

SECONDS = 30
LITTLE = {"memory": "64Mi"}
# The deployer's settings, a word of the pod's own status, and the record's code and words.
FAILURES = {
    "no image": (
        {"torch_image": "registry.example.com/modelyard:no-such-tag"},
        *("ImagePull", "image_pull_failed", "no-such-tag"),
    ),
    "cannot be scheduled": (
        {"node_selector": {"example.com/pool": "none"}},
        *("Unschedulable", "unschedulable", "selector"),
    ),
    "out of memory": (
        {"container_overrides": {"resources": {"requests": LITTLE, "limits": LITTLE}}},
        *("OOMKilled", "out_of_memory", "memory limit"),
    ),
    "crash loop": (
        {"container_overrides": {"command": ["python", "-c", "raise OSError('a bad disk')"]}},
        *("a bad disk", "load_failed", "a bad disk"),
    ),
    "wrong S3 keys": (
        {"pod_s3_secret": "wrong"},
        *("'reason': 'Error'", "download_failed", "InvalidAccessKeyId"),
    ),
}


@pytest.fixture(scope="module")
def installed(hub, tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("operator"), hub) as yard:
        yard.install()
        keys = "--from-literal=AWS_ACCESS_KEY_ID=wrong --from-literal=AWS_SECRET_ACCESS_KEY=wrong"
        yard.kubectl(f"create secret generic wrong {keys}")
        yield yard


@pytest.fixture
def yard(installed):
    yield installed
    installed.sh("modelyard teardown --all --yes --wait")


def give_the_deployer(yard, settings):
    yard.change({"services": {"deployer": {"settings": None}}})
    yard.upgrade({"services": {"deployer": {"settings": settings}}})


def watch(yard, name, sign, code, words):
    """The seconds to the record's naming it: from the first look, and from the pod's showing it."""
    seen = {"start": time.monotonic()}

    def is_named():
        if any(sign in str(pod["status"]) for pod in yard.model_pods()):
            seen.setdefault("pod", time.monotonic())
        record = yard.record(name)
        notes = (*record["stages"], record["error"] or {})
        return any(note.get("code") == code and words in str(note) for note in notes)

    until(is_named, 120)
    now = time.monotonic()
    return now - seen["start"], now - seen.get("pod", now)


@pytest.mark.parametrize("failure", FAILURES)
def test_a_new_pods_failure_is_named_on_the_record_within_30_seconds(yard, report, failure):
    settings, *signs = FAILURES[failure]
    name = failure.lower().replace(" ", "-")
    give_the_deployer(yard, settings)
    yard.submit("tiny/first", name)
    until(yard.model_pods)

    since_made, since_shown = watch(yard, name, *signs)
    report(
        f"{failure}: named {since_made:.1f} s after the pod was made, "
        f"and {since_shown:.1f} s after its status showed it."
    )
    assert since_shown <= SECONDS


def test_a_live_models_lost_pod_is_named_too_and_the_model_comes_back(yard, report, request):
    give_the_deployer(yard, {})
    yard.deploy("tiny/first", "live")
    text = yard.greedy("live")
    request.addfinalizer(lambda: yard.kubectl("uncordon node"))
    yard.kubectl("cordon node")
    yard.kubectl("delete pod -l app.kubernetes.io/component=model --wait=false")

    seconds, _ = watch(yard, "live", "Unschedulable", "unschedulable", "node")
    report(f"A live model's pod with nowhere to go: named {seconds:.1f} s after its deletion.")
    yard.kubectl("uncordon node")
    until(lambda: yard.record("live")["stage"] is None)
    assert yard.greedy("live") == text
    assert seconds <= SECONDS

"""The states of an InferenceService that are too slow or too rare to stage on an API server."""

from datetime import timedelta

import pytest

from modelyard.schemas.stages import now
from modelyard.serving.kubernetes import status


def ago(seconds):
    return (now() - timedelta(seconds=seconds)).isoformat()


def service(ready="False", since=0, transition="InProgress", **why):
    conditions = [
        {"type": kind, "status": ready, "lastTransitionTime": ago(since), **why}
        for kind in ("Ready", "PredictorReady")
    ]
    model = {"transitionStatus": transition, "lastFailureInfo": {"message": "Last words."}}
    address = {"url": "http://inside/"}
    return {
        "metadata": {},
        "status": {"conditions": conditions, "modelStatus": model, "address": address},
    }


def test_a_failure_that_kserve_never_cleared_is_not_held_against_a_service():
    assert status.endpoint(service("True", transition="UpToDate")) == "http://inside"
    assert (status.delay(service(), []), status.invalid_spec(service())) == (None, None)


def test_a_service_is_dead_once_it_has_failed_or_been_unready_for_long():
    assert [status.is_alive(service(since=seconds)) for seconds in (5, 500)] == [True, False]
    assert not status.is_alive(service(transition="BlockedByFailedLoad"))
    assert status.is_alive(service("True", since=500))


def test_an_invalid_spec_is_final():
    assert "Last words." in status.invalid_spec(service(transition="InvalidSpec")).message


@pytest.mark.parametrize(
    ("seen", "pod", "code", "words"),
    [
        (service(reason="FailedCreate", message="exceeded quota"), None, "pod_refused", "quota"),
        (service(transition="BlockedByFailedLoad"), None, "load_failed", "Last words."),
        ({"metadata": {"creationTimestamp": ago(500)}}, None, "no_controller", "controller"),
        (service(), {"phase": "Failed", "message": "low on disk"}, "pod_evicted", "low on disk"),
    ],
)
def test_a_holdup_names_its_cause(seen, pod, code, words):
    delay = status.delay(seen, [{"status": pod}] if pod else [])
    assert (delay.code, words in delay.message) == (code, True)


def test_a_download_that_worked_at_the_second_try_is_no_crash():
    container = {
        "name": "storage-initializer",
        "restartCount": 1,
        "state": {"terminated": {"exitCode": 0}},
        "lastState": {"terminated": {"exitCode": 1}},
    }
    pod = {"metadata": {"name": "p"}, "status": {"initContainerStatuses": [container]}}
    assert list(status.crashes([pod])) == []


@pytest.mark.parametrize(
    ("why", "wants_room"),
    [
        ("1 Insufficient nvidia.com/gpu", True),
        ("1 Insufficient memory, 2 node(s) had untolerated taint", True),
        ("3 node(s) didn't match Pod's node affinity/selector", False),
    ],
)
def test_only_a_pod_that_is_short_of_something_wants_room(why, wants_room):
    said = {"type": "PodScheduled", "status": "False", "message": f"0/3 nodes are available: {why}"}
    assert status.delay(service(), [{"status": {"conditions": [said]}}]).wants_room == wants_room

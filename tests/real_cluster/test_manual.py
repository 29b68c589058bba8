"""From `helm install` to a chat with a real model, by the commands of docs/cluster.md."""

import json

from tests import real_model
from tests.real_cluster import manual


def test_the_manuals_commands_lead_from_helm_install_to_a_chat_with_a_real_model(yard, report):
    yard.prepare()
    yard.sh(*manual.blocks("cluster.md", "3. Install"))
    forward, submit, chat = manual.blocks("cluster.md", "Log in and chat")
    yard.sh(forward)
    printed = yard.sh(submit)

    (record,) = json.loads(yard.sh("modelyard list --json"))
    assert (record["model_repo"], record["status"]) == (real_model.MODEL, "deployed")
    assert record["submission_id"] in printed
    chat = chat.replace("ID", record["submission_id"])
    reply = yard.sh(chat)
    assert reply.strip()
    report(f"{real_model.MODEL} answered: {reply.strip()!r}")

    yard.connect()
    request = {"model": record["submission_id"], "temperature": 0, "max_tokens": 16}
    request["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in yard.http("/v1/chat/completions", request).text
    pods = [*yard.service_pods(), *yard.model_pods()]
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods] == [0] * 8

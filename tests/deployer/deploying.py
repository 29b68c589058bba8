"""Takes records through the deployer, with no quantizer and no checker."""

import requests

from modelyard.serving.backends import open_serving
from tests import records
from tests.artifacts import finish_in


async def deployer(yard, **settings):
    return await yard.start("deployer", engine="vllm", max_backoff_seconds=0.2, **settings)


async def submit(yard, *names, **quantized):
    """Returns once each has a service, waits for one, or has failed."""
    artifact = quantized.get("artifact", records.ARTIFACT)
    await yard.state.artifacts.join(artifact.digest, "keeps-it-from-the-sweep", 1)
    await finish_in(yard, artifact.key)
    for name in names:
        await yard.state.records.create(records.pending(name))
        await yard.state.records.commit(name, records.quantized(**quantized))
        await yard.until(name, lambda r: r.ledger.saved or r.endpoint or r.run_of("deploy").code)


async def ready(yard, name):
    return await yard.until(name, lambda record: record.endpoint)


async def pass_the_check(yard, name):
    await ready(yard, name)
    checked = records.checked().model_copy(update={"evaluations": ("profile",)})
    await yard.state.records.commit(name, checked)


async def running(yard):
    async with open_serving(yard.settings, yard.state.installation) as serving:
        found = await serving.services()
    return sorted(each.id.submission_id + "*" * each.id.is_profiler for each in found)


async def said(yard, name, words):
    return any(words in line for line in await yard.log(name))


def inside(endpoint):
    return requests.get(endpoint, timeout=10).json()

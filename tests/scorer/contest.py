"""Deployed candidates that stand-ins answer for, and a judge whose taste is known."""

import asyncio
import contextlib
import json
import re

from aiohttp import web

from modelyard.schemas.comparison import ComparisonRequest, JudgeChoice
from modelyard.schemas.examples import Example
from modelyard.state.comparisons import Comparisons
from modelyard.stores.opening import open_store
from tests import records
from tests.gateway.harness import deployed_record
from tests.inference.tiny_tokenizers import tokenizer_files
from tests.vllm_standin import Sample, VllmStandin
from tests.waiting import eventually


def prompts(count):
    return [
        Example(line=n + 1, messages=[{"role": "user", "content": f"Question {n}?"}])
        for n in range(count)
    ]


class Contest:
    """A candidate of quality 7 replies "Quality 7 of NAME, to …", and the judge reads that."""

    def __init__(self, yard):
        self.yard = yard
        self.servers, self.judged, self.fault = {}, [], None
        self.judging = asyncio.Event()
        self.judging.set()
        self._resources = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.comparisons = await Comparisons.open(self.yard.state)
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._judge)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        self._resources.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.judge_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._resources.aclose()

    async def deploy(self, name, quality=5, *, reply=None, logprob=-1.0, weights=None, **fields):
        def says(_, body):
            return Sample(reply or f"Quality {quality} of {name}, to {body.get('seed')}.", logprob)

        server = await self._resources.enter_async_context(VllmStandin(reply=says, name=name))
        artifact = records.ARTIFACT.model_copy(update={"digest": weights or name})
        async with open_store(self.yard.settings, self.yard.state.installation) as store:
            for file, data in tokenizer_files().items():
                await store.write(artifact.key, file, data)
        fields = {"model_repo": f"org/{name}", "params": {"best_of": 1}} | fields
        fields["changes"] = {"artifact": artifact} | fields.get("changes", {})
        record = deployed_record(name, server.endpoint, **fields)
        await self.yard.state.records.create(record)
        self.servers[name] = server

    async def start(self, *names, examples=None, judge=None, key=None, **options):
        request = ComparisonRequest(
            submission_ids=names,
            examples=prompts(40) if examples is None else examples,
            judge=judge and JudgeChoice(name=self.judge_url if judge is True else judge, **options),
        )
        return (await self.comparisons.start(request, key)).comparison_id

    async def until(self, comparison_id, condition=lambda comparison: comparison.is_over):
        async def holds():
            return condition(await self.comparisons.get(comparison_id))

        await eventually(holds)
        return await self.comparisons.get(comparison_id)

    async def compare(self, *names, **options):
        return await self.until(await self.start(*names, **options))

    async def _models(self, _):
        return web.json_response({"data": [{"id": "taster"}]})

    async def _judge(self, request):
        asked = (await request.json())["messages"][-1]["content"]
        first, second = found = re.findall(r"Quality (\d+) of (\w+)", asked)
        self.judged.append(({name for _, name in found}, request.headers.get("Authorization")))
        await self.judging.wait()
        if self.fault and (faulty := self.fault(len(self.judged))) is not None:
            return faulty
        verdict = "A" if int(first[0]) >= int(second[0]) else "B"
        return said_by_the_judge(json.dumps({"verdict": verdict}))


def said_by_the_judge(text):
    return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})

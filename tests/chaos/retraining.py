"""A run's last act: a folder's weights change under a rated model, which is then redeployed."""

import asyncio
import shutil
from pathlib import Path

from tests.chaos.verdict import Rule


async def retrain(stack, weights, history, users, verdict, rng):
    """With nothing else deployed, so that every battle is between it and one rival."""
    before, after = weights.bases[0], weights.bases[2]
    folder = shutil.copytree(before, stack.folder / "retrained")
    asked = await users.submit(before, rng, model_repo=str(folder), evaluations=[])
    rival = await users.submit(before, rng, evaluations=[])

    async def when(who, is_so):
        name = who.fields["model_name"]
        while not (found := [r for r in history.records() if r.model_name == name and is_so(r)]):
            await asyncio.sleep(0.1)
        return found[0]

    async def battle(number):
        await when(asked, lambda r: r.status == "deployed" and r.generation == number)
        while not await users.vote(rng, stack.gateway_ports):
            await asyncio.sleep(0.1)
        await when(rival, lambda r: r.num_battles == number)
        return await when(asked, lambda r: r.num_battles)

    name = (await battle(1)).submission_id
    await users.publish("submission.teardown", submission_id=name)  # or its artifact would stay
    await when(asked, lambda r: r.status == "torndown")
    shutil.copy(Path(after, "model.safetensors"), folder)
    asked.folder, users.battles_outlived = after, 1
    await users.publish("submission.redeploy", submission_id=name)
    record = await battle(2)
    outlived = [f"{name} is rated on the battles of its earlier weights"]
    verdict.judge(Rule.ONE_NAME, outlived * (record.num_battles > 1))
    await users.ask(record)

import asyncio

from modelyard.stack.runs import Runs
from tests.waiting import eventually


async def test_the_run_that_owns_the_stack_waits_for_one_that_joined(tmp_path):
    said = []
    async with Runs.joined(tmp_path) as owner:
        async with Runs.joined(tmp_path):
            ending = asyncio.create_task(owner.others_ended(said.append))
            await eventually(lambda: said)
            assert not ending.done()
        await ending

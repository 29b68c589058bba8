"""A service takes its model's context within the operator's bound, and records say what it has."""


async def contexts(farm, record):
    """What the engine was started with, and what the record then says."""
    real = (await farm.ask(record))["context"]
    settled = await farm.yard.until(record.submission_id, lambda r: not r.starting_stage)
    return real, settled.service.context


async def test_the_bound_is_the_operators_the_models_or_what_a_submission_needs(farm):
    await farm.start(max_context=5000)
    usual, long = await farm.deploy("usual"), await farm.deploy("long", "xyz", tokens=6000)
    assert await contexts(farm, usual) == (5000, 5000)
    assert await contexts(farm, long) == (6010, 6010)

    await farm.replicas["deployer"].stop()
    await farm.yard.start("deployer", **farm.settings | {"max_context": 100_000})
    joined = await farm.deploy("joined")
    assert await contexts(farm, joined) == (5000, 5000)
    assert await contexts(farm, await farm.deploy("new", "new")) == (8192, 8192)


async def test_the_operators_own_flag_wins(farm):
    await farm.start(vllm_arguments=("--max-model-len", "3000"))
    assert await contexts(farm, await farm.deploy("a")) == (3000, 3000)


async def test_a_changed_bound_reaches_every_user_at_the_next_wake(farm, yard):
    await farm.start(max_context=3000, sleep_after_seconds=1)
    asks, _ = await farm.deploy("asks"), await farm.deploy("other")
    await farm.until_none_runs()
    await farm.replicas["deployer"].stop()
    await yard.start("deployer", engine="vllm")
    assert await contexts(farm, asks) == (8192, 8192)
    await yard.until("other", lambda record: record.service.context == 8192)


async def test_an_engine_that_refuses_the_longer_context_gets_what_is_needed_from_then_on(
    farm, yard
):
    await farm.start(vllm_arguments=("--refuse-beyond", "2048"), sleep_after_seconds=1)
    record = await farm.deploy("a")
    await farm.until_none_runs()
    assert await contexts(farm, record) == (2048, 2048)
    assert sum("just the 2,048 tokens" in line for line in await yard.log("a")) == 1

    await farm.submit("too-long", "xyz", tokens=4000)
    assert (await yard.until("too-long", lambda r: r.error)).error.code == "out_of_memory"

async def test_an_artifact_is_given_up_only_by_its_last_user(yard):
    artifacts = yard.state.artifacts
    key = await artifacts.join("abc", "a", 1)
    assert await artifacts.join("abc", "b", 1) == key
    assert await artifacts.leave("abc", "a", 1) == ()
    assert await artifacts.leave("abc", "b", 1) == (key,)
    assert await artifacts.leave("abc", "b", 1) == (key,), "due until it is seen to be gone"
    await artifacts.note_gone(key)
    assert await artifacts.leave("abc", "b", 1) == ()


async def test_a_late_deleter_takes_nothing_from_a_later_generation(yard):
    await yard.state.artifacts.join("abc", "a", 2)
    assert await yard.state.artifacts.leave("abc", "a", 1) == ()
    assert (await yard.state.artifacts.usage("abc")).users == {"a": 2}


async def test_a_copy_that_is_set_aside_goes_with_its_last_user(yard):
    artifacts = yard.state.artifacts
    for user in "abc":
        damaged = await artifacts.join("abc", user, 1)
    await artifacts.note_contents(damaged, "first")
    for _ in range(2):
        await artifacts.set_aside(damaged)
    assert await artifacts.join("abc", "a", 2) == "abc-1"
    assert await artifacts.leave("abc", "b", 1) == ()
    assert await artifacts.leave("abc", "c", 1) == (damaged,)
    usage = await artifacts.usage("abc")
    assert (usage.copy_number, usage.on_damaged, usage.contents) == (1, {}, {})
    assert await artifacts.leave("abc", "a", 2) == (damaged, "abc-1")

from modelyard.state import keys


async def session_of(site, caller):
    return site.caller((await caller.post("/sessions"))["key"])


async def statuses(*callers):
    return [(await caller.send("GET", "/me")).status for caller in callers]


async def test_a_session_is_its_key_in_all_but_signing_out(site):
    key, secret = await site.keys.create("carol", "developer", live_models=3)
    carol = site.caller(secret)
    first, second = await session_of(site, carol), await session_of(site, carol)
    assert await first.get("/me") == await carol.get("/me")
    assert (await session_of(site, first)).key == first.key  # so that a copy ends with it
    assert [each["name"] for each in await site.admin.get("/keys")].count("carol") == 1
    for caller in (first, carol):
        await caller.post("/sign-out")
    assert await statuses(first, second, carol) == [401, 200, 200]
    await site.keys.revoke(key.key_id)
    assert await statuses(second) == [401]


async def test_sessions_end_with_the_first_admin_key_and_the_oldest_makes_room(site, monkeypatch):
    monkeypatch.setattr(keys, "_SESSIONS_OF_A_KEY", 2)
    sessions = [await session_of(site, site.admin) for _ in range(3)]
    assert await statuses(*sessions) == [401, 200, 200]
    url, _ = await site.start_gateway(admin_key="another-first-admin-key")
    assert await statuses(sessions[-1].at(url)) == [401]

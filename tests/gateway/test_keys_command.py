from tests.stack_process import Home


async def test_a_key_is_made_listed_and_revoked_from_the_command_line(site, nats_server, tmp_path):
    home = Home(tmp_path / "elsewhere", nats_url=nats_server.url)
    made = await home.run("keys", "create", "carol", "--live-models", 2)
    carol = site.caller(made.stdout.strip())
    assert (await carol.get("/me"))["most_live_models"] == 2

    listed = await home.run("keys", "list", "--json")
    assert [key["name"] for key in listed.json] == ["alice", "bob", "vera", "carol"]
    assert carol.key not in listed.stdout
    assert "Did you mean carol?" in (await home.run("keys", "revoke", "karol", status=1)).stderr
    assert "revoked" in (await home.run("keys", "revoke", listed.json[-1]["key_id"])).stdout
    assert (await carol.send("GET", "/v1/models")).status == 401
    await site.bob.get("/me")

    link = (await home.run("keys", "link", "--url", site.url)).stdout.strip()
    assert await site.nobody.post("/sign-in", {"ticket": link.rpartition("/")[2]})

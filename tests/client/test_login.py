"""Which gateway and key a client takes, and where a key never goes."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from modelyard import Client, ModelyardError, Settings
from modelyard.client.login import Login, find_gateway
from modelyard.system.processes import free_port

SAVED, OTHER, NATS = "http://127.0.0.1:1", "http://127.0.0.1:2", "nats://127.0.0.1:3"
IN_FILE = f'url = "{OTHER}"\nkey = "filed"'


@pytest.mark.parametrize(
    ("arguments", "variables", "file", "chosen"),
    [
        ({}, {}, "", Login(SAVED, "saved")),
        ({"url": SAVED + "/"}, {}, "", Login(SAVED, "saved")),
        ({}, {"KEY": "k\n"}, "", Login(SAVED, "k")),
        ({}, {}, IN_FILE, Login(OTHER, "filed")),
        ({}, {"URL": OTHER, "KEY": "k", "NATS_URL": NATS}, "", Login(OTHER, "k")),
        ({"url": OTHER, "key": "k"}, {"NATS_URL": NATS}, "", Login(OTHER, "k")),
        ({"url": SAVED}, {}, IN_FILE, Login(SAVED, "saved")),
        ({"nats_url": NATS}, {"URL": OTHER, "KEY": "k"}, "", None),
        ({}, {"NATS_URL": NATS}, IN_FILE, None),
        ({}, {}, f'nats_url = "{NATS}"', None),
        ({}, {"URL": OTHER}, "", "no key"),
        ({}, {"URL": SAVED + "/else"}, IN_FILE, "no key"),
        ({"url": SAVED + "/else"}, {"URL": OTHER, "KEY": "k"}, "", "no key"),
    ],
)
def test_the_nearest_setting_wins_and_a_key_stays_with_its_url(
    arguments, variables, file, chosen, tmp_path, monkeypatch
):
    Login(SAVED, "saved").save(tmp_path)
    (tmp_path / "config.toml").write_text(file)
    for name, value in variables.items():
        monkeypatch.setenv(f"MODELYARD_{name}", value)
    settings = Settings.load(home=tmp_path, **arguments)
    assert not {"MODELYARD_URL", "MODELYARD_KEY"} & settings.as_environment().keys()
    if chosen == "no key":
        with pytest.raises(ModelyardError, match="There is no key for"):
            find_gateway(settings)
    else:
        assert find_gateway(settings) == chosen


@pytest.mark.parametrize(
    "given", [{"url": "yard.test"}, {"url": "http://me:s3cret@127.0.0.1"}, {"key": "s3cret key"}]
)
def test_a_bad_url_or_key_is_refused_and_not_repeated(given):
    with pytest.raises(ModelyardError, match="must") as raised:
        Client(**given)
    assert "s3cret" not in raised.value.message


async def test_a_wrong_address_is_named_at_once_and_no_redirect_is_followed():
    asked = []

    async def answer(request):
        asked.append(request.path)
        if request.path.startswith("/moved"):
            return web.Response(status=307, headers={"Location": "/elsewhere"})
        return web.Response(text="<html>", content_type="text/html")

    async with RawTestServer(answer, host="127.0.0.1") as server:
        for url, words in (
            (server.make_url("/moved"), "points to /elsewhere"),
            (server.make_url("/site"), "not as a gateway does"),
            (f"http://127.0.0.1:{free_port()}", "cannot be reached"),
        ):
            async with Client(url=str(url), key="k") as client:
                with pytest.raises(ModelyardError, match=words):
                    await client.list()
    assert asked == ["/moved/records", "/site/records"]

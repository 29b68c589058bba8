"""Credentials, TLS and replicas, on real NATS servers."""

import asyncio
import base64
import contextlib
import json
import os

import nkeys
import pytest
import structlog
import trustme

from modelyard import ModelyardError, Settings
from modelyard.bus.link import Link
from modelyard.state import State, create_layout
from modelyard.state.slots import Slots
from modelyard.system.processes import free_port
from tests.nats_server import NatsServer
from tests.records import pending
from tests.waiting import eventually


@pytest.fixture
def serve(nats_program, tmp_path):
    with contextlib.ExitStack() as servers:

        def start(name="nats", **config):
            (tmp_path / f"{name}.conf").write_text(json.dumps(config, indent=1))
            server = NatsServer(nats_program, tmp_path / name, "-c", tmp_path / f"{name}.conf")
            return servers.enter_context(server)

        yield start


@contextlib.asynccontextmanager
async def connected(url, **given):
    settings = Settings(**given)
    link = await Link.connect(settings, url, name="test", patience=90)
    try:
        await create_layout(link, settings)
        yield await State.open(link, settings)
    finally:
        await link.close()


async def refusal(url, **given):
    with pytest.raises(ModelyardError) as raised:
        async with connected(url, **given):
            pass
    return raised.value.message


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        ({"token": "hush"}, {"nats_token": "hush\n"}),
        ({"user": "me", "password": "hush @/:"}, {"nats_user": "me", "nats_password": "hush @/:"}),
    ],
)
async def test_a_token_or_a_password_lets_in_and_a_wrong_one_is_named(serve, wanted, given):
    url = serve(authorization=wanted).url
    async with connected(url, **given) as bus:
        assert await bus.records.create(pending())
    message = await refusal(url, **{name: f"x{value}" for name, value in given.items()})
    assert ("refused the credentials" in message, "hush" in message) == (True, False)


async def test_tls_checks_the_server_and_shows_a_client_certificate(serve, tmp_path):
    ca, certificate, key = tmp_path / "ca.crt", tmp_path / "tls.crt", tmp_path / "tls.key"
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    files = {"cert_file": str(certificate), "key_file": str(key), "ca_file": str(ca)}
    url = serve(tls=files | {"verify": True, "timeout": 30}).url
    async with connected(url, nats_ca=ca, nats_certificate=certificate, nats_key=key) as bus:
        assert await bus.records.create(pending())
    assert "Check nats_ca" in await refusal(url)
    assert "Cannot use nats_ca" in await refusal(url, nats_ca=key)
    assert "Check nats_ca" in await refusal(serve("plain").url, nats_ca=ca)


def key_pair(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, names | {"nats": claims | {"version": 2}})
    signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
    return f"{signed}.{encoded(issuer.sign(signed.encode()))}"


async def test_a_creds_file_lets_in_however_it_was_saved(serve, tmp_path):
    operator, user = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_USER)
    account, system = (key_pair(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(2))
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = free | dict.fromkeys(
        ("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1
    )
    url = serve(
        operator=jwt(operator, operator, type="operator"),
        system_account=system.public_key.decode(),
        resolver="MEMORY",
        resolver_preload={
            account.public_key.decode(): jwt(operator, account, type="account", limits=limits),
            system.public_key.decode(): jwt(operator, system, type="account"),
        },
    ).url
    text = (
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **free)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    file = tmp_path / "user.creds"
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        file.write_text(text, encoding=encoding, newline=newline)
        async with connected(url, nats_credentials=file) as bus:
            assert await bus.records.create(pending())
    file.write_text("not credentials")
    assert "has no NATS USER JWT" in await refusal(url, nats_credentials=file)


async def test_a_service_says_once_that_it_waits_for_nats(yard, nats_server, monkeypatch):
    monkeypatch.setattr("modelyard.bus.link._SILENCE_SECONDS", 0.2)
    nats_server.kill()
    await eventually(lambda: not yard.state.link.nats.is_connected)
    with structlog.testing.capture_logs() as lines:
        reads = asyncio.gather(*(yard.state.records.get(name) for name in "abc"))
        await eventually(lambda: lines)
        nats_server.start()
        assert await reads == [None] * 3
    assert ["does not answer" in line["reason"] for line in lines] == [True]


async def test_more_replicas_than_servers_is_a_sentence(nats_server):
    assert "lower nats_replicas" in await refusal(nats_server.url, nats_replicas=3)


async def test_replicas_can_be_raised_and_then_cover_every_bucket(serve):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    routes = [f"nats://{address}" for address in addresses]
    servers = [
        serve(f"n{n}", server_name=f"n{n}", cluster={"name": "c", "listen": own, "routes": routes})
        for n, own in enumerate(addresses)
    ]
    url = ", ".join(server.url for server in servers)
    async with connected(url) as bus:
        await bus.records.create(pending("a"))

    async def raised():
        with contextlib.suppress(ModelyardError):  # until the third server has joined
            async with connected(url, nats_replicas=3):
                return True

    await eventually(raised)
    async with connected(url) as bus:  # a client, which knows nothing of replicas
        await Slots.open(bus.link, Settings())
        streams = await bus.link.jetstream.streams_info()
        assert "KV_modelyard_slots" in {stream.config.name for stream in streams}
        assert {stream.config.num_replicas for stream in streams} == {3}

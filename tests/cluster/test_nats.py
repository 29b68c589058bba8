"""Credentials, TLS, replicas and limits, on real NATS servers."""

import asyncio
import base64
import contextlib
import json
import os
import signal

import nkeys
import pytest
import structlog
import trustme

from modelyard import ModelyardError, Settings
from modelyard.bus.layout import open_table, our_streams
from modelyard.bus.link import Link
from modelyard.bus.mirror import Mirror
from modelyard.state import State, create_layout
from modelyard.state.backup import back_up, put_back
from modelyard.state.intake import VersionHint
from modelyard.state.requests import SourceToken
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


def three(serve, **config):
    """With no memory storage, as on NATS's official chart."""
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    cluster = {"name": "c", "routes": [f"nats://{address}" for address in addresses]}
    config |= {"jetstream": {"max_memory_store": 0, "max_file_store": 200_000_000}}
    servers = {
        f"n{n}": serve(f"n{n}", server_name=f"n{n}", cluster=cluster | {"listen": own}, **config)
        for n, own in enumerate(addresses)
    }
    return servers, ", ".join(server.url for server in servers.values())


def hosted(megabytes):
    """The options of a server whose account takes no stream without a bound."""
    limits = {"max_file": megabytes * 10**6, "max_mem": 0, "max_bytes_required": True}
    account = {"jetstream": limits, "users": [{"user": "me", "password": "me"}]}
    return {"accounts": {"mine": account}, "no_auth_user": "me"}


def lies_in(folder, secret):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return any(secret.encode() in file.read_bytes() for file in files)


async def test_a_cluster_of_three_with_bounds_and_no_memory_storage(serve):
    servers, url = three(serve, **hosted(300))
    async with connected(url) as bus:
        await bus.records.create(pending("a"))

    async def raised():
        with contextlib.suppress(ModelyardError):  # until the third server has joined
            async with connected(url, nats_replicas=3):
                return True

    try:
        await eventually(raised, seconds=20)
    except AssertionError:  # version 2.10 now and then leaves a server out until it is restarted
        for server in servers.values():
            server.kill()
            server.start()
        await eventually(raised)
    async with connected(url) as bus:  # a client, which knows nothing of replicas
        await Slots.open(bus.link, Settings())
        streams = await our_streams(bus.link)
        assert "KV_modelyard_slots" in streams
        assert {(it.num_replicas, it.max_bytes > 0) for it in streams.values()} == {(3, True)}
        await bus.source_tokens.create("a", SourceToken(token="hf_hush"))
        assert (await bus.source_tokens.get("a")).token == "hf_hush"
        await bus.source_tokens.delete("a")
        assert await bus.source_tokens.get("a") is None
        await reads_miss_nothing_while_a_replica_lags(bus.link, servers)
        await a_repeated_write_is_not_done_until_a_majority_has_it(bus, servers)


async def a_repeated_write_is_not_done_until_a_majority_has_it(bus, servers):
    async def leader_of_three():
        cluster = (await bus.link.jetstream.stream_info(bus.events.name)).cluster
        return sum(bool(peer.current) for peer in cluster.replicas or ()) == 2 and cluster.leader

    leader = await eventually(leader_of_three)
    others = [server.process for name, server in servers.items() if name != leader]
    async with connected(servers[leader].url) as near:
        try:
            for process in others:
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
            await near.link.nats.publish("submission.audit", b"{}", headers={"Nats-Msg-Id": "a"})
            again = asyncio.create_task(
                near.events.append("submission.audit", b"{}", message_id="a")
            )
            early, _ = await asyncio.wait([again], timeout=1)
        finally:
            for process in others:
                process.send_signal(signal.SIGCONT)
        assert (early, await again > 0) == (set(), True)


async def reads_miss_nothing_while_a_replica_lags(link, servers):
    table, noted = await open_table(link, "things", VersionHint), set()
    mirror = Mirror(link, "things", VersionHint, lambda key, _: noted.add(key))
    cluster = (await link.jetstream.stream_info(table.stream.name)).cluster
    used = (servers[cluster.leader].port, link.nats.connected_url.port)
    behind = next(server for server in servers.values() if server.port not in used)

    async def read(keys):
        return [key async for key, _ in table.entries(keys)]

    for turn in range(4):
        keys = [f"{turn}.{number}" for number in range(300)]
        behind.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.gather(*(table.create(key, VersionHint()) for key in keys))
            await table.create(last := f"{turn}.last", VersionHint())
        finally:
            behind.process.send_signal(signal.SIGCONT)
        reads = await asyncio.gather(*(read(last) for _ in range(12)), mirror.catch_up())
        assert reads[:-1] == [[last]] * 12
        assert noted >= {*keys, last}


async def test_a_token_outlasts_a_restart_and_once_used_is_not_on_the_disk(yard, nats_server):
    tokens, folder = yard.state.source_tokens, nats_server.folder
    await tokens.create("queued", SourceToken(token="hf_queued"))
    await tokens.create("judge", SourceToken(token="sk_first"))
    await tokens.change("judge", lambda _: SourceToken(token="sk_second"))
    nats_server.kill()
    nats_server.start()
    assert (await tokens.get("queued")).token == "hf_queued"
    await tokens.delete("queued")
    assert await tokens.get("queued") is None
    found = [lies_in(folder, secret) for secret in ("hf_queued", "sk_first", "sk_second")]
    assert found == [False, False, True]


async def test_an_earlier_releases_bucket_in_memory_serves_until_it_is_empty(yard):
    tokens, jetstream = yard.state.source_tokens, yard.state.link.jetstream
    await tokens.stream.delete()
    old = await jetstream.create_key_value(bucket="modelyard_tokens", storage="memory", ttl=86_400)
    await old.put("queued", b'{"token": "hf_old"}')
    await tokens.move_to_disk()
    assert (await tokens.is_in_memory(), (await tokens.get("queued")).token) == (True, "hf_old")
    await tokens.delete("queued")

    async def is_on_disk():
        return "file" in [
            config.storage
            for name, config in (await our_streams(yard.state.link)).items()
            if name == tokens.stream.name
        ]

    await yard.start("manager")
    await eventually(is_on_disk)
    await tokens.create("next", SourceToken(token="hf_new"))
    assert b"hf_new" in (await old.get("next")).value  # as a process of that release reads it
    await old.delete("next")
    assert await tokens.get("next") is None


async def test_a_stream_at_its_bound_refuses_by_name_and_discards_nothing(serve):
    async with connected(serve(**hosted(2)).url) as bus:
        made = []

        async def fill(write):
            for number in range(10_000):
                await write(f"n{number}")
                made.append(number)

        for stream, write in (
            (bus.records.stream, lambda name: bus.records.create(pending(name))),
            (
                bus.events,
                lambda name: bus.events.append("stage.retry", b" " * 5000, message_id=name),
            ),
        ):
            made.clear()
            with pytest.raises(ModelyardError, match=f"cannot store more in {stream.name}.*Raise"):
                await fill(write)
            assert await stream.count() == len(made) > 10


async def test_streams_without_a_bound_move_to_a_nats_that_requires_one(serve, yard, tmp_path):
    await yard.state.records.create(pending("a"))
    await back_up(yard.settings, tmp_path / "yard.zip")
    url = serve("hosted", **hosted(10)).url
    await put_back(Settings(nats_url=url), tmp_path / "yard.zip", [], replace=False)
    async with connected(url) as bus:
        assert await bus.records.get("a")
        assert (await bus.events.config()).discard == "new"


async def test_streams_that_exist_keep_opening_as_they_are(yard, nats_server):
    before = await our_streams(yard.state.link)
    async with connected(nats_server.url, nats_storage_bytes="10MB", lease_seconds=5) as bus:
        assert await our_streams(bus.link) == before
    assert {config.max_bytes for config in before.values()} == {-1}


async def test_bounds_that_do_not_fit_are_a_sentence(serve):
    url = serve(jetstream={"max_file_store": 20_000_000}).url
    assert "lower nats_storage_bytes" in await refusal(url, nats_storage_bytes="1GB")
    async with connected(url, nats_storage_bytes="20MB") as bus:
        assert all(config.max_bytes > 0 for config in (await our_streams(bus.link)).values())

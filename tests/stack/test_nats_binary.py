import asyncio
import hashlib
import io
import lzma
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from modelyard.errors import PermanentError
from modelyard.stack import conda_forge, debian, nats_binary
from modelyard.stack.nats_binary import find_nats_server


def script(version):
    return f"#!/bin/sh\necho 'nats-server: v{version}'\n".encode()


def program(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nats-server").write_bytes(script(version))
    (folder / "nats-server").chmod(0o755)
    return folder / "nats-server"


def deb(content):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:xz") as tar:
        entry = tarfile.TarInfo("./usr/sbin/nats-server")
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
    members = {"debian-binary": b"2.0\n", "control.tar.xz": b"odd", "data.tar.xz": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(body):<10}`\n".encode() + body + b"\n" * (len(body) % 2)
        for name, body in members.items()
    )


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(nats_binary, "_SYSTEM_FOLDERS", (str(tmp_path / "sbin"),))


@pytest.fixture
async def archive(monkeypatch, bare_machine):
    """A Debian archive on loopback, on a machine for which conda-forge has no build."""
    state = SimpleNamespace(downloads=0, tampered=False)
    state.packages = {"stable": deb(script("2.10.27")), "oldstable": deb(script("2.9.10"))}

    async def index(request):
        suite = request.match_info["suite"]
        sha256 = hashlib.sha256(state.packages[suite]).hexdigest()
        text = "Package: nats-server-doc\nFilename: wrong\n\n"
        text += f"Package: nats-server\nFilename: pool/{suite}\nSHA256: {sha256}\n\n"
        return web.Response(body=lzma.compress(text.encode()))

    async def package(request):
        state.downloads += 1
        genuine = state.packages[request.match_info["suite"]]
        return web.Response(body=deb(script("9.9.9")) if state.tampered else genuine)

    async def no_build(specs, prefix):
        raise PermanentError("package_not_found", "conda-forge has no build.")

    app = web.Application()
    app.router.add_get("/dists/{suite}/main/{architecture}/Packages.xz", index)
    app.router.add_get("/pool/{suite}", package)
    async with TestServer(app, host="127.0.0.1") as state.server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(debian, "_ARCHIVE", f"http://127.0.0.1:{state.server.port}")
        monkeypatch.setattr(debian.platform, "system", lambda: "Linux")
        monkeypatch.setattr(debian.platform, "machine", lambda: "x86_64")
        monkeypatch.setattr(conda_forge, "install", no_build)
        yield state


async def test_the_setting_comes_first_then_path_then_sbin(archive, tmp_path):
    in_sbin = program(tmp_path / "sbin", "2.10.1")
    assert await find_nats_server(None, tmp_path) == in_sbin
    on_path = program(tmp_path / "bin", "2.15.0-RC.1")
    assert await find_nats_server(None, tmp_path) == on_path
    configured = program(tmp_path / "my folder", "2.10.1")
    assert await find_nats_server(configured, tmp_path) == configured
    assert archive.downloads == 0


async def test_a_configured_program_that_is_old_or_absent_is_refused(archive, tmp_path):
    with pytest.raises(PermanentError, match=r"2\.8\.4, which is too old.*2\.10 or later"):
        await find_nats_server(program(tmp_path / "old", "2.8.4"), tmp_path)
    with pytest.raises(PermanentError, match="absent cannot be run: No such file"):
        await find_nats_server(tmp_path / "absent", tmp_path)


async def test_a_fetch_is_announced_where_it_spoils_no_json(archive, tmp_path, capsys):
    await find_nats_server(None, tmp_path)
    assert capsys.readouterr() == ("", f"Fetching nats-server into {tmp_path}/nats-server, once.\n")


async def test_an_old_program_on_path_is_passed_over(archive, tmp_path):
    program(tmp_path / "bin", "2.8.4")
    assert (await find_nats_server(None, tmp_path)).read_bytes() == script("2.10.27")


async def test_callers_at_once_fetch_once_and_later_ones_need_no_network(archive, tmp_path):
    (found,) = set(await asyncio.gather(*(find_nats_server(None, tmp_path) for _ in range(4))))
    await archive.server.close()
    assert (await find_nats_server(None, tmp_path), archive.downloads) == (found, 1)


async def test_a_damaged_cache_is_fetched_again(archive, tmp_path):
    (await find_nats_server(None, tmp_path)).write_bytes(b"")
    assert (await find_nats_server(None, tmp_path)).read_bytes() == script("2.10.27")


async def test_conda_forge_is_tried_before_debian(archive, tmp_path, monkeypatch):
    async def install(specs, prefix):
        program(prefix / "bin", "2.15.0")

    monkeypatch.setattr(conda_forge, "install", install)
    assert (await find_nats_server(None, tmp_path)).read_bytes() == script("2.15.0")


async def test_the_older_build_is_used_where_the_newer_cannot_run(archive, tmp_path):
    archive.packages["stable"] = deb(b"#!/bin/sh\necho 'GLIBC_2.99 not found' >&2; exit 1\n")
    assert (await find_nats_server(None, tmp_path)).read_bytes() == script("2.9.10")


async def test_a_package_with_the_wrong_hash_is_never_unpacked(archive, tmp_path):
    archive.tampered = True
    with pytest.raises(PermanentError, match="SHA-256"):
        await find_nats_server(None, tmp_path)
    assert not list(tmp_path.glob("nats-server/debian-*"))


async def test_with_no_network_the_error_says_how_to_install_it(archive, tmp_path):
    await archive.server.close()
    with pytest.raises(
        PermanentError, match=r"conda-forge.*Debian stable.*apt install nats-server"
    ):
        await find_nats_server(None, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Debian's build runs only on Linux")
async def test_a_real_server_is_fetched_on_a_bare_machine(bare_machine, tmp_path):
    found = await find_nats_server(None, tmp_path)
    assert found.is_relative_to(tmp_path)
    assert b"--jetstream" in subprocess.check_output([found, "--help"])


async def test_a_real_conda_forge_package_is_installed_once(tmp_path, monkeypatch):
    await asyncio.gather(*(conda_forge.install(["jq"], tmp_path) for _ in range(2)))
    assert subprocess.check_output([tmp_path / "bin" / "jq", "-n", "6 * 7"]) == b"42\n"
    monkeypatch.delattr(conda_forge.rattler, "solve")
    await conda_forge.install(["jq"], tmp_path)


async def test_a_program_that_cannot_sync_is_used_only_if_no_other_is_had(archive, tmp_path):
    old = program(tmp_path / "bin", "2.9.10")
    assert nats_binary.can_sync(await find_nats_server(None, tmp_path / "cache"))
    archive.tampered = True
    assert await find_nats_server(None, tmp_path / "other-cache") == old

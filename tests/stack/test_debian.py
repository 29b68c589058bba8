"""Unpacking Debian packages with their libraries, from an archive on loopback."""

import hashlib
import io
import lzma
import tarfile

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from modelyard.errors import PermanentError
from modelyard.stack import debian

DEPENDS = {
    "browser": "liba1 (>= 2), x11-utils, libb1:any | libother1",
    "liba1": "zlib1g, libb1",
    "libb1": "liba1",
    "zlib1g": "",
    "x11-utils": "",
    "libother1": "",
    "broken": "libgone1",
}


def deb(name):
    """Holds a file of its own name, and a link to that and one to the machine's."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:xz") as tar:
        tar.addfile(tarfile.TarInfo(f"./usr/lib/{name}"))
        for suffix, target in (("near", name), ("far", f"/usr/lib/{name}")):
            link = tarfile.TarInfo(f"./usr/lib/{name}.{suffix}")
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
    return f"!<arch>\n{'data.tar.xz':48}{data.tell():<10}`\n".encode() + data.getvalue()


@pytest.fixture(autouse=True)
async def _archive(monkeypatch):
    files, index = {}, ""
    for number, (name, depends) in enumerate(DEPENDS.items()):
        content = files[f"/pool/{number}"] = deb(name)
        index += f"Package: {name}\nDepends: {depends}\nFilename: pool/{number}\n"
        index += f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n"
    files["/dists/stable/main/binary-amd64/Packages.xz"] = lzma.compress(index.encode())

    async def serve(request):
        return web.Response(body=files[request.path])

    app = web.Application()
    app.router.add_get("/{path:.*}", serve)
    async with TestServer(app, host="127.0.0.1") as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(debian, "_ARCHIVE", f"http://127.0.0.1:{server.port}")
        monkeypatch.setattr(debian.platform, "system", lambda: "Linux")
        monkeypatch.setattr(debian.platform, "machine", lambda: "x86_64")
        yield


async def test_a_package_comes_with_its_libraries_and_no_link_to_this_machine(tmp_path):
    await debian.unpack(["browser"], "stable", tmp_path)
    names = ("browser", "liba1", "libb1", "zlib1g")
    expected = {name + suffix for name in names for suffix in ("", ".near")}
    assert {path.name for path in (tmp_path / "usr/lib").iterdir()} == expected


async def test_a_library_that_the_suite_lacks_is_named(tmp_path):
    with pytest.raises(PermanentError, match="Debian stable has no package libgone1"):
        await debian.unpack(["broken"], "stable", tmp_path)

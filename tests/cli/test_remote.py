"""A fine-tuner with a URL, a key and an empty home folder, on somebody else's running stack."""

import asyncio
import contextlib
import re
import stat
import subprocess

from tests.quantizer.checkpoints import copy_of
from tests.stack_process import Home

ID = "checkpoint_v1"
COST = re.compile(r"^cost .*\n", re.MULTILINE)


async def test_a_developer_takes_a_local_folder_from_login_to_teardown(tiny_llama, tmp_path):
    copy_of(tiny_llama, tmp_path / "checkpoint")
    # The operator is some other gateway's client too, which the stack must know nothing of.
    theirs = {"url": "http://127.0.0.1:1", "key": "operators-other-key", "allow_folders": False}
    operator, user = Home(tmp_path / "server", **theirs), Home(tmp_path / "laptop")
    with contextlib.closing(operator), contextlib.closing(user):
        await operator.up()
        url, bus = operator.endpoints["gateway_url"], operator.endpoints["nats_url"]
        key = (await operator.run("--nats-url", bus, "keys", "create", "alice")).stdout

        assert "not known" in (await user.run("login", url, stdin="wrong", status=1)).stderr
        assert not user.path.exists()
        assert "as the developer alice" in (await user.run("login", url, stdin=key)).stdout
        [saved] = user.path.iterdir()
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600

        submitted = await user.run("submit", "./checkpoint", "--wait", "--json", cwd=tmp_path)
        assert (submitted.json["model_name"], submitted.json["status"]) == (ID, "deployed")
        assert "upload: " in submitted.stderr
        assert "deploy: done" in submitted.stderr
        children = [each for each in operator.processes() if each.pid != operator.up_process.pid]
        assert any("predictor" in " ".join(each.info["cmdline"]) for each in children)
        assert not [each for each in children if theirs["key"] in str(each.info["environ"])]

        follower = user.spawn("logs", ID, "-f", stdout=subprocess.PIPE, text=True)
        assert (await user.run("chat", ID, "Hello", "--json")).json["model_name"] == ID
        for command in (["list"], ["leaderboard"], ["status", ID]):
            mine, direct = user.run(*command), operator.run("--nats-url", bus, *command)
            mine, direct = await asyncio.gather(mine, direct)
            assert ID in mine.stdout
            # Its cost may have been charged between the two.
            assert COST.sub("", mine.stdout) == COST.sub("", direct.stdout)
        assert "needs an admin's key" in (await user.run("votes", status=1)).stderr
        assert "does not go through a gateway" in (await user.run("doctor", status=1)).stderr

        assert "torndown" in (await user.run("teardown", ID, "--wait")).stdout
        assert operator.artifacts() == []
        whole = (await user.run("logs", ID)).stdout.splitlines(keepends=True)
        with follower:
            assert [await asyncio.to_thread(follower.stdout.readline) for _ in whole] == whole
            follower.terminate()

        await user.run("logout")
        assert "No local stack" in (await user.run("list", status=1)).stderr

import asyncio
import subprocess

from tests.stack_process import Home


async def test_chat_waits_for_a_pending_model_and_says_what_became_of_it(
    yard, nats_server, tmp_path
):
    await yard.start_all("manager", "deleter")
    name = (await yard.client.submit("org/model")).submission_id
    home = Home(tmp_path / "home", nats_url=nats_server.url)
    with home.spawn("chat", name, "Hello!", stderr=subprocess.PIPE, text=True) as chat:
        first = await asyncio.to_thread(chat.stderr.readline)
        await yard.client.teardown(name, wait=True)
        rest = await asyncio.to_thread(chat.stderr.read)
    assert first == f"Waiting for {name} to be deployed.\n"
    assert (chat.returncode, rest) == (1, f"Error: {name} is torndown. Redeploy it first.\n")

import asyncio
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import openai
import pytest
from filelock import FileLock

from modelyard import Settings
from tests.hub_standin import HubStandin

CHAI = "chai-guanaco==1.4.1"
TOKEN = "hf_onlyAliceHasThis"
TALK = [
    {"sender": sender, "message": message}
    for sender, message in [("user", "Hi"), ("Bot", "Hello."), ("user", "Well?"), ("Bot", "Yes.")]
]


@pytest.fixture(scope="session")
def chai_python():
    """The client needs pydantic 1, so it gets an environment of its own, built once."""
    name = f"{CHAI.replace('==', '-')}-{sys.implementation.cache_tag}"
    folder = Settings().cache / "test-environments" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    python, finished = folder / "bin" / "python", folder / "finished"
    with FileLock(f"{folder}.lock"):
        if not (finished.exists() and python.exists()):
            venv.create(folder, clear=True, symlinks=True)
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
            subprocess.run([*pip, "--no-compile", CHAI], check=True)
            finished.touch()
    return python


@pytest.fixture
def hub(tiny_llama, monkeypatch):
    with HubStandin() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)  # the operator's own, which no developer may borrow
        hub.publish("org/private", tiny_llama, token=TOKEN)
        yield hub


async def chat_as_openai(site, model):
    async with openai.AsyncOpenAI(base_url=f"{site.url}/v1", api_key=site.alice.key) as client:
        asked = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
        whole = await client.chat.completions.create(**asked, stop=[])
        chunks = await client.chat.completions.create(**asked, stop=[], stream=True)
        pieces = [chunk.choices[0].delta.content async for chunk in chunks]
    assert len(pieces) > 1
    assert "".join(pieces) == whole.choices[0].message.content


async def test_chais_and_openais_clients_work_on_a_real_model(chai_python, hub, site, tmp_path):
    yard, results = site.yard, tmp_path / "results.json"
    await yard.start_all()
    session = await asyncio.create_subprocess_exec(
        *(chai_python, "-I", Path(__file__).with_name("chai_session.py")),
        *(site.url, site.alice.key, site.bob.key, TOKEN, results),
        env=os.environ | {"GUANACO_DATA_DIR": str(tmp_path), "NO_PROXY": "127.0.0.1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        limit=2**22,
    )
    try:
        session.stdin.write(b"accept\nHow was your day?\nexit\n")
        printed = (await session.stdout.readuntil(b"Over to the test.")).decode()
        assert "INFO:Passed the stress check" in printed
        assert "You: How was your day?\n### Response:\nLeo" in printed
        await chat_as_openai(site, "org-private_v1")

        again = await site.bob.post("/models/submit", {"model_repo": "org/private"})
        refused = await yard.until(again["submission_id"], lambda record: record.is_settled)
        assert (refused.status, refused.artifact) == ("failed", None), "no access, so no reuse"

        thumb = {"chat_history": TALK, "thumbs_up": True, "text": "Nice."}
        await site.vera.post("/feedback/org-private_v1", thumb)
        await session.communicate(b"\n")
        assert session.returncode == 0
    finally:
        if session.returncode is None:
            session.kill()
            await session.wait()

    seen = json.loads(results.read_text())
    assert seen["deployed"] == {seen["id"]: "deployed"}
    assert seen["deactivated"] == {seen["id"]: "inactive"}
    assert seen["feedback"][0]["conversation"] == "You: Hi\nBot: Hello.\nYou: Well?\nBot: Yes."
    thumbs = {row["model_name"]: row["thumbs_up"] for row in seen["leaderboard"]}
    assert thumbs == {"Tiny": 1, "org-private_v2": 0}
    record = await yard.until(seen["id"], lambda record: record.status == "torndown")
    assert await yard.state.source_tokens.get(record.ledger.admission_key) is None
    stored = b"".join(path.read_bytes() for path in (tmp_path / "nats").rglob("*.blk"))
    assert b"org/private" in stored
    assert TOKEN.encode() not in stored

"""`modelyard export`, as the next command after one that has stopped its stack."""

from modelyard import Settings
from modelyard.stack.supervisor import local_stack
from tests.client.exporting.exports import stored
from tests.stack_process import Home
from tests.yard import Yard


async def test_export_needs_no_running_stack_and_leaves_none(tiny_llama, tmp_path):
    home = Home(tmp_path / "home")
    async with (
        local_stack(Settings(home=home.path), ()) as stack,
        Yard(stack.nats_url, home.path) as yard,
    ):
        await yard.start("quantizer")
        record = await stored(yard, tiny_llama, scheme="w8a8")
    result = (await home.run("export", record.submission_id, "out", "--json", cwd=tmp_path)).json
    assert (result["path"], result["scheme"]) == (str(tmp_path / "out"), "w8a8")
    assert result["files"] == {f.name: f.stat().st_size for f in (tmp_path / "out").iterdir()}
    assert {"README.md", "model.safetensors", "chat_template.jinja"} <= result["files"].keys()
    assert not home.processes()

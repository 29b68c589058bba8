import json

from modelyard.schemas.events import AdapterUse
from modelyard.schemas.stress import StressCheck
from tests.gateway.harness import shared_record
from tests.records import ARTIFACT


async def test_status_and_list_show_sharing_sleep_the_adapter_and_the_cost(command, yard):
    adapter = AdapterUse(how="attached", why="It can be.", rank=16, base=ARTIFACT)
    changes = {"adapter": adapter, "device_seconds": 1234.5}
    record = shared_record("m", ("x", "y"), asleep=True, changes=changes)
    service = record.service.model_copy(update={"context": 1500})
    await yard.state.records.create(record.model_copy(update={"service": service}))
    shown = " ".join((await command("status", "m")).stdout.split())
    for part in (
        "attached to a w8a8 base of 0.0 MB, rank 16. It can be.",
        "asleep: it holds no memory",
        "context 1,500 tokens, of the model's 2,048",
        "shared with x, y",
        "cost 1,234.5 device-seconds",
    ):
        assert part in shown
    assert "deployed, asleep" in (await command("list")).stdout


async def test_status_list_and_the_leaderboard_show_flags_even_of_a_later_release(command, yard):
    await yard.state.records.create(shared_record("sound"))
    assert "flag" not in (await command("list")).stdout + (await command("leaderboard")).stdout
    stress = StressCheck(passed=True, gate_seconds=4, flags=("loops", "rhymes"))
    await yard.state.records.create(shared_record("m", changes={"stress": stress}))

    shown = " ".join((await command("status", "m")).stdout.split())
    assert "flagged repetition loops, rhymes" in shown
    for name in ("list", "leaderboard"):
        assert (await command(name)).stdout.count("loops") == 1
        rows = json.loads((await command(name, "--json")).stdout)
        flags = {row["submission_id"]: row["flags"] for row in rows}
        assert flags == {"sound": [], "m": ["loops", "rhymes"]}

from modelyard.schemas.events import AdapterUse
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

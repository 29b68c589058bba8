import asyncio

from modelyard.bus.layout import our_streams


async def test_the_list_of_streams_ends_though_one_is_made_meanwhile(yard, monkeypatch):
    link = yard.state.link
    before, request = await our_streams(link), link.nats.request

    async def make_one_after_the_first_answer(*arguments, **options):
        monkeypatch.undo()
        answer = await request(*arguments, **options)
        await link.jetstream.add_stream(name="A_first_by_name")
        return answer

    monkeypatch.setattr(link.nats, "request", make_one_after_the_first_answer)
    async with asyncio.timeout(20):
        assert await our_streams(link) == before
    assert {"modelyard_events", "KV_modelyard_records"} < before.keys()

import asyncio
import traceback

import aiohttp
import pytest
from aiohttp import web

from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.schemas.comparison import JudgeChoice
from modelyard.schemas.service import ServiceFacts
from modelyard.services.scorer.comparing import chat_judge
from modelyard.services.scorer.comparing.chat_judge import ChatJudge
from modelyard.stores.opening import open_store
from tests import records
from tests.gateway.harness import ADMIN, Site, deployed_record
from tests.predictor.harness import start
from tests.scorer.comparing.judge_proxy import DROP, STALL, JudgeProxy, refuses, says
from tests.tiny_models import build_model
from tests.waiting import eventually

KEY = "sk-0123456789abcdefghij"
PAIR = ([{"role": "user", "content": "Hello"}], "Hi there.", "Go away.")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(chat_judge, "FIRST_PAUSE", 0.001)


@pytest.fixture
async def opened():
    async with aiohttp.ClientSession() as session:
        yield lambda url, key=KEY, timeout=60, **more: ChatJudge.open(
            session, JudgeChoice(name=url, **more), key, timeout=timeout
        )


@pytest.fixture
async def proxy():
    async with JudgeProxy() as proxy:
        yield proxy


@pytest.fixture
async def judge(opened, proxy):
    return await opened(proxy.url)


@pytest.fixture
async def gateway(yard, tmp_path):
    """The real one, before the real predictor, whose random weights keep to a schema."""
    folder = build_model(tmp_path / "tiny", max_position_embeddings=2048)
    with start(folder) as predictor:
        async with Site(yard) as site, open_store(yard.settings, yard.state.installation) as store:
            for file in folder.iterdir():
                await store.write(records.ARTIFACT.key, file.name, file.read_bytes())
            await asyncio.to_thread(predictor.ready)
            limits = {"max_input_tokens": 100_000, "max_output_tokens": 2048}
            service = ServiceFacts(name="tiny", engine="predictor", device="cpu", context=2048)
            endpoint = f"http://127.0.0.1:{predictor.port}"
            record = deployed_record("tiny", endpoint, limits, changes={"service": service})
            await yard.state.records.create(record)
            await site.admin.get("/me")
            yield site.url


async def test_a_real_server_judges_through_429s_stalls_and_garbage(opened, gateway):
    async with JudgeProxy(gateway) as proxy:
        judge = await opened(proxy.url, ADMIN)
        assert judge.name == f"tiny at {proxy.url.removeprefix('http://')}"
        verdict = await judge.prefer(*PAIR)
        assert not judge.troubles
        assert verdict in (0, 0.5, 1)

        proxy.faults = [refuses(429, Retry_After="0"), refuses(502), DROP, web.Response(text="<p>")]
        assert await judge.prefer(*PAIR) is not None
        assert judge.troubles == {"rate_limited": 1, "errors": 2, "unparsable": 1}

        long = [{"role": "user", "content": "Tell me a story. " * 400}]
        assert await judge.prefer(long, *PAIR[1:]) is not None, judge.troubles
        assert judge.shortened == 1

        hasty, proxy.faults = await opened(proxy.url, ADMIN, timeout=1), [STALL]
        assert await hasty.prefer(*PAIR) == verdict
        assert hasty.troubles["timeouts"] >= 1

    with pytest.raises(PermanentError, match=r"refuses the key .* JUDGE_API_KEY"):
        await opened(gateway, "wrong")
    with pytest.raises(PermanentError, match=r"wants a key .* JUDGE_API_KEY"):
        await opened(gateway, None)
    with pytest.raises(PermanentError, match=r"no model huge\. It lists tiny"):
        await (await opened(gateway, ADMIN, model="huge")).prefer(*PAIR)


@pytest.mark.parametrize("root", ["/v1", "", "/api/v1", "/v1beta/openai"])
async def test_every_spelling_of_a_url_is_the_same_judge(opened, root):
    async with JudgeProxy(root=root) as proxy:
        paths = (root.removesuffix("/v1"), f"{root}/", f"{root}/chat/completions")
        judges = [await opened(proxy.url + path) for path in paths]
        assert [await judge.prefer(*PAIR) for judge in judges] == [1, 1, 1]
        assert len({judge.digest for judge in judges}) == 1


async def test_the_digest_follows_the_url_model_rubric_and_wording(opened, proxy, monkeypatch):
    async def digest(path="", **more):
        return (await opened(proxy.url + path, **more)).digest

    usual = await digest()
    assert await digest(key="another", model="wise", budget=9) == usual
    others = [await digest(model="m"), await digest("/v2", model="m"), await digest(rubric="Wit.")]
    monkeypatch.setattr(chat_judge, "WORDING", "Judge.")
    assert len({usual, *others, await digest()}) == 5


async def test_a_rubric_replaces_ours_and_the_format_stays(opened, proxy):
    await (await opened(proxy.url, rubric="The most {piratical} wins.")).prefer(*PAIR)
    asked = proxy.bodies[0]["messages"][0]["content"]
    assert "The most {piratical} wins." in asked
    assert '"verdict"' in asked
    assert "coherent" not in asked


async def test_one_of_several_models_must_be_named(opened, proxy):
    proxy.models = ["wise", "wiser"]
    with pytest.raises(PermanentError, match=r"lists wise, wiser.*--judge-model"):
        await opened(proxy.url)


@pytest.mark.parametrize(
    ("field", "complaint", "kept"),
    [
        ("temperature", "'temperature' does not support 0", {"max_tokens", "response_format"}),
        (
            "max_tokens",
            "'max_tokens' is not supported. Use 'max_completion_tokens'",
            {"max_completion_tokens", "temperature", "response_format"},
        ),
        ("response_format", "json_schema is not supported", {"max_tokens", "temperature"}),
        ("response_format", "Bad request", {"max_tokens", "temperature"}),
        ("temperature", "Bad request", set()),
    ],
)
async def test_a_field_that_is_refused_is_not_sent_again(judge, proxy, field, complaint, kept):
    proxy.rule = lambda body: refuses(400, complaint) if field in body else None
    assert await asyncio.gather(judge.prefer(*PAIR), judge.prefer(*PAIR)) == [1, 1]
    proxy.bodies.clear()
    await judge.prefer(*PAIR)
    assert [body.keys() - {"model", "messages"} for body in proxy.bodies] == [kept]
    assert not judge.troubles


async def test_a_server_that_crashes_on_a_schema_is_asked_without(judge, proxy):
    proxy.rule = lambda body: refuses(500) if "response_format" in body else None
    assert await judge.prefer(*PAIR) == 1


async def test_a_judge_that_thinks_at_length_gets_more_tokens(judge, proxy):
    proxy.rule = lambda body: (
        says("So far, verdict: A.", "length") if body["max_tokens"] < 5000 else says("Verdict: B")
    )
    assert [await judge.prefer(*PAIR), await judge.prefer(*PAIR)] == [0, 0]
    assert judge.troubles == {"unparsable": 1}


async def test_a_question_is_shortened_until_it_and_its_answer_fit_the_context(judge, proxy):
    def small_context(body):
        size = len(body["messages"][0]["content"])
        if size + body.get("max_tokens", 0) > 4000:
            return refuses(400, "'max_tokens' is too large for the context length.")
        return says('{"reason": "The', "length") if size > 2500 else None

    proxy.rule = small_context
    assert await judge.prefer([{"role": "user", "content": "la " * 3000}], *PAIR[1:]) == 1
    assert await judge.prefer(*PAIR) == 1
    assert (judge.shortened, judge.troubles, proxy.bodies[-1]["max_tokens"]) == (1, {}, 1024)


async def test_one_429_holds_back_every_call_for_as_long_as_it_asks(judge, proxy):
    proxy.faults = [refuses(429, Retry_After="0.3")]
    first = asyncio.create_task(judge.prefer(*PAIR))
    await eventually(lambda: judge.troubles)
    assert await asyncio.gather(first, judge.prefer(*PAIR), judge.prefer(*PAIR)) == [1, 1, 1]
    assert min(proxy.times[1:]) - proxy.times[0] >= 0.3


@pytest.mark.parametrize(
    "fault",
    [
        lambda: says("Hm."),
        lambda: says(None),
        lambda: refuses(400, "Filtered."),
        lambda: refuses(500),
        lambda: says("Verdict: A" + " " * 2**22),
    ],
    ids=["no verdict", "no content", "filtered", "crash", "too large"],
)
async def test_a_pair_that_is_beyond_a_sound_judge_gets_no_verdict(judge, proxy, fault):
    assert await judge.prefer(*PAIR) == 1
    proxy.rule = lambda body: fault() if "Boo" in body["messages"][0]["content"] else None
    assert await judge.prefer(PAIR[0], "Boo", "Hi") is None
    assert judge.troubles.total() >= 1
    assert await judge.prefer(*PAIR) == 1
    assert proxy.bodies[-1] == proxy.bodies[0]


@pytest.mark.parametrize(
    ("fault", "kind", "cause", "calls"),
    [
        (lambda: refuses(401, f"Wrong key {KEY}"), PermanentError, "JUDGE_API_KEY", 1),
        (lambda: refuses(403), PermanentError, "may not use wise", 1),
        (lambda: refuses(404), PermanentError, "no route /v1/chat/completions", 1),
        (lambda: refuses(307, Location="/v1/chat/completions"), PermanentError, "redirects", 1),
        (lambda: refuses(429, "insufficient_quota"), PermanentError, "no credit", 1),
        (
            lambda: refuses(429, Retry_After="Fri, 01 Jan 2100 00:00:00 GMT"),
            TemporaryError,
            "wait",
            1,
        ),
        (lambda: refuses(429), TemporaryError, "rate limit", 8),
        (lambda: refuses(500, f"Lost ({KEY[:12]}***)"), TemporaryError, "500 Lost", 4),
        (lambda: refuses(400, f"Not for {KEY}"), PermanentError, "no usable verdict.* Not for", 18),
        (lambda: says(f"I like {KEY}"), PermanentError, "no usable verdict.*I like", 12),
    ],
)
async def test_a_hopeless_judge_ends_soon_with_its_cause_and_without_the_key(
    judge, proxy, fault, kind, cause, calls
):
    proxy.rule = lambda _body: fault()
    with pytest.raises(ModelyardError, match=cause) as refusal:
        [await judge.prefer(*PAIR) for _ in range(10)]
    assert (refusal.type, len(proxy.bodies)) == (kind, calls)
    assert KEY[:10] not in "".join(traceback.format_exception(refusal.value))


async def test_a_judge_that_stalls_or_is_gone_is_a_temporary_error(opened):
    async with JudgeProxy() as proxy:
        proxy.rule = lambda _body: STALL
        with pytest.raises(TemporaryError, match=r"no answer in 0\.2 s"):
            await (await opened(proxy.url, timeout=0.2)).prefer(*PAIR)
    with pytest.raises(TemporaryError, match=r"no connection .* Check its URL"):
        await opened(proxy.url)


async def test_a_bad_url_or_key_is_refused_without_being_repeated(opened, proxy):
    for url, key, cause in [
        ("http://", KEY, "not valid"),
        ("http://127.0.0.1:port", KEY, "not valid"),
        (proxy.url, "secret\nX-Other: 1", "JUDGE_API_KEY has a character"),
        (f"{proxy.url}/nowhere", KEY, "lists no models at /nowhere/v1/models"),
    ]:
        with pytest.raises(PermanentError, match=cause) as refusal:
            await opened(url, key)
        assert "secret" not in refusal.value.message

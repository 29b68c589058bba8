import json
from pathlib import Path

import aiohttp
import pytest

from modelyard.errors import TemporaryError
from modelyard.inference.chat import ChatModel
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.stress import StressCheck
from modelyard.services.checker.stress import judge_round, stress_check
from tests.inference.tiny_tokenizers import CHATML, SPECIAL, tiny_tokenizer
from tests.vllm_standin import Fault, Sample, VllmStandin

# Four rounds from Chaiverse's public submission logs.
LOGGED = json.loads(Path(__file__).with_name("chaiverse_stress_rounds.json").read_text())
WARM_UP, IN_ROUND, IN_BURST = 0, 3, 7


async def check(server, params=None, *, template=CHATML, timeout=30, **options):
    tokenizer, params = tiny_tokenizer(template=template), GenerationParams(**params or {})
    async with server, aiohttp.ClientSession() as session:
        model = ChatModel(session, server.endpoint, "m", tokenizer, None, params, timeout=timeout)
        return await stress_check(
            model, **{"gate_seconds": 30, "max_rounds": 3, "burst": 4} | options
        )


def only(request, value, otherwise=None):
    return lambda number, _: value if number == request else otherwise


@pytest.mark.parametrize("logged", LOGGED)
def test_chaiverses_figures_and_verdicts_come_out_exactly(logged):
    judged = judge_round(logged["latencies"], gate_seconds=4)
    assert judged.model_dump(include=set(logged)) == logged


async def test_a_sound_model_passes_with_its_figures():
    server, seen = VllmStandin(latency=lambda number, _: 0.5 * (number > 5)), []
    result = await check(server, progress=lambda *step: seen.append(step))
    assert (result.passed, result.code, result.failures, result.rounds) == (True, None, 0, 1)
    assert (len(result.latencies), len(result.percentiles)) == (5, 12)
    assert (result.burst.requests, result.burst.failures) == (4, 0)
    assert 0.5 <= result.burst.mean <= result.burst.slowest <= result.burst.seconds
    assert server.peak_concurrency > 1
    assert (result.sample_reply, result.flags, result.notes) == (server.reply, (), [])
    assert seen == [(done, 10) for done in range(1, 11)]
    assert StressCheck.model_validate_json(result.model_dump_json()) == result


async def test_no_request_can_be_served_from_an_earlier_checks_prefix():
    first, second = VllmStandin(), VllmStandin()
    await check(first)
    await check(second)
    requests = [*first.requests, *second.requests]
    assert [request["cache_prompt"] for request in requests] == [False] * 20
    assert len({request["cache_salt"] for request in requests}) == 20


async def test_the_prompts_vary_fill_the_budget_and_share_no_opening():
    server = VllmStandin()
    await check(server, {"max_input_tokens": 2000}, burst=0)
    lengths = sorted(len(request["prompt"]) for request in server.requests[1:])
    assert lengths[0] < 200
    assert 1980 <= lengths[-2] <= lengths[-1] <= 2000
    assert len({tuple(request["prompt"][:20]) for request in server.requests}) == 6
    assert server.peak_concurrency == 1


async def test_a_slow_round_is_repeated():
    server = VllmStandin(latency=lambda number, _: 1.0 * (number in (1, 2)))
    result = await check(server, gate_seconds=0.75, max_rounds=9)
    assert result.passed
    assert result.rounds >= 2


async def test_a_model_that_stays_slow_fails_after_the_last_round():
    server = VllmStandin(latency=0.01)
    result = await check(server, gate_seconds=0.005)
    assert (result.passed, result.code, result.rounds) == (False, "stress_too_slow", 3)
    assert f"{result.percentiles['70']:.2f} s, and the gate is 0.005 s. Lower" in result.reason
    assert (len(server.requests), result.burst) == (16, None)


@pytest.mark.parametrize(("number", "said"), [(IN_ROUND, "1 of 5"), (IN_BURST, "1 of 4")])
async def test_one_failed_request_fails_the_check(number, said):
    result = await check(VllmStandin(fault=only(number, Fault(500, "Out of memory"))))
    assert (result.passed, result.code, result.failures) == (False, "stress_requests_failed", 1)
    assert said in result.reason
    assert "Out of memory" in result.reason


async def test_time_outs_are_failures_and_leave_the_figures_unmeasured():
    result = await check(VllmStandin(latency=60), timeout=0.02)
    assert (result.passed, result.failures, result.mean, result.percentiles) == (
        False,
        5,
        None,
        None,
    )


async def test_a_cold_start_is_forgiven():
    assert (await check(VllmStandin(fault=only(WARM_UP, Fault(503))))).passed


async def test_a_refused_parameter_fails_at_once():
    server = VllmStandin()
    result = await check(server, {"temperature": 3})
    assert (result.passed, len(server.requests)) == (False, 1)
    assert "temperature must be in [0, 2]" in result.reason


async def test_a_broken_chat_template_is_the_reason():
    result = await check(VllmStandin(), template="{% if")
    assert (result.passed, result.code) == (False, "bad_chat_template")


@pytest.mark.parametrize("number", [WARM_UP, IN_ROUND, IN_BURST])
async def test_a_service_that_is_gone_raises(number):
    with pytest.raises(TemporaryError, match="cannot be reached"):
        await check(VllmStandin(fault=only(number, Fault(drop=True))))


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        ("", 64),
        ("", 1),
        ("\nHello", 64),
        (" " * 99, 64),
        ("<unk>" * 99, 64),
        ("!" * 99, 64),
        ("the" + " the" * 9, 64),
        (only(IN_ROUND, "", "!" * 99), 64),
    ],
)
async def test_only_empty_or_repeated_replies_fail(reply, tokens):
    server = VllmStandin(reply=reply, special_tokens=SPECIAL)
    result = await check(server, {"max_output_tokens": tokens, "max_input_tokens": 64})
    assert (result.passed, result.code, result.failures) == (False, "stress_bad_replies", 0)
    assert "All 5 replies were empty" in result.reason
    assert {*result.flags} & {"empty", "loops"}


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        ("Hello there", 1),
        ("**Hello**", 2),
        (Sample([" ", "4", "2"]), 1),
        ("Yes", 64),
        ("No no no no, never.", 64),
        (only(1, "", "Hello there"), 64),
    ],
)
async def test_short_replies_and_one_empty_reply_pass(reply, tokens):
    params = {"max_output_tokens": tokens, "max_input_tokens": 64}
    result = await check(VllmStandin(reply=reply), params)
    assert (result.passed, result.flags) == (True, ())


async def test_a_model_that_babbles_passes_and_is_marked_with_a_cure():
    result = await check(VllmStandin(reply=Sample("of the a was to it", logprob=-4)))
    assert (result.passed, result.flags) == (True, ("gibberish",))
    [note] = result.notes
    assert note.startswith("Flagged for gibberish, in 10 of 10 replies. Check that training")


async def test_a_model_that_falls_silent_in_its_last_round_is_marked():
    server = VllmStandin(reply=lambda number, _: "Hello there" * (number <= 20), latency=0.002)
    result = await check(server, {"max_input_tokens": 64}, gate_seconds=0.001, max_rounds=5)
    assert (result.code, result.rounds, result.flags) == ("stress_bad_replies", 5, ("empty",))


async def test_a_model_that_thinks_past_its_budget_passes_with_a_note_unless_it_babbles():
    thinks = CHATML.replace("m.content | trim", "m.content.split('</think>')[-1]") + "<think>"
    sound = await check(VllmStandin(reply="Let me see. " * 50), template=thinks)
    assert (sound.passed, sound.sample_reply) == (True, "")
    assert "while the model was thinking" in sound.notes[0]
    babbling = await check(VllmStandin(reply=" hm" * 100), template=thinks)
    assert babbling.code == "stress_bad_replies"
    unclosed = await check(VllmStandin(reply="Good day."), template=thinks)
    assert (unclosed.passed, "without closing its thinking" in unclosed.reason) == (False, True)

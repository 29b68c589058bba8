"""The sweep, on simulated servers and a simulated clock."""

import asyncio

import pytest

from benchmarks.profiler_simulation import (
    CLUSTER,
    SimulatedServer,
    chaiverse,
    simulate,
    swept,
    true_throughput,
    wide,
)
from modelyard.errors import TemporaryError
from modelyard.services.checker.levels import Answer, measure_level
from modelyard.services.checker.sweep import FINE, ROUGH


def plan(**changes):
    return CLUSTER.model_copy(update=changes)


def sizes(profile):
    return [level.batch_size for level in profile.latencies]


@pytest.mark.parametrize("seed", range(5))
def test_chaiverses_curve_is_found_within_3_percent_in_300_requests(seed):
    server = SimulatedServer(chaiverse, seed)
    profile = swept(server.send).profile()
    assert profile.throughput_at_slo == pytest.approx(true_throughput(chaiverse, 3.7), rel=0.03)
    assert profile.requests == server.requests <= 300
    assert profile.saturation_batch_size in (4, 5)
    assert (server.in_flight, profile.notes) == (0, [])


def test_a_server_that_scales_to_200_is_found_within_3_percent():
    profile = swept(SimulatedServer(wide).send).profile()
    assert profile.throughput_at_slo == pytest.approx(200 / 3.7, rel=0.03)


def test_the_operators_target_and_chaiverses_are_both_measured():
    profile = swept(SimulatedServer(chaiverse).send, plan(slo_seconds=6, seconds=2000)).profile()
    assert profile.throughput_at_slo == pytest.approx(true_throughput(chaiverse, 6), rel=0.03)
    assert profile.throughput_3p7s == pytest.approx(1.2, abs=0.036)


def test_warm_up_and_drain_are_left_out():
    cold = set(range(4))

    async def send(client):
        await asyncio.sleep(30 if client in cold else 2)
        cold.discard(client)
        return Answer(first_token_seconds=0.5, output_tokens=10)

    figures = simulate(measure_level(send, 4, ROUGH, seconds=1000)).figures()
    assert (figures.latency_mean, figures.throughput) == pytest.approx((2, 2))
    assert (figures.first_token_mean, figures.tokens_per_second) == pytest.approx((0.5, 20))
    loaded = simulate(measure_level(SimulatedServer(chaiverse, noise=0).send, 8, ROUGH, 1000))
    assert loaded.figures().latency_mean == pytest.approx(chaiverse(8))


def test_a_noisier_level_takes_more_requests_to_become_as_tight():
    servers = (SimulatedServer(chaiverse, noise=noise) for noise in (0.02, 0.1))
    calm, noisy = (simulate(measure_level(s.send, 2, FINE, 1000)).figures() for s in servers)
    assert calm.requests < noisy.requests < FINE.most_requests
    assert noisy.latency_standard_error <= 0.01 * noisy.latency_mean


def test_errors_are_counted_apart_and_never_flatter_the_latency():
    count = 0

    async def send(_):
        nonlocal count
        count += 1
        fails = count % 5 == 0
        await asyncio.sleep(1 if fails else 2)
        if fails:
            raise TemporaryError("service_error", "It broke.")
        return Answer()

    figures = simulate(measure_level(send, 1, FINE, 1000)).figures()
    assert (figures.requests, figures.errors) == (40, 10)
    assert (figures.latency_mean, figures.throughput) == pytest.approx((2, 40 / 90))


def test_a_server_that_sheds_load_is_measured_up_to_where_it_does():
    server = SimulatedServer(wide)

    async def send(client):
        if server.in_flight >= 6:
            await asyncio.sleep(0.001)
            raise TemporaryError("service_busy", "It answered 429.")
        return await server.send(client)

    profile = swept(send).profile()
    assert (sizes(profile), profile.throughput_3p7s) == ([1, 2, 4, 6], None)
    assert "above which requests fail" in profile.throughput_3p7s_reason
    assert profile.notes == ["At concurrency 7 most requests failed. It answered 429."]


def test_a_server_that_hangs_late_in_a_level_is_given_up_soon():
    server = SimulatedServer(chaiverse, noise=0.5)

    async def send(client):
        if server.requests > 100:
            await asyncio.sleep(60)
            raise TemporaryError("service_timeout", "It hangs.")
        return await server.send(client)

    level = simulate(measure_level(send, 4, FINE, 1000))
    assert (level.is_failing, len(level.errors)) == (True, 10)


def test_a_server_that_dies_is_an_error_and_not_a_finding():
    server = SimulatedServer(chaiverse)

    async def send(client):
        if server.requests > 20:
            raise TemporaryError("service_unreachable", "It is gone.")
        return await server.send(client)

    with pytest.raises(TemporaryError, match="It is gone"):
        swept(send)


@pytest.mark.parametrize(
    ("curve", "changes", "reason"),
    [
        (lambda size: 9 * size, {}, "Even one request at a time takes"),
        (wide, {"max_concurrency": 6}, "at concurrency 6, the most allowed"),
        (wide, {"seconds": 10}, "where the time ran out"),
    ],
)
def test_a_target_outside_the_range_gives_null_and_the_reason(curve, changes, reason):
    profile = swept(SimulatedServer(curve).send, plan(**changes)).profile()
    assert (profile.throughput_3p7s, profile.throughput_at_slo) == (None, None)
    assert reason in profile.throughput_3p7s_reason


def test_a_small_budget_is_kept_to_within_a_level_and_still_gives_the_figure():
    profile = swept(SimulatedServer(chaiverse).send, plan(seconds=45)).profile()
    assert profile.seconds < 65
    assert profile.throughput_3p7s == pytest.approx(1.2, rel=0.15)
    assert "cut short" in profile.notes[0]

"""The sweep, on simulated servers and a simulated clock."""

import asyncio
from statistics import median

import pytest

from benchmarks.profiler_simulation import (
    CLUSTER,
    FAST,
    FAST_SERVERS,
    SimulatedServer,
    chaiverse,
    simulate,
    swept,
    true_throughput,
    wide,
)
from modelyard.errors import TemporaryError
from modelyard.services.checker.levels import Answer, measure_level
from modelyard.services.checker.profile import run_sweep
from modelyard.services.checker.sweep import FINE, ROUGH, Sweep

SLO_ONLY = FAST.model_copy(update={"slo_only": True})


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


@pytest.mark.parametrize(("noise", "usual_error"), [(0.02, 0.01), (0.1, 0.015), (0.3, 0.03)])
def test_slo_only_finds_a_target_at_a_dozen_clients_in_800_requests(noise, usual_error):
    errors = []
    for server in (make(seed, noise) for make in FAST_SERVERS.values() for seed in range(4)):
        profile = swept(server.send, SLO_ONLY).profile()
        assert server.requests <= 785  # the warm-up before a sweep may send a dozen more
        errors.append(abs(profile.throughput_at_slo / true_throughput(server.curve, 0.5) - 1))
    assert median(errors) < usual_error
    assert max(errors) < 4 * usual_error


def test_slo_only_says_when_its_requests_ran_out():
    make = FAST_SERVERS["batches, 0.3 s + 0.017 s each"]
    calm, noisy = (swept(make(0, noise).send, SLO_ONLY).profile() for noise in (0.02, 0.5))
    assert calm.notes == []
    assert "varies too much" in noisy.notes[0]


def test_slo_only_allows_more_requests_where_the_target_takes_many_clients():
    profile = swept(SimulatedServer(wide).send, plan(slo_only=True)).profile()
    assert profile.throughput_3p7s == pytest.approx(200 / 3.7, rel=0.03)
    assert (profile.throughput_3p7s_reason, profile.notes) == (None, [])


@pytest.mark.parametrize("slo", [2, 6])
def test_slo_only_says_why_chaiverses_figure_is_absent(slo):
    profile = swept(SimulatedServer(chaiverse).send, plan(slo_seconds=slo, slo_only=True)).profile()
    assert profile.throughput_at_slo == pytest.approx(true_throughput(chaiverse, slo), rel=0.05)
    assert profile.throughput_3p7s is None
    assert f"Only the target of {slo} s was sought" in profile.throughput_3p7s_reason


def test_the_second_target_of_a_fast_server_takes_one_level_more_than_the_doubling():
    server = FAST_SERVERS["queue, 1 slot"](0, 0.1)
    profile = swept(server.send, FAST).profile()
    assert profile.throughput_3p7s == pytest.approx(25, rel=0.03)
    assert len([size for size in sizes(profile) if 64 < size < 128]) == 1
    assert profile.requests < 2000


def test_a_sweep_that_release_0_1_0_saved_goes_on_where_it_stopped():
    means = {size: chaiverse(size) for size in (1, 2, 4, 5, 8)}
    times = "latency_mean", "latency_p50", "latency_p90"
    saved = {
        "format_version": 1,
        "plan": {"slo_seconds": 3.7, "max_concurrency": 512, "seconds": 900.0},
        "levels": [
            {"batch_size": size, "throughput": size / mean, **dict.fromkeys(times, mean)}
            for size, mean in means.items()
        ],
        "refined": [5],
        "fails_at": None,
        "failure": None,
        "requests": 150,
        "errors": 0,
        "seconds": 120.0,
    }
    measured = []

    async def note(_, level):
        measured.append(level.batch_size)

    send = SimulatedServer(chaiverse).send
    sweep = simulate(run_sweep(send, Sweep.model_validate(saved), measured=note))
    assert measured == [4]
    assert sweep.profile().throughput_3p7s == pytest.approx(1.2, rel=0.03)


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

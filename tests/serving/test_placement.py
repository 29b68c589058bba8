"""How many bytes a service gets, and who is in its way."""

from dataclasses import replace
from pathlib import Path

import pytest

from modelyard import Settings
from modelyard.errors import PermanentError
from modelyard.schemas.service import ServiceId
from modelyard.serving import NoRoomError, ServiceSpec, engines
from modelyard.serving.placement import Device, Tenant, place, place_twin
from modelyard.system.gpus import find_gpus
from tests.records import ARTIFACT, FACTS, NEMO

GB = 10**9
TINY = ServiceSpec(ServiceId("new", 1), ARTIFACT, FACTS, 2048)
LARGE = replace(TINY, **NEMO)
SMOL = replace(
    TINY,
    artifact=ARTIFACT.model_copy(update={"bytes": 164_000_000}),
    model=FACTS.model_copy(update={"num_parameters": 134_515_008, "kv_bytes_per_token": 23_040}),
)


def cpu(memory=23, free=20, limit=None):
    return Device(None, memory * GB, round(free * GB), limit and round(limit * GB))


def filled(device, spec, engine="predictor"):
    """With as many as fit, none of which has taken its memory yet. Also the first refusal."""
    while True:
        try:
            placement = place(spec, engine, [device])
        except NoRoomError as refusal:
            return device, refusal
        tenant = Tenant(ServiceId(f"m{len(device.tenants)}", 1), placement, ready=False)
        device = device.with_its([*device.tenants, tenant])


def test_serving_memory_holds_the_sum_and_any_of_the_others_could_make_room():
    device, refusal = filled(cpu(limit=3), SMOL)
    assert refusal.in_the_way == [ServiceId(name, 1) for name in ("m0", "m1", "m2")]
    assert 2.5 * GB < device.held <= 3 * GB
    assert "the CPU has 0 GB of the serving_memory of 3.0 GB left" in refusal.message


def test_serving_memory_holds_on_a_gpu_too(gpus):
    gpus.have(80)
    device, _ = filled(Device.of(*find_gpus(), 40 * GB), LARGE, "vllm")
    assert (len(device.tenants), device.held <= 40 * GB) == (2, True)


def test_promised_memory_is_not_free_and_dozens_of_tiny_models_fit_a_laptop():
    device, _ = filled(cpu(free=12), TINY)
    assert (len(device.tenants) > 24, device.held <= 12 * GB) == (True, True)


def test_nobody_is_in_the_way_if_other_programs_hold_the_memory():
    device = cpu(free=5).with_its(filled(cpu(limit=1), TINY)[0].tenants)
    with pytest.raises(NoRoomError) as refusal:
        place(LARGE, "predictor", [device])
    assert refusal.value.in_the_way == []


def test_a_model_that_could_never_fit_fails_but_alone_on_the_cpu_it_is_tried():
    with pytest.raises(PermanentError, match=r"serving_memory allows 3\.0 GB.*raise serving_mem"):
        place(LARGE, "predictor", [cpu(limit=3)])
    small = cpu(memory=8, free=6)
    assert place(LARGE, "predictor", [small]).weight_bytes == LARGE.artifact.bytes
    with pytest.raises(PermanentError, match=r"this machine has 8\.0 GB"):
        place(LARGE, "predictor", [filled(small, TINY)[0]])


def test_a_replica_on_the_cpu_needs_room_like_any_other():
    device, _ = filled(cpu(limit=1), SMOL)
    live = device.tenants[0].placement
    assert place_twin(live, [replace(device, limit=2 * GB)]) == live
    with pytest.raises(NoRoomError):
        place_twin(live, [device])


@pytest.mark.parametrize(("limit", "flags"), [(3, ""), (0.8, "--weights stored ")])
def test_the_predictor_is_held_to_what_it_was_given_on_the_cpu(limit, flags):
    placement = place(SMOL, "predictor", [cpu(limit=limit)])
    settings = Settings(serving_memory=int(limit * GB))
    command = engines.local_command(SMOL, "/m", 1, placement, settings, Path("/a"))
    assert " ".join(command).endswith(f"--port 1 {flags}--prefix-cache-mb 90 --device cpu")


@pytest.mark.parametrize(("rank", "free", "slots"), [(16, 80, 8), (256, 40, 2), (256, 21, 1)])
def test_eight_adapters_get_slots_where_memory_allows(gpus, rank, free, slots):
    gpus.have(free)
    spec, device = replace(LARGE, adapter_rank=rank), Device.of(*find_gpus())
    placement = place(spec, "vllm", [device])
    command = " ".join(engines.local_command(spec, "/m", 1, placement, Settings(), Path("/a")))
    assert f"--enable-lora --max-lora-rank {rank} --max-loras {slots} " in command
    sides_of_nemo = 40 * (2 * 9216 + 2 * 6144 + 3 * 19_456)
    assert placement.adapter_bytes > slots * rank * sides_of_nemo * 2
    assert placement.bytes <= device.free


@pytest.mark.parametrize("engine", ["predictor", "vllm"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_longer_context_takes_no_more_room_and_fits_what_is_there(gpus, engine, on_gpu):
    gpus.have(80)
    (gpu,), contexts = find_gpus(), set()
    for limit in range(1, 400):
        device = Device(gpu if on_gpu else None, 80 * GB, 80 * GB, limit * GB // 10)
        try:
            short = place(LARGE, engine, [device])
        except PermanentError:
            continue
        long = place(replace(LARGE, wanted_context=8192), engine, [device])
        assert long.model_copy(update={"context": 2048}) == short
        per_token = LARGE.model.kv_bytes_per_token
        if engine == "predictor" and not on_gpu:
            assert long.bytes - long.cache_bytes + 2 * long.context * per_token <= device.size
        else:
            assert long.context * per_token <= long.cache_bytes
        contexts.add(long.context)
    assert (min(contexts) >= 2048, len(contexts) > 2, max(contexts)) == (True, True, 8192)


@pytest.mark.parametrize(("capability", "width"), [(9.0, 1), (7.5, 2)])
def test_the_cache_grows_for_a_bound_beyond_the_usual_one(gpus, capability, width):
    gpus.have(80, capability=capability)
    placed = place(replace(LARGE, wanted_context=65_536), "predictor", [Device.of(*find_gpus())])
    assert placed.context == 65_536
    assert placed.cache_bytes >= width * 65_536 * LARGE.model.kv_bytes_per_token


def test_a_service_that_wakes_keeps_its_context_unless_another_would_have_to_sleep(gpus):
    def context(free, had, wanted=8192):
        gpus.have(free)
        device = Device.of(*find_gpus())
        placed = place(replace(LARGE, wanted_context=wanted), "vllm", [device], had)
        assert placed.bytes <= device.free
        return placed.context

    assert [context(20, 0), context(20, 8192), context(17, 8192)] == [2048, 8192, 2048]
    assert context(20, 8192, wanted=4096) == 4096

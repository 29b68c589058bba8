import gc
import weakref

import pytest

from modelyard.services.predictor import engine
from modelyard.services.predictor.protocol import RequestError
from tests.predictor.harness import Stepper, some_tokens
from tests.tiny_models import build_model


def test_a_seed_gives_the_same_samples_alone_in_a_crowd_and_from_the_cache(llama):
    prompt, fields = some_tokens(200), {"n": 4, "top_p": 0.95, "stop_token_ids": [*range(40)]}
    stepper = Stepper(llama)
    stepper.submit(some_tokens(9), n=2, max_tokens=6, top_p=0.95)
    stepper.engine.step()
    crowded = stepper.submit(prompt, seed=7, **fields)
    stepper.complete(some_tokens(500, seed=1), temperature=0.5)
    cached = stepper.complete(prompt, seed=7, **fields)

    assert cached.jobs[0].reused == 199
    assert (
        crowded.tokens == cached.tokens == Stepper(llama).complete(prompt, seed=7, **fields).tokens
    )
    assert len(set(map(len, cached.tokens))) > 1, "the samples should end at different steps"
    assert stepper.complete(prompt, seed=8, **fields).tokens != cached.tokens


def test_without_a_seed_samples_differ(llama):
    stepper = Stepper(llama)
    tokens = stepper.complete("Hi", n=2).tokens + stepper.complete("Hi", n=2).tokens
    assert len(set(map(tuple, tokens))) == 4


def test_a_reply_gets_a_token_at_every_step_of_a_long_prefill(llama):
    stepper = Stepper(llama)
    talker = stepper.submit("Hi", max_tokens=100)
    stepper.engine.step()
    reader = stepper.submit(some_tokens(1000))
    steps = 1
    while not reader.deltas:
        stepper.engine.step()
        steps += 1
    assert len(talker.deltas) == steps > 5


def test_a_short_prompt_overtakes_a_long_one_but_cannot_starve_it(llama):
    stepper = Stepper(llama)
    long = stepper.submit(some_tokens(1000))
    short = stepper.submit("Hi")
    stepper.engine.step()
    assert short.deltas
    assert not long.deltas
    for seed in range(1, 16):
        stepper.submit(some_tokens(130, seed), max_tokens=1)
        stepper.engine.step()
    assert long.deltas


def test_a_finished_sample_frees_its_row_for_a_waiting_request(llama):
    stepper = Stepper(llama, max_num_seqs=2)
    fields = {"n": 2, "seed": 0, "max_tokens": 30}
    early = stepper.complete("Hi", **fields).tokens[0][3]
    pair, third = stepper.submit("Hi", stop_token_ids=[early], **fields), stepper.submit("Ho")
    for _ in range(4):
        stepper.engine.step()
    assert not third.deltas
    stepper.engine.step()
    assert third.deltas
    assert [choice["finish_reason"] for choice in pair.choices] == ["stop", None]


def test_a_cancelled_request_leaves_at_the_next_step_and_nothing_holds_it(llama):
    stepper = Stepper(llama, max_num_seqs=1)
    running, waiting = stepper.submit("Hi"), stepper.submit("Ho")
    stepper.engine.step()
    stepper.engine.cancel(running.jobs + waiting.jobs)
    stepper.engine.step()
    assert (stepper.engine.running, stepper.engine.waiting) == (0, 0)
    assert (len(running.deltas), len(waiting.deltas)) == (1, 0)
    jobs = [weakref.ref(call.jobs.pop()) for call in (running, waiting)]
    gc.collect()
    assert [job() for job in jobs] == [None, None]


def test_requests_wait_for_memory_and_one_that_can_never_fit_is_refused(llama, monkeypatch):
    monkeypatch.setattr(engine, "free_memory", lambda _: 0)
    stepper = Stepper(llama, max_model_len=100)
    calls = [stepper.submit("Hi", max_tokens=60) for _ in range(2)]
    stepper.engine.step()
    assert (stepper.engine.running, stepper.engine.waiting) == (1, 1)
    stepper.finish()
    assert [len(call.deltas) for call in calls] == [60, 60]
    with pytest.raises(RequestError, match="do not fit in memory"):
        stepper.submit("Hi", n=2, max_tokens=60)


def with_room_for(tokens, folder, monkeypatch, **options):
    """An engine whose caches may hold the one sequence of the whole context, and no more."""
    with monkeypatch.context() as patch:
        patch.setattr(engine, "free_memory", lambda _: 0)
        return Stepper(folder, max_model_len=tokens, prefix_cache_mb=0, **options)


def test_chats_that_may_fill_the_context_run_at_once_in_small_caches(llama, monkeypatch):
    stepper, sizes = with_room_for(8192, llama, monkeypatch), []
    forward = stepper.model.forward
    stepper.model.forward = lambda feeds: (
        sizes.extend(f.cache.size for f in feeds) or forward(feeds)
    )
    calls = [stepper.submit(some_tokens(10), max_tokens=None, n=n) for n in (1, 1, 1, 4)]
    stepper.engine.step()
    assert all(call.deltas for call in calls)
    assert sizes == [138, 138, 138, 522]


@pytest.mark.parametrize("kind", ["llama", "falcon"], ids=["shared", "copied"])
@pytest.mark.parametrize("counts", [[1, 1, 1], [4], [2, 3]], ids=str)
def test_replies_that_outgrow_memory_give_way_and_say_the_same(kind, counts, tmp_path, monkeypatch):
    def replies(stepper):
        fields = {"max_tokens": 50, "temperature": 0.7, "frequency_penalty": 0.5}
        calls = [
            stepper.submit(some_tokens(6, n), n=n, seed=i, **fields) for i, n in enumerate(counts)
        ]
        stepper.finish()
        return [call.choices for call in calls], max(call.jobs[0].turns for call in calls)

    def forward_within_memory(feeds):
        if kind == "llama":
            assert sum(turn.cache.size for turn in tight.engine._running.values()) <= 60
        return forward(feeds)

    folder = build_model(tmp_path, kind)
    expected, turns = replies(Stepper(folder))
    monkeypatch.setattr(engine, "_FIRST_ROOM", 4)
    tight = with_room_for(60, folder, monkeypatch)
    forward, tight.model.forward = tight.model.forward, forward_within_memory
    found, more_turns = replies(tight)
    assert found == expected
    assert more_turns > turns + 1


@pytest.mark.parametrize(("megabytes", "reused"), [(512, 1515), (1, 1024), (0, 0)])
def test_the_next_turn_reuses_as_much_as_the_cache_may_hold(llama, megabytes, reused):
    stepper, history = Stepper(llama, prefix_cache_mb=megabytes), some_tokens(1500)
    history += stepper.complete(history).tokens[0] + some_tokens(10, seed=1)
    call = stepper.complete(history, temperature=0)
    assert call.jobs[0].reused == reused
    assert call.tokens == Stepper(llama).complete(history, temperature=0).tokens


@pytest.mark.parametrize(("kind", "cache"), [("llama", "a shared"), ("falcon", "a copied")])
def test_a_request_can_ask_not_to_be_kept(tmp_path, kind, cache):
    stepper, opening = Stepper(build_model(tmp_path, kind)), some_tokens(50)
    assert f"{cache} cache" in str(stepper.model)
    for is_kept in (False, True):
        stepper.complete(opening, cache_prompt=is_kept, n=2)
        later = stepper.complete([*opening, 7, 8], cache_prompt=False)
        assert later.jobs[0].reused == 50 * is_kept

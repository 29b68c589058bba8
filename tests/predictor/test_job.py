import pytest
import torch

from modelyard.services.predictor.checkpoint import Checkpoint
from tests.predictor.harness import Stepper, edit_json, plain_model, some_tokens
from tests.tiny_models import TURN_END, build_model

EOS_ID, TURN_START_ID, TURN_END_ID = 1, 2, 3


@pytest.fixture(scope="module")
def stepper(llama):
    return Stepper(llama)


@pytest.fixture(scope="module")
def word(llama):
    """The id of a token that reads " the"."""
    [token] = Checkpoint(llama).vocabulary().encode(" the", add_special_tokens=False)
    return token


def say(stepper, token, **fields):
    """Make the model say one token again and again."""
    defaults = {"logit_bias": {token: 100}, "ignore_eos": False, "max_tokens": 4, "temperature": 0}
    return stepper.complete("Hello", **defaults | fields).choices[0]


def ending(choice):
    return choice["text"], len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"]


def test_max_tokens_ends_a_reply_and_releases_what_was_held_back(stepper, word):
    assert ending(say(stepper, word, stop="the end")) == (" the" * 4, 4, "length", None)


def test_a_stop_string_among_many_fires_across_tokens(stepper, word):
    stops = [f"never {number}" for number in range(100)] + ["e th"]
    assert ending(say(stepper, word, stop=stops)) == (" th", 2, "stop", "e th")


def test_a_stop_token_is_counted_but_not_shown(stepper, word):
    assert ending(say(stepper, word, stop_token_ids=[word])) == ("", 1, "stop", word)


@pytest.mark.parametrize("stop", [TURN_END, f"{TURN_END}\n"])
def test_a_special_token_fires_as_a_stop_string(stepper, stop):
    assert ending(say(stepper, TURN_END_ID, stop=stop)) == ("", 1, "stop", stop)


def test_ignore_eos_goes_on_and_special_tokens_show_on_request(stepper):
    assert ending(say(stepper, EOS_ID)) == ("", 1, "stop", None)
    assert ending(say(stepper, EOS_ID, ignore_eos=True)) == ("", 4, "length", None)
    assert say(stepper, EOS_ID, ignore_eos=True, skip_special_tokens=False)["text"] == "</s>" * 4


def test_min_tokens_holds_off_eos_and_stop_strings(stepper, word):
    assert say(stepper, EOS_ID, min_tokens=2)["token_ids"].index(EOS_ID) == 2
    assert ending(say(stepper, word, min_tokens=2, stop="the")) == (" the the ", 3, "stop", "the")


def test_the_eos_ids_of_config_generation_config_and_tokenizer_all_stop(own_llama):
    edit_json(own_llama / "config.json", eos_token_id=TURN_START_ID)
    edit_json(own_llama / "generation_config.json", eos_token_id=[TURN_END_ID, 77])
    stepper = Stepper(own_llama)
    for token in (EOS_ID, TURN_START_ID, TURN_END_ID, 77):
        assert ending(say(stepper, token)) == ("", 1, "stop", None)


def test_ids_beyond_the_tokenizer_are_never_sampled(tmp_path):
    call = Stepper(build_model(tmp_path, vocab_size=2048)).complete("Hi", n=16, temperature=2)
    assert max(max(tokens) for tokens in call.tokens) < 512


def test_logprobs_are_the_model_s_own_whatever_shapes_the_draw(stepper, llama):
    prompt = some_tokens(9)
    shaping = {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.5, "logit_bias": {8: 3}}
    for choice in stepper.complete(prompt, n=2, logprobs=2, seed=0, **shaping).choices:
        tokens, logprobs = choice["token_ids"], choice["logprobs"]
        plain = plain_model(llama)(torch.tensor([prompt + tokens])).logits[0, 8:-1].log_softmax(1)
        chosen = plain[range(16), tokens].tolist()
        assert logprobs["token_logprobs"] == pytest.approx(chosen, abs=1e-4)
        best = [max(top.values()) for top in logprobs["top_logprobs"]]
        assert best == pytest.approx(plain.amax(1).tolist(), abs=1e-4)


def test_logprobs_0_spells_out_only_the_chosen_tokens(stepper, word):
    logprobs = say(stepper, word, logprobs=0)["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == ([" the"] * 4, [0, 4, 8, 12])
    assert logprobs["top_logprobs"] == [{" the": value} for value in logprobs["token_logprobs"]]


def test_all_three_penalties_steer_a_reply_as_defined(stepper, llama):
    prompt, reply, plain = some_tokens(40), [], plain_model(llama)
    for _ in range(24):
        logits = plain(torch.tensor([prompt + reply])).logits[0, -1]
        for token in set(prompt + reply):
            logits[token] *= 1 / 0.8 if logits[token] > 0 else 0.8
        for token in set(reply):
            logits[token] -= 0.3 * reply.count(token) - 1.1
        reply.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 0.8, "frequency_penalty": 0.3, "presence_penalty": -1.1}
    assert stepper.complete(prompt, temperature=0, max_tokens=24, **penalties).tokens == [reply]


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_each_filter_at_its_narrowest_is_greedy(stepper, narrowest):
    greedy = stepper.complete("Hi", temperature=0).tokens
    assert stepper.complete("Hi", **narrowest).tokens == greedy


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e308, "top_p": 1e-308},
        {"temperature": 1e-5, "repetition_penalty": 1e-308},
        {"repetition_penalty": 1e308, "top_k": 10**30, "seed": -(10**30), "min_p": 1e-308},
        {"min_tokens": 16, "stop_token_ids": list(range(512)), "top_p": 0.5},
    ],
    ids=" ".join,
)
def test_extreme_parameters_still_give_a_reply(stepper, extreme):
    assert stepper.complete("Hi", logprobs=1, **extreme).choices[0]["finish_reason"]

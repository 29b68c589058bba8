import pytest
from pydantic import ValidationError

from modelyard.schemas.prompting import Formatter, GenerationParams


def sizes(params):
    return params.max_input_tokens, params.max_output_tokens, params.best_of


@pytest.mark.parametrize(
    ("field", "template", "cause"),
    [
        ("bot_template", "{bot_name}: ", "must contain {message}"),
        ("user_template", "{mesage}", "unknown placeholder {mesage}; it can use"),
        ("memory_template", "{message}", "unknown placeholder {message}"),
        ("memory_template", "{memory.__class__}", "unknown placeholder"),
        ("prompt_template", "{}", "unknown placeholder {}"),
        ("prompt_template", "{prompt:>999999999}", "nothing after it"),
        ("response_template", "{bot_name", "unmatched brace"),
    ],
)
def test_a_bad_template_names_its_field_and_cause(field, template, cause):
    with pytest.raises(ValidationError) as caught:
        Formatter(**{field: template})
    (error,) = caught.value.errors()
    assert error["loc"] == (field,)
    assert cause in error["msg"]


@pytest.mark.parametrize("template", ["", '{{"text": "{message}"}}'])
def test_a_template_may_be_empty_or_hold_doubled_braces(template):
    assert Formatter(bot_template=template).bot_template == template


def test_all_bad_parameters_are_reported_together():
    bad = {"temperature": float("nan"), "top_p": 0, "min_p": 2, "top_k": True, "best_of": 17}
    bad |= {"stopping_words": [""], "presence_penalty": 3, "max_output_tokens": 0, "topk": 1}
    with pytest.raises(ValidationError) as caught:
        GenerationParams(**bad)
    assert {error["loc"][0] for error in caught.value.errors()} == set(bad)


def test_defaults_are_lighter_without_a_gpu_but_what_was_set_stays():
    assert sizes(GenerationParams().resolved(light=False)) == (1024, 64, 8)
    assert sizes(GenerationParams().resolved(light=True)) == (256, 32, 2)
    assert sizes(GenerationParams(best_of=8).resolved(light=True)) == (256, 32, 8)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, (96, 32)),
        ({"max_input_tokens": 120}, (120, 8)),
        ({"max_output_tokens": 100}, (28, 100)),
    ],
)
def test_defaults_shrink_to_a_short_context(chosen, expected):
    params = GenerationParams(**chosen).resolved(light=False, context_length=128)
    assert sizes(params)[:2] == expected


def test_what_was_set_is_refused_if_it_does_not_fit():
    with pytest.raises(ValueError, match="context of 128 tokens"):
        GenerationParams(max_input_tokens=128).resolved(light=False, context_length=128)


def test_an_assistant_has_the_models_sampling_and_whole_replies_but_what_was_set_stays():
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "max_new_tokens": 20}
    recommended = GenerationParams.recommended_by(config)
    given = GenerationParams(top_p=0.5)
    params = given.resolved(light=False, preset="assistant", recommended=recommended)
    assert (params.temperature, params.top_p, params.top_k) == (0.6, 0.5, 50)
    assert (params.stopping_words, sizes(params)) == ([], (4096, 4096, 1))
    assert given.resolved(light=False, recommended=recommended).temperature == 1
    assert GenerationParams.recommended_by(config | {"do_sample": False}).temperature == 0

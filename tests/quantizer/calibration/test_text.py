import itertools

import pytest
import torch
from tokenizers import Tokenizer

from modelyard.errors import PermanentError
from modelyard.schemas.calibration import CalibrationData
from modelyard.services.quantizer.calibration.text import Corpus
from modelyard.services.quantizer.calibration.walk import Walk
from modelyard.services.quantizer.calibration.writing import _TEMPERATURE, sample, write
from tests.quantizer.calibration.calibrated import calibrate, planned
from tests.tiny_models import save_tokenizer

REFUSING = "{{ raise_exception('No.') }}"
CHAT = {"messages": [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}]}


async def corpus_of(model, **data):
    plan = await planned(model, data=CalibrationData(**data) if data else None)
    return Corpus(plan.small_files, plan.calibration)


def spelled(model, tokens):
    return Tokenizer.from_file(str(model / "tokenizer.json")).decode(tokens, False)


async def test_openings_are_requests_through_the_template_and_bare_starts(tiny_llama):
    openings = itertools.islice((await corpus_of(tiny_llama)).openings(), 48)
    texts = {spelled(tiny_llama, opening) for opening in openings}
    requests = [text for text in texts if text.endswith("<|im_start|>assistant\n")]
    assert len(texts) == 48
    assert 16 <= len(requests) <= 20


@pytest.mark.parametrize(("template", "notes"), [(False, 0), (REFUSING, 1)])
async def test_a_model_with_no_working_template_is_asked_in_plain_text(model, template, notes):
    (model / "chat_template.jinja").unlink()
    save_tokenizer(model, chat_template=template)
    corpus = await corpus_of(model)
    assert spelled(model, next(corpus.openings())).endswith("\nAssistant:")
    assert len(corpus.notes) == notes


async def test_conversations_go_through_the_template_and_texts_do_not(tiny_llama):
    corpus = await corpus_of(tiny_llama, conversations=[CHAT], texts=["Land ho"])
    text = spelled(tiny_llama, corpus.given(1000))
    assert "<|im_start|>user\nAhoy<|im_end|>\n<|im_start|>assistant\nArr<|im_end|>\n" in text
    assert "<s>Land ho" in text


async def test_one_long_text_does_not_crowd_out_the_others(tiny_llama):
    corpus = await corpus_of(tiny_llama, texts=[f"{letter} " * 5000 for letter in "xyz"])
    tokens = corpus.given(4000)
    assert len(tokens) == 4000
    assert {*"xyz"} <= {*spelled(tiny_llama, tokens)}
    assert corpus.notes == [
        "Calibrated on 4,000 tokens, drawn from 3 of the calibration data's 3 rows."
    ]


async def test_a_conversation_that_the_template_refuses_is_an_error(model):
    save_tokenizer(model, chat_template=REFUSING)
    with pytest.raises(PermanentError, match="A conversation of the calibration data"):
        (await corpus_of(model, conversations=[CHAT])).given(100)


async def test_the_model_writes_only_what_the_data_lacks(tiny_llama, tmp_path):
    little, much = (CalibrationData(texts=["Land ho! " * times]) for times in (3, 3000))
    topped_up = await calibrate(tiny_llama, tmp_path / "little", data=little)
    assert "so the model wrote the rest" in topped_up.notes[-1]
    assert topped_up.calibration.data == little.digest
    plan = await planned(tiny_llama, data=much)
    walk = Walk(plan, "cpu")
    walk.open(plan.weights)
    walk.begin(tmp_path, lambda *_: pytest.fail("it wrote"))


async def test_a_row_that_ends_goes_on_with_the_next_opening(tiny_llama, tmp_path):
    plan = await planned(tiny_llama)
    walk, openings = Walk(plan, "cpu"), ([number, number] for number in itertools.count(10))
    walk.open(plan.weights)
    with torch.inference_mode():
        chances = torch.full((2, 5), 0.5)
        rows = write(walk.model, openings, range(512), chances, tmp_path, lambda *_: None)
    assert rows[:, [0, 1, 3, 4]].tolist() == [[10, 10, 12, 12], [11, 11, 13, 13]]


def test_tokens_are_drawn_by_their_chances_at_the_temperature():
    logits = _TEMPERATURE * torch.tensor([0.5, 0.0, 0.2, 0.3]).log().expand(100, -1)
    assert sample(logits, (torch.arange(100) + 0.5) / 100).bincount().tolist() == [50, 0, 20, 30]

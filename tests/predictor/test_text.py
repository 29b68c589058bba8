import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.text import Detokenizer, StopStrings, Vocabulary

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def vocabulary(llama):
    return Checkpoint(llama).vocabulary()


@seeded
@given(text=st.text("aé 你😀\n", max_size=30))
def test_pieces_are_whole_characters_that_add_up_to_the_text(vocabulary, text):
    detokenizer = Detokenizer(vocabulary, [0], skip_special=True)
    tokens = vocabulary.encode(text, add_special_tokens=False)
    assert "".join(map(detokenizer.add, tokens)) == text


def test_a_character_cut_short_by_the_end_is_left_out(vocabulary):
    detokenizer = Detokenizer(vocabulary, [0], skip_special=True)
    tokens = vocabulary.encode("ok😀", add_special_tokens=False)[:-1]
    assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == "ok"


@pytest.mark.parametrize("prompt", [[1], [1, 0], [1, 3, 4]])
def test_a_sentencepiece_reply_keeps_its_spaces_and_bytes(prompt):
    pieces = ["<s>", "▁Hello", "▁world", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    detokenizer = Detokenizer(Vocabulary(tokenizer, []), prompt, skip_special=True)
    shown = [detokenizer.add(token) for token in [2, 3, 4, 3, 4, 0, 1]]
    assert shown == [" world", "", "é", "", "é", "", " Hello"]


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_the_text_is_cut_at_the_first_stop_however_it_arrives(pieces, stops):
    watcher, shown, whole = StopStrings(stops), "", ""
    for piece in pieces:
        shown, whole = shown + watcher.add(piece), whole + piece
        if starts := [whole.index(stop) for stop in stops if stop in whole]:
            assert shown == whole[: min(starts)]
            assert whole.startswith(watcher.matched, len(shown))
            return
        assert watcher.matched is None
    assert shown + watcher.flush() == whole


def test_text_is_held_back_only_while_it_may_become_a_stop():
    watcher = StopStrings(["\nUser:"])
    assert [watcher.add(piece) for piece in ["Hi\n", "Us", "ually"]] == ["Hi", "", "\nUsually"]

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.inference.reasoning import Thinking
from modelyard.inference.request import CompletionRequest
from modelyard.inference.samples import Candidate, Choice, SampleReader
from modelyard.schemas.prompting import GenerationParams


def read(pieces, begun):
    params = GenerationParams(stopping_words=["b\n"])
    request = CompletionRequest([1], params, thinking=Thinking("<t>", "</t>", begun))
    reader, deltas = SampleReader(request), []
    for number, piece in enumerate(pieces, 1):
        if not (deltas and deltas[-1].finish_reason):
            ending = "length" if number == len(pieces) else None
            deltas.append(reader.read(Choice(text=piece, finish_reason=ending)))
    return Candidate.of(deltas, request)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["<t>", "</t>", "<", "t>", "/", "a", "b", "\n"]), min_size=1),
    st.booleans(),
)
def test_a_reply_is_parted_alike_however_it_arrives(pieces, begun):
    whole = "".join(pieces)
    assert read(pieces, begun) == read([whole], begun) == read(list(whole), begun)


@pytest.mark.parametrize(
    ("prompt", "continued", "begun"),
    [
        ("user: what is <t>? bot:", "", False),
        ("bot: <t>\n", "", True),
        ("bot: <t>\n</t>\n", "", None),
        ("bot: <t>First,", "<t>First,", True),
        ("bot: <t>Hm</t>So", "<t>Hm</t>So", None),
        ("bot: So", "So", None),
    ],
)
def test_the_prompts_end_says_whether_the_model_may_think(prompt, continued, begun):
    thinking = Thinking.after(prompt, "<t>", "</t>", continued)
    assert (thinking and thinking.begun) == begun

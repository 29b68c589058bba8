import pytest

from modelyard.inference.arguments import argument

MAYBE_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


def read(text, kind):
    schema = {
        "properties": {"it": kind},
        "$defs": {"size": {"enum": ["1", 2]}, "loop": {"$ref": "#/$defs/loop"}},
    }
    return argument(text, "it", schema)


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("False", {"type": "boolean"}, False),
        ("False", {"type": "string"}, "False"),
        ("10115", MAYBE_TEXT, "10115"),
        ("None", MAYBE_TEXT, None),
        ("3", {"type": ["number", "null"]}, 3),
        ("1", {"$ref": "#/$defs/size"}, "1"),
        ("2", {"$ref": "#/$defs/size"}, 2),
        ('["a"]', {"type": "array"}, ["a"]),
        ("7", {"$ref": "#/$defs/loop"}, 7),
        ("seven", True, "seven"),
    ],
)
def test_bare_text_gets_the_type_that_its_schema_asks_for(text, kind, value):
    assert (found := read(text, kind), type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "kind"),
    [("many", {"type": "integer"}), ("NaN", {"type": "number"}), ("3", {"$ref": "#/$defs/size"})],
)
def test_text_that_fits_no_type_is_refused(text, kind):
    with pytest.raises(ValueError, match="it"):
        read(text, kind)

"""YAML in which a scalar stays text, so that `No` is a word and revision `1e5` no number."""

from collections import Counter
from typing import Any, ClassVar

import yaml

_AS_TEXT = (":str", ":int", ":float", ":bool", ":timestamp")


class _PlainLoader(yaml.SafeLoader):
    # Only null is guessed. The schema that reads the document converts the rest.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    # A tag changes nothing either: `!!pairs` or `!!int 1:1:1` would slip past the limits.
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: yaml.SafeLoader.construct_yaml_str if str(tag).endswith(_AS_TEXT) else constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":map", ":seq", *_AS_TEXT))
    }

    def __init__(self, text: str, most_values: int) -> None:
        super().__init__(text)
        self._most_values = most_values
        self._nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._nodes += 1
        if self._nodes > 2 * self._most_values:  # a key is a node too
            raise ValueError(f"it holds more than {self._most_values:,} values")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []  # as `!!map text` gives
        keys = Counter(key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode))
        for key, count in keys.items():
            if count > 1:
                raise ValueError(f"the key {key} is given twice")
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merge nothing: chained merges grow exponentially while they load."""


def load_yaml(text: str, most_values: int) -> Any:
    """Raises ValueError with the line of the mistake."""
    try:
        return _PlainLoader(text, most_values).get_single_data()
    except yaml.MarkedYAMLError as error:
        place = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{place}") from error
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error

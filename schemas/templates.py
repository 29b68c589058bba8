"""The syntax of a formatter's templates: `{placeholder}`, and `{{` or `}}` for a brace."""

from collections.abc import Collection
from string import Formatter

from pydantic import AfterValidator


def placeholders(*, allowed: Collection[str], required: str | None = None) -> AfterValidator:
    """A validator for a template that may use `allowed` and, unless empty, must use `required`."""
    choices = ", ".join(f"{{{name}}}" for name in allowed)

    def check(template: str) -> str:
        try:
            fields = [field for field in Formatter().parse(template) if field[1] is not None]
        except ValueError:
            raise ValueError("has an unmatched brace; write {{ or }} for a literal one") from None
        for _, name, spec, conversion in fields:
            if name not in allowed:
                raise ValueError(f"has the unknown placeholder {{{name}}}; it can use {choices}")
            if spec or conversion:
                raise ValueError(f"formats {{{name}}}; write the placeholder with nothing after it")
        if template and required and all(name != required for _, name, _, _ in fields):
            raise ValueError(f"must contain {{{required}}}, or be empty")
        return template

    return AfterValidator(check)

"""Finds a module's alpha in a LoRA's `alpha_pattern`, whose keys are a stranger's regexes."""

import re
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG
from modelyard.services.quantizer.adapters import bad_adapter

_MOST_REGEXES = 256
_NAME = re.compile(r"\^?\w++(?:\\?\.\w++)*+")


def endings(name: str) -> list[str]:
    """The dotted name, and all that follows each of its dots."""
    return [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]


class AlphaPatterns:
    """As in PEFT, the first key that matches counts.

    Rust's engine does the matching, in linear time: Python's can hold the interpreter for ever.
    Where a program has listed every module, the keys that are plain names are looked up instead.
    """

    def __init__(self, alphas: dict[str, Any]) -> None:
        self._alphas = list(alphas.values())
        self._names: dict[str, int] = {}
        regexes = {}
        for place, key in enumerate(alphas):
            if len(alphas) > _MOST_REGEXES and _NAME.fullmatch(key):
                self._names.setdefault(key.replace("\\", ""), place)
            else:
                regexes[place] = f"(?:{key})"
        if len(regexes) > _MOST_REGEXES:
            raise bad_adapter(
                f"The alpha_pattern of {ADAPTER_CONFIG} has {len(regexes):,} regular expressions, "
                f"and the limit is {_MOST_REGEXES}. Give the modules' names instead."
            )
        if regexes:
            _compiled("|".join(regexes.values()))  # which limits the size of all together
        self._regexes = {place: _compiled(regex) for place, regex in regexes.items()}

    def of(self, module: str, usual: Any) -> Any:
        places = [self._names[it] for it in (f"^{module}", *endings(module)) if it in self._names]
        places += [place for place, it in self._regexes.items() if it.isinstance_python(module)]
        return self._alphas[min(places)] if places else usual


def _compiled(regex: str) -> SchemaValidator:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"^(?:.*\.)?(?:{regex})$"))
    except SchemaError as error:
        cause = str(error).rpartition("\n")[2].removeprefix("error: ").strip(" .")
        raise bad_adapter(
            f"The alpha_pattern of {ADAPTER_CONFIG} cannot be used: {cause[:200]}. Give the "
            "modules' names, or simpler regular expressions."
        ) from error

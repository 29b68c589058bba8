"""Takes the context and the end tokens of a config.json beside a LoRA, and names the rest."""

import copy
from typing import Any

from modelyard.schemas.rope import text_part
from modelyard.services.quantizer.configs import CONTEXT_KEYS, bad_config, with_context_of

END = "eos_token_id"
# How the model was saved or trained, which says nothing of what it computes.
_BOOKKEEPING = ("architectures", "auto_map", "dtype", "torch_dtype", "use_cache")


def adapted_config(own: dict[str, Any], base: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The base's config with what is taken from the adapter's `own`, and a note on each part."""
    config, notes = copy.deepcopy(base), []
    if changed := with_context_of(own, base):
        config = changed
        notes.append("Took the context and rope scaling from the adapter's config.json.")
    if (ends := other_ends(own, base)) is not None:
        config[END] = text_part(config)[END] = ends
        notes.append(f"Took the {END} {ends} from the adapter's config.json.")
    return config, notes


def other_ends(own: dict[str, Any], base: dict[str, Any]) -> int | list[int] | None:
    """The end tokens of the adapter's config, if they are not those of its base's."""
    ours = _ends(own)
    if own.get("model_type") != base["model_type"] or not ours:
        return None
    if any(type(end) is not int or end < 0 for end in ours):
        raise bad_config(f"{END} is {ours!r}", "Set it to a token's number or a list of them")
    if {*map(repr, ours)} == {*map(repr, _ends(base))}:
        return None
    return ours if len(ours) > 1 else int(ours[0])


def untaken_values(own: dict[str, Any], base: dict[str, Any], made: dict[str, Any]) -> list[str]:
    """A note on the values that are neither the base's nor those of the config that was `made`."""
    if own.get("model_type") != base["model_type"]:
        kind = base["model_type"]
        return [f"Left out the adapter's config.json, since its model_type is not {kind}."]
    theirs, served = _values(base), _values(made)
    differing = {
        key: value
        for key, value in _values(own).items()
        if key not in (*CONTEXT_KEYS, END, *_BOOKKEEPING)
        and not (key.startswith("_") or key.endswith(("_version", "_config")))
        and value not in (theirs.get(key), served.get(key))
    }
    if differing.keys() - theirs.keys():  # a later transformers also writes out the defaults
        from modelyard.services.quantizer.skeleton import read_config_class

        theirs = read_config_class(made).get_text_config().to_dict() | theirs
    named = [
        f"{key} {value!r} (the base has {theirs[key]!r})"
        for key, value in sorted(differing.items())
        if key in theirs and theirs[key] != value
    ]
    note = (
        f"Left out these values of the adapter's config.json: {', '.join(named)}. To use them, "
        "set them in a copy of the base, and name that in base_model."
    )
    return [note] if named else []


def without_ends(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _values(config).items() if key != END}


def _values(config: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in (config | text_part(config)).items() if k != "text_config"}


def _ends(config: dict[str, Any]) -> list[Any]:
    given = text_part(config).get(END) if config.get(END) is None else config[END]
    return given if isinstance(given, list) else [] if given is None else [given]

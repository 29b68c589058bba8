"""Finds what a release offered and the present code no longer does: a sentence for each."""

import pickle
import shutil
from functools import partial
from inspect import Parameter, Signature
from itertools import zip_longest

from tests.cluster import chart as helm
from tests.releases import surface
from tests.releases.chart import leaves, trials


def missing(old, new, path):
    """Where `new` lacks or contradicts what `old` has. It may have more."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new and old != {}:  # {} stands for anything, as for a field with no default
            yield f"{path} was {old!r}, and is {new!r}"
        return
    for key, value in old.items():
        if key not in new:
            yield f"{path} {key} is gone"
        elif key == "parameters":
            yield from _unbound(value, new[key], path)
        elif key == "required":
            yield from (f"{path} now requires {name}" for name in new[key] if name not in value)
        else:
            yield from missing(value, new[key], f"{path} {key}")


def _signature(parameters):
    return Signature(
        Parameter(name, getattr(Parameter, kind), default=(*default, Parameter.empty)[0])
        for name, kind, *default in parameters
    )


def _calls(signature):
    """The shortest and the longest, each with as many and with as few keywords as can be."""
    every = list(signature.parameters.values())
    least = [each for each in every if each.default is each.empty and "VAR" not in each.kind.name]
    for given in (least, every):
        for last_by_place in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            yield (
                [each.name for each in given if each.kind <= last_by_place],
                {
                    each.name: each.name
                    for each in given
                    if each.kind > last_by_place and each.kind != each.VAR_POSITIONAL
                },
            )


def _unbound(old, new, path):
    old, new = _signature(old), _signature(new)
    for arguments, keywords in _calls(old):
        was = old.bind(*arguments, **keywords)
        try:
            now = new.bind(*arguments, **keywords)
        except TypeError as error:
            yield f"{path} no longer takes an old call: {error}"
            return
        was.apply_defaults()
        now.apply_defaults()
        for name, value in was.arguments.items():
            if name not in now.arguments or now.arguments[name] != value:
                yield f"{path} no longer gets {name}={value!r} from an old call"
                return


def _asked(ask, answer, path):
    try:
        return list(missing(answer, ask(), path))
    except (Exception, SystemExit) as error:  # noqa: BLE001
        return [f"{path} fails: {error!r}"]


def names(pinned):
    """Each way to reach a module or a name. A pickle names a class as its release did."""
    for module, defined in pinned["modules"].items():
        package, _, last = module.rpartition(".")
        ways = {module: f"import {module}; {module}"}
        if package:
            ways[module] += f"; from {package} import {last}"
        for name in defined.split():
            ways[f"{module}:{name}"] = (
                f"from {module} import {name} as it; import {module}; assert {module}.{name} is it;"
                f"assert unpickle(b'c{module}\\n{name}\\n.') is it"
            )
        for path, code in ways.items():
            try:
                exec(code, {"unpickle": pickle.loads})
            except (ImportError, AttributeError):
                yield f"{path} is gone"


def definitions(pinned):
    for path, old in pinned["definitions"].items():
        place = path.split(":")
        yield from _asked(lambda at=place: surface.definition(surface.load(*at)), old, path)


def commands(pinned):
    present = surface.commands()
    for words, lines in pinned["commands"].items():
        if words not in present:
            yield f"`{words}` is gone"
            continue
        for line, old in lines.items():
            parse = partial(surface.parsed, present[words], line)
            yield from _asked(parse, old, f"`{words} {line}`")
    for line, old in pinned["predictor"].items():
        yield from _asked(partial(surface.parsed_by_predictor, line), old, f"predictor {line}")


def settings(pinned):
    """Loading takes a while, so each load tries one text of every setting."""
    olds = pinned["settings"]
    for key, texts in {"default": {}, "on a cluster": {"serving": "kserve"}}.items():
        defaults = {name: old[key] for name, old in olds.items()}
        yield from _asked(partial(surface.settings_from, **texts), defaults, f"({key}) the setting")
    for turn in zip_longest(*(old["takes"] for old in olds.values())):
        texts = {name: text for name, text in zip(olds, turn, strict=True) if text is not None}
        values = {name: olds[name]["takes"][text] for name, text in texts.items()}
        yield from _asked(partial(surface.settings_from, **texts), values, "(given) the setting")


def routes(pinned):
    return missing(pinned["routes"], surface.routes(), "route")


def subjects(pinned):
    for module in pinned["modules"]:
        __import__(module)
    return missing(pinned["subjects"], surface.subjects(), "subject")


def metrics(pinned):
    return missing(pinned["metrics"], surface.metrics(), "metric")


def chart(pinned, released, present=helm.CHART):
    """`released` is a copy of the release's chart, which takes on the present version number."""
    shutil.copy(present / "Chart.yaml", released)
    for trial, values in trials(pinned["chart"]).items():
        old, new = (
            leaves({"/".join(key): thing for key, thing in objects.items()}, of_lists=True)
            for objects in (helm.render(chart=each, **values) for each in (released, present))
        )
        yield from missing(old, new, f"With {trial},")

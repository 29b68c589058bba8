"""Draws size against KL as an SVG, with a panel for each model."""

import math
from typing import NamedTuple
from xml.sax.saxutils import escape

_WIDTH, _HEIGHT, _LEFT, _TOP, _INNER_WIDTH, _INNER_HEIGHT = 440, 360, 64, 40, 356, 260
_COLOURS = {"plain": "#666666", "calibrated": "#0b62c4", "llm-compressor": "#b85400"}
_LEAST_KL, _MOST_KL = 0.002, 0.6


class Point(NamedTuple):
    scheme: str
    method: str
    megabytes: float
    kl: float


def draw(models: dict[str, list[Point]]) -> str:
    panels = (
        f'<g transform="translate({at * _WIDTH + _LEFT} {_TOP})">\n{_panel(name, points)}\n</g>\n'
        for at, (name, points) in enumerate(models.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH * len(models)} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12">\n<title>Size against KL, by scheme</title>\n'
        f'<rect width="100%" height="100%" fill="white"/>\n{"".join(panels)}</svg>\n'
    )


def _panel(name: str, points: list[Point]) -> str:
    largest = max(point.megabytes for point in points) * 1.08

    def x(megabytes: float) -> float:
        return megabytes / largest * _INNER_WIDTH

    def y(kl: float) -> float:
        share = math.log(max(kl, _LEAST_KL) / _LEAST_KL) / math.log(_MOST_KL / _LEAST_KL)
        return (1 - share) * _INNER_HEIGHT

    parts = [
        _text(_INNER_WIDTH / 2, -18, name, "middle", 'font-weight="bold"'),
        _text(_INNER_WIDTH / 2, _INNER_HEIGHT + 42, "Weights, in MB", "middle"),
        _text(-_INNER_HEIGHT / 2, -48, "KL (lower is better)", "middle", 'transform="rotate(-90)"'),
    ]
    for kl in (0, 0.003, 0.01, 0.03, 0.1, 0.3):
        parts.append(f'<path d="M0 {y(kl):.0f}H{_INNER_WIDTH}" stroke="#dddddd"/>')
        parts.append(_text(-8, y(kl) + 4, str(kl), "end"))
    sizes = range(0, int(largest), 50 if largest < 400 else 200)
    parts += [_text(x(size), _INNER_HEIGHT + 20, str(size), "middle") for size in sizes]
    for scheme, method, megabytes, kl in points:
        colour, left = f'fill="{_COLOURS[method]}"', scheme in ("fp8", "none")
        label = scheme if method == "plain" else f"{scheme}, {method}"
        parts.append(f'<circle cx="{x(megabytes):.0f}" cy="{y(kl):.0f}" r="4" {colour}/>')
        beside = x(megabytes) + (-9 if left else 9)
        parts.append(_text(beside, y(kl) + 4, label, "end" if left else "start", colour))
    return "\n".join(parts)


def _text(x: float, y: float, words: str, anchor: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {more}>{escape(words)}</text>'

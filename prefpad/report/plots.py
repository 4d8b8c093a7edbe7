"""Plots as inline SVG. They carry classes and no colours, so the page's style decides between light and dark."""

from collections.abc import Mapping
from html import escape

from prefpad.report.measures import round_step
from prefpad.report.records import Spread

_WIDTH, _HEIGHT = 440, 190
_LEFT, _RIGHT, _TOP, _BASE = 46, _WIDTH - 20, 34, _HEIGHT - 22
_BAR_PITCH, _BAR_ROOM = 42, _WIDTH - 100


def histogram(
    title: str, filled: Spread, outlined: Spread | None = None, rules: Mapping[str, int] | None = None
) -> str:
    """Bars, a second series on the same bins as a line, and a labelled rule at each length that is in view."""
    reach = filled.bin_width * len(filled.bins)
    tallest = max(filled.bins + (outlined.bins if outlined else []))
    pitch = (_RIGHT - _LEFT) / len(filled.bins)

    def x(length: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * length / reach, 1)

    def y(count: int) -> float:
        return round(_BASE - (_BASE - _TOP) * count / tallest, 1)

    shapes = []
    for count in range(0, tallest + 1, round_step(tallest / 4)):
        shapes += [f'<path class="grid" d="M{_LEFT} {y(count)}H{_RIGHT}"/>']
        shapes += [_text(_LEFT - 6, y(count) + 4, _short(count), "end")]
    shapes += [_text(x(at), _BASE + 16, _short(at), "middle") for at in range(0, reach + 1, round_step(reach / 7))]
    for index, count in enumerate(filled.bins):
        if count:
            start, height = index * filled.bin_width, max(_BASE - y(count), 1)
            span = "and more" if index == len(filled.bins) - 1 else f"to {start + filled.bin_width - 1:,}"
            shapes += [_bar(x(start), _BASE - height, pitch - 1, height, f"{start:,} {span}: {count:,}")]
    if outlined:
        steps = "".join(f"V{y(n)}H{x((index + 1) * outlined.bin_width)}" for index, n in enumerate(outlined.bins))
        shapes += [f'<path class="outline" d="M{_LEFT} {_BASE}{steps}V{_BASE}"/>']
    shapes += _rules({f"{name} {at}": x(at) for name, at in (rules or {}).items() if at <= reach})
    return _svg(title, _HEIGHT, shapes)


def bars(title: str, values: Mapping[str, int]) -> str:
    shapes = []
    for index, (name, value) in enumerate(values.items()):
        top, width = index * _BAR_PITCH, _BAR_ROOM * value / max(values.values())
        shapes += [_text(0, top + 12, name), _bar(0, top + 18, width, 16, f"{name}: {value:,}")]
        shapes += [_text(width + 6, top + 30, f"{value:,}")]
    return _svg(title, len(values) * _BAR_PITCH, shapes)


def _rules(places: Mapping[str, float]) -> list[str]:
    """Labels point away from the nearer edge, and one that would cross another rule stands above it."""
    shapes = []
    crowded = any(x > _WIDTH * 0.6 for x in places.values())
    for level, (label, x) in enumerate(sorted(places.items(), key=lambda place: place[1], reverse=crowded)):
        top, leftward = 2 + 14 * level, crowded and x > _WIDTH * 0.3
        shapes += [f'<path class="rule" d="M{x} {top}V{_BASE}"/>']
        shapes += [_text(x - 5, top + 10, label, "end") if leftward else _text(x + 5, top + 10, label)]
    return shapes


def _svg(title: str, height: int, shapes: list[str]) -> str:
    picture = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}</figure>"


def _bar(x: float, y: float, width: float, height: float, hint: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f"<rect {place}><title>{escape(hint)}</title></rect>"


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _short(number: int) -> str:
    return f"{number / 1000:g}k" if number >= 10_000 else f"{number:,}"

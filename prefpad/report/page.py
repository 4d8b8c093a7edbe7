"""A report as one HTML page that needs nothing else: no script, no font, no request."""

import math
import re
from base64 import b64encode
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from markupsafe import Markup, escape

from prefpad.data.counts import PLACES_KEPT
from prefpad.data.images import ImageFile
from prefpad.encode.images import on_white
from prefpad.notices import printable
from prefpad.report import sections
from prefpad.report.measures import MOST_SHOWN, round_step
from prefpad.report.records import DataReport

_MOST_POINTS = 2000
_BINS_A_TICK = 5
_THUMBNAIL = 256  # pixels on the longer side


@dataclass(frozen=True)
class Axis:
    """Round numbers from below the lowest value to above the highest, with 0 among them.

    >>> Axis.over(np.array([-0.3, 1.1])).ticks
    [-0.5, 0.0, 0.5, 1.0, 1.5]
    """

    ticks: list[float]

    @classmethod
    def over(cls, values: np.ndarray, *, finest: float = 0) -> "Axis":
        low = min(float(values.min()), 0)
        high = max(float(values.max()), 0)
        least = max((high - low) / 6, finest) or 1
        power = 10.0 ** math.floor(math.log10(least))
        step = round_step(least / power) * power
        return cls([float(f"{n * step:.6g}") for n in range(math.floor(low / step), math.floor(high / step) + 2)])

    def at(self, value: float) -> float:
        """From 0 at the first tick to 1 at the last."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def histogram(self, values: np.ndarray) -> tuple["Axis", list[float], list[int]]:
        """With the edges of its bins, and the count in each."""
        edges = np.linspace(self.ticks[0], self.ticks[-1], (len(self.ticks) - 1) * _BINS_A_TICK + 1).round(12)
        return self, edges.tolist(), np.histogram(values, edges)[0].tolist()


SHARES = Axis([0, 0.25, 0.5, 0.75, 1])


def evenly_spaced(count: int) -> np.ndarray:
    """The indices of as many points as a plot can show."""
    return np.unique(np.linspace(0, count - 1, _MOST_POINTS).astype(int))


def as_html(report: DataReport) -> str:
    values = {"source": printable(report.source), "figures": _tiles(report), "places": PLACES_KEPT}
    return render("inspect.html.jinja", report=report, **values)


def render(template: str, **values: object) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("prefpad.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 1) if isinstance(value, float) else value,  # the plots' coordinates
    )
    environment.filters |= {"number": "{:,}".format, "tick": _tick, "with_code": _with_code, "printable": printable}
    environment.globals |= {
        "sections": sections,
        "round_step": round_step,
        "thumbnail": thumbnail,
        "most_shown": MOST_SHOWN,
    }
    return environment.get_template(template).render(values).lstrip()


def _tiles(report: DataReport) -> dict[str, str]:
    tiles = {f"{report.noun}s kept": f"{report.kept:,}", "skipped": f"{sum(found.count for found in report.skipped):,}"}
    if report.images:
        tiles["distinct images"] = f"{report.images.distinct:,}"
    if report.fit:
        tiles["cut"] = f"{sum(found.count for found in report.cut):,}"
        tiles["suggested max_length"] = str(report.fit.suggested_max_length)
    else:
        tiles |= {"duplicate": f"{report.duplicates.count:,}", "contradictory": f"{report.contradictions.count:,}"}
    if report.slots:
        tiles["fewer slots, packed"] = f"{report.slots.padded / report.slots.packed:.1f}×"
    return tiles


def _tick(number: int) -> str:
    return f"{number / 1000:g}k" if number >= 10_000 else f"{number:,}"


def _with_code(words: str) -> Markup:
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(words))))  # a `Markup` would escape the tags


def thumbnail(file: ImageFile) -> str:
    """A data URL of new pixels alone, so that nothing else in the user's file gets onto a page."""
    image = on_white(file.open())
    buffer = BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.info.clear()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"

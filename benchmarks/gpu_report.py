"""The report of `gpu_check.py`: a line for each result as it comes, and Markdown tables at the end."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from contenders import BEST, DEFAULT, LATER, OURS, TUNED
from gpu_worker import Card, Result, Status

SPEED = "1. Speed and memory"
PARITY = "2. Equal losses and gradients"
OTHERS = "3. Other GPU tests"


class Report:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "report.md"
        self.log = folder / "log.txt"
        self.parts: dict[str, dict[str, Result]] = {SPEED: {}, PARITY: {}, OTHERS: {}}
        self.sides: dict[str, dict[str, Result]] = {}
        self.notes: list[str] = []

    @property
    def failures(self) -> list[str]:
        return [name for part in self.parts.values() for name, found in part.items() if found.status is Status.FAILED]

    def say(self, *lines: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(*lines, sep="\n", file=file)
        print(*lines, sep="\n", flush=True)

    def note(self, text: str) -> None:
        """Say it now, and again above the tables."""
        self.notes.append(text)
        self.say("", text)

    def add(self, part: str, name: str, result: Result) -> None:
        if not self.parts[part]:
            self.say("", f"## {part}", "")
        self.parts[part][name] = result
        figures = [f"{key} {value:.5g}" for key, value in result.figures.items()]
        details = ", ".join(filter(None, [*figures, _first_line(result.note)]))
        self.say(f"- {result.status}: `{name}`" + (f" ({details})" if details else ""))

    def add_side(self, model: str, side: str, result: Result) -> None:
        self.sides.setdefault(model, {})[side] = result
        self.add(SPEED, f"{model}: {side}", result)

    def finish(self, card: Card, seconds: float) -> None:
        self.say("", "## Summary")
        for text in self.notes:
            self.say("", text)
        if self.failures:
            self.say("", f"These failed, and {self.log.name} has the details:", "")
            self.say(*(f"- `{name}`" for name in self.failures))
        columns = [
            "Pairs a second (range)",
            "÷ TRL default",
            "÷ TRL at its best",
            "Peak GiB",
            "Plan's estimate, GiB",
            "Loss",
        ]
        rows = [row for model, sides in self.sides.items() for row in _speed_rows(model, sides)]
        self._table(["Model", "Side", *columns, "Note"], rows)
        counts = {part: Counter(result.status for result in found.values()) for part, found in self.parts.items()}
        rows = [[part, *(str(count[status]) for status in Status)] for part, count in counts.items()]
        self._table(["Part", *(status.capitalize() for status in Status)], rows)
        hardware = f"{card.name}, {card.total_bytes / 2**30:.0f} GiB, compute capability {card.capability}"
        versions = ", ".join(f"{name} {number}" for name, number in card.versions.items())
        row = [hardware, "bf16" if card.bf16 else "fp16", versions, f"{seconds:.0f}"]
        self._table(["Card", "Precision", "Versions", "Seconds"], [row])

    def _table(self, header: list[str], rows: list[list[str]]) -> None:
        lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
        self.say("", lines[0], "|---" * len(header) + "|", *lines[1:])


class Rate(NamedTuple):
    """The median of a side's timings, and their range."""

    median: float
    slowest: float
    fastest: float

    @classmethod
    def of(cls, result: Result, prefix: str = "") -> "Rate":
        return cls(*(result.figures[prefix + name] for name in ("pairs_per_second", "slowest", "fastest")))

    def over(self, other: "Rate") -> "Rate":
        """The range holds the ratio of any timing of one to any of the other."""
        return Rate(self.median / other.median, self.slowest / other.fastest, self.fastest / other.slowest)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.slowest:.2f}–{self.fastest:.2f})"


def _speed_rows(model: str, measured: dict[str, Result]) -> list[list[str]]:
    sides = dict(measured)
    rates = {name: Rate.of(result) for name, result in sides.items() if result.figures}
    if tuned := [name for name in TUNED if name in rates]:
        best = max(tuned, key=rates.__getitem__)
        alone = "the only tuned side that ran" if len(tuned) < len(TUNED) else ""
        note = ", ".join(filter(None, [best, sides[best].note, alone]))
        sides[BEST] = replace(sides[best], note=note)
        rates[BEST] = rates[best]
    if OURS in rates:
        sides[LATER] = replace(sides[OURS], note="it reuses the reference's scores")
        rates[LATER] = Rate.of(sides[OURS], "later_")
    rows = []
    for name, result in sorted(sides.items(), key=lambda entry: entry[0].startswith(OURS)):
        figures = result.figures
        note = _first_line(result.note)
        if not figures:
            rows.append([model, name, *[""] * 6, ": ".join(filter(None, [result.status, note]))])
            continue
        baselines = [rates.get(other) for other in (DEFAULT, BEST)]
        ratios = ["1" if base is rates[name] else str(rates[name].over(base)) if base else "" for base in baselines]
        memory = [f"{figures[key] / 1024:.2f}" if key in figures else "" for key in ("peak_mib", "estimated_mib")]
        rows.append([model, name, str(rates[name]), *ratios, *memory, f"{figures['loss']:.4f}", note])
    return rows


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]

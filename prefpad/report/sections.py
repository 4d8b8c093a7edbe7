"""A report in words and tables, once for the terminal and the page. Every text that leaves here is printable."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from prefpad.clean import drops
from prefpad.data.counts import counted
from prefpad.data.records import DataKind, Origin
from prefpad.notices import printable
from prefpad.objectives.kto_weights import MOST_RATIO
from prefpad.report.measures import LENGTH_STEP, WHOLE_PERCENT
from prefpad.report.records import Agreement, DataReport, Finding, ImageCounts, Labels, Mark, ShownImage, Span

_MEANINGS: dict[Mark, str] = {
    "scored": "counts in the loss",
    "unscored": "is read, and carries no loss",
    "shared": "is the start of the sequence above, and is computed once",
    "cut": "never reaches the model",
}
_ENDINGS = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather|xls[xmb]?|ods|gz|bz2|xz|zst))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Section:
    """A table and the sentences below it. `numbers` holds the indices of the columns that align right."""

    title: str
    head: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    numbers: range = range(0)
    notes: list[str] = field(default_factory=list)


def facts(report: DataReport) -> list[tuple[str, str]]:
    found = [("Layout", report.layout)]
    if settings := report.settings:
        limit = f"max_length {settings.max_length}, overlong {settings.overlong}"
        if settings.prompt_truncation != "start":
            limit += f", prompt_truncation {settings.prompt_truncation}"
        found += [
            ("Model", str(report.model)),
            ("Settings", f"{report.task}, {limit if settings.max_length else 'no max_length'}"),
        ]
    return [(name, printable(value)) for name, value in found]


def pairs(report: DataReport, places: int) -> Section:
    """Each finding with its first `places` places."""
    rows = [["kept", f"{report.kept:,}", f"from {counted(report.rows, 'row')}", ""]]
    groups = {
        "skipped": report.skipped,
        "cut": report.cut if report.model else None,
        "duplicate": [report.duplicates],
        "contradictory": [report.contradictions] if report.kind in (DataKind.PAIRS, DataKind.UNPAIRED) else None,
        "score tie": [report.scores.ties] if report.scores else None,
        "score reversed": [report.scores.reversed] if report.scores else None,
        "note": report.remarks or None,
    }
    for name, findings in groups.items():
        if findings is not None:
            rows += [
                [name, f"{found.count:,}", printable(found.reason), printable(_where(found, report, places))]
                for found in findings
                if found.count
            ] or [[name, "0", "", ""]]
    flagged = any(count != "0" for name, count, *_ in rows if name not in ("kept", "skipped", "cut", "note"))
    notes = [f"Training keeps repeated {report.noun}s{' and odd scores' * (report.kind is DataKind.PAIRS)}."] * flagged
    if held := report.groups:
        ties = f", of which {held.ties:,} are ties" if held.ties else ""
        notes.append(
            f"The groups hold {held.replies:,} replies, up to {held.most_replies} each, and "
            f"{counted(held.comparisons, 'comparison')}{ties}."
        )
    return Section(f"{report.noun.title()}s", ["", f"{report.noun}s", "", "where"], rows, range(1, 2), notes)


def votes(found: Agreement) -> Section:
    counts = {
        "unanimous": found.unanimous,
        "disputed": found.pairs - found.unanimous,
        "with even votes": found.even,
    }
    rows = [[name, f"{count:,}", share(count, found.pairs)] for name, count in counts.items()]
    notes = [
        f"Of {counted(found.pairs, 'pair')} with several votes, {found.votes:,} in all. Two votes on a pair agree "
        f"{found.agreement:.0%} of the time.",
        "With `soft_labels`, training takes each pair once, and its share of the votes as the target.",
    ]
    return Section("Votes", ["", "pairs", "share"], rows, range(1, 3), notes)


def labels(found: Labels) -> Section:
    sides = {
        "desirable": (found.desirable, found.desirable_weight),
        "undesirable": (found.undesirable, found.undesirable_weight),
    }
    total = found.desirable + found.undesirable
    rows = [[name, f"{n:,}", share(n, total), f"{weight:g}" if weight else ""] for name, (n, weight) in sides.items()]
    flags = [f"--{name}_weight {weight:g}" for name, (_, weight) in sides.items() if weight not in (None, 1)]
    aim = f"the desirable examples should weigh 1 to {MOST_RATIO:.2f} times as much as the others"
    note = f"For KTO, {aim}. " + (f"Train with {flags[0]}." if flags else "The default weights do that.")
    if found.desirable_weight is None:
        note = "Every example has the same label, so no weights can balance them. Check the label's column."
    return Section("Labels", ["", "examples", "share", "weight"], rows, range(1, 4), [note])


def images(report: DataReport, found: ImageCounts, places: int) -> Section:
    noun = report.noun
    total = report.lengths.pairs
    rows = [
        [f"{noun}s with an image", f"{found.pairs:,}", f"{share(found.pairs, total)} of {counted(total, noun)}"],
        ["images", f"{found.count:,}", f"{found.distinct:,} distinct"],
    ]
    if found.tokens is None:
        return Section("Images", ["", "count", ""], rows, range(1, 2))
    each = f"{found.tokens / found.count:,.0f} an image, and {found.most_tokens:,} at most"
    where = printable(_where(found.no_room, report, places)) if found.no_room.count else ""
    rows += [["image tokens", f"{found.tokens:,}", each], ["fill max_length", f"{found.no_room.count:,}", where]]
    advice = (
        f"A prompt with images is never cut, so the {noun}s whose prompt fills max_length are skipped. Raise it, or "
        "have the processor make smaller images."
    )
    return Section("Images", ["", "count", ""], rows, range(1, 2), [advice] * bool(where))


def about_image(image: ShownImage) -> str:
    tokens = [counted(image.tokens, "token")] if image.tokens else []
    parts = [image.path or "stored in the data", f"{image.width} × {image.height}", *tokens]
    return printable(", ".join(parts + ["for the rejected reply"] * image.rejected))


def lengths(report: DataReport) -> Section:
    sizes = report.lengths
    replies = dict(zip(report.sides, (sizes.chosen, sizes.rejected), strict=False))
    spreads = {"prompt": sizes.prompt, **replies, f"whole {report.noun}": sizes.pair}
    spreads = {name: spread for name, spread in spreads.items() if any(spread.bins)}
    rows = [[name, *(f"{n:,}" for n in (s.p50, s.p90, s.p95, s.p99, s.max))] for name, s in spreads.items()]
    notes = [f"Of {counted(sizes.pairs, report.noun)} with {counted(report.prompts, 'distinct prompt')}."]
    if report.compares:
        longest = "longest" if report.groups else "longer"
        notes = [f"{notes[0]} A whole {report.noun} is the prompt and the {longest} reply.", _longer_wins(report)]
    title = f"Lengths in {sizes.unit}{', before any cut' if report.model else ''}"
    return Section(title, ["", "median", "90%", "95%", "99%", "longest"], rows, range(1, 6), notes)


def max_length(report: DataReport) -> Section:
    fit = report.fit
    total = report.lengths.pairs
    noun = report.noun
    if fit is None or report.settings is None:
        adds = f"lengths in tokens, cut {noun}s, a suggested max_length, and slots padded and packed"
        return Section("With a model", notes=[f"--model NAME adds {adds}."])
    limits = {
        "now": (report.settings.max_length, fit.whole),
        "suggested": (fit.suggested_max_length, fit.whole_at_suggested),
    }
    rows = [
        [name, str(limit or "none"), share(whole, total), f"{total - whole:,}"]
        for name, (limit, whole) in limits.items()
    ]
    note = f"The suggestion is the least multiple of {LENGTH_STEP} that leaves {WHOLE_PERCENT}% of the {noun}s whole."
    if fit.suggested_max_length == fit.model_positions:
        note = "The suggestion is the longest sequence that this model was made for."
    notes = [note]
    prompts_cut = sum(found.count for found in report.cut if found.reason.startswith("in the prompt"))
    if prompts_cut and report.settings.prompt_truncation == "start":
        notes.append(
            f"The prompt loses its start in {counted(prompts_cut, noun)} ({share(prompts_cut, total)}). "
            "If the question stands there, keep it with --prompt-truncation middle."
        )
    return Section("max_length", ["", "tokens", f"{noun}s whole", "too long"], rows, range(1, 4), notes)


def slot_counts(report: DataReport) -> dict[str, int]:
    if (counts := report.slots) is None:
        return {}
    found = {
        "as padded pairs": counts.as_pairs,
        "padded": counts.padded,
        "packed": counts.packed,
        "packed, group_by_prompt": counts.grouped,
        "packed, group_loss": counts.as_groups,
    }
    return {name: count for name, count in found.items() if count}


def slots(report: DataReport) -> Section:
    title = "Token slots in an epoch"
    if (counts := report.slots) is None:
        encoder = "This model has an encoder, which reads both ways, so its batches are not packed."
        return Section(title, notes=[report.training or encoder])
    most = counts.as_pairs or counts.padded
    rows = [[name, f"{count:,}", f"{most / count:.1f}×"] for name, count in slot_counts(report).items()]
    kl = " with their KL rows" if report.labels else ""
    sampled = f", estimated from {counts.sampled_pairs:,} of them" if counts.sampled_pairs < report.kept else ""
    notes = [
        f"Shuffled batches of {counted(counts.batch_size, report.noun)}{kl}{sampled}.",
        f"Padded to each batch's longest sequence, {share(counts.padded - counts.tokens, counts.padded)} is padding.",
        *([report.training] if report.training else []),
    ]
    return Section(title, ["", "slots", f"{'pairs' if counts.as_pairs else 'padded'} ÷ this"], rows, range(1, 3), notes)


def example(report: DataReport) -> Section:
    """The example's title and legend. Its body is `example_parts`."""
    marks = {span.mark for spans in example_parts(report).values() for span in spans}
    legend = "; ".join(f'"{mark}" {meaning}' for mark, meaning in _MEANINGS.items() if mark in marks)
    return Section(
        f"Example: {printable(place(report.example.origin, report.source))}",
        notes=[f"Lengths are in {report.lengths.unit}{'; ' if legend else ''}{legend}."],
    )


def cleaning(report: DataReport) -> Section:
    """The title and the sentences before `report.clean_command`."""
    notes = [f"This writes a copy without the skipped, repeated and oddly scored {report.noun}s:"]
    if report.votes and not report.votes.merged:
        notes = ["The repeated and contradictory rows are votes, so do not drop them. This merges them:"]
    elif report.groups:
        return Section("To clean the data", notes=["Data is cleaned pair by pair. Inspect it without --group-loss."])
    elif report.clean_command is None:
        notes = ["`prefpad convert` would find nothing to drop."] if report.layout != "token ids" else []
    if report.cut and report.settings and report.layout != "token ids":
        flags = f"--drop overlong --max-length {report.settings.max_length}"
        notes.insert(0, f"Long {report.noun}s are cut in training. To drop them instead, convert with {flags}.")
        notes = notes if report.clean_command else notes[:1]
    return Section("To clean the data", notes=notes)


def example_parts(report: DataReport) -> dict[str, list[Span]]:
    return {"Prompt": report.example.prompt} | {part.name: part.spans for part in report.example.parts}


def abridged(text: str, ends: int) -> tuple[str, str, str]:
    r"""A span's start, a word on what is left out, and its end. Line ends show, since they are tokens too.

    >>> abridged("ab\n" + "c" * 20, ends=3)
    ('ab↵\n', ' [… 17 characters …] ', 'ccc')
    """
    hidden = len(text) - 2 * ends
    parts = (text[:ends], f" [… {hidden:,} characters …] ", text[-ends:]) if hidden > ends // 2 else (text, "", "")
    start, gap, end = (printable(part).replace("\n", "↵\n") for part in parts)
    return (start, gap, end.removesuffix("\n")) if gap else (start.removesuffix("\n"), gap, end)


def share(part: int, total: int) -> str:
    """A percentage that says 0% and 100% only where they are exact.

    >>> share(1, 3), share(9999, 10000), share(1, 10000), share(5, 5)
    ('33.3%', '99.9%', '0.1%', '100%')
    """
    return f"{part / total:.0%}" if part in (0, total) else f"{min(max(part / total, 0.001), 0.999):.1%}"


def _longer_wins(report: DataReport) -> str:
    sizes = report.lengths
    unequal = sizes.chosen_longer + sizes.rejected_longer
    if not unequal:
        return "In every pair, the replies are equally long."
    compared = counted(unequal, "comparison" if report.groups else "pair")
    return (
        f"The longer reply wins {share(sizes.chosen_longer, unequal)} of the {compared} whose replies differ in length."
    )


def _where(found: Finding, report: DataReport, most: int) -> str:
    """For example `line 7, 9, …`, or `line 7 (see 2)` with an earlier pair. Files other than `source` are named."""
    if found in report.remarks and found.count >= report.lengths.pairs:
        return f"every {report.noun}"
    origins = found.first[:most]
    brief = all(origin.source == report.source for origin in origins + found.earlier[:most])
    name = (lambda origin: str(origin.number)) if brief else str
    places = [name(origin) for origin in origins]
    for index, origin in enumerate(found.earlier[:most]):
        places[index] += f" (see {name(origin)})"
    listed = (", " if brief else "; ").join(places + ["…"] * (found.count > len(origins)))
    return f"{origins[0].unit} {listed}" if brief else listed


def place(origin: Origin, source: str) -> str:
    return f"{origin.unit} {origin.number}" if origin.source == source else str(origin)


def clean_command(report: DataReport, source: str, options: Sequence[str]) -> str | None:
    """The command that removes what was found, if anything was. `options` made `inspect` read the data as it did."""
    found = {drops.DUPLICATES: report.duplicates.count, drops.CONTRADICTIONS: report.contradictions.count}
    if report.scores:
        found |= {drops.TIES: report.scores.ties.count, drops.REVERSED: report.scores.reversed.count}
    merges = report.votes is not None and not report.votes.merged
    kinds = [kind for kind, count in found.items() if count and not merges]
    length = []
    if (
        report.fit
        and report.settings
        and report.settings.overlong == "drop"
        and report.fit.whole < report.lengths.pairs
    ):
        kinds = [*kinds, drops.OVERLONG]
        length = ["--max-length", str(report.settings.max_length)]
    skipped_at_any_length = sum(found.count for found in report.skipped) - (report.lengths.pairs - report.kept)
    if report.layout == "token ids" or not (merges or (not report.groups and (kinds or skipped_at_any_length))):
        return None
    name = re.sub(r"[^\w.-]+", "", _ENDINGS.sub("", PurePath(source).name)).strip(".-") or "data"
    source = f"./{source}" if source.startswith("-") and source != "-" else source
    dropping = ["--drop", ",".join(kinds)] if kinds else []
    dropping += ["--merge-votes"] if merges else []
    output = ["--keep-columns", "all", "-o", f"{name}.clean.jsonl"]
    return shlex.join(["prefpad", "convert", source, *options, *dropping, *length, *output])

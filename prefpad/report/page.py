"""A report as one HTML page that needs nothing else: no script, no font, no request."""

import re
from html import escape

from prefpad.data.records import PLACES_KEPT
from prefpad.notices import printable
from prefpad.report import plots, sections
from prefpad.report.records import Report, Span

_SPAN_ENDS = 500

_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b2129; --soft: #5b6572; --line: #e1e5ea;
  --bar: #5b8fd9; --second: #c2570c; --scored: #17753a; --scored-wash: #e9f7ee; --cut: #b42323; --cut-wash: #fdeeee }
@media (prefers-color-scheme: dark) {
  :root { --page: #111418; --card: #1a1f26; --ink: #e4e8ed; --soft: #9aa5b3; --line: #2e3640; --bar: #4d7fc4;
    --second: #f5a560; --scored: #6fd394; --scored-wash: #16291f; --cut: #f59393; --cut-wash: #2f1c1f } }
* { box-sizing: border-box }
body { margin: 0 auto; padding: 32px 16px; max-width: 1000px; background: var(--page); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
h1 { margin: 0 0 8px; font-size: 24px; line-height: 1.25 }
h2 { margin: 0 0 10px; font-size: 17px }
h3 { margin: 16px 0 6px; font-size: 14px }
p { margin: 10px 0 0 }
p, dt, th, figcaption, .tile, .gap { color: var(--soft); font-size: 13px; font-weight: normal }
dl { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: 0 14px; margin: 0; align-items: baseline }
dd { margin: 0 }
section, .tile { padding: 16px 20px; background: var(--card); border: 1px solid var(--line); border-radius: 10px }
section, .tiles { margin-top: 14px }
.tiles { display: flex; flex-wrap: wrap; gap: 14px }
.tile { flex: auto }
.tile b { display: block; color: var(--ink); font-size: 26px; line-height: 1.25 }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr)); gap: 20px 32px }
.columns > * { min-width: 0 }
.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 14px }
th, td { padding: 5px 16px 5px 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
td:first-child, .number { white-space: nowrap }
.number { text-align: right }
section:first-of-type th:nth-child(-n + 2) { width: 1% }
code { font: 0.95em ui-monospace, monospace }
figure { margin: 0 }
svg { display: block; width: 100%; margin-top: 6px }
svg text { fill: var(--soft); font-size: 11.5px }
rect { fill: var(--bar) }
.grid { stroke: var(--line) }
.outline { fill: none; stroke: var(--second); stroke-width: 1.75 }
.rule { stroke: var(--ink); stroke-dasharray: 4 3 }
.span { display: grid; grid-template-columns: 72px minmax(0, 1fr); gap: 10px; margin-top: 2px; padding: 6px 10px;
  border-left: 4px solid var(--line); background: var(--page); font-size: 13px }
.span > b { color: var(--soft) }
.span small { display: block; font-weight: normal }
.span pre { margin: 0; font: 13px/1.5 ui-monospace, monospace; white-space: pre-wrap }
.scored { border-color: var(--scored); background: var(--scored-wash) }
.scored > b { color: var(--scored) }
.cut { border-left: 4px dashed var(--cut); background: var(--cut-wash) }
.cut > b { color: var(--cut) }
.cut pre { color: var(--soft) }
.gap { font-family: system-ui, sans-serif; font-style: italic }
"""


def as_html(report: Report) -> str:
    source = escape(printable(report.source))
    facts = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in sections.facts(report))
    cards = [_card(sections.pairs(report, PLACES_KEPT)), _lengths(report), _max_length(report)]
    if report.model:
        counts = sections.slot_counts(report)
        cards += [_card(sections.slots(report), plots.bars("Slots that the model computes", counts) if counts else "")]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{source} · prefpad inspect</title>
<style>{_STYLE}</style>
<h1>{source}</h1>
<dl>{facts}</dl>
<div class="tiles">{_tiles(report)}</div>
{"".join(cards)}
{_example(report)}
</html>
"""


def _tiles(report: Report) -> str:
    tiles = {"pairs kept": f"{report.kept:,}", "skipped": f"{sum(found.count for found in report.skipped):,}"}
    if report.fit:
        tiles["cut"] = f"{sum(found.count for found in report.cut):,}"
        tiles["suggested max_length"] = str(report.fit.suggested_max_length)
    else:
        tiles |= {"duplicate": f"{report.duplicates.count:,}", "contradictory": f"{report.contradictions.count:,}"}
    if report.slots:
        tiles["fewer slots, packed"] = f"{report.slots.padded / report.slots.packed:.1f}×"
    return "".join(f'<div class="tile"><b>{value}</b>{name}</div>' for name, value in tiles.items())


def _lengths(report: Report) -> str:
    sizes = report.lengths
    equal = sizes.pairs - sizes.chosen_longer - sizes.rejected_longer
    longer = {"chosen": sizes.chosen_longer, "rejected": sizes.rejected_longer, "neither": equal}
    return _card(
        sections.lengths(report),
        plots.bars("Pairs, by which reply is longer", longer),
        plots.histogram("Prompts, by length; the last bar takes all longer ones", sizes.prompt),
        plots.histogram("Replies, by length: chosen as bars, rejected as a line", sizes.chosen, sizes.rejected),
    )


def _max_length(report: Report) -> str:
    section = sections.max_length(report)
    if report.fit is None or report.settings is None:
        return _card(section)
    now, suggested = report.settings.max_length, report.fit.suggested_max_length
    rules = {"suggested": suggested} | ({"now": now} if now and now != suggested else {})
    return _card(section, plots.histogram("Whole pairs, by length", report.lengths.pair, rules=rules))


def _card(section: sections.Section, *figures: str) -> str:
    def row(tag: str, cells: list[str]) -> str:
        html = ""
        for index, cell in enumerate(cells):
            align = ' class="number"' if index in section.numbers else ""
            html += f"<{tag}{align}>{_with_code(cell)}</{tag}>"
        return f"<tr>{html}</tr>"

    rows = row("th", section.head) + "".join(row("td", cells) for cells in section.rows)
    table = f'<div class="scroll"><table>{rows}</table></div>' if section.rows else ""
    return _section(section, f'<div class="columns"><div>{table}{_notes(section)}</div>{"".join(figures)}</div>')


def _example(report: Report) -> str:
    section = sections.example(report)
    prompt, *replies = (
        f"<div><h3>{part}</h3>{''.join(map(_span, spans))}</div>"
        for part, spans in sections.example_parts(report).items()
    )
    return _section(section, f'{_notes(section)}{prompt}<div class="columns">{"".join(replies)}</div>')


def _span(span: Span) -> str:
    start, gap, end = map(escape, sections.abridged(span.text, _SPAN_ENDS))
    text = f'{start}<span class="gap">{gap}</span>{end}' if gap else start
    label = f"<b>{span.mark}<small>{span.length:,}</small></b>"
    return f'<div class="span {span.mark}">{label}<pre dir="auto">{text}</pre></div>'


def _section(section: sections.Section, body: str) -> str:
    return f"<section><h2>{escape(section.title)}</h2>{body}</section>\n"


def _notes(section: sections.Section) -> str:
    return f"<p>{escape(' '.join(section.notes))}</p>" if section.notes else ""


def _with_code(words: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(words))

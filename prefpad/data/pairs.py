"""From rows to examples.

A row that holds no preference is skipped and counted; one that cannot be read is an error.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice

from xxhash import xxh3_64_intdigest

from prefpad.data.contests import row_scores
from prefpad.data.counts import Notices, RowCounts
from prefpad.data.json_columns import keep_text, text_columns
from prefpad.data.layout import PROMPT_ROLES, ColumnMapping, DataLayout, Values, lookup, parse_columns
from prefpad.data.media import SUCH_AS
from prefpad.data.messages import text_or_messages
from prefpad.data.prompts import row_example
from prefpad.data.recognition import by_label, recognise
from prefpad.data.records import (
    TRIALS_OF,
    DataKind,
    MalformedError,
    Origin,
    Reading,
    Row,
    TextExample,
    UnusableError,
    Wanted,
)
from prefpad.data.storage import to_json
from prefpad.data.values import MAX_COLUMNS, MAX_REPLIES, TOO_WIDE, is_blank
from prefpad.data.views import NOT_IMITATED, flaw_of, outcomes
from prefpad.data.votes import as_groups, gathered, with_votes_merged
from prefpad.data.watch import PromptWatch
from prefpad.errors import PrefPadError

HEAD_ROWS = 100  # looked at before the first pair, so that a key missing from the first rows does not decide the layout


def examples_from_rows(
    rows: Iterable[Row],
    counts: RowCounts,
    *,
    columns: ColumnMapping = None,
    notices: Notices | None = None,
    reading: Reading | None = None,
    wanted: Wanted = Wanted.EXAMPLES,
    stream: bool = False,
) -> Iterator[TextExample]:
    """Yield the usable examples of any rows, and enter all rows in `counts`. The examples are all of one kind."""
    notices = notices or Notices()
    reading = reading if reading and wanted is Wanted.EXAMPLES else Reading()
    find = partial(recognise, columns=parse_columns(columns), reading=reading, wanted=wanted)
    examples = _usable(_by_prompt(_with_layouts(iter(rows), find, notices), stream), counts, notices)
    if reading.kind is DataKind.GROUPS:
        examples = as_groups(examples, reading, counts, stream=stream)
    elif reading.soft_labels:
        examples = with_votes_merged(examples, counts, stream=stream)
    for example in examples:
        counts.examples += 1
        yield example


def _usable(
    prompts: Iterable[tuple[list[Row], DataLayout]], counts: RowCounts, notices: Notices
) -> Iterator[TextExample]:
    current = None
    reasons: dict[str, str] = {}  # images with the same fault are counted together, and the first is named
    for rows, layout in prompts:
        origin = rows[0].origin
        if layout is not current:
            if current and current.kind is not layout.kind:
                raise PrefPadError(
                    f"{origin}: this row's columns make pairs ({layout.describe()}), but the rows before it are "
                    "unpaired. Put each kind in its own file."
                )
            current = layout
            watch = PromptWatch(layout, notices)
            counts.layout = layout.describe()
            counts.kind = layout.kind
            counts.used = layout.used
            if (
                layout.wanted is Wanted.EXAMPLES
                and layout.ignores_label
                and layout.given.isdisjoint(("scores", "ranks"))
            ):
                label = layout.roles["winner"][0]
                notices.once(
                    "unused label",
                    f'{origin}: "{label}" is not used, as neighbouring rows are paired by their scores. To read the '
                    f"data as unpaired, set `columns` to label={label}.",
                )
        counts.rows += len(rows)
        for example in outcomes([row.values for row in rows], layout, origin):
            reason = example if isinstance(example, str) else flaw_of(example, layout)
            if reason in NOT_IMITATED:  # `strict` lets these pass, as nothing is wrong with them
                counts.asked_for.add(reason)
                counts.skipped.add(reason, origin)
            elif reason:
                counts.skip(reasons.setdefault(reason.partition(SUCH_AS)[0], reason), origin)
            elif not isinstance(example, str):
                watch.check(example)
                for mend in example.mends:
                    counts.remarks.add(mend, origin)
                yield example


def example_from_row(values: Values, origin: Origin, *, needs_pairs: bool = False) -> TextExample:
    """The example of a row that cannot be dropped, as in a collator. Empty and identical replies are let through."""
    try:
        layout, watch = _layout_of(tuple(values), needs_pairs)
    except MalformedError as error:
        raise PrefPadError(f"{origin}: {error}") from None
    row = Row(dict(values), origin)
    values = keep_text(row, text_columns([row], layout), watch.notices).values
    example, *more = outcomes([values], layout, origin)
    if more or isinstance(example, str):
        cause = "the row holds more than two replies" if more else example
        cleaner = "`load_pairs`" if layout.gives_pairs else "`prefpad convert`"
        raise PrefPadError(
            f"{origin}: {cause}. Pass the data through {cleaner}, which gives one usable {layout.kind.noun} a row."
        )
    watch.check(example)
    return example


@lru_cache(maxsize=64)
def _layout_of(names: tuple[str, ...], needs_pairs: bool) -> tuple[DataLayout, PromptWatch]:
    reading = Reading(DataKind.PAIRS if needs_pairs else None)
    layout = recognise(dict.fromkeys(names), {} if needs_pairs else by_label(names, {}), reading)
    return layout, PromptWatch(layout, Notices())


def _with_layouts(
    rows: Iterator[Row], find: Callable[[Values], DataLayout], notices: Notices
) -> Iterator[tuple[Row, DataLayout]]:
    """Each row with the layout of all columns seen so far, so that a missing key reads as a null does in a table."""
    head = list(islice(rows, HEAD_ROWS))
    names = dict.fromkeys(name for row in head for name in row.values)
    layout = None
    for row in chain(head, rows):
        if layout is None or not row.values.keys() <= names.keys():
            names.update(dict.fromkeys(row.values))
            try:
                if len(names) > MAX_COLUMNS:
                    raise MalformedError(TOO_WIDE)
                layout = find(names | head[0].values)
                if layout.kind is DataKind.SUPERVISED:
                    scores = (score for each in head for score in row_scores(each.values, layout))
                    layout = replace(layout, top_score=max(scores, default=None))
                textual = text_columns([*head, row], layout)
            except MalformedError as error:
                raise PrefPadError(f"{row.origin}: {error}") from None
        yield keep_text(row, textual, notices), layout


def _by_prompt(rows: Iterator[tuple[Row, DataLayout]], stream: bool) -> Iterator[tuple[list[Row], DataLayout]]:
    """Each row alone. Where each reply has its own row, the neighbours that share a prompt, or the trials of a task."""

    def prompt(found: tuple[Row, DataLayout]) -> list[object] | None:
        row, layout = found
        if layout.form != "row a reply" or layout.wanted is Wanted.PROMPTS:
            return None
        roles = (*PROMPT_ROLES, "context", "images")
        return [lookup(row.values, name) for role in roles for name in layout.roles.get(role, ())]

    for (shared, are_trials), run in groupby(rows, lambda found: (prompt(found), found[1].form == "trials")):
        if are_trials:
            yield from _by_task(run, stream)
        while group := list(islice(run, 1 if shared is None else MAX_REPLIES + 1)):
            yield [row for row, _ in group], group[-1][1]


def _by_task(trials: Iterator[tuple[Row, DataLayout]], stream: bool) -> Iterator[tuple[list[Row], DataLayout]]:
    """Without a column for the task, trials belong together if they are alike up to the first answer."""
    layouts: list[DataLayout] = []  # the latest, which knows all the columns so far

    def rows() -> Iterator[Row]:
        for row, layout in trials:
            layouts[:] = [layout]
            yield row

    def task(row: Row) -> Hashable:
        (layout,) = layouts
        try:
            cell = layout.cell(row.values, TRIALS_OF if layout.has(TRIALS_OF) else "messages")
            if cell is None or is_blank(cell.value):
                return None
            if layout.has(TRIALS_OF):
                return str(cell.value)
            opening = row_example(row.values, layout, [text_or_messages(cell)], row.origin).prompt
            return xxh3_64_intdigest(to_json(opening).encode())
        except UnusableError:
            return None
        except MalformedError as error:
            raise PrefPadError(f"{row.origin}: {error}") from None

    for run in gathered(rows(), task, stream=stream):
        yield list(islice(run, MAX_REPLIES + 1)), layouts[0]
